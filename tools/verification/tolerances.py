"""How far a result may be from the expected one."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.program import Program
from dotfuse.pipelines.quantization import Precision

FEW = 16
"""So few elements say nothing of a trend."""
# Values are in separate bands if the larger are at least this large, and this many times the rest.
_HUGE, _GAP = 4096, 256
# An element may be off by these multiples of the median error, and of quantization's largest.
_TIMES_MEDIAN, _TIMES_QUANTIZED = 16, 3


@dataclass(frozen=True)
class Tolerances:
    """If `elementwise` is set, the user gave `atol` or `rtol`, and they hold just as they are.

    Otherwise the bound of each element starts from them, and adapts to the output.
    """

    rms: float
    relative: float
    atol: float
    rtol: float
    elementwise: bool = False


_FULL = Tolerances(rms=1e-3, relative=1e-3, atol=1e-3, rtol=1e-3)
_F16 = Tolerances(rms=8e-2, relative=2e-2, atol=4e-2, rtol=4e-2)
_BF16 = Tolerances(rms=8e-2, relative=5e-2, atol=4e-2, rtol=4e-2)
_QUANTIZED = Tolerances(rms=8e-2, relative=2e-1, atol=2e-1, rtol=2e-1)


def below_16_bits(precision: Precision) -> bool:
    return precision.int8 or precision.fp8 or precision.int4_weights


def default_tolerances(program: Program, precision: Precision) -> Tolerances:
    """By the coarsest rounding in the program, or in the quantization that is to be applied."""
    instructions = [instruction for module in program.modules for instruction in module]
    types = {instruction.shape.dtype for instruction in instructions}
    rounds_to_8_bits = any(dtype.is_float and dtype.size == 1 for dtype in types) or any(
        instruction.name == "quantizelinear" for instruction in instructions
    )
    if below_16_bits(precision):
        chosen = _QUANTIZED
    elif precision.bf16 or DType.BF16 in types or rounds_to_8_bits:
        chosen = _BF16
    else:
        chosen = _F16 if precision.fp16 or DType.F16 in types else _FULL
    return chosen if precision.max_error is None else replace(chosen, relative=precision.max_error)


def bands(want: Array) -> list[Array]:
    """Masks that part huge values, such as masked logits, from the rest. The smallest is first."""
    sizes = np.abs(want)
    ordered = np.sort(sizes[sizes > 0]) if sizes.max(initial=0) >= _HUGE else sizes[:0]
    above, below = ordered[1:], ordered[:-1]
    starts = above[(above >= _HUGE) & (above / _GAP >= below)]
    band = np.searchsorted(starts, sizes, side="right")
    return [band == number for number in range(len(starts) + 1)]


def typical_size(want: Array) -> float:
    """The median magnitude of the finite values, leaving out zeros and huge ones."""
    sizes = np.abs(want[np.isfinite(want) & (want != 0)])
    return float(np.median(sizes[bands(sizes)[0]])) if sizes.size else 0.0


def element_bounds(
    got: Array, want: Array, quantized: Array, dtype: DType, tolerances: Tolerances
) -> Array:
    """How far each float of one band may be off. The arrays are finite f64 vectors.

    `quantized` is the reference's result with the target's quantization, or else `want` again.
    """
    sizes = np.abs(want)
    if tolerances.elementwise:
        return np.asarray(tolerances.atol + tolerances.rtol * sizes)
    steps, typical = ml_dtypes.finfo(dtype.numpy), typical_size(want)
    scale = math.sqrt(np.mean(sizes**2)) if typical else 0.0
    atol = max(tolerances.atol, tolerances.relative) * min(1.0, scale)
    rtol = max(tolerances.rtol, tolerances.relative, float(steps.eps))
    bounds = max(atol, float(steps.smallest_subnormal)) + rtol * sizes
    # Rounding moves every element and a wrong tile moves few, so the median error is rounding's,
    # unless it is too large for that.
    median = np.median(np.abs(got - want)[want != 0]) if typical else 0.0
    if 0 < median <= 2 * tolerances.relative * typical:
        bounds = np.maximum(bounds, _TIMES_MEDIAN * median * np.maximum(1, sizes / typical))
    return np.asarray(
        np.maximum(bounds, _TIMES_QUANTIZED * np.abs(quantized - want).max(initial=0))
    )
