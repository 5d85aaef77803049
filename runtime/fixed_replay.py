"""Calling a function on a device whose commands cannot be pointed at other buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from dotfuse.dialects.dims import Sizes
from dotfuse.runtime.memory import Region, placement_of
from dotfuse.runtime.plan import Plan
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.replay import Replay
from dotfuse.runtime.runner import Runner
from dotfuse.runtime.signature import Specialization
from dotfuse.runtime.state import Storage
from dotfuse.runtime.steps import Call, Uses

_KEPT_PLACEMENTS = 16
_BYTES_PER_COMMAND = 4 << 20
"""About what a card copies in the time that the host takes to record one command."""
_COMMANDS_TO_BEGIN = 8
"""What starting a recording costs, in commands."""


class FixedReplay(Replay):
    """Commands are recorded on a call's own inputs and results, which the pool hands out again.

    Until those buffers have come up a few times, and if copying is quicker than recording, the data
    goes through stand-ins instead. A state has no stand-in, and recordings of its own.
    """

    def __init__(
        self, queue: Queue, runner: Runner, plan: Plan, specialization: Specialization
    ) -> None:
        super().__init__(queue, runner, plan, specialization)
        used = {place.slot for command in plan.commands for place in command.places}
        # A decoder's step is given some inputs that only its first call reads.
        self._read = [slot for slot in self._inputs if slot in used or not plan.is_straight]
        self._written = [slot for slot in self._blocks if slot not in self._to_keep]
        self._moving = [*self._read, *self._written]
        self._most_copied = (len(plan.commands) + _COMMANDS_TO_BEGIN) * _BYTES_PER_COMMAND
        self._numbers = self._steps.numbers if plan.is_straight else []
        self._alignment = queue.found.device.binding_alignment
        self._stand_ins: dict[int, Region] = {}
        self._uses = Uses()
        self._common: dict[Hashable, None] = {}

    def begin(
        self,
        inputs: Sequence[Region],
        sizes: Sizes,
        state: Storage | None = None,
        given: Mapping[int, Region] | None = None,
    ) -> Call:
        call = super().begin(inputs, sizes, state, given)
        call.owner = state or self
        own = [call.slots[slot] for slot in self._moving]
        call.placement = placement_of(own)
        key = call.placement, call.sizes.of(self._numbers)
        if key not in self._common and not self._is_worth_recording(key, own):
            self._displace(call)
        return call

    def blocks_in(self, targets: Sequence[Region], inputs: Sequence[Region]) -> dict[int, Region]:
        """A call that may be refused half way gets none, so that it leaves them as they were."""
        users = Counter(region.lease for region in (*targets, *inputs))
        own = self._by_block[0] if self.plan.is_straight else {}
        return {slot: targets[i] for slot, i in own.items() if users[targets[i].lease] == 1}

    def _is_worth_recording(self, key: Hashable, own: Sequence[Region]) -> bool:
        if any(region.offset % self._alignment for region in own):
            return False
        if sum(region.size for region in own) <= self._most_copied and self._uses.is_rare(key):
            return False
        if len(self._common) == _KEPT_PLACEMENTS:
            del self._common[next(iter(self._common))]
        self._common[key] = None
        return True

    def _displace(self, call: Call) -> None:
        slots, stand_ins = call.slots, self._stand_ins
        call.displaced = own = {slot: slots[slot] for slot in self._moving}
        for slot, region in own.items():
            if slot not in stand_ins or stand_ins[slot].size < region.size:
                stand_ins.pop(slot, None)  # First, so that the old and the new never add up.
                stand_ins[slot] = self._lasting(slot, region.size)
            slots[slot] = stand_ins[slot].part(0, region.size)
        call.placement = placement_of([slots[slot] for slot in own])
        self._queue.copy([own[slot] for slot in self._read], [slots[slot] for slot in self._read])

    def _follow(self, call: Call) -> None:
        self._steps(call)
        if own := call.displaced:
            written = self._written
            self._queue.copy([call.slots[x] for x in written], [own[x] for x in written])
            for slot, region in own.items():
                call.slots[slot] = region

    def _kept_slots(self) -> Sequence[int]:
        """A result of a measured size may need a larger block in the middle of a call."""
        measured = {slot for slots in self._depending.values() for slot in slots}
        return sorted(measured.union(super()._kept_slots()))

    def _detach(self, results: list[Region]) -> list[Region]:
        for position, (slot, _, _) in enumerate(self._results):
            if slot in self._kept and position not in self._to_copy:
                (results[position],) = self._queue.copies_of([results[position]])
        return super()._detach(results)
