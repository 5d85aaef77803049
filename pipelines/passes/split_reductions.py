"""Spreading a reduction of a few very long rows over the whole device."""

from __future__ import annotations

import math
from dataclasses import replace

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import ceil_div, divides, highest, is_open, typical
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import MAX_RANK
from dotfuse.dialects.ops import numerics
from dotfuse.dialects.ops.movement import Iota, Pad
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

# A kernel works on a row with one workgroup, so a few very long rows leave a device idle.
_FEW_ROWS = 16
_LONG_ROW = 1 << 18
_MOST_PARTS = 512


def has_enough_rows(reduction: Instruction) -> bool:
    """A second stage costs little at a small size, so rows that are always few count as longest."""
    rows, elements = reduction.shape.elements, reduction.inputs[0].shape.elements
    size = highest if highest(rows) < _FEW_ROWS else typical
    return size(rows) >= _FEW_ROWS or size(elements) <= size(rows) * _LONG_ROW


def _merged(lens: tuple[int, ...], axes: list[int]) -> tuple[tuple[int, ...], list[int]]:
    """With neighbouring reduced axes gathered in the first, which then has more factors."""
    merged, kept = list(lens), [axis for axis in axes if axis - 1 not in axes]
    for axis in reversed(axes):
        if axis not in kept:
            merged[axis - 1 : axis + 1] = merged[axis - 1] * merged[axis], 1
    return tuple(merged), kept


def _cut(lens: tuple[int, ...], axes: list[int]) -> tuple[int, int] | None:
    """The axis to cut, and into how many parts. An early one keeps each part contiguous.

    If nothing large divides any of them, an open one will be padded to fit.
    """
    for axis in axes:
        parts = next(n for n in range(_MOST_PARTS, 0, -1) if divides(n, lens[axis]))
        if parts >= _FEW_ROWS:
            return axis, parts
    axis = max(axes, key=lambda axis: typical(lens[axis]))
    parts = _MOST_PARTS if len(axes) == 1 else min(typical(lens[axis]), _MOST_PARTS)
    return (axis, parts) if is_open(lens[axis]) and parts >= _FEW_ROWS else None


def _padded(build: Builder, x: Instruction, axis: int, length: int, kind: str) -> Instruction:
    """With the reduction's identity after the end of an axis, up to the length."""
    pads = [0] * (2 * x.shape.rank)
    pads[x.shape.rank + axis] = length - x.shape.lens[axis]
    return build(Pad(tuple(pads), numerics.identity_of(kind, x.shape.dtype)), x)


@rule(Reduce)
def reduce_in_two_stages(root: Instruction, build: Builder) -> Replacement:
    """reduce(x) -> reduce(reduce(x cut into equal parts))"""
    op, (x,) = root.op, root.inputs
    assert isinstance(op, Reduce)
    truncates = op.kind == "mean" and x.shape.dtype.is_integer
    if has_enough_rows(root) or not op.axes or truncates or x.shape.rank == MAX_RANK:
        return None
    lens, axes = x.shape.lens, sorted(x.shape.axes(op.axes))
    if is_open(*(lens[axis] for axis in axes)):
        lens, axes = _merged(lens, axes)
    if (chosen := _cut(lens, axes)) is None:
        return None
    (axis, parts), wide = chosen, build.reshape(build.widen(x), lens)
    each = ceil_div(lens[axis], parts)
    if parts * each != lens[axis]:
        op = Reduce("reduce_sum") if op.kind == "mean" else op
        wide = _padded(build, wide, axis, parts * each, op.kind)
    cut = build.reshape(wide, (*lens[:axis], parts, each, *lens[axis + 1 :]))
    partial = build(replace(op, axes=tuple(a + (a >= axis) for a in axes)), cut)
    rows = list(root.shape.lens)
    rows[axis] = parts
    total = build(replace(op, axes=(axis,)), build.reshape(partial, rows))
    if op.name != root.name:
        count = build(Iota(1, math.prod(lens[axis] for axis in axes)))
        total = build.elementwise("div", total, build.convert(count, total.shape.dtype))
    return build.convert(total, x.shape.dtype)


def split_reductions() -> Rewrite:
    return Rewrite("split_reductions", (reduce_in_two_stages,), revisit=False)
