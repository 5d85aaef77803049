"""Shortening chains of views, and moving broadcasts as late as they can go.

These rules rely on `EMPTY_RULES` going first: no result that they see is empty.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import count_of, is_open, maximum, stepping
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.movement import Concat, Gather, Pad
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose
from dotfuse.pipelines.passes.matching import (
    compact,
    reshape_groups,
    unbroadcast,
    varying_lens,
)
from dotfuse.pipelines.passes.rewrite import Replacement, rule


def _end_of(kept: range, step: int, length: int) -> int:
    """What a slice calls the place just past the last index."""
    last = kept.start + (count_of(kept) - 1) * step
    return (
        maximum(last + 1, 0)
        if step > 0
        else last - 1 - length
        if is_open(last) or not last
        else last - 1
    )


def take_ranges(build: Builder, x: Instruction, ranges: Sequence[range]) -> Instruction:
    """The slice that keeps these indices of each axis."""
    lens = x.shape.lens
    cut = {axis: kept for axis, kept in enumerate(ranges) if kept != stepping(0, lens[axis])}
    if not cut:
        return x
    steps = [1 if count_of(kept) == 1 else kept.step for kept in cut.values()]
    starts = [kept.start for kept in cut.values()]
    ends = [
        _end_of(kept, step, lens[axis])
        for (axis, kept), step in zip(cut.items(), steps, strict=True)
    ]
    steps = [] if set(steps) == {1} else steps
    return build("slice", x, axes=list(cut), starts=starts, ends=ends, steps=steps)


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
                span = range(start, start + part.shape.lens[axis])
                if kept[0] in span and kept[-1] in span:
                    ranges[axis] = range(kept.start - start, kept.stop - start, kept.step)
                    return take_ranges(build, part, ranges)
                start = span.stop
    return None


@rule(MultiBroadcast)
def merge_broadcasts(root: Instruction, build: Builder) -> Replacement:
    """broadcast(broadcast(x)) -> broadcast(x), also across a reshape that adds leading 1s"""
    (x,) = root.inputs
    if isinstance(x.op, MultiBroadcast):
        return build.broadcast(x.inputs[0], root.shape.lens)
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
    if not isinstance(wide.op, MultiBroadcast):
        return None
    small = unbroadcast(wide)
    if small.shape.elements == 1:
        return build.broadcast(build.reshape(small, ()), root.shape.lens)
    lens = varying_lens(wide)
    if isinstance(root.op, Transpose):
        small = build(root.op, compact(build, wide))
    elif isinstance(root.op, Slice):
        ranges = zip(root.op.ranges(wide.shape), lens, strict=True)
        small = take_ranges(
            build, compact(build, wide), [r if n > 1 else range(1) for r, n in ranges]
        )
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
        varies = {varying[axis] > 1 for axis in taken if before[axis] > 1}
        if len(varies) > 1:
            return None
        result += [lens[axis] if True in varies else 1 for axis in given]
    return result


@rule(Elementwise)
def compute_before_broadcast(root: Instruction, build: Builder) -> Replacement:
    """f(broadcast(x), broadcast(y)) -> broadcast(f(x, y))"""
    if not all(isinstance(x.op, MultiBroadcast) for x in root.inputs):
        return None
    small = [unbroadcast(x) for x in root.inputs]
    lens = np.broadcast_shapes(*(x.shape.lens for x in small))
    if lens == root.shape.lens or (lens and np.prod(lens) == root.shape.elements):
        return None
    computed = build(root.op, *(build.broadcast(x, lens) for x in small))
    return build.broadcast(computed, root.shape.lens)


@rule(Gather)
def gather_before_broadcast(root: Instruction, build: Builder) -> Replacement:
    """gather(x, broadcast(i)) -> broadcast(gather(x, i))"""
    data, indices = root.inputs
    if unbroadcast(indices).shape.elements == indices.shape.elements:
        return None
    return build.broadcast(build(root.op, data, compact(build, indices)), root.shape.lens)


@rule(Gather)
def gather_as_slice(root: Instruction, build: Builder) -> Replacement:
    """gather(x, evenly spaced constants) -> reshape(slice(x))"""
    assert isinstance(root.op, Gather)
    data, indices = root.inputs
    length = data.shape.lens[root.op.axis]
    if indices.literal is None or indices.shape.elements > length:
        return None
    flat = indices.literal.reshape(-1).astype(np.int64)
    flat = np.where(flat < 0, flat + length, flat)
    step = int(flat[1] - flat[0]) if flat.size > 1 else 1
    if not step or flat.min() < 0 or flat.max() >= length or (np.diff(flat) != step).any():
        return None
    ranges = [range(n) for n in data.shape.lens]
    ranges[root.op.axis] = range(int(flat[0]), int(flat[-1]) + step, step)
    return build.reshape(take_ranges(build, data, ranges), root.shape.lens)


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
