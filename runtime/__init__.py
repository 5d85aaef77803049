"""Probing devices, and loading and calling a `.vmfb`. Nothing here imports the compiler."""
