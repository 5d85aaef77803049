"""What fusion needs to know of one instruction."""

from __future__ import annotations

from dotfuse.dialects.ir.builtins import Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import (
    Convert,
    Elementwise,
)
from dotfuse.dialects.ops.linear import Dot
from dotfuse.dialects.ops.movement import Iota
from dotfuse.dialects.ops.nested import Pointwise
from dotfuse.pipelines.passes.matching import is_constant, source_of, strides_through

_MOST_GENERATING = 32


def is_pointwise(instruction: Instruction) -> bool:
    return isinstance(instruction.op, Elementwise | Pointwise) and not instruction.shape.is_tuple


def is_scalar_literal(instruction: Instruction) -> bool:
    return instruction.literal is not None and not instruction.shape.rank


def is_free(instruction: Instruction) -> bool:
    """Whether each group that reads this takes a copy of it, at no cost."""
    op = instruction.op
    return op.has(Trait.VIEW) or isinstance(op, Iota) or is_scalar_literal(instruction)


def steps_of(instruction: Instruction) -> list[Instruction]:
    """The computing instructions of a `pointwise`; any other instruction is its own one step."""
    if not isinstance(instruction.op, Pointwise):
        return [instruction]
    return [
        step for step in instruction.modules[0] if step.inputs and not isinstance(step.op, Return)
    ]


def is_load(instruction: Instruction) -> bool:
    """Whether this only decodes a stored tensor, so that each reader should repeat it.

    That is a widening of a narrow number, or any conversion of a parameter.
    """
    steps = steps_of(instruction)
    if len(steps) != 1 or not steps[0].op.has(Trait.DECODES):
        return False
    stored, *others = instruction.inputs
    if isinstance(steps[0].op, Convert) and isinstance(source_of(stored).op, Parameter):
        return True
    widens = stored.shape.dtype.size < instruction.shape.dtype.size
    return widens and all(map(is_constant, others))


def generator_of(value: Instruction) -> set[Instruction]:
    """All that computes a value, if that is an `iota` or cheap arithmetic on some; else nothing.

    Such a value, like a causal mask, costs less to compute in each reader than to store.
    """
    found, pending, steps = set(), [value], 0
    while pending:
        x = pending.pop()
        if x.literal is not None and x.shape.rank:
            continue
        steps += len(steps_of(x))
        cheap = is_pointwise(x) and not any(y.op.has(Trait.TRANSCENDENTAL) for y in steps_of(x))
        if steps > _MOST_GENERATING or not (cheap or is_free(x)):
            return set()
        found.add(x)
        pending += x.inputs
    return found if any(isinstance(x.op, Iota) for x in found) else set()


def is_store(instruction: Instruction) -> bool:
    """Whether this only narrows a computed value with other users, as its producer should do."""
    steps = steps_of(instruction)
    if len(steps) != 1 or not steps[0].op.has(Trait.ENCODES):
        return False
    wide = instruction.inputs[0]
    narrows = instruction.shape.dtype.size < wide.shape.dtype.size
    return narrows and wide.user_count > 1 and bool(source_of(wide).inputs)


def rejection(pointwise: Instruction) -> str | None:
    """Why a pointwise instruction may not join a root, if it may not."""
    for step in steps_of(pointwise):
        dtype = step.shape.dtype
        if not isinstance(step.op, Elementwise):
            return f"{step.name} is not an elementwise primitive"
        if any(value.shape.dtype is DType.F64 for value in (step, *step.inputs)):
            return f"{step.name} does not fuse on {DType.F64}"
        if step.op.has(Trait.TRANSCENDENTAL) and not dtype.is_float:
            return f"{step.name} does not fuse on {dtype}"
    return None


def loads_directly(root: Instruction, chain: list[Instruction]) -> bool:
    """Whether a root can read an operand through a `view_chain` in long contiguous runs."""
    strides, lens = strides_through(chain), chain[0].shape.lens
    if strides is None:
        return False
    # A matrix may lie either way round. Images and attention need their last axis packed.
    inner = (-1, -2) if isinstance(root.op, Dot) else (-1,)
    long = [axis for axis in inner if lens[axis] != 1]
    return not long or any(strides[axis] in (0, 1) for axis in long)
