"""Functions of f32 for a CPU's vectors: within a few ulps, and cheaper than IREE's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from iree.compiler.dialects import llvm

from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.operator import Operator
from dotfuse.lowering.number import Number, Operand

_ROUNDER = 1.5 * 2**23 + 127
"""Adding it rounds to a whole number, and leaves that in the low bits as a biased exponent."""

# Minimax fits: exp on [-0.35, 0.35], and erf(x) / x as a ratio of polynomials in x^2.
_EXP = (1.0, 0.99999969, 0.49999115, 0.16667675, 0.04190253, 0.00828948)
_ERF_ABOVE = (1.12837915, 0.190408407, 0.0527489589, 3.76569499e-3, 2.84883549e-4, 2.05005959e-6)
_ERF_BELOW = (1.0, 0.502077798, 0.114109895, 0.0149693729, 1.16255275e-3, 3.80914727e-5)
_ERF_IS_ONE = 3.92


def decay(x: Number) -> Number:
    """exp(x), for x that is not positive. It is 0 where the result would be subnormal."""
    shifted = multiply_add(x, math.log2(math.e), _ROUNDER)
    rest = multiply_add(shifted - _ROUNDER, -math.log(2), x)
    return (_polynomial(rest, _EXP) * (shifted.bits() << 23).bitcast(x.element)).where(x < -87, 0)


def erf(x: Number) -> Number:
    size, square = abs(x), x * x
    ratio = size * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    return ratio.at_most(1).where(size > _ERF_IS_ONE, 1).with_sign_of(x)


def maximum(a: Number, b: Number) -> Number:
    """Keeps NaN, but does not order the two zeros. With a constant `b` it is one instruction."""
    return a.at_least(b).where(b.is_nan(), b)


def minimum(a: Number, b: Number) -> Number:
    return a.at_most(b).where(b.is_nan(), b)


_REPLACEMENTS: dict[str, Callable[..., Number]] = {
    "erf": erf,
    "max": maximum,
    "min": minimum,
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
}


def replacement(op: Operator, result: DType) -> Callable[..., Number] | None:
    """What a CPU's kernels use in place of the scalar emitter's code, if anything."""
    return _REPLACEMENTS.get(op.name) if result is DType.F32 or result.is_narrow_float else None


def multiply_add(a: Number, b: Operand, c: Operand) -> Number:
    """One instruction where the processor has it, and two where it does not."""
    return Number(llvm.intr_fmuladd(a.value, a.like(b).value, a.like(c).value))


def _polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total
