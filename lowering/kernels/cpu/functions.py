"""Functions of f32 for a CPU's vectors: within a few ulps, and cheaper than IREE's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from iree.compiler.dialects import llvm

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import Operator
from dotfuse.lowering.number import Number, Operand

_ROUNDER = 1.5 * 2**23 + 127
"""Adding it rounds to a whole number, and leaves that in the low bits as a biased exponent."""

# Minimax fits: exp on [-0.35, 0.35], erf(x) / x in x^2 up to 1, and erfc^(-1/16) from there on.
_EXP = (1.0, 0.99999969, 0.49999115, 0.16667675, 0.04190253, 0.00828948)
_ERF = (1.12837912, -0.376123262, 0.112801799, -0.0267113037, 4.91754135e-3, -5.63137681e-4)
_ERFC_ROOT = (
    *(1.00065321, 0.0676891973, 0.0473706504, 4.42740062e-3),
    *(2.72714047e-3, -4.4725105e-4, 1.26821225e-4),
)


def decay(x: Number) -> Number:
    """exp(x), for x that is not positive. It is 0 where the result would be subnormal."""
    shifted = multiply_add(x, math.log2(math.e), _ROUNDER)
    rest = multiply_add(shifted - _ROUNDER, -math.log(2), x)
    return (_polynomial(rest, _EXP) * (shifted.bits() << 23).bitcast(x.element)).where(x < -87, 0)


def erf(x: Number) -> Number:
    """Near 1 it is 1 less a small tail, and so rounds well: GELU subtracts that 1 again."""
    size = abs(x)
    root = _polynomial(size, _ERFC_ROOT)
    for _ in range(4):
        root = root * root
    return (1 - 1 / root).with_sign_of(x).where(size < 1, x * _polynomial(x * x, _ERF))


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
