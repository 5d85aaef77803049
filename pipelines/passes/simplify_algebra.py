"""Identities of arithmetic. Each holds for NaN, infinities and both zeros, to within a rounding."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dotfuse.dialects.builder import Builder, broadcast_lens
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.elementwise import Convert, Elementwise, Where
from dotfuse.dialects.ops.linear import Contraction
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.pipelines.passes.matching import either_order, is_constant, number_of, varying_lens
from dotfuse.pipelines.passes.rewrite import Replacement, rule

_WIDER_FLOATS = {1: (DType.F32, DType.F64, DType.BF16), 2: (DType.F32, DType.F64), 4: (DType.F64,)}


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether every value of one type is a value of another."""
    if narrow.is_float:
        return wide is narrow or wide in _WIDER_FLOATS.get(narrow.size, ())
    if wide.is_float:
        return narrow is DType.BOOL or (wide.size >= 2 * narrow.size)
    return bool(wide.limits[0] <= narrow.limits[0] and narrow.limits[1] <= wide.limits[1])


@rule(Elementwise)
def drop_neutral_operand(root: Instruction, build: Builder) -> Replacement:
    """x - 0 -> x, x * 1 -> x, and their kin"""
    if (neutral := root.op.neutral_operand()) is None:
        return None
    for x, other in either_order(root):
        if (number := number_of(other)) == neutral:
            # The other zero would turn -0 into 0. A sum of products has no sign of zero to keep.
            has_signed_zero = x.shape.dtype.is_float and not isinstance(x.op, Contraction)
            if np.signbit(number) == np.signbit(neutral) or not has_signed_zero:
                return x
    return None


@rule("add", "sub")
def merge_integer_offsets(root: Instruction, build: Builder) -> Replacement:
    """(x - a) + b -> x - (a - b), for integer constants a and b"""
    inner, b = root.inputs
    if not root.shape.dtype.is_integer or inner.name not in ("add", "sub") or inner.user_count > 1:
        return None
    x, a = inner.inputs
    if is_constant(x) or not (is_constant(a) and is_constant(b)):
        return None
    lens = broadcast_lens(varying_lens(a), varying_lens(b))
    if lens not in (varying_lens(a), varying_lens(b)):
        return None  # A row and a column would make a whole matrix.
    return build(inner.op, x, build("add" if root.name == inner.name else "sub", a, b))


@rule("pow")
def power_by_multiplying(root: Instruction, build: Builder) -> Replacement:
    """pow(x, 2) -> x * x, and pow(x, 3) -> x * x * x"""
    x, exponent = root.inputs
    if number_of(exponent) == 2:
        return build("mul", x, x)
    if number_of(exponent) != 3:
        return None
    wide = build.widen(x)
    return build.convert(build("mul", build("mul", wide, wide), wide), x.shape.dtype)


@rule("erf")
def scale_by_multiplying(root: Instruction, build: Builder) -> Replacement:
    """erf(x / c) -> erf(x * (1 / c)), as in a GELU. Elsewhere the last bit could matter."""
    (quotient,) = root.inputs
    if quotient.name != "div" or quotient.user_count > 1 or root.shape.dtype is not DType.F32:
        return None
    x, divisor = quotient.inputs
    number = number_of(divisor) or 0
    if not 1 < number < 2:
        return None
    product = build.elementwise("mul", x, 1 / number)
    product.origin = quotient.origin
    return build("erf", product)


@rule(Where)
def choose_by_constant(root: Instruction, build: Builder) -> Replacement:
    """where(true, a, b) -> a"""
    condition, if_true, if_false = root.inputs
    chosen = number_of(condition)
    return None if chosen is None else if_true if chosen else if_false


@rule(Convert)
def merge_converts(root: Instruction, build: Builder) -> Replacement:
    """convert(convert(x)) -> convert(x), if the first loses nothing"""
    (x,) = root.inputs
    if x.shape.dtype is root.shape.dtype:
        return x
    if not isinstance(x.op, Convert):
        return None
    first, middle, last = x.inputs[0].shape.dtype, x.shape.dtype, root.shape.dtype
    # From a float an integer saturates, where from another integer it wraps.
    would_wrap = first.is_integer and middle.is_float and last.is_integer and last is not first
    if holds_exactly(middle, first) and not would_wrap:
        return build.convert(x.inputs[0], last)
    return None


@rule(Reduce)
def normalize_reduction(root: Instruction, build: Builder) -> Replacement:
    """reduce(x) -> the same over its sorted axes, less those of length 1; x if none is left"""
    assert isinstance(root.op, Reduce)
    (x,) = root.inputs
    axes = tuple(axis for axis, n in enumerate(x.shape.lens) if n != root.shape.lens[axis])
    if not axes:
        return x
    return None if axes == root.op.axes else build(replace(root.op, axes=axes), x)


ALGEBRA_RULES = (
    drop_neutral_operand,
    merge_integer_offsets,
    power_by_multiplying,
    scale_by_multiplying,
    choose_by_constant,
    merge_converts,
    normalize_reduction,
)
