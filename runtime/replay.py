"""Calling a function by its plan: finding buffers for its slots, and its results in them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from dotfuse.runtime.memory import ALIGNMENT, Launcher, Region
from dotfuse.runtime.plan import Plan
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.signature import Specialization

Recorder: TypeAlias = Callable[[Sequence[Region], tuple[int, int] | None], Launcher]
"""Prepares a plan's commands on these slots; or given (index, count), one command many times."""


class Replay:
    """Results get blocks of their own. Temporaries are kept: the next call runs after this one."""

    def __init__(
        self, queue: Queue, plan: Plan, specialization: Specialization, record: Recorder
    ) -> None:
        self.plan, self.record, self._queue = plan, record, queue
        self._launch: Launcher | None = None
        self._input_sizes = [tensor.shape.bytes for tensor in specialization.inputs]
        sizes = [output.shape.bytes for output in specialization.outputs]
        self._results = [(p.slot, p.offset, n) for p, n in zip(plan.results, sizes, strict=True)]
        self._to_copy = _not_self_contained(self._results, len(self._input_sizes))
        self._keep()

    def __call__(self, inputs: Sequence[Region]) -> list[Region]:
        slots = self.slots(inputs)
        if self._launch is None:
            self._launch = self.record(slots, None)
        self._launch(slots)
        return self._detach([slots[slot].part(start, size) for slot, start, size in self._results])

    def slots(self, inputs: Sequence[Region]) -> list[Region]:
        take = self._queue.pool.take
        return [*inputs, *[kept or take(size) for size, kept in self._blocks]]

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
