"""A fused program to MLIR: the portable route in tosa and linalg, and scheduled kernels."""
