"""Slice, whose bounds may be known now or computed from data."""

from __future__ import annotations

from typing import NamedTuple

from dotfuse.dialects.dims import (
    MAX_LENGTH,
    Open,
    ceil_div,
    indicator,
    is_open,
    maximum,
    minimum,
    possibly,
    surely,
)
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.computed import (
    as_scalar,
    distance,
    integers,
    limits_of,
    measured,
    measured_zero,
)
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, index_type
from dotfuse.dialects.onnx.registry import converter


class _Run(NamedTuple):
    """`length` positions from `first`, `step` apart. A computed length is at most `most`."""

    first: int | Tensor
    step: int | Tensor
    length: int | Tensor
    most: int


@converter("Slice")
def slice_by_attributes(
    node: Node, x: Tensor, *, starts: Ints, ends: Ints, axes: Ints | None = None
) -> Tensor:
    return strided_slice(node, x, starts, ends, axes)


@converter("Slice", since=10)
def strided_slice(
    node: Node,
    x: Tensor,
    starts: Tensor | Ints,
    ends: Tensor | Ints,
    axes: Tensor | Ints | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, lasts = integers(node, starts, "starts"), integers(node, ends, "ends")
    chosen = x.shape.axes(node.ints(axes, "axes") or range(len(firsts)))
    strides = integers(node, steps, "steps") or [1] * len(firsts)
    runs: dict[int, _Run] = {}
    whole = x
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        require(step != 0, "a step cannot be 0")
        if isinstance(start, int | Open) and isinstance(end, int | Open) and isinstance(step, int):
            x = _known_slice(node, x, axis, start, end, step)
        else:
            runs[axis] = _computed_run(node, x.shape.lens[axis], start, end, step)
    counts = measured(node, [x.length for x in runs.values()], [x.most for x in runs.values()])
    for (axis, run), count in zip(runs.items(), counts, strict=True):
        x = _taken(node, x, axis, run, count)
    if len(chosen) == 1 and x.shape.lens[chosen[0]] == 0 and strides == [1]:
        return _still_measured(node, whole, chosen[0], firsts[0], lasts[0]) or x
    return x


def _still_measured(
    node: Node, x: Tensor, axis: int, start: int | Tensor, end: int | Tensor
) -> Tensor | None:
    """A slice of a measured axis that the ranges prove to be empty."""
    length = x.shape.lens[axis]
    if not (node.constants.measures.among(length) and isinstance(start, int) and start >= 0):
        return None
    reach = minimum(length, end) if isinstance(end, int) and end >= 0 else length
    return node.take(x, axis, node.iota(measured_zero(node, reach - start)))


def _known_slice(node: Node, x: Tensor, axis: int, start: int, end: int, step: int) -> Tensor:
    """Unlike Python, a backward slice that starts before the front still takes element 0."""
    length = x.shape.lens[axis]
    if is_open(length, start, end):
        if step < 0 and possibly(start < -length):
            start = maximum(start + length * indicator(start < 0), 0)
        return node.slice(x, axis, start, end, step)
    kept = range(length)[max(start, -length) : end : step]
    if len(kept) <= 1:
        first = kept[0] if kept else 0
        return node.slice(x, axis, first, first + len(kept))
    return node.slice(x, axis, kept.start, kept.stop if kept.stop >= 0 else -length - 1, step)


def _computed_run(
    node: Node, length: int, start: int | Tensor, end: int | Tensor, step: int | Tensor
) -> _Run:
    if isinstance(step, Instruction) or not surely(step > 0):
        return _run_either_way(node, length, start, end, as_scalar(node, step))
    (low, high), span = (limits_of(node, x) for x in (start, end)), distance(node, start, end)
    if span is not None and low.is_at_least(0) and high.is_at_least(0) and high.is_at_most(length):
        count = maximum(ceil_div(span, step), 0)
        return _Run(start, step, count, count)
    first, last = (_from_front(node, x, length, 0, length) for x in (start, end))
    if not isinstance(start, Instruction) and low.is_at_least(0):
        first = minimum(start, MAX_LENGTH)  # Beyond the end it needs no clamp: the count is 0.
    furthest = limits_of(node, last).high
    most = (length if furthest is None else furthest) - (
        0 if isinstance(first, Instruction) else first
    )
    if span is not None and surely(span >= 0):  # Clamping the ends only brings them closer.
        most = minimum(most, span)
    reach = (
        as_scalar(node, last)
        if first == 0
        else node("relu", node.sub(as_scalar(node, last), first))
    )
    if step != 1:
        step = minimum(step, MAX_LENGTH)
        reach = node.div(node.add(reach, step - 1), step)
    return _Run(first, step, reach, ceil_div(maximum(most, 0), step))


def _run_either_way(
    node: Node, length: int, start: int | Tensor, end: int | Tensor, step: Tensor
) -> _Run:
    """A step of 0 gives a negative count, which fails the call."""
    step = node.clip(step, -MAX_LENGTH, MAX_LENGTH)
    back = node.convert(node.less(step, 0), DType.I64)
    top = node.sub(length, back)
    first = _from_front(node, as_scalar(node, start), length, 0, top)
    last = _from_front(node, as_scalar(node, end), length, node("neg", back), top)
    stride = node("abs", step)
    reach = node("relu", node.mul(node.sub(last, first), node("sign", step)))
    count = node.div(node.sub(node.add(reach, stride), 1), stride)
    return _Run(first, step, node.where(node.equal(step, 0), -1, count), length)


def _from_front(
    node: Node, bound: int | Tensor, length: int, low: int | Tensor, high: int | Tensor
) -> int | Tensor:
    """A start or an end as a position from `low` to `high`. A known one goes forward."""
    if not isinstance(bound, Instruction):
        return minimum(maximum(bound + length * indicator(bound < 0), 0), length)
    limits = limits_of(node, bound)
    if not limits.is_at_least(0):
        bound = node.where(node.less(bound, 0), node.add(bound, length), bound)
    elif not isinstance(high, Instruction) and limits.is_at_most(high):
        return bound
    return node.clip(bound, low, high)


def _taken(node: Node, x: Tensor, axis: int, run: _Run, count: int) -> Tensor:
    if count == 0:
        return node.slice(x, axis, 0, 0)
    if not isinstance(run.first, Instruction) and isinstance(run.step, int):
        return node.part(x, axis, run.first, count, run.step)
    dtype = index_type(x.shape.lens[axis])
    first, step = (node.convert(as_scalar(node, n), dtype) for n in (run.first, run.step))
    return node.take(x, axis, node.add(node.mul(node.iota(count, 0, dtype), step), first))
