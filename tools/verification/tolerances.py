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
"""With this many elements or fewer, no conclusion is drawn from how errors are distributed."""
ROUNDING = {DType.F64: 1e-14, DType.F32: 4e-6, DType.F16: 2**-10, DType.BF16: 2**-7}
"""One rounding, relative to a value. That of f32 allows for long sums and approximate functions."""
# Values are in separate bands if the larger are at least this large, and this many times the rest.
_HUGE, _GAP = 4096, 256
# The largest error of a right build is rarely this many times its median error.
_TIMES_MEDIAN = 16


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
    tf32: bool = False
    """Whether they allow for products that round their f32 operands."""


_FULL = Tolerances(rms=1e-3, relative=1e-3, atol=1e-3, rtol=1e-3)
_F16 = Tolerances(rms=8e-2, relative=2e-2, atol=4e-2, rtol=4e-2)
_BF16 = Tolerances(rms=8e-2, relative=5e-2, atol=4e-2, rtol=4e-2)
_QUANTIZED = Tolerances(rms=8e-2, relative=2e-1, atol=2e-1, rtol=2e-1)


def below_16_bits(precision: Precision) -> bool:
    return precision.int8 or precision.fp8 or precision.int4_weights


def _types(program: Program) -> set[DType]:
    """The types that the program rounds to: its floats, and i8 for any quantization."""
    instructions = [found for module in program.modules for found in module]
    types = {found.shape.dtype for found in instructions if found.shape.dtype.is_float}
    return types | {DType.I8 for found in instructions if found.name == "quantizelinear"}


def rounds_coarsely(program: Program) -> bool:
    """Whether the program itself holds a float below 32 bits, or a quantization."""
    return any(dtype.size < 4 for dtype in _types(program))


def default_tolerances(program: Program, precision: Precision, *, tf32: bool = False) -> Tolerances:
    """The limits for the coarsest rounding that the program has, or that compiling it will add.

    TF32 rounds as f16 does.
    """
    types = _types(program)
    rounds_to_8_bits = any(dtype.size == 1 for dtype in types)
    if below_16_bits(precision):
        chosen = _QUANTIZED
    elif precision.bf16 or DType.BF16 in types or rounds_to_8_bits:
        chosen = _BF16
    else:
        chosen = _F16 if precision.fp16 or DType.F16 in types or tf32 else _FULL
    chosen = replace(chosen, tf32=tf32)
    return chosen if precision.max_error is None else replace(chosen, relative=precision.max_error)


def bands(want: Array) -> list[Array]:
    """Masks that part huge values, such as masked logits, from the rest. The smallest is first."""
    sizes = np.abs(want)
    ordered = np.sort(sizes[sizes > 0]) if sizes.max(initial=0) >= _HUGE else sizes[:0]
    above, below = ordered[1:], ordered[:-1]
    starts = above[(above >= _HUGE) & (above / _GAP >= below)]
    band = np.searchsorted(starts, sizes, side="right")
    return [band == number for number in range(len(starts) + 1)]


def errors_between(coarse: Array, exact: Array) -> Array:
    """The absolute differences in f64, with zeros wherever either side is NaN or infinite."""
    with np.errstate(all="ignore"):
        errors = np.abs(coarse.astype(np.float64) - exact.astype(np.float64))
    return np.where(np.isfinite(errors), errors, 0)


def rms(array: Array) -> float:
    """The root mean square of the finite values."""
    finite = array[np.isfinite(array)].astype(np.float64)
    return math.sqrt(np.mean(finite**2)) if finite.size else 0.0


def typical_size(want: Array) -> float:
    """The median magnitude of the finite values, leaving out zeros and huge ones."""
    sizes = np.abs(want[np.isfinite(want) & (want != 0)])
    return float(np.median(sizes[bands(sizes)[0]])) if sizes.size else 0.0


def element_bounds(want: Array, errors: Array, dtype: DType, tolerances: Tolerances) -> Array:
    """How far each float of one band may be off. The arrays are finite f64 vectors."""
    sizes = np.abs(want)
    if tolerances.elementwise:
        return np.asarray(tolerances.atol + tolerances.rtol * sizes)
    steps, typical = ml_dtypes.finfo(dtype.numpy), typical_size(want)
    atol = max(tolerances.atol, tolerances.relative) * min(1.0, rms(want))
    rtol = max(tolerances.rtol, tolerances.relative, float(steps.eps))
    bounds = max(atol, float(steps.smallest_subnormal)) + rtol * sizes
    # A sum that cancels is small, but has the rounding error of the others, which the median
    # shows. A fault early in a model raises the median too, so it counts only while it is small.
    noise = _TIMES_MEDIAN * np.median(errors[want != 0]) if typical else 0.0
    return np.asarray(np.maximum(bounds, noise if noise <= tolerances.relative * typical else 0))


def rounding_bounds(want: Array, rounding: Array) -> Array:
    """The largest of the errors that rounding is known to cause, for each float of one band.

    The error of a large value counts for a smaller one only in proportion.
    """
    sizes = np.maximum(np.abs(want), typical_size(want) or 1)
    return np.asarray(
        np.minimum(rounding.max(initial=0), (rounding / sizes).max(initial=0) * sizes)
    )
