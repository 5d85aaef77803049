"""Drafting a plan from a fused module."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from dotfuse.dialects.device import Ability
from dotfuse.dialects.dims import Dim, NeedsNumberError, maximum, substitute
from dotfuse.dialects.dims.requirements import strongest
from dotfuse.dialects.ir.builtins import Literal, Return
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.interface import requirements_of
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops import nested
from dotfuse.lowering.assembly import Assembly, Portable, Scheduled
from dotfuse.lowering.kernels.bindings import Argument, Source, Tensor
from dotfuse.lowering.portable.function import Function
from dotfuse.lowering.tensors import parts_of
from dotfuse.lowering.weights import Weight
from dotfuse.pipelines.planning.draft import Branch, Buffer, Draft, Loop, Span, Steps, Task
from dotfuse.runtime.memory import ALIGNMENT
from dotfuse.runtime.plan import Check, Command, Invoke, Launch, Operand, Place, relocated

_MOST_PUSH_CONSTANTS = 32
"""The words that every Vulkan device can pass to a dispatch."""


@dataclass(frozen=True)
class Routine:
    """What IREE made of a portable function. Its slots are the arguments, then its `blocks`.

    Any size, grid or constant may be open, and no offset may.
    """

    blocks: tuple[int, ...]
    stages: tuple[tuple[Command, ...], ...]
    results: tuple[Place, ...]


@dataclass(frozen=True)
class Translation:
    """What IREE made of an assembly's code, for one architecture."""

    files: Mapping[str, str]
    """By its name, the member of the `.vmfb` that holds each kernel."""
    routines: Mapping[str, Routine] = field(default_factory=dict)
    """By the function's name. One that is missing is not a fixed list of commands."""
    tables: Mapping[str, Sequence[Weight]] = field(default_factory=dict)
    """The constants that each function now takes after its arguments."""


def draft_of(name: str, main: Module, assembly: Assembly, translation: Translation) -> Draft:
    """For the file's function of that name."""
    shapes = main.get_parameter_shapes()
    inputs = {parameter: Buffer(shape.bytes) for parameter, shape in shapes.items()}
    draft = Draft(list(inputs.values()), main.dims)
    drafter = _Drafter(name, assembly, translation, draft.dims)
    arguments = [inputs[parameter].whole for parameter in sorted(inputs)]
    returned: set[tuple[Buffer, int]] = set()

    def part_of(span: Span) -> tuple[Buffer, int]:
        """With open sizes a call cannot tell whether results overlap, so none share a buffer."""
        return span.origin, 0 if draft.dims else span.offset

    for span in drafter.add(main, arguments, draft.steps):
        # The caller gets memory that it shares with nothing: no input, weight or other result.
        if span.origin.scope is None or part_of(span) in returned:
            span = _copied(span, draft.steps)
        returned.add(part_of(span))
        span.origin.is_result = True
        draft.results.append(span)
    return draft


class _Drafter:
    def __init__(
        self, name: str, assembly: Assembly, translation: Translation, dims: Sequence[Dim]
    ) -> None:
        self._dims: dict[str, int] = {dim.name: dim for dim in dims}
        self._suffixes = (f".{name}.{number}" for number in count())
        self._assembly, self._translation = assembly, translation

    def add(self, module: Module, arguments: Sequence[Span], steps: Steps[Task]) -> list[Span]:
        """Appends a module's work to the steps, and gives its results."""
        values = {x: [span] for x, span in zip(module.bound_parameters, arguments, strict=True)}

        def parts(value: Instruction) -> list[Span]:
            return values.get(value) or [_held(self._assembly.weight_of(value))]

        for value in module:
            if value in values or isinstance(value.op, Return):
                continue
            if value.shape.bytes == 0:
                values[value] = _buffers_for(value, steps)
            elif not isinstance(value.op, Literal):
                values[value] = self._add(value, parts, steps)
        return [
            part for result in module.results if parts_of(result.shape) for part in parts(result)
        ]

    def _add(
        self, value: Instruction, parts: Callable[[Instruction], list[Span]], steps: Steps[Task]
    ) -> list[Span]:
        def operand(position: int) -> Span:
            return parts(value.inputs[position])[0]

        operands = map(operand, range(len(value.inputs)))
        match value.op, self._assembly.code.get(value):
            case nested.GetTupleElem(index), _:
                return [parts(value.inputs[0])[index]]
            case nested.MlirOp(), Scheduled() as code:
                return self._launch(code, operand, steps)
            case nested.MlirOp(), Portable(function):
                return self._call(value, function, list(operands), steps)
            case nested.If(), _:
                return self._branch(value, steps, *operands)
            case nested.Loop(carried), _:
                return self._loop(value, carried, list(operands), steps)
        return [operand(0)]  # A reshape.

    def _launch(
        self, code: Scheduled, operand: Callable[[int], Span], steps: Steps[Task]
    ) -> list[Span]:
        tensors: dict[Tensor, Span] = {}

        def bound(source: Source) -> Span:
            if isinstance(source, Argument):
                packed = code.repacked.get(source)
                return operand(source.position) if packed is None else _held(packed)
            if source not in tensors:
                tensors[source] = Buffer(self._at_any_size(source.shape.bytes), steps).whole
            return tensors[source]

        for launches in code.job.in_turns():
            reads = [bound(source) for launch in launches for source in launch.reads]
            writes, commands, first = list(map(bound, launches[0].writes)), [], 0
            spans, written = [*reads, *writes], range(len(reads), len(reads) + len(writes))
            for launch in launches:
                slots = [*range(first, first + len(launch.reads)), *written]
                first += len(launch.reads)
                width, *others = map(self._at_any_size, launch.grid)
                commands.append(
                    Launch(
                        file=self._translation.files[launch.symbol],
                        kernel=launch.symbol,
                        grid=(width * self._at_any_size(launch.is_on), *others),
                        buffers=tuple(map(Place, slots)),
                        sizes=tuple(spans[slot].size for slot in slots),
                        constants=tuple(map(self._at_any_size, launch.constants)),
                    )
                )
            steps.append(Task(commands, reads, writes, launches[0].overwritable))
        return list(map(bound, code.job.results))

    def _at_any_size(self, length: int) -> int:
        """A kernel's length, which assumed narrower ranges, and outside them may be negative."""
        return maximum(substitute(length, self._dims), 0)

    def _body(self, module: Module, arguments: Sequence[Span], steps: Steps[Task]) -> list[Span]:
        if required := requirements_of(module):
            steps.append(Task(Check(strongest(required)), [], []))
        return self.add(module, arguments, steps)

    def _call(
        self, value: Instruction, function: Function, operands: list[Span], steps: Steps[Task]
    ) -> list[Span]:
        tables = self._translation.tables.get(function.name, ())
        arguments, shapes = [*operands, *map(_held, tables)], parts_of(value.shape)
        routine = self._translation.routines.get(function.name)
        if function.dims and not self._can_stay_open(routine):
            culprit = f"the code that IREE makes of {value.describe()}"
            raise NeedsNumberError((dim.name for dim in function.dims), culprit)
        if routine is None:
            results = _buffers_for(value, steps)
            taken = [x.shape for x in value.inputs] + [table.shape for table in tables]
            typed = [Operand(Place(slot), shape) for slot, shape in enumerate([*taken, *shapes])]
            name = function.name + next(self._suffixes)
            call = Invoke(name, tuple(typed[: len(taken)]), tuple(typed[len(taken) :]))
            steps.append(Task(call, arguments, results))
            return results
        slots = [*arguments, *(Buffer(size, steps).whole for size in routine.blocks)]
        steps.extend(_task_of(stage, slots, len(arguments)) for stage in routine.stages)
        found = [
            Span(slots[place.slot].origin, slots[place.slot].offset + place.offset, shape.bytes)
            for place, shape in zip(routine.results, shapes, strict=True)
        ]
        return [_copied(span, steps) if span.offset % ALIGNMENT else span for span in found]

    def _can_stay_open(self, routine: Routine | None) -> bool:
        """An invocation passes no sizes, and Vulkan only so many."""
        if routine is None or not self._assembly.device.can(Ability.SPIRV):
            return routine is not None
        launches = (x for stage in routine.stages for x in stage if isinstance(x, Launch))
        return all(len(launch.constants) <= _MOST_PUSH_CONSTANTS for launch in launches)

    def _branch(
        self, value: Instruction, steps: Steps[Task], flag: Span, *inputs: Span
    ) -> list[Span]:
        results, branch = _buffers_for(value, steps), Branch[Task](flag, [], [])
        for module, body in zip(value.modules, (branch.if_true, branch.if_false), strict=True):
            _copy_all(self._body(module, inputs, body), results, body)
        steps.append(branch)
        return results

    def _loop(
        self, value: Instruction, carried: int, operands: list[Span], steps: Steps[Task]
    ) -> list[Span]:
        state = [_copied(span, steps) for span in operands[: 1 + carried]]
        loop = Loop[Task](state[0], [])
        given = self._body(value.modules[0], [*state[1:], *operands[1 + carried :]], loop.body)
        held = {span.origin for span in state}
        changes = [(new, old) for new, old in zip(given, state, strict=True) if new != old]
        # One value of the state may become another, so each such is saved before any is written.
        saved = [_copied(new, loop.body) if new.origin in held else new for new, _ in changes]
        _copy_all(saved, [old for _, old in changes], loop.body)
        steps.append(loop)
        return state[1:]


def _task_of(commands: Sequence[Command], slots: Sequence[Span], arguments: int) -> Task:
    """A routine writes no argument, and counts as writing each block that it touches."""
    used = sorted({place.slot for command in commands for place in command.places})
    places = {slot: Place(position) for position, slot in enumerate(used)}
    return Task(
        [relocated(command, places.__getitem__) for command in commands],
        reads=[slots[slot] for slot in used if slot < arguments],
        writes=[slots[slot] for slot in used if slot >= arguments],
    )


def _held(weight: Weight) -> Span:
    return Buffer(weight.shape.bytes, weight=weight.key).whole


def _buffers_for(value: Instruction, steps: Steps[Task]) -> list[Span]:
    return [Buffer(maximum(part.bytes, 0), steps).whole for part in parts_of(value.shape)]


def _copied(span: Span, steps: Steps[Task]) -> Span:
    copy = Buffer(span.size, steps).whole
    _copy_all([span], [copy], steps)
    return copy


def _copy_all(sources: Sequence[Span], targets: Sequence[Span], steps: Steps[Task]) -> None:
    steps.extend(
        Task.copy(*pair) for pair in zip(sources, targets, strict=True) if pair[0].size != 0
    )
