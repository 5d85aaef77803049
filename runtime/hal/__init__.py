"""Calls through IREE's own drivers: on the CPU, on ROCm, and of functions that have no plan."""
