"""Reductions, arg-extremes and pooling. Each computes its input in the body of its own loops."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.dims import ceil_div, highest, is_open, minimum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.numerics import identity_of
from dotfuse.dialects.ops.reductions import ArgExtreme, Reduce
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.lowering import scalar
from dotfuse.lowering.conversions import convert
from dotfuse.lowering.number import Number
from dotfuse.lowering.portable.group import Group, Held, Reader
from dotfuse.lowering.portable.loops import Index, Loops, length_like
from dotfuse.lowering.sizes import computed_here
from dotfuse.lowering.tensors import apart

_LONGEST_FOLD, _PARTIAL_FOLD, _OPEN_PARTIAL_FOLD = 16384, 512, 4096
_COMBINERS: dict[str, Callable[[Number, Number], Number]] = {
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


def lower_reduce(group: Group, reduction: Instruction) -> Reader:
    op, (x,) = reduction.op, reduction.inputs
    assert isinstance(op, Reduce)
    axes, dtype = x.shape.axes(op.axes), x.shape.dtype
    count = math.prod(x.shape.lens[axis] for axis in axes)
    if count == 0:
        nothing = math.nan if op.kind == "mean" and dtype.is_float else identity_of(op.kind, dtype)
        return lambda loops, index: Number(scalar.constant(nothing, dtype))
    identity = identity_of(op.kind, dtype)
    totals = as_type(
        dtype, fold(group.reader(x), x.shape.lens, axes, op.kind, identity, group.unfused)
    )

    def read(loops: Loops, index: Index) -> Number:
        total = totals(loops, _without(index, axes))
        if op.kind != "mean":
            return total
        total = for_summing(total)
        mean = total / _divisor(group, total, count)
        return mean if dtype.is_float else convert(mean, dtype)

    return read


def _divisor(group: Group, total: Number, count: int) -> Number:
    """The divisor of a mean. It makes the mean of no floats NaN, and that of no integers 0."""
    if not is_open(count):
        return total.like(count)
    if not total.is_float:
        return length_like(total, count).maximum(1)
    kind = ir.IntegerType.get_signless(group.width_of(count))
    return Number(arith.index_cast(kind, computed_here(count))).to_float(total.element)


def lower_arg_extreme(group: Group, search: Instruction) -> Reader:
    """The extreme, then the first or last place that holds it: two plain reductions."""
    op, (x,) = search.op, search.inputs
    assert isinstance(op, ArgExtreme)
    axis = x.shape.axis(op.axis)
    read, extreme = group.reader(x), op.name.removeprefix("arg")
    extremes = fold(
        read, x.shape.lens, [axis], extreme, identity_of(extreme, x.shape.dtype), group.unfused
    )
    beyond = min(highest(x.shape.lens[axis]), DType.I32.limits[1])
    kind, missing = ("max", -1) if op.select_last_index else ("min", beyond)

    def place_if_extreme(loops: Loops, index: Index) -> Number:
        element = for_summing(read(loops, index))
        found = element.equals(extremes(loops, _without(index, [axis])))
        found = found | element.is_nan() if element.is_float else found
        return loops.number_of(index[axis]).where(~found, missing)

    places = fold(place_if_extreme, x.shape.lens, [axis], kind, missing, group.unfused)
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
        element = read_or(nothing, loops, group.reader(x), (batch, *under, channel), x.shape.lens)
        folded = _combine(
            loops, element, range(rank, len(loops.lens)), kind, nothing, group.unfused
        )
    totals = as_type(x.shape.dtype, folded)
    if op.mode == "max":
        return totals
    sides = (n for axis in axes for n in (axis.outputs, axis.length, axis.taps, axis.before))
    divisors = None if is_open(*sides, *op.padding) else op.divisors(x.shape)

    def average(loops: Loops, index: Index) -> Number:
        total = totals(loops, index)
        if divisors is not None and divisors.min() == divisors.max():
            return total / int(divisors.max())
        counts = []
        for output, axis in zip(index[1:-1], axes, strict=True):
            start, counted = loops.number_of(output * axis.stride + -axis.before), op.counted(axis)
            first, last = (
                (
                    ((length_like(start, end) - start).maximum(0) + axis.dilation - 1)
                    / axis.dilation
                ).minimum(length_like(start, axis.taps))
                for end in (counted.start, counted.stop)
            )
            counts.append(last - first)
        return total / math.prod(counts[1:], start=counts[0]).to_float(total.element)

    return average


def fold(
    read: Reader,
    lens: Sequence[int],
    axes: Sequence[int],
    kind: str,
    nothing: float,
    finish: Callable[[ir.Value], ir.Value] = lambda totals: totals,
) -> Reader:
    """A long reduction goes in stages: one thread would be slow, and its f32 sum inexact.

    An open axis that may be long gets one stage, with longer parts.
    """
    lens, longest = list(lens), {axis: highest(lens[axis]) for axis in axes}
    while math.prod(longest.values()) > _LONGEST_FOLD:
        axis = max(longest, key=longest.__getitem__)
        whole, part = tuple(lens), _OPEN_PARTIAL_FOLD if is_open(lens[axis]) else _PARTIAL_FOLD
        lens[axis] = 1 if longest[axis] <= part else ceil_div(lens[axis], part)
        longest[axis] = 1 if is_open(lens[axis]) else lens[axis]
        with Loops([*lens, minimum(whole[axis], part)]) as loops:
            *index, step = loops.index
            index[axis] = step if lens[axis] == 1 else index[axis] * part + step
            element = read_or(nothing, loops, read, tuple(index), whole)
            read = _combine(loops, element, [len(lens)], kind, nothing, apart)
    with Loops(lens) as loops:
        return _combine(loops, for_summing(read(loops, loops.index)), axes, kind, nothing, finish)


def _combine(
    loops: Loops,
    element: Number,
    reduced: Sequence[int],
    kind: str,
    nothing: float,
    finish: Callable[[ir.Value], ir.Value] = lambda totals: totals,
) -> Reader:
    """Floats are compared as integers of the same order, since a GPU's own extremes drop NaN."""
    floats = element.element if element.is_float and kind in ("max", "min") else None
    if floats is not None:
        least, most = dtype_of(element.bits()).limits
        infinity = 0x7F8 << 20 if element.width == 32 else 0x7FF << 52
        nothing, winner = (~infinity, most) if kind == "max" else (infinity, least)
        element = in_order(element.bits()).where(element.is_nan(), winner)
    folded = loops.fold(element, reduced, nothing, _COMBINERS[kind])
    with loops.outside:
        totals = Held(finish(folded), dtype_of(element))
    if floats is None:
        return totals
    return lambda loops, index: in_order(totals(loops, index)).bitcast(floats)


def in_order(bits: Number) -> Number:
    """Between the bits of floats and integers that sort as they do, in either direction."""
    return bits.where(bits < 0, bits ^ (1 << bits.width - 1) - 1)


def as_type(dtype: DType, totals: Reader) -> Reader:
    if dtype.is_float or dtype is sum_dtype(dtype):
        return totals
    return lambda loops, index: convert(totals(loops, index), dtype)


def read_or(
    nothing: float, loops: Loops, read: Reader, index: Index, lens: Sequence[int]
) -> Number:
    nearest = loops.nearest(index, lens)
    return nearest.or_else(for_summing(read(loops, nearest.index)), nothing)


def dtype_of(element: Number) -> DType:
    return DType.of(f"{'f' if element.is_float else 'i' if element.signed else 'u'}{element.width}")


def _without(index: Index, axes: Sequence[int]) -> Index:
    return tuple(position for axis, position in enumerate(index) if axis not in axes)
