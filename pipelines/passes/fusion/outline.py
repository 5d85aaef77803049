"""Moving a group of instructions into a submodule."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, parameter_name
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.ops.nested import MlirOp, Pointwise
from dotfuse.pipelines.passes.cleanup import erase_if_dead
from dotfuse.pipelines.passes.expand_composites import inline_pointwise
from dotfuse.pipelines.passes.fusion.criteria import is_free
from dotfuse.pipelines.passes.fusion.group import Group
from dotfuse.pipelines.passes.matching import origins


class ModuleNames:
    """Names for new submodules that no submodule has yet."""

    def __init__(self, module: Module) -> None:
        self._parent = module.name
        self._taken = {submodule.name for submodule in module.walk()}
        self._numbers = itertools.count()

    def numbered(self, stem: str) -> str:
        while (name := f"{stem}{next(self._numbers)}") in self._taken:
            pass
        self._taken.add(name)
        return name

    def for_group(self, kind: str) -> str:
        return self.numbered(f"mlir_{self._parent}:{kind}")

    def after(self, pointwise: Module) -> str:
        if (name := f"mlir_{pointwise.name}") in self._taken:
            return self.numbered(f"{name}_")
        self._taken.add(name)
        return name


def in_order(instructions: Iterable[Instruction]) -> list[Instruction]:
    return sorted(instructions, key=lambda instruction: instruction.position)


class _Body:
    """A submodule under construction, and the outer value that each parameter stands for."""

    def __init__(self, name: str) -> None:
        self.module = Module(name, bypass=True)
        self.arguments: dict[str, Instruction] = {}

    def bind(self, value: Instruction, prefix: str, wanted: str | None = None) -> Instruction:
        numbered = (parameter_name(prefix, number) for number in itertools.count())
        names = itertools.chain([wanted] if wanted else [], numbered)
        name = next(name for name in names if name not in self.arguments)
        self.arguments[name] = value
        return self.module.add_parameter(name, value.shape.standard())

    def copy(self, old: Instruction, inputs: Sequence[Instruction]) -> Instruction:
        build = Builder(self.module, origin=old.origin)
        if isinstance(old.op, Pointwise):
            return inline_pointwise(build, old.modules[0], inputs)[0]
        return build(old.op, *inputs)

    def copy_operand(self, value: Instruction, inside: Collection[Instruction]) -> Instruction:
        """`inside` is small, so the recursion is shallow."""

        @functools.cache
        def copied(x: Instruction) -> Instruction:
            return self.copy(x, list(map(copied, x.inputs))) if x in inside else self.bind(x, "y")

        return copied(value)


def outline(
    module: Module,
    group: Group,
    name: str,
    op: Operator,
    operands: Sequence[Collection[Instruction]] = (),
    input_names: Mapping[Instruction, str] | None = None,
) -> Instruction:
    """Replaces a group by an `mlir_op` where its last member stood.

    `operands` has, for each input of the root, the instructions that load it. If the group has
    users before its last member, the caller must restore the module's order.
    """
    body, members = _Body(name), in_order(group.members)
    loaded = [body.copy_operand(*pair) for pair in zip(group.root.inputs, operands, strict=False)]
    named = {x: wanted for x, wanted in (input_names or {}).items() if x in group.inputs}
    values = {value: body.bind(value, "x", wanted) for value, wanted in named.items()}
    for member in members:
        if member is group.root and operands:
            values[member] = body.copy(member, loaded)
            continue
        for value in member.inputs:
            if value not in values:
                values[value] = body.bind(value, "x")
        values[member] = body.copy(member, [values[value] for value in member.inputs])
    results = in_order(group.results)
    body.module.add_return([values[result] for result in results])

    computed = (member for member in members if member.inputs and member not in group.copies)
    loading = (x for part in operands for x in in_order(part) if x.inputs and not is_free(x))
    build = Builder(module, module.after(members[-1]), origins([group.root, *computed, *loading]))
    arguments = [body.arguments[parameter] for parameter in sorted(body.arguments)]
    fused = build(MlirOp(op), *arguments, modules=[body.module])
    for old, new in zip(results, build.unpack(fused) or [fused], strict=True):
        module.redirect(old, new)
    erase_if_dead(module, members)
    return fused
