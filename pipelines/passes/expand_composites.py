"""Reducing a program to primitives on tensors. Only `attention` and caches stay whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.composite import Composite
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.caches import CachePositions, ExtendCache
from dotfuse.dialects.ops.nested import MlirOp, Pointwise
from dotfuse.dialects.ops.networks import Attention
from dotfuse.pipelines.passes.cleanup import ensure_return
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

ATTENTION_TYPES = (DType.F16, DType.BF16, DType.F32)


def inline_pointwise(
    build: Builder, scalars: Module, inputs: Sequence[Instruction]
) -> list[Instruction]:
    """Applies the instructions of a pointwise module to whole tensors."""
    values = dict(zip(scalars.bound_parameters, inputs, strict=True))
    for old in scalars:
        if isinstance(old.op, Literal):
            values[old] = build.broadcast(build(old.op), inputs[0].shape.lens)
        elif not isinstance(old.op, Parameter | Return):
            values[old] = build(old.op, *(values[x] for x in old.inputs), modules=old.modules)
            values[old].origin = old.origin or build.origin
    return [values[result] for result in scalars.results]


@rule(Composite)
def expand_composite(root: Instruction, build: Builder) -> Replacement:
    """composite(x) -> its definition"""
    assert isinstance(root.op, Composite)
    if isinstance(root.op, ExtendCache | CachePositions):
        return None
    if isinstance(root.op, Attention):
        if root.op.spans:  # They are derived again once the mask has its final form.
            return build(replace(root.op, spans=False), *root.op.without_spans(root.inputs))
        numbers = root.inputs if root.op.fill is None else root.inputs[:-1]
        shapes = [value.shape for value in numbers]
        if all(shape.dtype in ATTENTION_TYPES and shape.elements != 0 for shape in shapes):
            return None
    return root.op.expand(build, *root.inputs)


@rule(Pointwise, MlirOp)
def undo_fusion(root: Instruction, build: Builder) -> Replacement:
    """A group that is already fused -> its instructions"""
    if isinstance(root.op, Pointwise):
        return inline_pointwise(build, root.modules[0], root.inputs)
    ensure_return(root.modules[0])
    return build.inline(root.modules[0], root.inputs)


def expand_composites() -> Rewrite:
    return Rewrite("expand_composites", (expand_composite, undo_fusion))
