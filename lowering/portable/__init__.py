"""The portable route: each `mlir_op` as tosa and linalg, which IREE schedules for any target."""
