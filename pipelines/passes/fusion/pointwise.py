"""Gathering elementwise operators into `pointwise` instructions."""

from __future__ import annotations

from dataclasses import dataclass, field

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, parameter_name
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.nested import Pointwise
from dotfuse.pipelines.passes.cleanup import (
    erase_if_dead,
    explicit_return,
)
from dotfuse.pipelines.passes.fusion.criteria import is_load, is_store
from dotfuse.pipelines.passes.fusion.outline import ModuleNames
from dotfuse.pipelines.passes.matching import origins, scalar_of

# Small enough that any one `pointwise` fits in an `mlir_op` beside its root.
_MAX_INPUTS = 10
_MAX_STEPS = 64


@dataclass(eq=False)
class _Expression:
    """Elementwise instructions, last first, of which only the first listed is used elsewhere."""

    steps: list[Instruction] = field(default_factory=list)
    inputs: set[Instruction] = field(default_factory=set)

    def try_prepend(self, step: Instruction) -> bool:
        inputs = (self.inputs - {step}) | {x for x in step.inputs if scalar_of(x) is None}
        if not inputs or len(inputs) > _MAX_INPUTS or len(self.steps) >= _MAX_STEPS:
            return False
        self.steps.append(step)
        self.inputs = inputs
        return True


@dataclass(frozen=True)
class FusePointwise:
    """An operator joins its users if they are all in one `pointwise`; scalars move inside."""

    name = "fuse_pointwise"

    def apply(self, module: Module) -> None:
        with explicit_return(module):
            self._gather(module)

    def _gather(self, module: Module) -> None:
        owner: dict[Instruction, _Expression] = {}
        for instruction in reversed(module):
            if isinstance(instruction.op, Elementwise):
                for expression in (*_host(instruction, owner), _Expression()):
                    if expression.try_prepend(instruction):
                        owner[instruction] = expression
                        break
        names = ModuleNames(module)
        for expression in dict.fromkeys(reversed(owner.values())):
            _outline(module, expression.steps[::-1], names.numbered(f"{module.name}:pointwise"))


def _host(instruction: Instruction, owner: dict[Instruction, _Expression]) -> list[_Expression]:
    """The expression that holds every user, if one does.

    A narrow value that is widened again is a good one to store, so an expression starts there.
    """
    users = instruction.users
    hosts = {owner.get(user) for user in users}
    stored_narrow = instruction.shape.dtype is not DType.BOOL and any(map(is_load, users))
    ends = len(hosts) > 1 or stored_narrow or is_store(instruction)
    return [] if ends else [host for host in hosts if host]


def _outline(module: Module, steps: list[Instruction], name: str) -> None:
    body = Module(name, bypass=True)
    values: dict[Instruction, Instruction] = {}
    inputs: list[Instruction] = []
    for step in steps:
        build = Builder(body, origin=step.origin)
        for value in step.inputs:
            if value in values:
                continue
            if (scalar := scalar_of(value)) is not None:
                values[value] = build.literal(scalar)
            else:
                shape = value.shape.with_lens(())
                values[value] = body.add_parameter(parameter_name("x", len(inputs)), shape)
                inputs.append(value)
        values[step] = build(step.op, *(values[value] for value in step.inputs))
    last = steps[-1]
    body.add_return([values[last]])
    fused = Builder(module, last, origins(steps))(Pointwise(), *inputs, modules=[body])
    module.redirect(last, fused)
    erase_if_dead(module, [last])
