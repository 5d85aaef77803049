"""Products of 8-bit tensors with zero points, as one i8 by i8 product and some corrections.

Matrix instructions take neither zero points nor, everywhere, mixed signs.
"""

from __future__ import annotations

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import QuantConvolution, QuantDot

SIGN_BIT = 128


def as_signed(build: Builder, x: Instruction) -> Instruction:
    """An i8 value as it is, and a u8 value less 128, as i8."""
    if x.shape.dtype is not DType.U8:
        return x
    return build.convert(build.elementwise("bitwise_xor", x, SIGN_BIT), DType.I8)


def centred_product(
    build: Builder,
    op: QuantDot | QuantConvolution,
    a: Instruction,
    b: Instruction,
    a_zero: Instruction | None = None,
    b_zero: Instruction | None = None,
) -> Instruction:
    """op(a - a_zero, b - b_zero), exactly, in i32. A convolution's padding stands for `a_zero`.

    The zero points must broadcast to the result. With p and q for them, and 1 for a tensor of ones,
    op(a - p, b - q) = op(a, b) - q op(a, 1) - p (op(1, b) - q op(1, 1)).
    """
    p, q = _offset(build, a, a_zero), _offset(build, b, b_zero)
    a, b = as_signed(build, a), as_signed(build, b)
    product = build(op, a, b)
    if p is not None:
        sums = _product_with_ones_for_a(build, op, a, b)
        if q is not None:
            counts = _product_with_ones_for_a(build, op, a, build.splat(1, b))
            sums = build.elementwise("sub", sums, build.elementwise("mul", q, counts))
        product = build.elementwise("sub", product, build.elementwise("mul", p, sums))
    if q is not None:
        sums = _product_with_ones_for_b(build, op, a, b)
        product = build.elementwise("sub", product, build.elementwise("mul", q, sums))
    return product


def _offset(build: Builder, x: Instruction, zero: Instruction | None) -> Instruction | None:
    """The zero point of `as_signed(x)` in i32, unless it is known to be 0."""
    shift = SIGN_BIT if x.shape.dtype is DType.U8 else 0
    if zero is None:
        return build.literal(np.array(-shift, np.int32)) if shift else None
    source = zero
    while source.op.output_alias() == 0:
        source = source.inputs[0]
    if source.literal is not None and (source.literal == shift).all():
        return None
    return build.convert(as_signed(build, zero), DType.I32)


def _sum(build: Builder, x: Instruction, axes: range) -> Instruction:
    return build("reduce_sum", build.convert(x, DType.I32), axes=axes)


def _ones(build: Builder, lens: tuple[int, ...]) -> Instruction:
    return build.broadcast(build.literal(np.array(1, np.int8)), lens)


def _product_with_ones_for_a(
    build: Builder, op: QuantDot | QuantConvolution, a: Instruction, b: Instruction
) -> Instruction:
    rank = b.shape.rank
    if isinstance(op, QuantDot):
        return _sum(build, b, range(rank - 2, rank - 1))
    if any(width != 0 for width in op.padding):  # Windows at the border see fewer ones.
        return build(op, _ones(build, (1, *a.shape.lens[1:])), b)
    trailing = () if op.channels_last else (1,) * (rank - 2)
    return build.reshape(_sum(build, b, range(1, rank)), (b.shape.lens[0], *trailing))


def _product_with_ones_for_b(
    build: Builder, op: QuantDot | QuantConvolution, a: Instruction, b: Instruction
) -> Instruction:
    rank = a.shape.rank
    if isinstance(op, QuantDot):
        return _sum(build, a, range(rank - 1, rank))
    by_group = build(op, a, _ones(build, (op.group, *b.shape.lens[1:])))
    if op.group == 1:
        return by_group
    filters, end = b.shape.lens[0], rank if op.channels_last else 2
    before, after = by_group.shape.lens[:end], by_group.shape.lens[end:]
    column = build.reshape(by_group, (*before, 1, *after))
    by_filter = build.broadcast(column, (*before, filters // op.group, *after))
    return build.reshape(by_filter, (*before[:-1], filters, *after))
