"""Calls through IREE's own drivers: on the CPU, and of functions that have no plan."""
