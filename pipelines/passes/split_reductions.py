"""Spreading a reduction of a few very long rows over the whole device."""

from __future__ import annotations

from dataclasses import replace

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import MAX_RANK
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

# A kernel works on a row with one workgroup, so a few very long rows leave a device idle.
_FEW_ROWS = 16
_LONG_ROW = 1 << 18
_MOST_PARTS = 512


def has_enough_rows(reduction: Instruction) -> bool:
    rows = reduction.shape.elements
    return rows >= _FEW_ROWS or reduction.inputs[0].shape.elements <= rows * _LONG_ROW


def _parts(length: int) -> int:
    return next(parts for parts in range(_MOST_PARTS, 0, -1) if length % parts == 0)


@rule(Reduce)
def reduce_in_two_stages(root: Instruction, build: Builder) -> Replacement:
    """reduce(x) -> reduce(reduce(x cut into equal parts))"""
    op, (x,) = root.op, root.inputs
    assert isinstance(op, Reduce)
    truncates = op.kind == "mean" and x.shape.dtype.is_integer
    if has_enough_rows(root) or truncates or x.shape.rank == MAX_RANK:
        return None
    lens, axes = x.shape.lens, sorted(x.shape.axes(op.axes))
    # Cutting an early axis keeps each part contiguous.
    axis = next((axis for axis in axes if _parts(lens[axis]) >= _FEW_ROWS), None)
    if axis is None:
        return None
    cut = build.reshape(build.widen(x), (*lens[:axis], _parts(lens[axis]), -1, *lens[axis + 1 :]))
    partial = build(replace(op, axes=tuple(a + (a >= axis) for a in axes)), cut)
    rows = list(root.shape.lens)
    rows[axis] = _parts(lens[axis])
    total = build(replace(op, axes=(axis,)), build.reshape(partial, rows))
    return build.convert(total, x.shape.dtype)


def split_reductions() -> Rewrite:
    return Rewrite("split_reductions", (reduce_in_two_stages,), revisit=False)
