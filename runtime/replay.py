"""Calling a function by its plan: finding buffers for its slots, and following its steps."""

from __future__ import annotations

from collections.abc import Sequence

from dotfuse.dialects.dims import Sizes, is_open
from dotfuse.runtime.memory import ALIGNMENT, Launcher, Region, with_room
from dotfuse.runtime.plan import Plan, Stage
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import Excerpt, Runner
from dotfuse.runtime.signature import Specialization
from dotfuse.runtime.steps import Steps


class Replay:
    """Results get blocks of their own. Temporaries are kept: the next call runs after this one.

    A kept block of an open size grows to the most that any call has needed.
    """

    def __init__(
        self, queue: Queue, runner: Runner, plan: Plan, specialization: Specialization
    ) -> None:
        self.plan, self._queue, self._runner = plan, queue, runner
        self._function, inputs = specialization.function, len(specialization.inputs)
        self._slot_sizes = [x.shape.bytes for x in specialization.inputs] + list(plan.blocks)
        sizes = [output.shape.bytes for output in specialization.outputs]
        self._results = [(p.slot, p.offset, n) for p, n in zip(plan.results, sizes, strict=True)]
        # A plan that has open sizes gives each result a block.
        self._to_copy = [] if is_open(*sizes) else _not_self_contained(self._results, inputs)
        self._steps = Steps(queue, runner, self._function, plan)
        self._blocks = range(inputs, len(self._slot_sizes))
        self._kept: dict[int, Region] = {}
        self._fitted: Sizes | None = None
        if not plan.is_open:
            self._fit(Sizes())

    def __call__(self, inputs: Sequence[Region], sizes: Sizes) -> list[Region]:
        slots = self.slots(inputs, sizes)
        self._steps(slots, sizes)
        return self._detach([slots[slot].part(at, sizes[n]) for slot, at, n in self._results])

    def repeated(
        self, position: int, times: int, slots: Sequence[Region], sizes: Sizes
    ) -> Launcher:
        """One of the plan's commands many times over, for timing it."""
        stage = Stage.of([self.plan.commands[position]])
        excerpt = Excerpt(self._function, self.plan, position, [stage], times)
        return self._runner.record(excerpt, slots, sizes)

    def slots(self, inputs: Sequence[Region], sizes: Sizes) -> list[Region]:
        self._fit(sizes)
        kept, take, needed = self._kept, self._queue.pool.take, self._slot_sizes
        return [*inputs, *[kept.get(slot) or take(sizes[needed[slot]]) for slot in self._blocks]]

    def _kept_slots(self) -> Sequence[int]:
        returned = {place.slot for place in self.plan.results}
        return [slot for slot in self._blocks if slot not in returned]

    def _fit(self, sizes: Sizes) -> None:
        if sizes is self._fitted:
            return
        self._fitted = None
        for slot in self._kept_slots():
            length = self._slot_sizes[slot]
            if slot not in self._kept or self._kept[slot].size < sizes[length]:
                self._steps.forget_recordings()
                self._kept.pop(slot, None)  # First, so that the old and the new never add up.
                size = with_room(sizes[length]) if is_open(length) else length
                self._kept[slot] = self._queue.pool.take_for_good(size)
        self._fitted = sizes

    def _detach(self, results: list[Region]) -> list[Region]:
        """Results that share memory with nothing, and that a kernel could take as they are."""
        for position in self._to_copy:
            (results[position],) = self._queue.copies_of([results[position]])
        return results


class FixedReplay(Replay):
    """For commands that cannot be pointed at other buffers: data is copied in and out."""

    def slots(self, inputs: Sequence[Region], sizes: Sizes) -> list[Region]:
        self._fit(sizes)
        slots = [self._kept[slot] for slot in self._kept_slots()]
        self._queue.copy(inputs, slots[: len(inputs)])
        return slots

    def _kept_slots(self) -> Sequence[int]:
        return range(len(self._slot_sizes))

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
