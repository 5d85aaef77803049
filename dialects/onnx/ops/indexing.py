"""Gathers and scatters. Those with several coordinates index a flattened view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import index

from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.ir.shape import standard_strides
from dotfuse.dialects.onnx.computed import sizes
from dotfuse.dialects.onnx.extremes import extremes_of
from dotfuse.dialects.onnx.lengths import require_equal, require_inside
from dotfuse.dialects.onnx.node import (
    Ints,
    Node,
    Tensor,
    index_type,
    one_of,
)
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.ops.views import MultiBroadcast


def position(node: Node, indices: Tensor, length: int, from_end: bool = True) -> Tensor:
    """Checked indices, counted from the front. Known ones are checked now."""
    narrow = indices.shape.dtype is index_type(length)
    wide = node.convert(indices, indices.shape.dtype if narrow else DType.I64)
    positions = node("position", wide, length=length, from_end=from_end)
    _check_known(node, indices, -length if from_end else 0, length)
    return positions


def _check_known(node: Node, indices: Tensor, start: int, stop: int) -> None:
    for extreme in extremes_of(node, indices) or ():
        require_inside(extreme, start, stop)


def flat_index(node: Node, coordinates: Sequence[Tensor], lens: Ints) -> Tensor:
    """The row-major position of coordinates that broadcast together."""
    dtype = index_type(math.prod(lens))
    terms = [
        node.convert(x, dtype) if stride == 1 else node.mul(node.convert(x, dtype), stride)
        for x, stride in zip(coordinates, standard_strides(lens), strict=True)
    ]
    return node.add(*terms)


def _own_coordinates(node: Node, lens: Ints, count: int) -> list[Tensor]:
    """For each of the first axes of a tensor with these lengths, the position along it."""
    return [node.iota(lens[a], len(lens) - 1 - a, index_type(lens[a])) for a in range(count)]


def _element_positions(node: Node, data: Tensor, indices: Tensor, axis: int) -> Tensor:
    require(indices.shape.rank == data.shape.rank, "the data and the indices differ in rank")
    axis = data.shape.axis(axis)
    coordinates = _own_coordinates(node, indices.shape.lens, indices.shape.rank)
    for other, (used, length) in enumerate(zip(indices.shape.lens, data.shape.lens, strict=True)):
        require(
            other == axis or used <= length,
            f"the indices {indices.shape} reach beyond {data.shape}",
        )
    coordinates[axis] = position(node, indices, data.shape.lens[axis])
    return flat_index(node, coordinates, data.shape.lens)


def _whole_slices(node: Node, data: Tensor, indices: Tensor, axis: int) -> Tensor | None:
    """The indices as a vector, if they only repeat one along all the other axes of the data."""
    source, axis, rank = indices, data.shape.axis(axis), data.shape.rank
    while isinstance(source.op, MultiBroadcast):
        source = source.inputs[0]
    if source is indices or indices.shape.rank != rank:
        return None
    lens = (1,) * (rank - source.shape.rank) + source.shape.lens
    others = (i for i in range(rank) if i != axis)
    if any(lens[i] != 1 or indices.shape.lens[i] != data.shape.lens[i] for i in others):
        return None
    return node.broadcast(node.reshape(source, [lens[axis]]), [indices.shape.lens[axis]])


def _row_positions(node: Node, data: Tensor, indices: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """The data with its indexed axes merged, and the row that each tuple of indices names."""
    depth, outer = batch + index(indices.shape.lens[-1]), indices.shape.lens[:-1]
    require(depth <= data.shape.rank, f"the indices name more axes than {data.shape} has")
    lens = data.shape.lens[:depth]
    require_equal(
        outer[:batch], lens[:batch], "the data and the indices differ in their batch axes"
    )
    coordinates = _own_coordinates(node, outer, batch) + [
        position(node, node.at(indices, -1, i), length) for i, length in enumerate(lens[batch:])
    ]
    rows = flat_index(node, coordinates, lens) if depth else node.constant(0)
    return node.regroup(data, 0, depth), node.broadcast(rows, outer)


@converter("Gather")
def gather(node: Node, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    length = data.shape.lens[data.shape.axis(axis)]
    _check_known(node, indices, -length, length)
    if indices.literal is None:
        return node.take(data, axis, indices)
    known = indices.literal.astype("int64")
    if not is_open(length):
        return node.take(data, axis, known % max(length, 1))
    if known.size == 1:
        return node.regroup(
            node.at(data, axis, known.item()), data.shape.axis(axis), 0, known.shape
        )
    return node.take(data, axis, known)


@converter("GatherElements")
def gather_elements(node: Node, data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if slices := _whole_slices(node, data, indices, axis):
        return gather(node, data, slices, axis=axis)
    flat = node.regroup(data, 0, data.shape.rank)
    return node.take(flat, 0, _element_positions(node, data, indices, axis))


@converter("GatherND")
def gather_nd(node: Node, data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    table, rows = _row_positions(node, data, indices, batch_dims)
    return node.take(table, 0, rows)


def scatter_rows(
    node: Node, table: Tensor, rows: Tensor, updates: Tensor, reduction: str = "none"
) -> Tensor:
    """Scatters along axis 0, by indices of any rank."""
    one_of("reduction", reduction, "none", "add", "mul", "min", "max", "mean")
    if table.shape.dtype is DType.BOOL:
        reduction = {"add": "max", "mul": "min"}.get(reduction, reduction)
    count = rows.shape.elements
    updates = node.reshape(updates, [count, *table.shape.lens[1:]])
    rows = node.reshape(rows, [count])
    if reduction != "mean":
        return node("scatter", table, rows, updates, reduction=reduction)
    dtype = table.shape.dtype
    wide = node.widen(table).shape.dtype if dtype.is_float else DType.I64
    totals = scatter_rows(node, node.convert(table, wide), rows, node.convert(updates, wide), "add")
    ones = (node.full([length], 1, wide) for length in (table.shape.lens[0], count))
    counts = node.along(
        scatter_rows(node, next(ones), rows, next(ones), "add"), 0, table.shape.rank
    )
    if dtype.is_integer:  # The quotient rounds down.
        totals = node.sub(totals, node.elementwise("mod", totals, counts))
    return node.convert(node.div(totals, counts), dtype)


@converter("ScatterElements", "Scatter")
def scatter_elements(
    node: Node,
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    require_equal(
        updates.shape.lens, indices.shape.lens, "the updates and the indices differ in shape"
    )
    if data.shape.axis(axis) == 0 and (rows := _whole_slices(node, data, indices, 0)):
        return scatter_rows(
            node, data, position(node, rows, data.shape.lens[0]), updates, reduction
        )
    flat, positions = (
        node.regroup(data, 0, data.shape.rank),
        _element_positions(node, data, indices, axis),
    )
    return node.reshape(scatter_rows(node, flat, positions, updates, reduction), data.shape.lens)


@converter("ScatterND")
def scatter_nd(
    node: Node, data: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    table, rows = _row_positions(node, data, indices, 0)
    return node.reshape(scatter_rows(node, table, rows, updates, reduction), data.shape.lens)


@converter("TensorScatter")
def tensor_scatter(
    node: Node,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    one_of("mode", mode, "linear", "circular")
    axis = cache.shape.axis(axis)
    spare = cache.shape.lens[axis] - update.shape.lens[axis]
    require(axis > 0, "the axis cannot be the batch axis")
    require(spare >= 0, "the update is longer than the cache")
    if starts and mode == "linear":
        starts = position(node, starts, spare + 1, from_end=False)
    outer, (room, count) = cache.shape.lens[:axis], (x.shape.lens[axis] for x in (cache, update))
    update = node.conform(update, [*outer, count, *cache.shape.lens[axis + 1 :]])
    dtype = index_type(math.prod(outer) * room)
    places = node.iota(count, 0, dtype)
    if starts:
        starts = node.elementwise("mod", starts, room) if mode == "circular" else starts
        places = node.add(places, node.along(node.convert(starts, dtype), 0, axis + 1))
    if mode == "circular":
        places = node.elementwise("mod", places, room)
    sequences = node.reshape(node.iota(math.prod(outer), 0, dtype), [*outer, 1])
    rows = node.add(node.mul(sequences, room), places)
    table = node.regroup(cache, 0, axis + 1)
    return node.reshape(scatter_rows(node, table, rows, update), cache.shape.lens)


@converter("OneHot")
def one_hot(
    node: Node, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1
) -> Tensor:
    (count,) = sizes(node, depth, "depth")
    indices = node.unsqueeze(node.convert(indices, DType.I64), axis)
    if node.opset >= 11:
        indices = node.where(node.less(indices, 0), node.add(indices, count), indices)
    classes = node.iota(count, indices.shape.rank - 1 - indices.shape.axis(axis))
    return node.where(node.equal(indices, classes), node.at(values, 0, 1), node.at(values, 0, 0))


@converter("ReverseSequence")
def reverse_sequence(
    node: Node, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    require({batch_axis, time_axis} == {0, 1}, "the batch and time axes must be 0 and 1")
    steps = node.iota(x.shape.lens[time_axis], 1 - time_axis)
    lengths = position(node, lengths, x.shape.lens[time_axis] + 1, from_end=False)
    lengths = node.along(node.convert(lengths, DType.I64), batch_axis, 2)
    sources = node.where(node.less(steps, lengths), node.sub(node.sub(lengths, 1), steps), steps)
    batches = node.iota(x.shape.lens[batch_axis], 1 - batch_axis)
    rows = flat_index(
        node, [batches, sources] if time_axis else [sources, batches], x.shape.lens[:2]
    )
    return node.take(node.regroup(x, 0, 2), 0, rows)
