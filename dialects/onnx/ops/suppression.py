"""NonMaxSuppression, a block of boxes at a time.

Each trip of a loop takes the best undecided boxes of every class, finds those among them that are
sure to be kept, and drops all that these overlap. The first of a block is always kept.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from dotfuse.dialects.dims import highest, maximum, minimum, surely, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.onnx.node import Node, Tensor, index_type
from dotfuse.dialects.onnx.ops.indexing import flat_index, scatter_rows
from dotfuse.dialects.onnx.ops.selection import NOTE, coordinates, true_positions
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.submodules import Step, repeat

_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 512
_PAIRS_A_TRIP = 1 << 23
"""Comparing this many pairs of boxes takes much longer than the rest of a trip."""
_GUESSES = 5
"""An odd number. See `_sure_to_stay`."""


@converter("NonMaxSuppression", note=NOTE)
def non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    most, overlap, threshold = (
        node.reshape(x, ()) if x and x.shape.elements != 0 else None
        for x in (most, overlap, threshold)
    )
    batches, classes, count = scores.shape.lens
    limit = count
    if most is None or most in node.constants:
        limit = minimum(count, node.integer(most or 0, "count"))
    if most is None or surely(limit <= 0) or scores.shape.elements == 0:
        return node.full([0, 3], 0, DType.I64)
    boxes, scores = (node.convert(x, DType.F32) for x in (boxes, scores))
    boxes = node.conform(boxes, [batches, count, 4])
    edges = partial(_edges, boxes=boxes, is_centred=center_point_box)
    competes = node.less(threshold, scores) if threshold else node.equal(scores, scores)
    scores = node.elementwise("max", scores, DType.F32.limits[0])  # So -inf can mean "no box".
    block = _block_length(scores, limit)
    kept = _kept(node, edges, scores, competes, most, overlap or 0, block)
    best, picks = node.unpack(node("topk", node.where(kept, scores, -math.inf), k=limit, axis=2))
    positions = true_positions(
        node, node.both(node.less(-math.inf, best), node.less(node.iota(limit), most))
    )
    batch, kind, _ = coordinates(node, positions, [batches, classes, limit])
    return node.stack([batch, kind, node.take(node.regroup(picks, 0, 3), 0, positions)], 1)


def _edges(node: Node, boxes: Tensor, is_centred: int) -> Tensor:
    """[5, batch, box]: the two low edges, the two high ones, and the area."""
    first, second = node.split(node.move_axis(boxes, 2, 0), 0, 2)
    if is_centred:
        half = node.mul(second, 0.5)
        low, high = node.sub(first, half), node.add(first, half)
    else:
        low, high = node("min", first, second), node("max", first, second)
    sides = node("relu", node.sub(high, low))
    return node.concat([low, high, node.mul(*node.split(sides, 0, 2))], 0)


def _block_length(scores: Tensor, limit: int) -> int:
    affordable = _PAIRS_A_TRIP // max(typical(scores.shape.elements), 1)
    length = 1 << max(min(affordable, 2 * highest(limit)), _SMALLEST_BLOCK).bit_length() - 1
    return min(length, _LARGEST_BLOCK, highest(scores.shape.lens[2]))


def _kept(
    node: Node,
    edges_of: Callable[[Node], Tensor],
    scores: Tensor,
    competes: Tensor,
    most: Tensor,
    overlap: Tensor | float,
    block: int,
) -> Tensor:
    """Whether each box stays. Those after the best `most` of a class may be left out."""
    lens = batches, classes, count = scores.shape.lens
    dtype = index_type(scores.shape.elements)

    def goes_on(inner: Node, undecided: Tensor, kept: Tensor) -> Tensor:
        best = inner.reduce("max", inner.where(undecided, scores, -math.inf), [2])
        is_better = inner.convert(inner.both(kept, inner.less(best, scores)), DType.I32)
        better = inner.convert(inner.reduce("sum", is_better, [2]), most.shape.dtype)
        wanted = inner.both(inner.less(-math.inf, best), inner.less(better, most))
        return inner.reduce("any", wanted, range(3))

    def step(inner: Node, _: Tensor, state: list[Tensor]) -> Step:
        undecided, kept = state
        edges = edges_of(inner)  # Inside the loop, no quantization narrows the areas.
        keys = inner.where(undecided, scores, -math.inf)
        keys = inner.pad(keys, 2, 0, maximum(block - count, 0), -math.inf)
        best, picks = inner.unpack(inner("topk", keys, k=block, axis=2))
        picks = inner.elementwise("min", inner.convert(picks, dtype), count - 1)
        batch, kind = inner.iota(batches, 2, dtype), inner.iota(classes, 1, dtype)
        rows = flat_index(inner, [batch, picks], [batches, count])
        chosen = inner.take(inner.regroup(edges, 1, 2), 1, rows)
        stays = _sure_to_stay(inner, chosen, inner.less(-math.inf, best), overlap)
        places = flat_index(inner, [batch, kind, picks], lens)
        kept = scatter_rows(inner, inner.regroup(kept, 0, 3), places, stays, "max")
        kept = inner.reshape(kept, lens)
        pairs = _overlaps(inner, inner.unsqueeze(edges, 2), inner.where(stays, chosen, 0), overlap)
        decided = inner("logical_or", inner.reduce("any", pairs, [3], keep=False), kept)
        undecided = inner.both(undecided, inner("not", decided))
        return Step([undecided, kept], again=goes_on(inner, undecided, kept))

    state = [competes, node.full(lens, False, DType.BOOL)]
    return repeat(node, None, state, step, node.reduce("any", competes, range(3))).state[1]


def _sure_to_stay(node: Node, boxes: Tensor, is_real: Tensor, overlap: Tensor | float) -> Tensor:
    """Of a block in order, a box stays unless an earlier one that stays overlaps it.

    Applying that rule to a guess that holds too many gives one that holds too few, and the other
    way round. Each guess is closer, and the last holds none that should go.
    """
    block = is_real.shape.lens[2]
    is_earlier = node.less(node.iota(block, 0, DType.I32), node.iota(block, 1, DType.I32))
    hides, stays = node.both(_overlaps(node, boxes, boxes, overlap), is_earlier), is_real
    for _ in range(_GUESSES):
        hidden = node.reduce("any", node.both(hides, node.unsqueeze(stays, 2)), [3], keep=False)
        stays = node.both(is_real, node("not", hidden))
    return stays


def _overlaps(node: Node, some: Tensor, others: Tensor, limit: Tensor | float) -> Tensor:
    """[batch, class, one of some, one of others], given their edges as [5, batch, class, box]."""
    a = [node.unsqueeze(node.at(some, 0, row), 3) for row in range(5)]
    b = [node.unsqueeze(node.at(others, 0, row), 2) for row in range(5)]

    def in_order(pair: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Quicker than `min` and `max`, which look for NaN."""
        is_less = node.less(*pair)
        return node.where(is_less, *pair), node.where(is_less, pair[1], pair[0])

    height, width = (
        node.sub(in_order([a[axis + 2], b[axis + 2]])[0], in_order([a[axis], b[axis]])[1])
        for axis in (0, 1)
    )
    shared = node.mul(height, width)
    ratio = node.div(shared, node.sub(node.add(a[4], b[4]), shared))
    return node.both(node.less(0, height), node.less(0, width), node.less(limit, ratio))
