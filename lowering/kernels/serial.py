"""Roots whose every element is one short loop in one thread.

This is the main loop of pooling, of depthwise convolution and of small reductions, and the
fallback for contractions in types that have no tiled kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import math as math_dialect

from dotfuse.dialects.dims import count_of, is_open, surely
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.linear import Convolution, Dot
from dotfuse.dialects.ops.numerics import identity_of
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.windows import Pooling, WindowAxis
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Unschedulable, Values
from dotfuse.lowering.kernels.index import Coordinates, Index, guards, lanes_of

if TYPE_CHECKING:
    from dotfuse.lowering.kernels.elements import Elements

_UNROLL = 9
CHANNELS_FIRST = "the {} has its channels first; the pass channels_last would move them"


def element(elements: Elements, root: Instruction, at: Coordinates) -> ir.Value:
    match root.op:
        case Pooling(channels_last=True) if lanes_of(at[1:-1]) > 1:
            return elements.by_lane(root, at)
        case Pooling(channels_last=True) | Convolution(channels_last=True):
            return windows(elements, root, [at])[0]
        case Dot():
            return _dotted(elements, root, at)
        case Reduce():
            return _reduced(elements, root, root.op, at)
        case Pooling():
            raise Unschedulable(CHANNELS_FIRST.format("pooling"))
    raise Unschedulable(f"there is no scheduled kernel for the operator '{root.name}'")


def windows(
    elements: Elements, root: Instruction, places: Sequence[Coordinates], unroll: int = _UNROLL
) -> Values:
    """Several elements of a pooling or a convolution, which share a loop and any equal loads."""
    if isinstance(root.op, Pooling):
        return _pooled(elements, root, root.op, places, unroll)
    window = root.inputs[1].shape.lens[1:]
    return _convolved(elements, root, places, [Index()] * len(window), window, unroll)


def window_part(
    elements: Elements,
    root: Instruction,
    places: Sequence[Coordinates],
    first: Coordinates,
    taps: int,
    unroll: int,
) -> Values:
    """What some taps add to several elements of a convolution. They run along the last axis from
    the `first`, and those past the window's end add nothing."""
    extents = [*[1] * (len(first) - 1), taps, root.inputs[1].shape.lens[-1]]
    return _convolved(elements, root, places, (*first, Index()), extents, unroll)


def window_position(
    axes: Sequence[WindowAxis], outputs: Sequence[Index], taps: Sequence[Index]
) -> Coordinates:
    """The input position, perhaps in the padding, that one tap of one output reads."""
    return tuple(
        output * axis.stride + tap * axis.dilation - axis.before
        for axis, output, tap in zip(axes, outputs, taps, strict=True)
    )


def conclude(elements: Elements, reduction: Instruction, total: ir.Value) -> ir.Value:
    """A reduction's value, given the fold of all its elements."""
    dtype = reduction.shape.dtype
    if reduction.name != "reduce_mean":
        return total
    assert isinstance(reduction.op, Reduce)
    count = math.prod(reduction.inputs[0].shape.lens[axis] for axis in reduction.op.axes)
    if dtype.is_float or surely(count <= dtype.limits[1]):
        return elements.apply("div", dtype, total, elements.constant(count, _arithmetic(dtype)))
    counter = DType.I32 if elements.kernel.is_short(count) else DType.I64
    wide = dtype if dtype.size >= counter.size else counter
    widened = elements.convert(total, dtype, wide)
    mean = elements.apply("div", wide, widened, elements.constant(count, wide))
    return elements.convert(mean, wide, dtype)


def _arithmetic(dtype: DType) -> DType:
    return DType.F32 if dtype.is_narrow_float else dtype


def _fold(
    elements: Elements,
    extents: Sequence[int],
    initial: ir.Value,
    places: Sequence[Coordinates],
    step: Callable[[Coordinates, Coordinates, ir.Value], ir.Value],
    unroll: int = _UNROLL,
) -> Values:
    """For each place, `total = step(place, inner, total)` over all `inner` within the extents."""

    def body(inner: Coordinates, totals: Values) -> Values:
        return [step(at, inner, total) for at, total in zip(places, totals, strict=True)]

    start = [vectors.spread(initial, lanes_of(at)) for at in places]
    return elements.kernel.nest(extents, body, start, elements.kernel.unroll(unroll))


def _reduced(elements: Elements, root: Instruction, op: Reduce, at: Coordinates) -> ir.Value:
    (x,), dtype = root.inputs, root.shape.dtype
    axes = x.shape.axes(op.axes)

    def step(at: Coordinates, inner: Coordinates, total: ir.Value) -> ir.Value:
        moving = dict(zip(axes, inner, strict=True))
        value = elements.value(x, tuple(moving.get(axis, i) for axis, i in enumerate(at)))
        return elements.apply(op.combiner, dtype, total, value)

    initial = scalar.constant(identity_of(op.kind, dtype), _arithmetic(dtype))
    (total,) = _fold(elements, [x.shape.lens[axis] for axis in axes], initial, [at], step)
    return conclude(elements, root, total)


def _pooled(
    elements: Elements, root: Instruction, op: Pooling, places: Sequence[Coordinates], unroll: int
) -> Values:
    (x,), dtype = root.inputs, _arithmetic(root.shape.dtype)
    axes, neutral = op.window(x.shape), identity_of("max", dtype) if op.mode == "max" else 0

    def step(at: Coordinates, taps: Coordinates, total: ir.Value) -> ir.Value:
        read = (at[0], *window_position(axes, at[1:-1], taps), at[-1])
        value = elements.value_or(x, read, neutral)
        return elements.apply("max" if op.mode == "max" else "add", dtype, total, value)

    def averaged(at: Coordinates, total: ir.Value) -> ir.Value:
        if (divisor := _only_divisor(op, x.shape)) is not None:
            return elements.apply("div", dtype, total, elements.constant(divisor, dtype))
        for axis, output in zip(axes, at[1:-1], strict=True):
            counted = _counted_taps(elements, op, axis, output, dtype)
            total = elements.apply("div", dtype, total, counted)
        return total

    totals = _fold(elements, op.lengths, scalar.constant(neutral, dtype), places, step, unroll)
    return totals if op.mode == "max" else list(map(averaged, places, totals))


def _only_divisor(op: Pooling, x: Shape) -> int | None:
    """How many elements each window averages, if that is known to be the same for all."""
    axes = op.window(x)
    if not any(is_open(*astuple(axis)) for axis in axes):
        divisors = op.divisors(x)
        return int(divisors.flat[0]) if np.all(divisors == divisors.flat[0]) else None
    if op.count_include_pad:
        are_whole = all(surely(axis.reach <= axis.after) for axis in axes)
    else:
        are_whole = all(axis.before == axis.reach == 0 for axis in axes)
    return math.prod(op.lengths) if are_whole else None


def _counted_taps(
    elements: Elements, op: Pooling, axis: WindowAxis, output: Index, dtype: DType
) -> ir.Value:
    counted, one = op.counted(axis), scalar.constant(1, dtype)

    def step(at: Coordinates, taps: Coordinates, count: ir.Value) -> ir.Value:
        (position,) = window_position([axis], at, taps)
        return elements.kernel.choose(
            guards(position - counted.start, count_of(counted)),
            [count.type],
            lambda: [elements.apply("add", dtype, count, one)],
            lambda: [count],
        )[0]

    return _fold(elements, [axis.taps], scalar.constant(0, dtype), [(output,)], step)[0]


def _contracted(
    elements: Elements,
    root: Instruction,
    extents: Sequence[int],
    places: Sequence[Coordinates],
    factors: Callable[[Coordinates, Coordinates], tuple[ir.Value, ir.Value]],
    unroll: int = _UNROLL,
) -> Values:
    dtype = _arithmetic(root.shape.dtype)

    def step(at: Coordinates, inner: Coordinates, total: ir.Value) -> ir.Value:
        a, b = (
            vectors.spread(elements.convert(value, _arithmetic(x.shape.dtype), dtype), lanes_of(at))
            for value, x in zip(factors(at, inner), root.inputs, strict=True)
        )
        if dtype.is_float:
            return math_dialect.fma(a, b, total)
        return elements.apply("add", dtype, total, elements.apply("mul", dtype, a, b))

    return _fold(elements, extents, scalar.constant(0, dtype), places, step, unroll)


def _dotted(elements: Elements, root: Instruction, at: Coordinates) -> ir.Value:
    a, b = root.inputs

    def factors(at: Coordinates, k: Coordinates) -> tuple[ir.Value, ir.Value]:
        return elements.value(a, (*at[:-1], *k)), elements.value(b, (*at[:-2], *k, at[-1]))

    return _contracted(elements, root, a.shape.lens[-1:], [at], factors)[0]


def _convolved(
    elements: Elements,
    root: Instruction,
    places: Sequence[Coordinates],
    first: Sequence[Index],
    extents: Sequence[int],
    unroll: int,
) -> Values:
    """Over a box of the weights' taps and channels."""
    op, (x, weights) = root.op, root.inputs
    assert isinstance(op, Convolution)
    axes = op.window(x.shape, weights.shape)
    filters, *_, width, channels = weights.shape.lens

    def factors(at: Coordinates, inner: Coordinates) -> tuple[ir.Value, ir.Value]:
        *line, tap, within = map(Index.__add__, first, inner)
        channel = at[-1] // (filters // op.group) * channels + within
        read = (at[0], *window_position(axes, at[1:-1], (*line, tap)), channel)
        factor = weight(elements, weights, at[-1], (*line, tap.confined(width), within))
        exists = guards(tap, width)
        return (
            elements.value_or(x, read, 0, *exists),
            elements.masked(factor, exists, 0, weights.shape.dtype),
        )

    return _contracted(elements, root, extents, places, factors, unroll)


def weight(elements: Elements, weights: Instruction, channel: Index, at: Coordinates) -> ir.Value:
    """Constant weights are repacked with the filters last, as the lanes run."""
    filters, *window = weights.shape.lens
    packed = elements.bindings.repack(weights, [*window, filters], lambda w: np.moveaxis(w, 0, -1))
    return (
        elements.value(packed, (*at, channel))
        if packed
        else elements.value(weights, (channel, *at))
    )
