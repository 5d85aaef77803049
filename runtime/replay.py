"""Calling a function by its plan: finding buffers for its slots, and following its steps."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from dotfuse.runtime.memory import ALIGNMENT, Launcher, Region
from dotfuse.runtime.plan import Branch, Invoke, Loop, Place, Plan, Run, Stage, Step
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import Excerpt, Runner
from dotfuse.runtime.signature import Specialization


class Replay:
    """Results get blocks of their own. Temporaries are kept: the next call runs after this one."""

    def __init__(
        self, queue: Queue, runner: Runner, plan: Plan, specialization: Specialization
    ) -> None:
        self.plan, self._queue, self._runner = plan, queue, runner
        self._excerpt = partial(Excerpt, specialization.function, plan)
        self._input_sizes = [tensor.shape.bytes for tensor in specialization.inputs]
        sizes = [output.shape.bytes for output in specialization.outputs]
        self._results = [(p.slot, p.offset, n) for p, n in zip(plan.results, sizes, strict=True)]
        self._to_copy = _not_self_contained(self._results, len(self._input_sizes))
        self._commands_seen = 0
        self._steps = self._prepare(plan.steps)
        self._keep()

    def __call__(self, inputs: Sequence[Region]) -> list[Region]:
        slots = self.slots(inputs)
        for step in self._steps:
            step(slots)
        return self._detach([slots[slot].part(start, size) for slot, start, size in self._results])

    def repeated(self, position: int, times: int, slots: Sequence[Region]) -> Launcher:
        """One of the plan's commands many times over, for timing it."""
        stage = Stage.of([self.plan.commands[position]])
        return self._runner.record(self._excerpt(position, [stage], times), slots)

    def slots(self, inputs: Sequence[Region]) -> list[Region]:
        take = self._queue.pool.take
        return [*inputs, *[kept or take(size) for size, kept in self._blocks]]

    def _prepare(self, steps: Sequence[Step]) -> list[Launcher]:
        return list(map(self._launcher_of, steps))

    def _launcher_of(self, step: Step) -> Launcher:
        match step:
            case Run(stages):
                excerpt = self._excerpt(self._commands_seen, stages)
                self._commands_seen += len(step.commands)
                return _recorded_on_first_use(self._runner, excerpt)
            case Branch(flag, if_true, if_false):
                bodies = self._prepare(if_true), self._prepare(if_false)
                return partial(_branch, self._queue, flag, *bodies)
            case Loop(flag, body):
                return partial(_loop, self._queue, flag, self._prepare(body))
            case Invoke():
                return partial(self._runner.invoke, step)

    def _keep(self) -> None:
        returned = {place.slot for place in self.plan.results}
        self._blocks = [
            (size, None if slot in returned else self._queue.pool.take_for_good(size))
            for slot, size in enumerate(self.plan.blocks, len(self._input_sizes))
        ]

    def _detach(self, results: list[Region]) -> list[Region]:
        """Results that share memory with nothing, and that a kernel could take as they are."""
        for position in self._to_copy:
            (results[position],) = self._queue.copies_of([results[position]])
        return results


class FixedReplay(Replay):
    """For commands that cannot be pointed at other buffers: data is copied in and out."""

    def slots(self, inputs: Sequence[Region]) -> list[Region]:
        self._queue.copy(inputs, self._slots[: len(inputs)])
        return self._slots

    def _keep(self) -> None:
        sizes = (*self._input_sizes, *self.plan.blocks)
        self._slots = [self._queue.pool.take_for_good(size) for size in sizes]

    def _detach(self, results: list[Region]) -> list[Region]:
        return self._queue.copies_of(results)


def _recorded_on_first_use(runner: Runner, excerpt: Excerpt) -> Launcher:
    recorded: list[Launcher] = []

    def launch(slots: Sequence[Region]) -> None:
        if not recorded:
            recorded.append(runner.record(excerpt, slots))
        recorded[0](slots)

    return launch


def _branch(
    queue: Queue,
    flag: Place,
    if_true: Sequence[Launcher],
    if_false: Sequence[Launcher],
    slots: Sequence[Region],
) -> None:
    for step in if_true if queue.holds(slots[flag.slot].part(flag.offset, 1)) else if_false:
        step(slots)


def _loop(queue: Queue, flag: Place, body: Sequence[Launcher], slots: Sequence[Region]) -> None:
    byte = slots[flag.slot].part(flag.offset, 1)
    while queue.holds(byte):
        for step in body:
            step(slots)


def _not_self_contained(results: Sequence[tuple[int, int, int]], inputs: int) -> list[int]:
    """Which (slot, offset, size) lie in an input or in another result, or are not aligned."""
    positions, reached = [], (0, 0)
    for position in sorted(range(len(results)), key=results.__getitem__):
        slot, offset, size = results[position]
        if slot < inputs or (slot, offset) < reached or offset % ALIGNMENT:
            positions.append(position)
        else:
            reached = slot, offset + size
    return positions
