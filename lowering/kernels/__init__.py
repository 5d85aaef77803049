"""Scheduled kernels: MLIR that IREE translates as written, one dispatch for each `mlir_op`."""
