"""Wrapping whatever no root or reduction took."""

from __future__ import annotations

from dataclasses import dataclass

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, parameter_name
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.movement import Concat
from dotfuse.dialects.ops.nested import MlirOp, Pointwise
from dotfuse.pipelines.passes.cleanup import ensure_return, erase_if_dead
from dotfuse.pipelines.passes.fusion.criteria import is_pointwise
from dotfuse.pipelines.passes.fusion.group import MAX_BINDINGS, Group, Path
from dotfuse.pipelines.passes.fusion.outline import ModuleNames, outline
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule


@rule(Concat)
def split_long_concat(root: Instruction, build: Builder) -> Replacement:
    """concat(many) -> concat(concat(some), concat(others)), each within the limit on inputs"""
    width = MAX_BINDINGS - 1
    if len(root.inputs) <= width:
        return None
    runs = [root.inputs[start : start + width] for start in range(0, len(root.inputs), width)]

    def joined(run: tuple[Instruction, ...]) -> Instruction:
        """Concats that grow one by one, as in a dense block, share their beginning."""
        alike = (x for x in run[-1].users if (x.op, x.inputs) == (root.op, run))
        return next((x for x in alike if x.precedes(root)), None) or build(root.op, *run)

    return build(root.op, *(joined(run) if len(run) > 1 else run[0] for run in runs))


@dataclass(frozen=True)
class WrapRemaining:
    """Elementwise operators, views, pads, concats and gathers group freely; others stand alone."""

    name = "wrap_remaining"

    def apply(self, module: Module) -> None:
        Rewrite(self.name, (split_long_concat,)).apply(module)
        names = ModuleNames(module)
        for instruction in reversed(module):
            if instruction.op.has(Trait.NEEDS_NO_KERNEL):
                continue
            if instruction.op.has(Trait.VIEW) or _allows(instruction, set()):
                outline(module, _ending_at(instruction), names.for_group("map"), Pointwise())
            else:
                _wrap_alone(module, instruction, names.for_group(instruction.name))


def _allows(value: Instruction, paths: set[Path]) -> bool:
    return is_pointwise(value) or value.op.has(Trait.MOVES)


def _ending_at(last: Instruction) -> Group:
    group = Group(last, results=[last])
    group.add(last)

    def may_store(value: Instruction) -> bool:
        others = (user for user in value.users if user not in group.members or user in group.copies)
        return all(last.precedes(user) for user in others)

    group.absorb(_allows, may_store)
    return group


def _wrap_alone(module: Module, instruction: Instruction, name: str) -> None:
    body = Module(name, bypass=True)
    shapes = enumerate(value.shape.standard() for value in instruction.inputs)
    inputs = [body.add_parameter(parameter_name("x", i), shape) for i, shape in shapes]
    body.add_instruction(
        instruction.op, *inputs, modules=instruction.modules, origin=instruction.origin
    )
    ensure_return(body)
    build = Builder(module, instruction, instruction.origin)
    fused = build(MlirOp(instruction.op), *instruction.inputs, modules=[body])
    # A tuple of one element is not a tuple once it is the result of an mlir_op.
    unwrapped = instruction.shape.is_tuple and not fused.shape.is_tuple
    replaced = instruction.users if unwrapped else [instruction]
    for old in replaced:
        module.redirect(old, fused)
    erase_if_dead(module, replaced)
