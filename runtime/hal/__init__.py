"""Calls through IREE's own drivers: on the CPU, on ROCm, and for control flow everywhere."""
