"""Calling a function by its plan: finding buffers for its slots, and following its steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from dotfuse.dialects.dims import Sizes, dims_in, is_open
from dotfuse.runtime.memory import ALIGNMENT, Launcher, Region, with_room
from dotfuse.runtime.plan import Plan, Stage
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import Excerpt, Runner
from dotfuse.runtime.signature import Specialization
from dotfuse.runtime.state import Storage
from dotfuse.runtime.steps import Call, Steps

_LEAST_OPEN_BLOCK = 64 << 10
"""The least bytes of a block of open size, so that a small one, such as a mask, seldom grows."""


class Replay:
    """The buffers and steps of one function. Each call gets new results, but reuses temporaries.

    A kept block of an open size grows to the most that any call has needed.
    """

    def __init__(
        self, queue: Queue, runner: Runner, plan: Plan, specialization: Specialization
    ) -> None:
        self.plan, self._queue, self._runner = plan, queue, runner
        self._function, arguments = specialization.function, specialization.arguments.values()
        self._slot_sizes = [shape.bytes for shape in arguments] + list(plan.blocks)
        self._inputs = range(len(specialization.inputs))
        self._blocks = range(len(arguments), len(self._slot_sizes))
        sizes = [output.shape.bytes for output in specialization.outputs]
        self._results = [(p.slot, p.offset, n) for p, n in zip(plan.results, sizes, strict=False)]
        # A plan that has open sizes gives each result a block.
        self._to_copy = (
            [] if is_open(*sizes) else _not_self_contained(self._results, len(arguments))
        )
        self._steps = Steps(queue, runner, self._function, plan)
        self._unmeasured = {dim.name: dim.min for dim in specialization.inner_dims}
        self._depending = {
            dim.name: [x for x in self._blocks if dim in dims_in([self._slot_sizes[x]])]
            for dim in specialization.inner_dims
        }
        self._kept: dict[int, Region] = {}
        self._to_keep = self._kept_slots()
        self._fitted: Sizes | None = None
        if not plan.is_open:
            self._fit(Sizes())

    def begin(
        self,
        inputs: Sequence[Region],
        sizes: Sizes,
        state: Storage | None = None,
        given: Mapping[int, Region] | None = None,
    ) -> Call:
        """`given` has the caller's memory for some blocks, by slot."""
        if self._unmeasured:
            sizes = Sizes(sizes.by_name | self._unmeasured)
        self._fit(sizes)
        kept = {**self._kept, **given} if given else self._kept
        take, needed = self._queue.pool.take, self._slot_sizes
        blocks = [kept.get(slot) or take(sizes[needed[slot]]) for slot in self._blocks]
        slots = [*inputs, *(state.regions if state else ()), *blocks]
        return Call(slots, sizes, self, self.resize)

    def finish(self, call: Call) -> list[Region]:
        """Follows the steps, and gives the results."""
        self._follow(call)
        slots, sizes = call.slots, call.sizes
        return self._detach([slots[x].part(at, sizes[n]) for x, at, n in self._results])

    def run_into(self, inputs: Sequence[Region], sizes: Sizes, outputs: Sequence[Region]) -> None:
        """A whole call that measures nothing. The outputs must overlap no other memory of it."""
        own, rest = self._by_block
        call = self.begin(inputs, sizes, given={slot: outputs[i] for slot, i in own.items()})
        self._follow(call)
        for position in rest:
            (slot, offset, _), output = self._results[position], outputs[position]
            self._queue.copy([call.slots[slot].part(offset, output.size)], [output])

    def blocks_in(self, targets: Sequence[Region], inputs: Sequence[Region]) -> dict[int, Region]:
        """By slot, those of a caller's places for the results that can serve as blocks.

        That is none here, since another library's tensor may overlap any of them.
        """
        return {}

    @cached_property
    def _by_block(self) -> tuple[dict[int, int], list[int]]:
        """The position of the result that fills each block, and those of the other results."""
        own = {
            slot: position
            for position, (slot, _, size) in enumerate(self._results)
            if slot in self._blocks and slot not in self._to_keep and size == self._slot_sizes[slot]
        }
        return own, sorted(set(range(len(self._results))).difference(own.values()))

    def resize(self, call: Call, changes: Mapping[str, int]) -> None:
        """A block that grows in the middle of a call keeps its content."""
        call.sizes = sizes = Sizes(call.sizes.by_name | dict(changes))
        for slot in {slot for name in changes for slot in self._depending[name]}:
            old, size = call.slots[slot], sizes[self._slot_sizes[slot]]
            if old.size < size:
                if slot in self._kept:
                    call.slots[slot] = self._keep(slot, size)
                else:
                    call.slots[slot] = self._queue.pool.take(with_room(size))
                self._queue.copy([old], [call.slots[slot].part(0, old.size)])

    def repeated(self, position: int, times: int, call: Call) -> Launcher:
        """One of the plan's commands many times over, for timing it."""
        stage = Stage.of([self.plan.commands[position]])
        excerpt = Excerpt(self._function, self.plan, position, [stage], times)
        return self._runner.record(excerpt, call.slots, call.sizes)

    def _follow(self, call: Call) -> None:
        self._steps(call)

    def _kept_slots(self) -> Sequence[int]:
        returned = {place.slot for place in self.plan.results}
        return [slot for slot in self._blocks if slot not in returned]

    def _fit(self, sizes: Sizes) -> None:
        if sizes is self._fitted:
            return
        self._fitted = None
        for slot in self._to_keep:
            size = sizes[self._slot_sizes[slot]]
            if slot not in self._kept or self._kept[slot].size < size:
                self._steps.forget_recordings()
                self._kept.pop(slot, None)  # First, so that the old and the new never add up.
                self._keep(slot, size)
        self._fitted = sizes

    def _keep(self, slot: int, size: int) -> Region:
        self._kept[slot] = self._lasting(slot, size)
        self._steps.forget_recordings()
        return self._kept[slot]

    def _lasting(self, slot: int, size: int) -> Region:
        if is_open(self._slot_sizes[slot]):
            size = max(with_room(size), _LEAST_OPEN_BLOCK)
        return self._queue.pool.take_for_good(size)

    def _detach(self, results: list[Region]) -> list[Region]:
        """Results that share memory with nothing, and that a kernel could take as they are."""
        for position in self._to_copy:
            (results[position],) = self._queue.copies_of([results[position]])
        return results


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
