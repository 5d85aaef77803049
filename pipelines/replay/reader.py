"""Reading what a function in IREE's `hal` dialect allocates, submits and returns."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from dotfuse.pipelines.replay.constants import Constants
from dotfuse.pipelines.replay.values import (
    Irregular,
    integer,
    is_result_of,
    only_block,
    operations,
    source,
    split,
    text,
)
from dotfuse.runtime.plan import Command, Copy, Fill, Launch, Place, Plan, Stage

# What an entry point may hold besides its one submission. None of these touches tensor data.
_BOOKKEEPING = re.compile(
    r"arith\.constant|util\.(null|global\.load|return|status\.check_ok)"
    r"|hal\.(memory_type|buffer_usage|element_type|encoding_type|buffer\.assert|fence\.\w+)"
    r"|hal\.(buffer_view\.(assert|buffer|create)|device\.(allocator|queue\.(de)?alloca))"
)
_SUBMIT = "hal.device.queue.execute.indirect"
BARRIER = "hal.command_buffer.execution_barrier"
_COMMAND_PREFIX = "hal.command_buffer."


@dataclass(frozen=True)
class Recording:
    name: str
    plan: Plan
    submit: ir.Operation
    bindings: list[Place]
    """What `submit` binds."""
    variable_slots: int
    recorder: list[ir.Operation]
    """The body of the function that records the command buffer."""
    commands: list[ir.Operation]
    """Of those, the ones in `plan.commands`, in its order."""


class Reader:
    def __init__(self, module: ir.Module) -> None:
        top = [view.operation for view in module.body]
        self._functions = {text(op, "sym_name"): op for op in top if op.name == "util.func"}
        self.entry_points = [op for op in top if "iree.abi.stub" in op.attributes]
        self._constants = Constants()
        self._stored = {
            text(op, "global"): op.operands[0]
            for initializer in top
            if initializer.name == "util.initializer"
            for block in initializer.regions[0]
            for op in operations(block)
            if op.name == "util.global.store"
        }

    def read(self, function: ir.Operation) -> Recording:
        block = only_block(function)
        body = operations(block)
        others = [op for op in body if not _BOOKKEEPING.fullmatch(op.name)]
        if [op.name for op in others] != [_SUBMIT]:
            raise Irregular
        allocations = [op for op in body if op.name == "hal.device.queue.alloca"]
        slots = _Slots([*block.arguments, *(op.result for op in allocations)])
        _, _, _, _, command_buffer, *table = others[0].operands
        buffers, offsets, _ = split(table, [len(table) // 3] * 3)
        bindings = [slots.place(*pair) for pair in zip(buffers, offsets, strict=True)]
        results = tuple(slots.result(value) for value in body[-1].operands)
        recorder = self._recorder(command_buffer)
        stages, commands = _read_stages(recorder, slots, bindings)
        sizes = tuple(integer(list(op.operands)[-1]) for op in allocations)
        try:
            constants = tuple(self._constants.locate(self._stored[g]) for g in slots.globals)
        except (Irregular, KeyError):
            constants = None
        plan, name = Plan(sizes, results, stages, constants), text(function, "sym_name")
        return Recording(name, plan, others[0], bindings, slots.variable, recorder, commands)

    def _recorder(self, command_buffer: ir.Value) -> list[ir.Operation]:
        stored = self._stored.get(text(source(command_buffer, "util.global.load"), "global"))
        if stored is None:
            raise Irregular
        function = self._functions[text(source(stored, "util.call"), "callee")]
        block = only_block(function)
        if len(block.arguments):
            raise Irregular
        return operations(block)


class _Slots:
    def __init__(self, variables: Sequence[ir.Value]) -> None:
        self.variable = len(variables)
        self.globals: list[str] = []
        self._numbers: dict[object, int] = {value: slot for slot, value in enumerate(variables)}

    def place(self, buffer: ir.Value, offset: ir.Value) -> Place:
        if is_result_of(buffer, "hal.buffer_view.buffer"):
            buffer = buffer.owner.operands[0]
        if buffer in self._numbers:
            return Place(self._numbers[buffer], integer(offset))
        name = text(source(buffer, "util.global.load"), "global")
        if name not in self._numbers:
            self._numbers[name] = len(self._numbers)
            self.globals.append(name)
        return Place(self._numbers[name], integer(offset))

    def result(self, view: ir.Value) -> Place:
        if view in self._numbers:
            return Place(self._numbers[view])
        place = self.place(*list(source(view, "hal.buffer_view.create").operands)[:2])
        if place.slot >= self.variable:
            raise Irregular
        return place


def _read_stages(
    recorder: Sequence[ir.Operation], slots: _Slots, bindings: Sequence[Place]
) -> tuple[tuple[Stage, ...], list[ir.Operation]]:
    def place(buffer: ir.Value, offset: ir.Value) -> Place:
        if not isinstance(buffer.type, ir.IndexType):
            return slots.place(buffer, offset)
        bound = bindings[integer(buffer)]
        return Place(bound.slot, bound.offset + integer(offset))

    def read(op: ir.Operation) -> Command:
        operands = list(op.operands)[1:]
        match op.name.removeprefix(_COMMAND_PREFIX):
            case "dispatch":
                segments = list(op.attributes["operandSegmentSizes"])[1:]
                _, (function,), x, y, z, constants, buffers, offsets, sizes = split(
                    operands, segments
                )
                lookup = source(function, "hal.executable.lookup.function")
                executable, variant, kernel = lookup.attributes["entry_point"].value
                return Launch(
                    file=re.sub(r"\W", "_", f"{executable}_{variant}", flags=re.ASCII) + ".fb",
                    kernel=kernel,
                    grid=tuple(map(integer, x + y + z)),
                    buffers=tuple(map(place, buffers, offsets)),
                    sizes=tuple(map(integer, sizes)),
                    constants=tuple(integer(value) % (1 << 32) for value in constants),
                )
            case "fill_buffer":
                buffer, offset, size, pattern = operands
                bits = ir.IntegerType(pattern.type).width
                value = integer(pattern) % (1 << bits)
                return Fill(place(buffer, offset), integer(size), value, bits // 8)
            case "copy_buffer":
                return Copy(place(*operands[:2]), place(*operands[2:4]), integer(operands[4]))
        raise Irregular

    groups: list[list[tuple[Command, ir.Operation]]] = [[]]
    for op in recorder:
        if len(op.regions):
            raise Irregular
        if op.name == BARRIER:
            groups.append([])
        elif op.name.startswith(_COMMAND_PREFIX) and not op.name.endswith(("create", "finalize")):
            groups[-1].append((read(op), op))
    stages = tuple(Stage.of([command for command, _ in group]) for group in groups if group)
    origins = {id(command): op for group in groups for command, op in group}
    return stages, [origins[id(command)] for stage in stages for command in stage.commands]
