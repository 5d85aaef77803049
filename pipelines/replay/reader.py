"""Reading what a function in IREE's `hal` dialect allocates, submits and returns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from iree.compiler import ir

from dotfuse.runtime.plan import Command, Copy, Fill, Launch, Place, Plan, Stage

# What an entry point may hold besides its one submission. None of these touches tensor data.
_BOOKKEEPING = frozenset(
    ["arith.constant", "util.null", "util.global.load", "util.return", "util.status.check_ok", "hal.memory_type", "hal.buffer_usage", "hal.element_type", "hal.encoding_type", "hal.device.allocator", "hal.buffer.assert", "hal.buffer_view.assert", "hal.buffer_view.buffer", "hal.buffer_view.create", "hal.fence.create", "hal.fence.join", "hal.fence.await", "hal.device.queue.alloca", "hal.device.queue.dealloca"]
)
_SUBMIT = "hal.device.queue.execute.indirect"
BARRIER = "hal.command_buffer.execution_barrier"
_COMMAND_PREFIX = "hal.command_buffer."


class Irregular(Exception):
    """The function is not one command buffer with fixed operands."""


@dataclass(frozen=True)
class Recording:
    name: str
    plan: Plan
    submit: ir.Operation
    bindings: list[Place]
    """What `submit` binds."""
    variable_slots: int
    constants: list[ir.Operation]
    """For each slot after those, the load of its global."""
    recorder: list[ir.Operation]
    """The body of the function that records the command buffer."""
    commands: list[ir.Operation]
    """Of those, the ones in `plan.commands`, in its order."""


class Reader:
    def __init__(self, module: ir.Module) -> None:
        top = [view.operation for view in module.body]
        self._functions = {_text(op, "sym_name"): op for op in top if op.name == "util.func"}
        self.entry_points = [op for op in top if "iree.abi.stub" in op.attributes]
        self._stored = {
            _text(op, "global"): op.operands[0]
            for initializer in top
            if initializer.name == "util.initializer"
            for block in initializer.regions[0]
            for op in _operations(block)
            if op.name == "util.global.store"
        }

    def read(self, function: ir.Operation) -> Recording:
        block = _only_block(function)
        body = _operations(block)
        others = [op for op in body if op.name not in _BOOKKEEPING]
        if [op.name for op in others] != [_SUBMIT]:
            raise Irregular
        allocations = [op for op in body if op.name == "hal.device.queue.alloca"]
        slots = _Slots([*block.arguments, *(op.result for op in allocations)])
        _, _, _, _, command_buffer, *table = others[0].operands
        buffers, offsets, _ = _split(table, [len(table) // 3] * 3)
        bindings = [slots.place(*pair) for pair in zip(buffers, offsets, strict=True)]
        results = tuple(slots.result(value) for value in body[-1].operands)
        recorder = self._recorder(command_buffer)
        stages, commands = _read_stages(recorder, slots, bindings)
        plan = Plan(tuple(_integer(list(op.operands)[-1]) for op in allocations), results, stages)
        name = _text(function, "sym_name")
        return Recording(
            name, plan, others[0], bindings, slots.variable, slots.constants, recorder, commands
        )

    def _recorder(self, command_buffer: ir.Value) -> list[ir.Operation]:
        stored = self._stored.get(_text(_source(command_buffer, "util.global.load"), "global"))
        if stored is None:
            raise Irregular
        function = self._functions[_text(_source(stored, "util.call"), "callee")]
        block = _only_block(function)
        if len(block.arguments):
            raise Irregular
        return _operations(block)


class _Slots:
    def __init__(self, variables: Sequence[ir.Value]) -> None:
        self.variable = len(variables)
        self.constants: list[ir.Operation] = []
        self._numbers: dict[object, int] = {value: slot for slot, value in enumerate(variables)}

    def place(self, buffer: ir.Value, offset: ir.Value) -> Place:
        if _is_result_of(buffer, "hal.buffer_view.buffer"):
            buffer = buffer.owner.operands[0]
        if buffer in self._numbers:
            return Place(self._numbers[buffer], _integer(offset))
        load = _source(buffer, "util.global.load")
        if (name := _text(load, "global")) not in self._numbers:
            self._numbers[name] = len(self._numbers)
            self.constants.append(load)
        return Place(self._numbers[name], _integer(offset))

    def result(self, view: ir.Value) -> Place:
        if view in self._numbers:
            return Place(self._numbers[view])
        place = self.place(*list(_source(view, "hal.buffer_view.create").operands)[:2])
        if place.slot >= self.variable:
            raise Irregular
        return place


def _read_stages(
    recorder: Sequence[ir.Operation], slots: _Slots, bindings: Sequence[Place]
) -> tuple[tuple[Stage, ...], list[ir.Operation]]:
    def place(buffer: ir.Value, offset: ir.Value) -> Place:
        if not isinstance(buffer.type, ir.IndexType):
            return slots.place(buffer, offset)
        bound = bindings[_integer(buffer)]
        return Place(bound.slot, bound.offset + _integer(offset))

    def read(op: ir.Operation) -> Command:
        operands = list(op.operands)[1:]
        match op.name.removeprefix(_COMMAND_PREFIX):
            case "dispatch":
                segments = list(op.attributes["operandSegmentSizes"])[1:]
                _, (function,), x, y, z, constants, buffers, offsets, _ = _split(operands, segments)
                lookup = _source(function, "hal.executable.lookup.function")
                executable, variant, kernel = lookup.attributes["entry_point"].value
                return Launch(
                    file=f"{executable}_{variant}.fb",
                    kernel=kernel,
                    grid=tuple(map(_integer, x + y + z)),
                    buffers=tuple(map(place, buffers, offsets)),
                    constants=tuple(_integer(value) % (1 << 32) for value in constants),
                )
            case "fill_buffer":
                buffer, offset, size, pattern = operands
                bits = ir.IntegerType(pattern.type).width
                value = _integer(pattern) % (1 << bits)
                return Fill(place(buffer, offset), _integer(size), value, bits // 8)
            case "copy_buffer":
                return Copy(place(*operands[:2]), place(*operands[2:4]), _integer(operands[4]))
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


def _operations(block: ir.Block) -> list[ir.Operation]:
    return [view.operation for view in block]


def _only_block(function: ir.Operation) -> ir.Block:
    if len(function.regions[0].blocks) != 1:
        raise Irregular
    return function.regions[0].blocks[0]


def _is_result_of(value: ir.Value, name: str) -> bool:
    return not isinstance(value.owner, ir.Block) and value.owner.operation.name == name


def _source(value: ir.Value, name: str) -> ir.Operation:
    if not _is_result_of(value, name):
        raise Irregular
    return value.owner.operation


def _integer(value: ir.Value) -> int:
    return int(_source(value, "arith.constant").attributes["value"].value)


def _text(op: ir.Operation, attribute: str) -> str:
    return str(op.attributes[attribute].value)


def _split(values: Sequence[ir.Value], lengths: Sequence[int]) -> list[list[ir.Value]]:
    ends = [sum(lengths[:count]) for count in range(len(lengths) + 1)]
    return [list(values[start:end]) for start, end in pairwise(ends)]
