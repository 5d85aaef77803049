"""Shortening a concat of many parts that are alike, such as the scaled columns of a table.

A kernel has code for each part, so such a concat would take far longer to compile than it needs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import count_of, is_open, stepping
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.structure import operator_key
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.movement import Concat
from dotfuse.dialects.ops.views import Slice
from dotfuse.pipelines.passes.matching import compact, is_constant, origins, varying_lens
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule
from dotfuse.pipelines.passes.simplify import SIMPLIFYING_RULES
from dotfuse.pipelines.passes.simplify_views import take_ranges

_SHORTEST_RUN = 16
"""Fewer parts fit one kernel as they are."""
_WIDEST_GATHERED = 16
"""A wider part is copied faster in vectors than through a table of indices."""


def _merge_runs(
    concat: Instruction,
    build: Builder,
    likeness: Callable[[Instruction, int], Hashable | None],
    merge: Callable[[Builder, Sequence[Instruction], int], Instruction],
) -> Replacement:
    """Makes one part of each long run of parts that have the same likeness, other than None."""
    assert isinstance(concat.op, Concat)
    axis, parts = concat.shape.axis(concat.op.axis), []
    for key, alike in itertools.groupby(concat.inputs, lambda part: likeness(part, axis)):
        run = list(alike)
        parts += run if key is None or len(run) < _SHORTEST_RUN else [merge(build, run, axis)]
    return build(concat.op, *parts) if len(parts) < len(concat.inputs) else None


def _arithmetic(part: Instruction, axis: int) -> Hashable | None:
    """The operator and the roles of its inputs, if only one varies and it is not much wider."""
    if not isinstance(part.op, Elementwise) or part.user_count > 1:
        return None
    varying = [x for x in part.inputs if not is_constant(x)]
    if len(varying) != 1 or varying[0].shape.dtype.size > 2 * part.shape.dtype.size:
        return None
    return operator_key(part.op), tuple((x.shape.dtype, x in varying) for x in part.inputs)


def _computed_once(build: Builder, parts: Sequence[Instruction], axis: int) -> Instruction:
    by_role = zip(*(part.inputs for part in parts), strict=True)
    computed = build.elementwise(parts[0].op, *(_joined(build, run, axis) for run in by_role))
    computed.origin = origins(parts)
    return computed


def _joined(build: Builder, values: Sequence[Instruction], axis: int) -> Instruction:
    """Their concat, with length 1 along any other axis where all of them are broadcasts."""
    lens = list(values[0].shape.lens)
    if is_constant(values[0]):
        by_axis = zip(lens, *map(varying_lens, values), strict=True)
        lens = [1 if set(varying) == {1} else n for n, *varying in by_axis]
    spread = (
        build.broadcast(compact(build, x), (*lens[:axis], x.shape.lens[axis], *lens[axis + 1 :]))
        for x in values
    )
    return build("concat", *spread, axis=axis)


@rule(Concat)
def compute_after_concat(root: Instruction, build: Builder) -> Replacement:
    """concat(f(x, a), f(y, b), ...) -> f(concat(x, y, ...), concat(a, b, ...)), for constants"""
    return _merge_runs(root, build, _arithmetic, _computed_once)


def _as_slice(part: Instruction) -> tuple[Instruction, list[range]]:
    if isinstance(part.op, Slice):
        return part.inputs[0], part.op.ranges(part.inputs[0].shape)
    return part, [stepping(0, n) for n in part.shape.lens]


def _table(part: Instruction, axis: int) -> Hashable | None:
    """The tensor that a thin part is cut from, and what it keeps of the other axes."""
    source, ranges = _as_slice(part)
    for other, (kept, n) in enumerate(zip(ranges, source.shape.lens, strict=True)):
        if is_open(n, kept.start, kept.stop) and (other == axis or kept != stepping(0, n)):
            return None
    return (source, *ranges) if count_of(ranges.pop(axis)) <= _WIDEST_GATHERED else None


def _gathered(build: Builder, parts: Sequence[Instruction], axis: int) -> Instruction:
    source, ranges = _as_slice(parts[0])
    ranges[axis] = range(source.shape.lens[axis])
    dtype = np.int32 if len(ranges[axis]) <= np.iinfo(np.int32).max else np.int64
    indices = np.array([i for part in parts for i in _as_slice(part)[1][axis]], dtype)
    table = take_ranges(build, source, ranges)
    assert table is not None
    return build("gather", table, build.literal(indices), axis=axis)


@rule(Concat)
def gather_slices(root: Instruction, build: Builder) -> Replacement:
    """concat(slice(x), slice(x), ...) -> gather(x)"""
    return _merge_runs(root, build, _table, _gathered)


def shorten_concats() -> Rewrite:
    return Rewrite("shorten_concats", (*SIMPLIFYING_RULES, gather_slices, compute_after_concat))
