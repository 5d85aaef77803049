"""A plan before its buffers have places: each value has a buffer of its own, and copies abound."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from dotfuse.dialects.dims import Dim, surely
from dotfuse.runtime.memory import ALIGNMENT
from dotfuse.runtime.plan import Assign, Check, Command, Copy, Invoke, Measure, Place, Write

T = TypeVar("T")


@dataclass(eq=False)
class Buffer:
    """Memory for one value, or for several once others are merged into it."""

    size: int
    scope: object = None
    """The list of steps whose every run needs it afresh. Inputs and weights have none."""
    weight: str | None = None
    """The key of the weight that it holds."""
    is_result: bool = False
    merged_into: Buffer | None = None

    @property
    def is_temporary(self) -> bool:
        return self.scope is not None and not self.is_result

    @property
    def whole(self) -> Span:
        return Span(self, 0, self.size)


class Span(NamedTuple):
    """Bytes of a buffer."""

    origin: Buffer
    offset: int
    size: int

    @property
    def buffer(self) -> Buffer:
        """The one that holds them now, after any merges."""
        buffer = self.origin
        while buffer.merged_into is not None:
            buffer = buffer.merged_into
        if buffer is not self.origin:
            self.origin.merged_into = buffer
        return buffer

    @property
    def is_whole(self) -> bool:
        """Whether the buffer has nothing else in it but padding."""
        return self.offset == 0 and surely(self.origin.size - self.size < ALIGNMENT)


@dataclass(eq=False)
class Task:
    """Commands that run together. The slots of their places are positions in `spans`."""

    commands: Sequence[Command] | Invoke | Check | Write | Measure | Assign
    reads: Sequence[Span]
    writes: Sequence[Span]
    """It may read these too."""
    overwritable: frozenset[int] = frozenset()
    """Positions in `reads` that its only write may share memory with."""

    @staticmethod
    def copy(source: Span, target: Span) -> Task:
        return Task([Copy(Place(0), Place(1), source.size)], [source], [target], frozenset({0}))

    @property
    def spans(self) -> list[Span]:
        return [*self.reads, *self.writes]

    @property
    def is_copy(self) -> bool:
        """Whether all that it does is to copy its read to its write."""
        return bool(self.overwritable) and self.commands == Task.copy(*self.spans[:2]).commands


@dataclass(eq=False)
class Branch(Generic[T]):
    flag: Span
    if_true: Steps[T]
    if_false: Steps[T]


@dataclass(eq=False)
class Loop(Generic[T]):
    limit: Span | int
    """A flag that is read before each trip and once after the last, or else the number of trips."""
    body: Steps[T]


Steps: TypeAlias = list[T | Branch[T] | Loop[T]]
Together: TypeAlias = tuple[Task, ...]
"""Tasks of which none touches what another writes."""


@dataclass
class Draft:
    inputs: list[Buffer]
    dims: Sequence[Dim] = ()
    results: list[Span] = field(default_factory=list)
    steps: Steps[Task] = field(default_factory=list)


def in_order(steps: Steps[T]) -> Iterator[tuple[T | Branch[T] | Loop[T], Steps[T]]]:
    """Each step with the list that holds it, as written. A loop comes again after its body."""
    for step in steps:
        yield step, steps
        bodies: list[Steps[T]] = []
        if isinstance(step, Branch):
            bodies += [step.if_true, step.if_false]
        elif isinstance(step, Loop):
            bodies.append(step.body)
        for body in bodies:
            yield from in_order(body)
        if isinstance(step, Loop):
            yield step, steps


def spans_of(step: Task | Together | Branch[T] | Loop[T]) -> list[Span]:
    """What a step touches itself, apart from its bodies."""
    if isinstance(step, tuple):
        return [span for task in step for span in task.spans]
    if isinstance(step, Loop):
        return [step.limit] if isinstance(step.limit, Span) else []
    return step.spans if isinstance(step, Task) else [step.flag]
