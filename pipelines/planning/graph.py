"""Drafting a plan from a fused module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from dotfuse.dialects.device import Ability
from dotfuse.dialects.dims import Dim, NeedsNumberError, is_open, maximum, substitute
from dotfuse.dialects.dims.requirements import Requirements, strongest
from dotfuse.dialects.ir.builtins import Literal, Return
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.interface import checks_of
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Measuring, defined_by
from dotfuse.dialects.ir.ties import carried_by
from dotfuse.dialects.ops import nested
from dotfuse.dialects.ops.movement import Append
from dotfuse.lowering.assembly import Assembly, Portable, Scheduled, index_limits, is_idle
from dotfuse.lowering.kernels.bindings import Argument, LiveSizes, Source
from dotfuse.lowering.portable.function import Function
from dotfuse.lowering.tensors import parts_of
from dotfuse.lowering.weights import Weight
from dotfuse.pipelines.planning.blocks import OFFSET_ALIGNMENT
from dotfuse.pipelines.planning.draft import Branch, Buffer, Draft, Loop, Span, Steps, Task
from dotfuse.runtime.memory import ALIGNMENT
from dotfuse.runtime.plan import (
    WORD,
    Assign,
    Check,
    Command,
    Invoke,
    Launch,
    Measure,
    Operand,
    Place,
    Write,
    relocated,
)

_MOST_PUSH_CONSTANTS = 32
"""The words that every Vulkan device can pass to a dispatch."""
_MOST_WRITTEN_OUT, _MOST_IN_A_RUN = 256, 64
"""Limits on the `mlir_op`s of a counted loop: to write it out whole, and in a run that repeats."""
_TRIPS_IN_A_RUN = (16, 4, 1)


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
    """The draft of the plan for the file's function of that name."""
    shapes = main.get_parameter_shapes()
    inputs = {parameter: Buffer(shape.bytes) for parameter, shape in shapes.items()}
    arguments = [inputs[parameter].whole for parameter in sorted(inputs)]
    state = [Span(inputs[x.name], 0, x.after.bytes) for x in carried_by(main)]
    for span in state:
        span.origin.size = maximum(span.origin.size, span.size)
    draft = Draft(list(inputs.values()), (*main.dims, *main.measured_dims))
    drafter = _Drafter(name, assembly, translation, draft.dims)
    drafter.write_live_sizes(draft.steps)
    returned: set[tuple[Buffer, int]] = set()

    def part_of(span: Span) -> tuple[Buffer, int]:
        """With open sizes a call cannot tell whether results overlap, so none share a buffer."""
        return span.origin, 0 if draft.dims else span.offset

    results = drafter.add(main, arguments, draft.steps)
    for span in results[: len(results) - len(state)]:
        # The caller gets memory that it shares with nothing: no input, weight or other result.
        if span.origin.scope is None or part_of(span) in returned:
            span = _copied(span, draft.steps)
        returned.add(part_of(span))
        span.origin.is_result = True
        draft.results.append(span)
    changes = _saved(results[len(results) - len(state) :], state, draft.steps)
    _copy_all(changes.values(), changes, draft.steps)
    draft.results += state
    return draft


class _Drafter:
    def __init__(
        self, name: str, assembly: Assembly, translation: Translation, dims: Sequence[Dim]
    ) -> None:
        self._dims: dict[str, int] = {dim.name: dim for dim in dims}
        self._suffixes = (f".{name}.{number}" for number in count())
        self._assembly, self._translation = assembly, translation
        self._live_sizes = Buffer(WORD * len(assembly.live))

    def write_live_sizes(self, steps: Steps[Task]) -> None:
        if words := tuple(self._dims.get(name, 0) for name in self._assembly.live):
            self._live_sizes.scope = steps
            steps.append(Task(Write(Place(0), words), [], [self._live_sizes.whole]))

    def add(
        self,
        module: Module,
        arguments: Sequence[Span],
        steps: Steps[Task],
        *,
        is_body: bool = False,
    ) -> list[Span]:
        """Appends a module's work to the steps, and gives its results.

        What `main` requires on entry is in the signature, and what a body does is a step.
        """
        values = {x: [span] for x, span in zip(module.bound_parameters, arguments, strict=True)}

        def parts(value: Instruction) -> list[Span]:
            return values.get(value) or [_held(self._assembly.weight_of(value))]

        checks = checks_of(module, index_limits(module, self._assembly))
        if is_body:
            _check(checks[None], steps)
        for value in module:
            if value in values or isinstance(value.op, Return):
                continue
            if is_idle(value):
                values[value] = _buffers_for(value, steps)
            elif not isinstance(value.op, Literal):
                values[value] = self._add(value, parts, steps)
            _check(checks.get(value, {}), steps)
        return [
            part for result in module.results if parts_of(result.shape) for part in parts(result)
        ]

    def _add(
        self, value: Instruction, parts: Callable[[Instruction], list[Span]], steps: Steps[Task]
    ) -> list[Span]:
        def operand(position: int) -> Span:
            return parts(value.inputs[position])[0]

        def grown(append: Instruction) -> Span:
            return Span(parts(append.inputs[0])[0].origin, 0, append.shape.bytes)

        operands = map(operand, range(len(value.inputs)))
        match value.op, self._assembly.code.get(value):
            case nested.GetTupleElem(index), _:
                return [parts(value.inputs[0])[index]]
            case nested.MlirOp(), Scheduled() as code:
                states = {number: grown(append) for number, append in code.appends.items()}
                return self._launch(code, operand, steps, states)
            case Append(), Scheduled() as code:
                return self._launch(code, lambda _: operand(1), steps, {0: grown(value)})
            case Append(), _:  # The kernel that computed the rows has stored them.
                return [grown(value)]
            case nested.MlirOp(), Portable(function):
                return self._call(value, function, list(operands), steps)
            case nested.Measure() as op, _:
                steps.append(Task(Measure(Place(0), op.defined, value.origin), [operand(0)], []))
                return []
            case nested.If() as op, _:
                return self._branch(value, op, steps, *operands)
            case nested.Loop(trips=trips) as op, _ if trips is not None and _is_straight(value):
                return self._counted(value, op.carried, trips, list(operands)[1:], steps)
            case nested.Loop() as op, _:
                return self._loop(value, op, list(operands), steps)
        return [operand(0)]  # A reshape.

    def _launch(
        self,
        code: Scheduled,
        operand: Callable[[int], Span],
        steps: Steps[Task],
        states: Mapping[int, Span],
    ) -> list[Span]:
        """`states` has, by its number, where a result goes that is appended to one."""
        tensors = {code.job.results[number]: span for number, span in states.items()}

        def bound(source: Source | LiveSizes) -> Span:
            if isinstance(source, LiveSizes):
                return self._live_sizes.whole
            if isinstance(source, Argument):
                packed = code.repacked.get(source)
                return operand(source.position) if packed is None else _held(packed)
            if source not in tensors:
                tensors[source] = Buffer(self._at_any_size(source.shape.bytes), steps).whole
            return tensors[source]

        for launches in code.job.in_turns():
            reads = [bound(source) for launch in launches for source in launch.reads]
            writes, commands, first = list(map(bound, launches[0].writes)), [], 0
            if launches[0].is_copy:
                _copy_all(reads, writes, steps)
                continue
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
        alignment = OFFSET_ALIGNMENT if self._assembly.device.can(Ability.SPIRV) else ALIGNMENT
        return [_copied(span, steps) if span.offset % alignment else span for span in found]

    def _can_stay_open(self, routine: Routine | None) -> bool:
        """An invocation passes no sizes, and Vulkan only so many."""
        if routine is None or not self._assembly.device.can(Ability.SPIRV):
            return routine is not None
        launches = (x for stage in routine.stages for x in stage if isinstance(x, Launch))
        return all(len(launch.constants) <= _MOST_PUSH_CONSTANTS for launch in launches)

    def _branch(
        self, value: Instruction, op: nested.If, steps: Steps[Task], flag: Span, *inputs: Span
    ) -> list[Span]:
        results, branch = _buffers_for(value, steps), Branch[Task](flag, [], [])
        for position, body in enumerate((branch.if_true, branch.if_false)):
            given = self.add(value.modules[position], inputs, body, is_body=True)
            _assign(op.assigned(value.modules, position), value, body)
            _copy_all(given, results, body)
        steps.append(branch)
        return results

    def _loop(
        self, value: Instruction, op: nested.Loop, operands: list[Span], steps: Steps[Task]
    ) -> list[Span]:
        (body,), count = value.modules, 1 + op.carried
        _assign(op.assigned([body], [x.shape for x in value.inputs[1:count]]), value, steps)
        state = [Buffer(1, steps).whole, *_buffers_for(value, steps)]
        _copy_all(operands[:count], state, steps)
        loop = Loop[Task](state[0], [])
        given = self.add(body, [*state[1:], *operands[count:]], loop.body, is_body=True)
        changes = _saved(given, state, loop.body)
        _assign(op.assigned([body], body.get_output_shapes()[1:]), value, loop.body)
        # A value that changes its length has the state's size, now that the lengths are set.
        _copy_all([new._replace(size=old.size) for old, new in changes.items()], changes, loop.body)
        steps.append(loop)
        return state[1:]

    def _counted(
        self, value: Instruction, carried: int, trips: int, operands: list[Span], steps: Steps[Task]
    ) -> list[Span]:
        """A loop whose conditions need not be read. Its trips are written out, many to a run."""
        (body,), fixed = value.modules, operands[carried:]

        def written_out(count: int, state: list[Span], steps: Steps[Task]) -> list[Span]:
            for trip in range(count):
                state = self.add(body, [*state, *fixed], steps, is_body=not trip)[1:]
            return state

        work = max(sum(x in self._assembly.code for x in body), 1)
        if not is_open(trips) and trips * work <= _MOST_WRITTEN_OUT:
            return written_out(trips, operands[:carried], steps)
        state = _buffers_for(value, steps)
        _copy_all(operands[:carried], state, steps)
        for length in (n for n in _TRIPS_IN_A_RUN if n == 1 or n * work <= _MOST_IN_A_RUN):
            runs, trips = divmod(trips, length)
            if runs != 0:
                loop = Loop[Task](runs, [])
                changes = _saved(written_out(length, state, loop.body), state, loop.body)
                _copy_all(changes.values(), changes, loop.body)
                steps.append(loop)
        return state


def _is_straight(loop: Instruction) -> bool:
    """Whether its trips all do the same work, on tensors of the same sizes."""
    inner = (x.op for x in loop.modules[0])
    return not defined_by(loop.op) and not any(isinstance(op, Measuring) for op in inner)


def _check(requirements: Requirements, steps: Steps[Task]) -> None:
    if requirements:
        steps.append(Task(Check(strongest(requirements)), [], []))


def _assign(lengths: Mapping[Dim, int], definer: Instruction, steps: Steps[Task]) -> None:
    if lengths:
        steps.append(Task(Assign(tuple(lengths), tuple(lengths.values()), definer.origin), [], []))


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


def _saved(values: Sequence[Span], state: Sequence[Span], steps: Steps[Task]) -> dict[Span, Span]:
    """By each part of a state that changes, its new value, in memory that is not the state's."""
    held = {span.origin for span in state}
    changes = ((old, new) for new, old in zip(values, state, strict=True) if new != old)
    return {old: _copied(new, steps) if new.origin in held else new for old, new in changes}


def _copy_all(sources: Iterable[Span], targets: Iterable[Span], steps: Steps[Task]) -> None:
    steps.extend(
        Task.copy(*pair) for pair in zip(sources, targets, strict=True) if pair[0].size != 0
    )
