"""What the passes must know of the GPU's thin kernel, without loading MLIR."""

from __future__ import annotations

from dotfuse.dialects.ir.dtypes import DType

THIN_ROWS = 4
"""The most rows that it serves."""
THIN_TYPES = (DType.F16, DType.BF16, DType.F32)
