"""Operators that select elements, so that their result has a length that depends on the data."""

from __future__ import annotations

import math

import numpy as np

from dotfuse.dialects.dims import maximum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import standard_strides
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, index_type, supported
from dotfuse.dialects.onnx.registry import converter

NOTE = "the result's length depends on data"


def true_positions(node: Node, mask: Tensor) -> Tensor:
    """The flat positions at which the mask holds.

    Each element goes to the next free slot. The last to do so stays, which is the one that holds.
    """
    size = mask.shape.elements
    dtype, mask = index_type(size + 1), node.reshape(mask, [size])
    ones = node.convert(mask, dtype)
    slots = node("prefix_scan_sum", ones, exclusive=True)
    positions = node.where(mask, node.iota(size, 0, dtype), 0)
    packed = node("scatter", node.full([size], 0, dtype), slots, positions)
    return node.leading(packed, node.counted(node.reduce("sum", ones, [0]), size))


def coordinates(node: Node, positions: Tensor, lens: Ints) -> list[Tensor]:
    """The coordinates of flat positions in a tensor with these lengths."""
    return [
        node.convert(node.elementwise("fmod", node.div(positions, stride), length), DType.I64)
        for stride, length in zip(standard_strides(lens), lens, strict=True)
    ]


@converter("NonZero", note=NOTE)
def non_zero(node: Node, x: Tensor) -> Tensor:
    if x.shape.elements == 0:
        return node.full([x.shape.rank, 0], 0, DType.I64)
    if x in node.constants:
        return node.constant(np.argwhere(node.known(x, "value")).T)
    positions = true_positions(node, node.convert(x, DType.BOOL))
    if not x.shape.rank:
        return node.full([0, positions.shape.elements], 0, DType.I64)
    return node.stack(coordinates(node, positions, x.shape.lens), 0)


@converter("Compress", note=NOTE)
def compress(node: Node, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    if axis is None:
        x, axis = node.reshape(x, [x.shape.elements]), 0
    condition = node.slice(condition, 0, 0, x.shape.lens[axis])
    if condition in node.constants:
        return node.take(x, axis, np.flatnonzero(node.known(condition, "condition")))
    return node.take(x, axis, true_positions(node, condition))


def _stable_order(node: Node, keys: Tensor) -> Tensor:
    return node.unpack(node("topk", keys, k=keys.shape.elements, largest=False))[1]


@converter("Unique", note=NOTE)
def unique(
    node: Node, x: Tensor, *, axis: int | None = None, sorted: int = 1
) -> tuple[Tensor, ...]:
    if axis is None:
        x, axis = node.reshape(x, [x.shape.elements]), 0
    size = x.shape.lens[axis]
    zeros, places = node.full([size], 0, DType.I64), node.iota(size)
    if size == 0:
        return x, zeros, zeros, zeros

    def previous(values: Tensor) -> Tensor:
        """Each row's predecessor. The first has zeros."""
        return node.slice(node.pad(values, 0, 1, 0), 0, 0, size)

    rows = node.move_axis(x, axis, 0)
    rows = node.reshape(rows, [size, math.prod(rows.shape.lens[1:])])
    supported(rows.shape.lens[1] <= 256, "slices of more than 256 elements are not supported")
    columns = [node.at(rows, 1, column) for column in range(rows.shape.lens[1])]
    order = _stable_order(node, columns.pop()) if columns else places
    for column in reversed(columns):
        order = node.take(order, 0, _stable_order(node, node.take(column, 0, order)))
    ordered = node.take(rows, 0, order)
    same = node.reduce("all", node.equal(ordered, previous(ordered)), [1], keep=False)
    is_first = node.convert(node("not", node.both(same, node.less(0, places))), DType.I64)
    groups = node.sub(node("prefix_scan_sum", is_first), 1)
    count = node.counted(node.reduce("sum", is_first, [0]), size)
    # The last element of a group gives its end. Groups past the last start and end at `size`.
    ends = node("scatter", node.add(zeros, size), groups, node.add(places, 1))
    starts = previous(ends)
    firsts = node.take(order, 0, node.elementwise("min", starts, maximum(size - 1, 0)))
    counts, inverse = node.sub(ends, starts), node("scatter", zeros, order, groups)
    if not sorted:
        seen = _stable_order(node, node.where(node.less(starts, size), firsts, size))
        firsts, counts = node.take(firsts, 0, seen), node.take(counts, 0, seen)
        inverse = node.take(node("scatter", zeros, seen, places), 0, inverse)
    firsts, counts = (node.leading(values, count) for values in (firsts, counts))
    return node.take(x, axis, firsts), firsts, inverse, counts
