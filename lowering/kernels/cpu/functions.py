"""Functions of f32 for a CPU's vectors: within a few ulps, and cheaper than IREE's own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import llvm, scf, vector

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import Operator
from dotfuse.lowering import functions
from dotfuse.lowering.number import Number, Operand

_WHOLE = 1.5 * 2**23
"""Adding it rounds to a whole number, and leaves that in the low bits."""
_ROUNDER = _WHOLE + 127
"""Adding it rounds as `_WHOLE` does, and also adds the bias of an f32 exponent."""

# Minimax fits: exp on [-0.35, 0.35], erf(x) / x in x^2 up to 1, and erfc^(-1/16) from there on.
_EXP = (1.0, 0.99999969, 0.49999115, 0.16667675, 0.04190253, 0.00828948)
_ERF = (1.12837912, -0.376123262, 0.112801799, -0.0267113037, 4.91754135e-3, -5.63137681e-4)
_ERFC_ROOT = (
    *(1.00065321, 0.0676891973, 0.0473706504, 4.42740062e-3),
    *(2.72714047e-3, -4.4725105e-4, 1.26821225e-4),
)
_SINE = [(-1) ** n / math.factorial(2 * n + 3) for n in range(6)]
"""The coefficients of (x - sin x) / x^3, as a polynomial in x^2."""
_NEAR_ANGLE = 512
_PI_PARTS = (25736 * 2.0**-13, -19132 * 2.0**-31, 17106 * 2.0**-47, -3.430249e-15)
"""They add up to pi. Each but the last has 15 bits, so its product with a near angle's count of
half turns is exact."""


def decay(x: Number) -> Number:
    """exp(x), for x that is not positive. It is 0 where the result would be subnormal."""
    shifted = multiply_add(x, math.log2(math.e), _ROUNDER)
    rest = multiply_add(shifted - _ROUNDER, -math.log(2), x)
    return (_polynomial(rest, _EXP) * (shifted.bits() << 23).bitcast(x.element)).where(x < -87, 0)


def erf(x: Number) -> Number:
    """A result near 1 is computed as 1 less a small tail, since GELU subtracts that 1 again."""
    size = abs(x)
    root = _polynomial(size, _ERFC_ROOT)
    for _ in range(4):
        root = root * root
    return (1 - 1 / root).with_sign_of(x).where(size < 1, x * _polynomial(x * x, _ERF))


def _wave(phase: float, exact: Callable[[Number], Number], x: Number) -> Number:
    """sin(x + phase * pi). Only a vector that holds a far angle takes the long `exact` way."""
    shifted = multiply_add(x, 1 / math.pi, phase) + _WHOLE
    half_turns, rest = shifted - _WHOLE - phase, x
    for part in _PI_PARTS:
        rest = multiply_add(half_turns, -part, rest)
    square = rest * rest
    near = rest * multiply_add(-square, _polynomial(square, _SINE), 1)
    near = (near.bits() ^ shifted.bits() << 31).bitcast(x.element)
    if not phase:
        near = near.where(x.equals(0), x)
    is_far = ~(abs(x) < _NEAR_ANGLE)
    any_far = is_far.value
    if x.lanes is not None:
        any_far = vector.reduction(is_far.element, vector.CombiningKind.OR, any_far)
    branch = scf.IfOp(any_far, [x.value.type], has_else=True)
    with ir.InsertionPoint(branch.then_block):
        scf.YieldOp([near.where(is_far, exact(x)).value])
    with ir.InsertionPoint(branch.else_block):
        scf.YieldOp([near.value])
    return Number(branch.result)


def maximum(a: Number, b: Number) -> Number:
    """Keeps NaN, but does not order the two zeros. With a constant `b` it is one instruction."""
    return a.at_least(b).where(b.is_nan(), b)


def minimum(a: Number, b: Number) -> Number:
    return a.at_most(b).where(b.is_nan(), b)


_REPLACEMENTS: dict[str, Callable[..., Number]] = {
    "erf": erf,
    "sin": partial(_wave, 0, functions.sin),
    "cos": partial(_wave, 0.5, functions.cos),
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
    return x.polynomial(coefficients, multiply_add)
