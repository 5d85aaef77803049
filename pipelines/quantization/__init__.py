"""Lower precisions: f16, bf16, int8, fp8 and int4 weights, and an error budget over them."""

from dotfuse.pipelines.quantization.budget import Report
from dotfuse.pipelines.quantization.precision import (
    Precision,
    quantize,
    quantize_bf16,
    quantize_fp8,
    quantize_fp16,
    quantize_int4_weights,
    quantize_int8,
)

__all__ = [
    "Precision",
    "Report",
    "quantize",
    "quantize_bf16",
    "quantize_fp8",
    "quantize_fp16",
    "quantize_int4_weights",
    "quantize_int8",
]
