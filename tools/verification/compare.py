"""How far one result is from the expected one, and how far it may be."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.program import Program
from dotfuse.pipelines.quantization import Precision


@dataclass(frozen=True)
class Tolerances:
    """`rms` and `relative` always decide; `atol` and `rtol` do if `elementwise` is set."""

    rms: float
    relative: float
    atol: float
    rtol: float
    elementwise: bool = False


_FULL = Tolerances(rms=1e-3, relative=1e-3, atol=1e-3, rtol=1e-3)
_F16 = Tolerances(rms=8e-2, relative=2e-2, atol=4e-2, rtol=4e-2)
_BF16 = Tolerances(rms=8e-2, relative=5e-2, atol=4e-2, rtol=4e-2)
_QUANTIZED = Tolerances(rms=8e-2, relative=2e-1, atol=2e-1, rtol=2e-1)


def default_tolerances(program: Program, precision: Precision) -> Tolerances:
    """By the coarsest rounding in the program, or in the quantization that is to be applied."""
    instructions = [instruction for module in program.modules for instruction in module]
    types = {instruction.shape.dtype for instruction in instructions}
    rounds_to_8_bits = any(dtype.is_float and dtype.size == 1 for dtype in types) or any(
        instruction.name == "quantizelinear" for instruction in instructions
    )
    if precision.int8 or precision.fp8 or precision.int4_weights:
        chosen = _QUANTIZED
    elif precision.bf16 or DType.BF16 in types or rounds_to_8_bits:
        chosen = _BF16
    else:
        chosen = _F16 if precision.fp16 or DType.F16 in types else _FULL
    return chosen if precision.max_error is None else replace(chosen, relative=precision.max_error)


@dataclass(frozen=True)
class Comparison:
    """One output against the reference. The figures cover the elements finite on both sides."""

    name: str
    shape: Shape
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    rms: float = math.nan
    relative_error: float = math.nan
    largest_difference: float = math.nan

    @property
    def passed(self) -> bool:
        return not self.problems


def compare(name: str, got: Array, want: Array, tolerances: Tolerances) -> Comparison:
    shape = Shape.of(want)
    if Shape.of(got) != shape:
        return Comparison(name, shape, (f"it is {Shape.of(got)}, and should be {shape}",))
    with np.errstate(all="ignore"):
        return _compare_values(name, got, want, tolerances)


def _compare_values(name: str, got: Array, want: Array, tolerances: Tolerances) -> Comparison:
    shape = Shape.of(want)
    a, b = (side.astype(np.float64).ravel() for side in (got, want))
    problems, warnings = [], []

    def element(index: int | np.integer) -> str:
        place = [int(i) for i in np.unravel_index(index, shape.lens)]
        return f"{got.flat[index]!s} for {want.flat[index]!s} at {place}"

    special = ~(np.isfinite(a) & np.isfinite(b))
    one_sided = special & (a != b) & ~(np.isnan(a) & np.isnan(b))
    if one_sided.any():
        first = element(one_sided.argmax())
        problems.append(f"{one_sided.sum()} value(s) are NaN or infinite on one side: {first}")
    elif special.any():
        warnings.append(f"{special.sum()} of {a.size} values are NaN or infinite on both sides")
    elif a.size and not a.any() and not b.any():
        warnings.append("it is all zeros on both sides")
    a[special] = b[special] = 0

    # Dividing by the largest value first keeps the squares from overflowing.
    scale = max(np.abs(a).max(initial=0), np.abs(b).max(initial=0), np.finfo(np.float64).tiny)
    difference = np.abs(a / scale - b / scale)
    distance, size = np.linalg.norm(difference), np.linalg.norm(b / scale)
    rms = float(distance / math.sqrt(max(1, a.size - special.sum())))
    relative = float(distance / size) if distance else 0.0
    exceeded = [
        f"{label} {value:.3g} is above {limit:g}"
        for label, value, limit in (
            ("rms", rms, tolerances.rms),
            ("relative error", relative, tolerances.relative),
        )
        if value > limit
    ]
    if tolerances.elementwise:
        far = (a != b) & ~(difference * scale < tolerances.atol + tolerances.rtol * np.abs(b))
        if far.any():
            exceeded.append(f"{far.sum()} value(s) are outside atol + rtol * |expected|")
    if exceeded:
        worst = "it is all zeros" if not a.any() else f"worst is {element(difference.argmax())}"
        problems += [*exceeded, worst]
    elif not shape.dtype.is_float and (unequal := np.count_nonzero(got != want)):
        warnings.append(f"{unequal} of {a.size} integers differ, within the tolerances")
    largest = float(difference.max(initial=0) * scale)
    return Comparison(name, shape, tuple(problems), tuple(warnings), rms, relative, largest)


def without_masks(got: Array, want: Array, *, narrowed: bool = False) -> tuple[Array, Array]:
    """Zeroes the huge negative numbers of an attention mask, wherever both sides have them.

    In an intermediate value they would dwarf any error. A `narrowed` side has smaller ones.
    """
    if Shape.of(got) != Shape.of(want) or not DType.of(want.dtype).is_float:
        return got, want
    a, b = got.astype(np.float64), want.astype(np.float64)
    masked = (b <= -1e8) & (a <= -1e4 if narrowed else np.isclose(a, b, _FULL.relative))
    zero = np.zeros((), want.dtype)
    return np.where(masked, zero, got), np.where(masked, zero, want)
