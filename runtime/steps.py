"""A plan's steps as functions that queue its work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import gt
from typing import NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from dotfuse.dialects.dims import Dim, Sizes, is_open
from dotfuse.dialects.dims.binding import check_requirements, out_of_range
from dotfuse.dialects.dims.requirements import needer
from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime.failures import FAILURES
from dotfuse.runtime.memory import Launcher, Region
from dotfuse.runtime.plan import (
    WORD,
    Assign,
    Branch,
    Check,
    Invoke,
    Launch,
    Loop,
    Measure,
    Place,
    Plan,
    Repeat,
    Run,
    Step,
    Write,
)
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import Excerpt, Runner

_KEPT_RECORDINGS = 32
_USES_WORTH_RECORDING = 8
_COUNTED_KEYS = 1024
_COUNT = np.dtype(np.int64)


@dataclass(slots=True)
class Call:
    """One call while its steps are followed. A step that sets a dimension changes it."""

    slots: list[Region]
    """A region for each slot but the constants."""
    sizes: Sizes
    owner: object
    """Recordings are kept apart for each owner, and go when that does."""
    resize: Callable[[Call, Mapping[str, int]], None]
    """Gives some dimensions new sizes, and the call's blocks room for them."""
    placement: Hashable = None
    """Which buffers its inputs and results are in, if a recording is tied to them."""
    displaced: Mapping[int, Region] | None = None
    """The call's own region for each slot that has a stand-in."""
    before_run: Callable[[Excerpt], None] | None = None

    def region(self, place: Place, size: int) -> Region:
        return self.slots[place.slot].part(place.offset, size)


Action: TypeAlias = Callable[[Call], None]


class Steps:
    def __init__(self, queue: Queue, runner: Runner, function: str, plan: Plan) -> None:
        self._queue, self._runner = queue, runner
        self._excerpt = partial(Excerpt, function, plan)
        self._runs: list[_Run] = []
        self._commands_seen = 0
        self._actions = self._prepare(plan.steps)
        self.numbers = _open_ones(run.numbers for run in self._runs)
        """The open lengths that recordings depend on."""

    def __call__(self, call: Call) -> None:
        for action in self._actions:
            action(call)

    def forget_recordings(self) -> None:
        for run in self._runs:
            run.recordings.clear()

    def _prepare(self, steps: Sequence[Step]) -> list[Action]:
        return list(map(self._action_of, steps))

    def _action_of(self, step: Step) -> Action:
        queue, runner = self._queue, self._runner
        match step:
            case Run(stages):
                self._runs.append(_Run(runner, self._excerpt(self._commands_seen, stages)))
                self._commands_seen += len(step.commands)
                return self._runs[-1]
            case Branch(flag, if_true, if_false):
                return partial(
                    _branch, queue, flag, self._prepare(if_true), self._prepare(if_false)
                )
            case Loop(flag, body):
                return partial(_loop, queue, flag, self._prepare(body))
            case Repeat(trips, body):
                return partial(_repeat, trips, self._prepare(body))
            case Check(requirements):
                return lambda call: check_requirements(requirements, call.sizes)
            case Invoke():
                return lambda call: runner.invoke(step.at(call.sizes), call.slots)
            case Write():
                return partial(_write, queue, step)
            case Measure():
                return partial(_measure, queue, step)
            case Assign(assigned, lengths, origin):
                return lambda call: _set(call, assigned, call.sizes.of(lengths), origin)


class _Recording(NamedTuple):
    launch: Launcher
    extents: tuple[int, ...]
    """The sizes of the buffers that it was recorded on, if it would refuse smaller ones."""


class _Run:
    """A run, with recordings for the latest few sets of grids and constants that calls have had.

    A device that can also take commands unrecorded does so until some numbers prove to be common.
    """

    def __init__(self, runner: Runner, excerpt: Excerpt) -> None:
        self._runner, self._excerpt = runner, excerpt
        self._uses = Uses()
        self.recordings: WeakKeyDictionary[object, dict[Hashable, _Recording]] = WeakKeyDictionary()
        commands = excerpt.commands
        self.numbers = _open_ones(
            (*x.grid, *x.constants) if isinstance(x, Launch) else (x.size,) for x in commands
        )
        launches = (x for x in commands if isinstance(x, Launch) and runner.records_extents)
        self._extents = _open_ones(launch.sizes for launch in launches)
        self._issue = runner.issuer(excerpt) if self.numbers else None
        self._latest: tuple[Sizes | None, tuple[int, ...], tuple[int, ...]] = None, (), ()
        """The last call's sizes, with the numbers and the extents that they gave."""

    def __call__(self, call: Call) -> None:
        if call.before_run is not None:
            call.before_run(self._excerpt)
        if call.sizes is not self._latest[0]:
            self._latest = call.sizes, call.sizes.of(self.numbers), call.sizes.of(self._extents)
        _, numbers, extents = self._latest
        key = call.placement, numbers
        if (recordings := self.recordings.get(call.owner)) is None:
            recordings = self.recordings[call.owner] = {}
        if (found := recordings.get(key)) is None or (
            found.extents is not extents and any(map(gt, found.extents, extents))
        ):
            if self._issue is not None and self._uses.is_rare(key):
                self._issue(call.slots, call.sizes)
                return
            if len(recordings) == _KEPT_RECORDINGS:
                del recordings[next(iter(recordings))]
            launch = self._runner.record(self._excerpt, call.slots, call.sizes)
            found = recordings[key] = _Recording(launch, extents)
        found.launch(call.slots)


class Uses:
    """Counts the calls that had no recording of their own."""

    def __init__(self) -> None:
        self._counts: Counter[Hashable] = Counter()

    def is_rare(self, key: Hashable) -> bool:
        """Counts one more. False each time that there have been enough to pay for a recording."""
        if len(self._counts) == _COUNTED_KEYS:
            self._counts.clear()
        self._counts[key] = (self._counts[key] + 1) % _USES_WORTH_RECORDING
        return self._counts[key] > 0


def _open_ones(lists: Iterable[Sequence[int]]) -> list[int]:
    return list({length: None for lengths in lists for length in lengths if is_open(length)})


def _branch(
    queue: Queue, flag: Place, if_true: Sequence[Action], if_false: Sequence[Action], call: Call
) -> None:
    for action in if_true if queue.holds(call.region(flag, 1)) else if_false:
        action(call)


def _loop(queue: Queue, flag: Place, body: Sequence[Action], call: Call) -> None:
    while queue.holds(call.region(flag, 1)):
        for action in body:
            action(call)


def _repeat(trips: int, body: Sequence[Action], call: Call) -> None:
    for _ in range(call.sizes[trips]):
        for action in body:
            action(call)


def _write(queue: Queue, step: Write, call: Call) -> None:
    words = np.array(call.sizes.of(step.words), np.uint32).view(np.uint8)
    queue.write(words, call.region(step.target, WORD * len(step.words)))


def _measure(queue: Queue, step: Measure, call: Call) -> None:
    counts = np.empty(len(step.measured), _COUNT)
    queue.download([call.region(step.counts, counts.nbytes)], [counts.view(np.uint8)])
    _set(call, step.measured, counts.tolist(), step.origin)


def _set(call: Call, dims: Sequence[Dim], sizes: Sequence[int], origin: Sequence[str]) -> None:
    for dim, size in zip(dims, sizes, strict=True):
        if not dim.min <= size <= dim.max:
            raise out_of_range(dim, size, origin)
    try:
        call.resize(call, {dim.name: size for dim, size in zip(dims, sizes, strict=True)})
    except FAILURES as error:
        lengths = ", ".join(map(str, sizes))
        raise DeviceError(
            f"{needer(origin)} computed a length of {lengths}, and the tensors of that length do "
            "not fit in the device's memory"
        ) from error
