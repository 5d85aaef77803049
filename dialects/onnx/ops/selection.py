"""Operators whose result has a length that depends on the data."""

from __future__ import annotations

import numpy as np

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import standard_strides
from dotfuse.dialects.onnx.node import Bounded, Ints, Node, Tensor, Value, index_type, supported
from dotfuse.dialects.onnx.ops.indexing import gather_elements
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.submodules import Step, repeat

_NOTE = "the result's length depends on data"


def _compact(node: Node, mask: Tensor) -> tuple[Tensor, Tensor]:
    """The flat positions where the mask holds, then zeros; and how many there are.

    Each element goes to the next free slot. The last to do so stays, which is the one that holds.
    """
    size = mask.shape.elements
    dtype, mask = index_type(size + 1), node.reshape(mask, [size])
    ones = node.convert(mask, dtype)
    slots = node("prefix_scan_sum", ones, exclusive=True)
    positions = node.where(mask, node.iota(size, 0, dtype), 0)
    packed = node("scatter", node.full([size], 0, dtype), slots, positions)
    count = node.convert(node.reduce("sum", ones, [0], keep=False), DType.I64)
    return packed, count


def _coordinates(node: Node, positions: Tensor, lens: Ints) -> list[Tensor]:
    return [
        node.convert(node.elementwise("fmod", node.div(positions, stride), length), DType.I64)
        for stride, length in zip(standard_strides(lens), lens, strict=True)
    ]


@converter("NonZero", note=_NOTE)
def non_zero(node: Node, x: Tensor) -> Value:
    if x.shape.elements == 0:
        return node.full([x.shape.rank, 0], 0, DType.I64)
    if x in node.constants:
        return node.constant(np.argwhere(node.known(x, "value")).T)
    positions, count = _compact(node, node.convert(x, DType.BOOL))
    if not x.shape.rank:
        return Bounded(node.full([0, 1], 0, DType.I64), 1, count)
    return Bounded(node.stack(_coordinates(node, positions, x.shape.lens), 0), 1, count)


@converter("Compress", note=_NOTE)
def compress(node: Node, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Value:
    if axis is None:
        x, axis = node.reshape(x, [x.shape.elements]), 0
    condition = node.slice(condition, 0, 0, x.shape.lens[axis])
    if condition in node.constants:
        return node.take(x, axis, np.flatnonzero(node.known(condition, "condition")))
    positions, count = _compact(node, condition)
    return Bounded(node.take(x, axis, positions), x.shape.axis(axis), count)


def _stable_order(node: Node, keys: Tensor) -> Tensor:
    return node.unpack(node("topk", keys, k=keys.shape.elements, largest=False))[1]


@converter("Unique", note=_NOTE)
def unique(node: Node, x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    if axis is None:
        x, axis = node.reshape(x, [x.shape.elements]), 0
    size = x.shape.lens[axis]
    zeros = node.full([size], 0, DType.I64)
    if not size:
        return x, zeros, zeros, zeros
    rows = node.reshape(node.move_axis(x, axis, 0), [size, x.shape.elements // size])
    supported(rows.shape.lens[1] <= 256, "slices of more than 256 elements are not supported")
    columns = [node.at(rows, 1, column) for column in range(rows.shape.lens[1])]
    order = _stable_order(node, columns.pop()) if columns else node.iota(size)
    for column in reversed(columns):
        order = node.take(order, 0, _stable_order(node, node.take(column, 0, order)))
    ordered = node.take(rows, 0, order)
    same = node.equal(node.slice(ordered, 0, 1, size), node.slice(ordered, 0, 0, size - 1))
    changes = node.convert(node("not", node.reduce("all", same, [1], keep=False)), DType.I64)
    groups = node("prefix_scan_sum", node.pad(changes, 0, 1, 0))
    count = node.add(node.at(groups, 0, -1), 1)
    # The last element of a group gives its end. Groups past the last start and end at `size`.
    ends = node("scatter", node.add(zeros, size), groups, node.add(node.iota(size), 1))
    starts = node.pad(node.slice(ends, 0, 0, size - 1), 0, 1, 0)
    firsts = node.where(
        node.less(starts, size),
        node.take(order, 0, node.elementwise("min", starts, size - 1)),
        size,
    )
    counts = node.sub(ends, starts)
    inverse = node("scatter", zeros, order, groups)
    if not sorted:
        seen = _stable_order(node, firsts)
        firsts, counts = node.take(firsts, 0, seen), node.take(counts, 0, seen)
        inverse = node.take(node("scatter", zeros, seen, node.iota(size)), 0, inverse)
    values = node.take(x, axis, node.elementwise("min", firsts, size - 1))
    axis = x.shape.axis(axis)
    return (
        Bounded(values, axis, count),
        Bounded(firsts, 0, count),
        inverse,
        Bounded(counts, 0, count),
    )


@converter("NonMaxSuppression", note=_NOTE)
def non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Each step picks the best box left of every class at once, and drops those it overlaps."""
    most, overlap, threshold = (
        node.reshape(x, ()) if x and x.shape.elements else None for x in (most, overlap, threshold)
    )
    batches, classes, count = scores.shape.lens
    if most is None or most in node.constants:
        count = min(count, node.integer(most or 0, "count"))
    if most is None or count <= 0 or not scores.shape.elements:
        return node.full([0, 3], 0, DType.I64)
    first, second = node.split(node.transpose(boxes, [0, 2, 1]), 1, 2)
    if center_point_box:
        half = node.mul(second, 0.5)
        corners = [node.sub(first, half), node.add(first, half)]
    else:
        corners = [node("min", first, second), node("max", first, second)]
    edges = node.unsqueeze(node.concat(corners, 1), 1)  # [batch, 1, 4, box]

    def step(inner: Node, index: Tensor, state: list[Tensor]) -> Step:
        (alive,) = state
        best = inner("argmax", inner.where(alive, scores, -np.inf), axis=2)
        # If every score left is -inf, that may be a box that is gone, so take the first one left.
        first_left = inner("argmax", inner.convert(alive, DType.I32), axis=2)
        best = inner.where(gather_elements(inner, alive, best, axis=2), best, first_left)
        found = inner.reduce("any", alive, [2])
        wanted = inner.broadcast(inner.transpose(best, [0, 2, 1]), [batches, 4, classes])
        chosen = gather_elements(inner, inner.squeeze(edges, 1), wanted, axis=2)
        chosen = inner.unsqueeze(inner.transpose(chosen, [0, 2, 1]), 3)
        dropped = inner.less(overlap or 0, _intersection_over_union(inner, edges, chosen))
        dropped = inner("logical_or", dropped, inner.equal(best, inner.iota(scores.shape.lens[2])))
        alive = inner.both(alive, inner("not", dropped))
        again = inner.reduce("any", alive, [0, 1, 2], keep=False)
        again = inner.both(again, inner.less(inner.add(index, 1), most))
        return Step([alive], [inner.where(found, inner.add(best, 1), 0)], again)

    alive = node.less(threshold, scores) if threshold else node.equal(scores, scores)
    (picks,) = repeat(node, count, [alive], step, node.less(0, most)).stacks
    picks = node.reshape(node.move_axis(picks, 0, -1), [-1])  # A box's index plus 1, or 0.
    positions, length = _compact(node, node.less(0, picks))
    batch, kind, _ = _coordinates(node, positions, [batches, classes, count])
    return Bounded(
        node.stack([batch, kind, node.sub(node.take(picks, 0, positions), 1)], 1), 0, length
    )


def _intersection_over_union(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """Axis 2 holds a box's two low edges, then its two high ones."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        sides = node("relu", node.sub(high, low))
        return node.mul(node.at(sides, 2, 0), node.at(sides, 2, 1))

    (a_low, a_high), (b_low, b_high) = node.split(a, 2, 2), node.split(b, 2, 2)
    shared = area(node.elementwise("max", a_low, b_low), node.elementwise("min", a_high, b_high))
    union = node.sub(node.add(area(a_low, a_high), area(b_low, b_high)), shared)
    return node.where(node.less(0, shared), node.div(shared, union), 0)
