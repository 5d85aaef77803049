"""Comparing a target with the reference, and tracing a wrong result to one node."""
