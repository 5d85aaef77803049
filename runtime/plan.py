"""How to run a function: its buffers, and a tree of steps on them. It is plain data in the file.

Buffers are numbered as slots: the inputs, then the plan's `blocks`, then the constants. A driver
alone can follow a plan. For devices that IREE drives, the file has two more functions beside `f`:

- `f.record(first, stop, times, size, ...)` gives a command buffer of those of the plan's
  `commands`, for a size of each of the function's open dimensions.
- `f.replay(wait, signal, commands, buffer, offset, ...)` submits one on the caller's inputs and
  blocks, and returns at once. Its reflection holds the plan of each architecture.

Any size, grid or constant may be an open length, and no offset may. A command whose grid or size
comes to 0 is skipped, which is also how a plan chooses among kernels for different sizes.

The last inputs may be a state. Its results lie in those same slots, which must have room for them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, TypeVar

from dotfuse.dialects.dims import Dim, Sizes
from dotfuse.dialects.dims.requirements import Requirement
from dotfuse.dialects.ir.shape import Shape

RECORD_SUFFIX = ".record"
REPLAY_SUFFIX = ".replay"
WORD = 4


@dataclass(frozen=True)
class Place:
    slot: int
    offset: int = 0

    def moved(self, offset: int) -> Place:
        return Place(self.slot, self.offset + offset)


@dataclass(frozen=True)
class Launch:
    file: str
    """The member of the `.vmfb` archive that holds the kernel."""
    kernel: str
    grid: tuple[int, ...]
    buffers: tuple[Place, ...]
    sizes: tuple[int, ...]
    """How much of each buffer it may touch."""
    constants: tuple[int, ...] = ()

    @property
    def places(self) -> tuple[Place, ...]:
        return self.buffers


@dataclass(frozen=True)
class Fill:
    target: Place
    size: int
    pattern: int
    pattern_size: int

    @property
    def places(self) -> tuple[Place, ...]:
        return (self.target,)


@dataclass(frozen=True)
class Copy:
    source: Place
    target: Place
    size: int

    @property
    def places(self) -> tuple[Place, ...]:
        return self.source, self.target


Command: TypeAlias = Launch | Fill | Copy


@dataclass(frozen=True)
class Stage:
    """Commands that may run together, once the stage before them is done."""

    launches: tuple[Launch, ...] = ()
    fills: tuple[Fill, ...] = ()
    copies: tuple[Copy, ...] = ()

    @staticmethod
    def of(commands: Sequence[Command]) -> Stage:
        return Stage(
            tuple(command for command in commands if isinstance(command, Launch)),
            tuple(command for command in commands if isinstance(command, Fill)),
            tuple(command for command in commands if isinstance(command, Copy)),
        )

    @property
    def commands(self) -> tuple[Command, ...]:
        return (*self.launches, *self.fills, *self.copies)

    def working(self, sizes: Sizes) -> Stage:
        """The commands that have work at these sizes. Only a launch's lengths are left open."""
        launches = tuple([launch for launch in self.launches if all(sizes.of(launch.grid))])
        if not (self.fills or self.copies):  # Each call at new sizes comes here for every stage.
            return self if len(launches) == len(self.launches) else Stage(launches)
        return Stage(
            launches,
            tuple(replace(fill, size=sizes[fill.size]) for fill in self.fills if sizes[fill.size]),
            tuple(replace(copy, size=sizes[copy.size]) for copy in self.copies if sizes[copy.size]),
        )


@dataclass(frozen=True)
class Run:
    """Stages that are recorded once, and queued as one piece of work."""

    stages: tuple[Stage, ...]

    @property
    def commands(self) -> list[Command]:
        return [command for stage in self.stages for command in stage.commands]


@dataclass(frozen=True)
class Branch:
    """The host waits for a byte, and follows `if_true` unless that is zero."""

    flag: Place
    if_true: tuple[Step, ...]
    if_false: tuple[Step, ...]


@dataclass(frozen=True)
class Loop:
    """The host waits for a byte before each trip, and stops when that is zero."""

    flag: Place
    body: tuple[Step, ...]


@dataclass(frozen=True)
class Repeat:
    """A loop whose trips the host can count, so that it waits for nothing."""

    trips: int
    body: tuple[Step, ...]


@dataclass(frozen=True)
class Operand:
    place: Place
    shape: Shape


@dataclass(frozen=True)
class Invoke:
    """A function of the file that is no fixed list of commands, so that IREE must call it.

    It is passed the inputs that are not constants, and finds the others itself. Its name up to
    the first dot is that of the portable function that it calls.
    """

    function: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]

    def at(self, sizes: Sizes) -> Invoke:
        inputs, outputs = (
            tuple(Operand(x.place, x.shape.with_dims(sizes.by_name)) for x in side)
            for side in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)


@dataclass(frozen=True)
class Check:
    """Ends the call with an error unless the sizes meet what a branch or a loop's body needs."""

    requirements: tuple[Requirement, ...]


@dataclass(frozen=True)
class Write:
    """The host stores lengths as words of 32 bits, from which kernels read their sizes."""

    target: Place
    words: tuple[int, ...]


@dataclass(frozen=True)
class Measure:
    """The host waits for an i64 for each of these dimensions, which is its size from then on.

    A dimension that no step has set yet has its least size. A block whose size rises is replaced by
    a larger one with the same content.
    """

    counts: Place
    measured: tuple[Dim, ...]
    origin: tuple[str, ...]


@dataclass(frozen=True)
class Assign:
    """As `Measure`, but the new sizes are what some lengths come to before it."""

    assigned: tuple[Dim, ...]
    lengths: tuple[int, ...]
    origin: tuple[str, ...]


Step: TypeAlias = Run | Branch | Loop | Repeat | Check | Write | Measure | Assign | Invoke


@dataclass(frozen=True)
class Constant:
    """Bytes of a member of the `.vmfb` archive, or if `external` of a parameter in the `.irpa`."""

    name: str
    offset: int
    size: int
    external: bool = False


@dataclass(frozen=True)
class Plan:
    blocks: tuple[int, ...]
    """The size of each buffer that a call needs, for results or temporaries."""
    results: tuple[Place, ...]
    steps: tuple[Step, ...]
    constants: tuple[Constant, ...] | None
    """None only in a plan of version 1, if IREE computes one as it loads the file."""
    is_open: bool = False
    """Whether its function has open dimensions."""

    @cached_property
    def commands(self) -> list[Command]:
        """The commands of every branch, as written. `f.record` counts them in this order."""
        runs = (step for step in each_step(self.steps) if isinstance(step, Run))
        return [command for run in runs for command in run.commands]

    @cached_property
    def is_straight(self) -> bool:
        """Whether each call runs each command once."""
        return all(isinstance(step, Run | Write) for step in self.steps)


def working_stages(stages: Sequence[Stage], sizes: Sizes) -> list[Stage]:
    """What is left of them at these sizes, with no stage empty."""
    return [stage for each in stages if (stage := each.working(sizes)).commands]


def each_step(steps: Sequence[Step]) -> Iterator[Step]:
    """Each, followed by those inside it."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from each_step((*step.if_true, *step.if_false))
        elif isinstance(step, Loop | Repeat):
            yield from each_step(step.body)


_Placed = TypeVar("_Placed", bound=Command | Invoke)


def relocated(item: _Placed, start_of: Callable[[int], Place]) -> _Placed:
    """A copy with each slot replaced by the place where that slot now starts."""

    def moved(place: Place) -> Place:
        return start_of(place.slot).moved(place.offset)

    def operands(side: Sequence[Operand]) -> tuple[Operand, ...]:
        return tuple(Operand(moved(operand.place), operand.shape) for operand in side)

    match item:
        case Launch():
            return replace(item, buffers=tuple(map(moved, item.buffers)))
        case Fill():
            return replace(item, target=moved(item.target))
        case Copy():
            return replace(item, source=moved(item.source), target=moved(item.target))
    assert isinstance(item, Invoke)
    return replace(item, inputs=operands(item.inputs), outputs=operands(item.outputs))


def function_on(name: str, architecture: int) -> str:
    """In a file of several architectures, each has functions of its own."""
    return f"{name}.on{architecture}"
