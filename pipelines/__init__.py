"""Passes, quantization, targets and the call to IREE."""
