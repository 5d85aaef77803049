"""Shortening chains of views, and moving broadcasts as late as they can go.

These rules rely on `EMPTY_RULES` going first: no result that they see is empty at every size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dotfuse.dialects.builder import Builder, broadcast_lens
from dotfuse.dialects.dims import count_of, is_open, maximum, minimum, stepping, surely
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.movement import Concat, Gather, Iota, Pad
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose
from dotfuse.pipelines.passes.matching import (
    compact,
    is_broadcast,
    reshape_groups,
    unbroadcast,
    varying_lens,
)
from dotfuse.pipelines.passes.rewrite import Replacement, rule


def _last_of(kept: range) -> int:
    return kept.start + (count_of(kept) - 1) * kept.step


def _bounds(kept: range, length: int) -> tuple[int, int, int]:
    """A slice's start, end and step. Each has one sign at every size, even if nothing is kept."""
    start, last = maximum(kept.start, 0), _last_of(kept)
    if count_of(kept) == 1:
        return start, start + 1, 1
    if kept.step > 0:
        return start, maximum(last + 1, 0), kept.step
    return start, last - 1 if surely(last > 0) else minimum(last - 1 - length, -1), kept.step


def take_ranges(build: Builder, x: Instruction, ranges: Sequence[range]) -> Instruction | None:
    """The slice that keeps these indices of each axis, unless it would respell an open length."""
    lens = x.shape.lens
    cut = [axis for axis, kept in enumerate(ranges) if kept != stepping(0, lens[axis])]
    if not cut:
        return x
    starts, ends, steps = zip(*(_bounds(ranges[axis], lens[axis]) for axis in cut), strict=True)
    op = Slice(tuple(cut), starts, ends, () if set(steps) == {1} else steps)
    return build(op, x) if op.infer(x.shape).lens == tuple(map(count_of, ranges)) else None


def _lies_within(kept: range, start: int, stop: int) -> bool:
    low, high = (kept.start, _last_of(kept))[:: 1 if kept.step > 0 else -1]
    return surely(start <= low) and surely(high < stop)


@rule(Reshape, MultiBroadcast, Pad, Concat)
def drop_no_op(root: Instruction, build: Builder) -> Replacement:
    """An operator that changes nothing -> its input"""
    return root.inputs[0] if root.shape.lens == root.inputs[0].shape.lens else None


@rule(Reshape)
def merge_reshapes(root: Instruction, build: Builder) -> Replacement:
    """reshape(reshape(x)) -> reshape(x), with every length spelled out"""
    match root:
        case Instruction(_, [Instruction(Reshape(), [x])]):
            return build.reshape(x, root.shape.lens)
        case Instruction(Reshape(dims), [x]) if dims != root.shape.lens:
            return build.reshape(x, root.shape.lens)
    return None


@rule(Transpose)
def merge_transposes(root: Instruction, build: Builder) -> Replacement:
    """transpose(transpose(x)) -> transpose(x)"""
    match root:
        case Instruction(Transpose(outer), [Instruction(Transpose(inner), [x])]):
            return build.transpose(x, [inner[axis] for axis in outer])
    return None


@rule(Transpose)
def transpose_as_reshape(root: Instruction, build: Builder) -> Replacement:
    """A transpose that moves only axes of length 1 -> reshape"""
    assert isinstance(root.op, Transpose)
    (x,) = root.inputs
    moved = [axis for axis in root.op.permutation if x.shape.lens[axis] != 1]
    return build.reshape(x, root.shape.lens) if moved == sorted(moved) else None


@rule(Transpose)
def transpose_across_unit_axes(root: Instruction, build: Builder) -> Replacement:
    """transpose(reshape(transpose(x))) -> reshape(transpose(x)), if only 1s were reshaped"""
    match root:
        case Instruction(
            Transpose(outer),
            [Instruction(Reshape(), [Instruction(Transpose(inner), [x]) as a]) as b],
        ):
            before, after = ([i for i, n in enumerate(v.shape.lens) if n != 1] for v in (a, b))
            if [a.shape.lens[i] for i in before] == [b.shape.lens[i] for i in after]:
                source = {j: inner[i] for i, j in zip(before, after, strict=True)}
                order = [source[axis] for axis in outer if axis in source]
                units = [axis for axis in range(x.shape.rank) if axis not in order]
                return build.reshape(build.transpose(x, units + order), root.shape.lens)
    return None


@rule(Slice)
def merge_slices(root: Instruction, build: Builder) -> Replacement:
    """slice(slice(x)) -> slice(x), and a slice of everything -> x"""
    assert isinstance(root.op, Slice)
    (x,) = root.inputs
    ranges = root.op.ranges(x.shape)
    if ranges == [stepping(0, length) for length in x.shape.lens]:
        return x
    if not isinstance(x.op, Slice):
        return None
    composed = [
        stepping(inner.start + outer.start * inner.step, count_of(outer), inner.step * outer.step)
        for inner, outer in zip(x.op.ranges(x.inputs[0].shape), ranges, strict=True)
    ]
    return take_ranges(build, x.inputs[0], composed)


@rule(Slice)
def slice_of_concat(root: Instruction, build: Builder) -> Replacement:
    """slice(concat(a, b)) -> slice(a), if it reads only a"""
    match root:
        case Instruction(Slice() as op, [Instruction(Concat(axis), parts) as whole]):
            ranges, start = op.ranges(whole.shape), 0
            kept = ranges[axis]
            for part in parts:
                stop = start + part.shape.lens[axis]
                if _lies_within(kept, start, stop):
                    ranges[axis] = stepping(kept.start - start, count_of(kept), kept.step)
                    return take_ranges(build, part, ranges)
                start = stop
    return None


@rule(MultiBroadcast)
def merge_broadcasts(root: Instruction, build: Builder) -> Replacement:
    """broadcast(broadcast(x)) -> broadcast(x), also across a reshape that adds leading 1s"""
    (x,) = root.inputs
    if is_broadcast(x):
        return build.broadcast(x.inputs[0], root.shape.lens)
    if not is_broadcast(root):
        return None
    if isinstance(x.op, Reshape):
        lens, rank = x.inputs[0].shape.lens, root.shape.rank
        if len(lens) <= rank and (1,) * (rank - len(lens)) + lens == varying_lens(root):
            return build.broadcast(x.inputs[0], root.shape.lens)
    if x.shape.rank and x.shape.elements == root.shape.elements:
        return build.reshape(x, root.shape.lens)
    return None


@rule(Transpose, Slice, Reshape)
def view_before_broadcast(root: Instruction, build: Builder) -> Replacement:
    """view(broadcast(x)) -> broadcast(view(x))"""
    (wide,) = root.inputs
    if not is_broadcast(wide):
        return None
    small = unbroadcast(wide)
    if small.shape.elements == 1:
        return build.broadcast(build.reshape(small, ()), root.shape.lens)
    lens = varying_lens(wide)
    if isinstance(root.op, Transpose):
        small = build(root.op, compact(build, wide))
    elif isinstance(root.op, Slice):
        ranges = zip(root.op.ranges(wide.shape), lens, strict=True)
        kept = [range(1) if n == 1 else indices for indices, n in ranges]
        if (taken := take_ranges(build, compact(build, wide), kept)) is None:
            return None
        small = taken
    elif (reshaped := reshaped_varying_lens(wide, root.shape.lens)) is not None:
        small = build.reshape(small, reshaped)
    else:
        return None
    return build.broadcast(small, root.shape.lens)


def reshaped_varying_lens(value: Instruction, lens: Sequence[int]) -> list[int] | None:
    """The `varying_lens` after a reshape, unless it merges a broadcast axis with another kind."""
    before, varying = value.shape.lens, varying_lens(value)
    result: list[int] = []
    for taken, given in reshape_groups(before, lens):
        varies = {varying[axis] != 1 for axis in taken if before[axis] != 1}
        if len(varies) > 1:
            return None
        result += [lens[axis] if True in varies else 1 for axis in given]
    return result


@rule(Elementwise)
def compute_before_broadcast(root: Instruction, build: Builder) -> Replacement:
    """f(broadcast(x), broadcast(y)) -> broadcast(f(x, y))"""
    if not all(map(is_broadcast, root.inputs)):
        return None
    small = [unbroadcast(x) for x in root.inputs]
    lens = broadcast_lens(*(x.shape.lens for x in small))
    if lens == root.shape.lens or (lens and math.prod(lens) == root.shape.elements):
        return None
    computed = build(root.op, *(build.broadcast(x, lens) for x in small))
    return build.broadcast(computed, root.shape.lens)


@rule(Gather)
def gather_before_broadcast(root: Instruction, build: Builder) -> Replacement:
    """gather(x, broadcast(i)) -> broadcast(gather(x, i))"""
    assert isinstance(root.op, Gather)
    data, indices = root.inputs
    if unbroadcast(indices).shape.elements == indices.shape.elements:
        return None
    if not surely(data.shape.lens[root.op.axis] > 0):
        return None  # It may be empty where the broadcast is too.
    return build.broadcast(build(root.op, data, compact(build, indices)), root.shape.lens)


def _evenly_spaced(indices: Instruction, length: int) -> range | None:
    """The places along an axis that these indices name, if they are known to make a range."""
    if isinstance((source := _unreshaped(indices)).op, Iota):
        return stepping(source.op.start, source.op.length)
    if indices.literal is None or not surely(indices.shape.elements <= length):
        return None
    flat, base = indices.literal.reshape(-1).astype(np.int64), 0
    if not is_open(length):
        flat = np.where(flat < 0, flat + length, flat)
    elif flat.max() < 0:
        base = length
    step = int(flat[1] - flat[0]) if flat.size > 1 else 1
    if not step or (np.diff(flat) != step).any():
        return None
    return stepping(base + int(flat[0]), flat.size, step)


def _unreshaped(value: Instruction) -> Instruction:
    return value.inputs[0] if isinstance(value.op, Reshape) else value


@rule(Gather)
def gather_as_slice(root: Instruction, build: Builder) -> Replacement:
    """gather(x, evenly spaced indices) -> reshape(slice(x))"""
    assert isinstance(root.op, Gather)
    data, indices = root.inputs
    length = data.shape.lens[root.op.axis]
    kept = _evenly_spaced(indices, length)
    if kept is None or not _lies_within(kept, 0, length):
        return None
    ranges = [stepping(0, n) for n in data.shape.lens]
    ranges[root.op.axis] = kept
    taken = take_ranges(build, data, ranges)
    return None if taken is None else build.reshape(taken, root.shape.lens)


VIEW_RULES = (
    drop_no_op,
    merge_reshapes,
    merge_transposes,
    transpose_as_reshape,
    transpose_across_unit_axes,
    merge_slices,
    slice_of_concat,
    merge_broadcasts,
    view_before_broadcast,
    compute_before_broadcast,
    gather_before_broadcast,
    gather_as_slice,
)
