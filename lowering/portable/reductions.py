"""Reductions, arg-extremes and pooling. Each computes its input in the body of its own loops."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from iree.compiler import ir

from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.ops.numerics import identity_of
from dotfuse.dialects.ops.reductions import ArgExtreme, Reduce
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.lowering import scalar
from dotfuse.lowering.conversions import convert
from dotfuse.lowering.number import Number
from dotfuse.lowering.portable.group import Group, Held, Reader, nearest_inside
from dotfuse.lowering.portable.loops import Index, Loops

COMBINERS: dict[str, Callable[[Number, Number], Number]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "max": Number.maximum,
    "min": Number.minimum,
    "any": Number.maximum,
    "all": Number.minimum,
}


def sum_dtype(dtype: DType) -> DType:
    """What a reduction accumulates in. Below 32 bits, IREE's are inexact, wrong or crash it."""
    if dtype.size >= 4:
        return dtype
    return DType.F32 if dtype.is_float else DType.I32


def for_summing(element: Number) -> Number:
    return element if element.width >= 32 else element.to_integer(32)


def sums_as(value: Instruction, sums: ir.Value) -> Reader:
    """Reads a tensor of accumulators as the value's own type. Floats keep their precision."""
    dtype = value.shape.dtype
    held = Held(sums, sum_dtype(dtype))
    if dtype.is_float or dtype is held.dtype:
        return held
    return lambda loops, index: convert(held(loops, index), dtype)


def lower_reduce(group: Group, reduction: Instruction) -> Reader:
    op, (x,) = reduction.op, reduction.inputs
    assert isinstance(op, Reduce)
    axes, dtype = x.shape.axes(op.axes), x.shape.dtype
    count = math.prod(x.shape.lens[axis] for axis in axes)
    if count == 0:
        nothing = math.nan if op.kind == "mean" and dtype.is_float else identity_of(op.kind, dtype)
        return lambda loops, index: Number(scalar.constant(nothing, dtype))
    totals = sums_as(reduction, _fold(group, x, axes, op.kind))

    def read(loops: Loops, index: Index) -> Number:
        total = totals(loops, _without(index, axes))
        if op.kind != "mean":
            return total
        return total / count if dtype.is_float else convert(for_summing(total) / count, dtype)

    return read


def lower_arg_extreme(group: Group, search: Instruction) -> Reader:
    """The extreme, then the first or last place that holds it: two plain reductions."""
    op, (x,) = search.op, search.inputs
    assert isinstance(op, ArgExtreme)
    axis = x.shape.axis(op.axis)
    extremes = _fold(group, x, [axis], op.name.removeprefix("arg"))
    kind, missing = ("max", -1) if op.select_last_index else ("min", x.shape.lens[axis])
    with Loops(x.shape.lens) as loops:
        element = for_summing(group.read(loops, x, loops.index))
        found = element.equals(Number(loops.load(extremes, _without(loops.index, [axis]))))
        found = found | element.is_nan() if element.is_float else found
        place = loops.number_of(loops.index[axis]).where(~found, missing)
        places = Held(loops.fold(place, [axis], missing, COMBINERS[kind]), DType.I32)
    return lambda loops, index: places(loops, _without(index, [axis])).to_integer(64)


def lower_pooling(group: Group, pooling: Instruction) -> Reader:
    op, (x,) = pooling.op, pooling.inputs
    assert isinstance(op, Pooling) and op.channels_last
    axes, rank = op.window(x.shape), x.shape.rank
    kind = "max" if op.mode == "max" else "sum"
    nothing = identity_of(kind, x.shape.dtype)
    with Loops([*pooling.shape.lens, *op.lengths]) as loops:
        batch, *outputs, channel = loops.index[:rank]
        window = zip(outputs, loops.index[rank:], axes, strict=True)
        under = (o * a.stride + tap * a.dilation + -a.before for o, tap, a in window)
        nearest, inside = nearest_inside(loops, (batch, *under, channel), x.shape.lens)
        element = for_summing(group.read(loops, x, nearest))
        element = element if inside is None else element.where(~inside, nothing)
        folded = loops.fold(element, range(rank, len(loops.lens)), nothing, COMBINERS[kind])
    totals = sums_as(pooling, folded)
    if op.mode == "max":
        return totals
    divisors = op.divisors(x.shape)

    def average(loops: Loops, index: Index) -> Number:
        total = totals(loops, index)
        if divisors.min() == divisors.max():
            return total / int(divisors.max())
        counts = []
        for output, axis in zip(index[1:-1], axes, strict=True):
            start, counted = loops.number_of(output * axis.stride + -axis.before), op.counted(axis)
            first, last = (
                (((end - start).maximum(0) + axis.dilation - 1) / axis.dilation).minimum(axis.taps)
                for end in (counted.start, counted.stop)
            )
            counts.append(last - first)
        return total / math.prod(counts[1:], start=counts[0]).to_float(total.element)

    return average


def _fold(group: Group, x: Instruction, axes: Sequence[int], kind: str) -> ir.Value:
    with Loops(x.shape.lens) as loops:
        element = for_summing(group.read(loops, x, loops.index))
        return loops.fold(element, axes, identity_of(kind, x.shape.dtype), COMBINERS[kind])


def _without(index: Index, axes: Sequence[int]) -> Index:
    return tuple(position for axis, position in enumerate(index) if axis not in axes)
