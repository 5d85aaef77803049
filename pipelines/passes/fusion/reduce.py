"""Fusing reductions over the same rows with the operators around them."""

from __future__ import annotations

from dataclasses import dataclass

from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, Remark
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.movement import Gather, Pad
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast
from dotfuse.pipelines.passes.cleanup import ensure_return, remove_dead_code
from dotfuse.pipelines.passes.fusion.criteria import is_pointwise
from dotfuse.pipelines.passes.fusion.group import Group, Path, Sweep
from dotfuse.pipelines.passes.fusion.outline import ModuleNames, outline
from dotfuse.pipelines.passes.split_reductions import has_enough_rows


@dataclass(frozen=True)
class FuseReduce:
    """Makes one `mlir_op` of a softmax or a norm, however it is spelled."""

    name = "fuse_reduce"

    def apply(self, module: Module) -> None:
        ensure_return(module)
        remove_dead_code(module)
        sweep = Sweep()
        for instruction in module:
            for group in (sweep.visit(instruction), _sibling(sweep, instruction)):
                if group and _fits(group, instruction) and sweep.is_ready(group, instruction):
                    sweep.join(group, instruction)
                    break
            if isinstance(instruction.op, Reduce) and instruction not in sweep.owner:
                sweep.start(instruction, _adoptable(sweep, instruction))
        names = ModuleNames(module)
        for group in sweep.groups:
            group.choose_results()
            group.absorb(_allows)
            kinds = ", ".join(x.name for x in group.members if isinstance(x.op, Reduce))
            name = names.for_group("reduce")
            fused = outline(module, group, name, group.root.op)
            module.remarks.append(Remark(self.name, True, f"{kinds} into {name}", fused.origin))
        module.restore_order()


def _allows(value: Instruction, paths: set[Path]) -> bool:
    return is_pointwise(value) or isinstance(value.op, Gather | Pad)


def _rows(reduction: Instruction) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The lengths before and after."""
    return reduction.inputs[0].shape.lens, reduction.shape.lens


def _fits(group: Group, instruction: Instruction) -> bool:
    if not group.has_room(instruction):
        return False
    if instruction.op.has(Trait.REARRANGES):
        return True
    if any(x.op.has(Trait.REARRANGES) for x in instruction.inputs if x in group.members):
        return False
    if isinstance(instruction.op, Reduce):
        return _rows(instruction) == _rows(group.root)
    if isinstance(instruction.op, MultiBroadcast):
        spreads_back = _rows(group.root) == (
            instruction.shape.lens,
            instruction.inputs[0].shape.lens,
        )
        return spreads_back and has_enough_rows(group.root)
    return is_pointwise(instruction)


def _sibling(sweep: Sweep, instruction: Instruction) -> Group | None:
    """The latest group, if this reduces what it reads: the mean of x beside that of x * x."""
    if not sweep.groups or not isinstance(instruction.op, Reduce):
        return None
    (x,) = instruction.inputs
    read = [x, *x.inputs] if is_pointwise(x) else [x]
    return None if sweep.groups[-1].inputs.isdisjoint(read) else sweep.groups[-1]


def _adoptable(sweep: Sweep, reduction: Instruction) -> list[Instruction]:
    """The reduction's input, if nothing earlier needs it: the group can store it for others."""
    (x,) = reduction.inputs
    free = is_pointwise(x) and x not in sweep.owner and has_enough_rows(reduction)
    return [x] if free and not any(user.precedes(reduction) for user in x.users) else []
