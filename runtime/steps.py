"""A plan's steps as functions that queue its work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeAlias

from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.dims.binding import check_requirements
from dotfuse.runtime.memory import Launcher, Region
from dotfuse.runtime.plan import Branch, Check, Invoke, Loop, Place, Plan, Run, Step
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import Excerpt, Runner

Action: TypeAlias = Callable[[Sequence[Region], Sizes], None]

_KEPT_RECORDINGS = 32
_USES_WORTH_RECORDING = 8
_COUNTED_SIZES = 1024


class Steps:
    """Call it with a region for each slot but the constants, and the sizes of the dimensions."""

    def __init__(self, queue: Queue, runner: Runner, function: str, plan: Plan) -> None:
        self._queue, self._runner = queue, runner
        self._excerpt = partial(Excerpt, function, plan)
        self._runs: list[_Run] = []
        self._commands_seen = 0
        self._actions = self._prepare(plan.steps)

    def __call__(self, slots: Sequence[Region], sizes: Sizes) -> None:
        for action in self._actions:
            action(slots, sizes)

    def forget_recordings(self) -> None:
        for run in self._runs:
            run.recordings.clear()

    def _prepare(self, steps: Sequence[Step]) -> list[Action]:
        return list(map(self._action_of, steps))

    def _action_of(self, step: Step) -> Action:
        match step:
            case Run(stages):
                self._runs.append(_Run(self._runner, self._excerpt(self._commands_seen, stages)))
                self._commands_seen += len(step.commands)
                return self._runs[-1]
            case Branch(flag, if_true, if_false):
                bodies = self._prepare(if_true), self._prepare(if_false)
                return partial(_branch, self._queue, flag, *bodies)
            case Loop(flag, body):
                return partial(_loop, self._queue, flag, self._prepare(body))
            case Check(requirements):
                return lambda _, sizes: check_requirements(requirements, sizes)
            case Invoke():
                return lambda slots, sizes: self._runner.invoke(step.at(sizes), slots)


class _Run:
    """It is recorded for the sizes of a call, and the latest few recordings are kept.

    A device that can also take commands unrecorded does so until some sizes prove to be common.
    """

    def __init__(self, runner: Runner, excerpt: Excerpt) -> None:
        self._runner, self._excerpt = runner, excerpt
        self._issue = runner.issuer(excerpt) if excerpt.plan.is_open else None
        self._uses: Counter[Hashable] = Counter()
        self.recordings: dict[Hashable, Launcher] = {}

    def __call__(self, slots: Sequence[Region], sizes: Sizes) -> None:
        key = tuple(sizes.by_name.values())
        if (launch := self.recordings.get(key)) is None:
            if self._issue is not None and self._is_rare(key):
                self._issue(slots, sizes)
                return
            if len(self.recordings) == _KEPT_RECORDINGS:
                del self.recordings[next(iter(self.recordings))]
            launch = self.recordings[key] = self._runner.record(self._excerpt, slots, sizes)
        launch(slots)

    def _is_rare(self, key: Hashable) -> bool:
        if len(self._uses) == _COUNTED_SIZES:
            self._uses.clear()
        self._uses[key] = (self._uses[key] + 1) % _USES_WORTH_RECORDING
        return self._uses[key] > 0


def _branch(
    queue: Queue,
    flag: Place,
    if_true: Sequence[Action],
    if_false: Sequence[Action],
    slots: Sequence[Region],
    sizes: Sizes,
) -> None:
    for action in if_true if queue.holds(slots[flag.slot].part(flag.offset, 1)) else if_false:
        action(slots, sizes)


def _loop(
    queue: Queue, flag: Place, body: Sequence[Action], slots: Sequence[Region], sizes: Sizes
) -> None:
    byte = slots[flag.slot].part(flag.offset, 1)
    while queue.holds(byte):
        for action in body:
            action(slots, sizes)
