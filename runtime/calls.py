"""A file on a device, and the plan that each of its functions is called by."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dotfuse.runtime.archive import Archive
from dotfuse.runtime.binding import Entry, bind_inputs
from dotfuse.runtime.devices import architecture_for, driver_of
from dotfuse.runtime.fixed_replay import FixedReplay
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan_format import plain_call
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.replay import Replay
from dotfuse.runtime.runner import Runner
from dotfuse.runtime.signature import Specialization
from dotfuse.runtime.state import DeviceState
from dotfuse.runtime.steps import Call


class Loaded:
    """Use it inside `with queue:`."""

    def __init__(self, archive: Archive, queue: Queue, runner: Runner | None = None) -> None:
        self.queue, self._archive = queue, archive
        self._driver = driver_of(queue.found.device.api)
        self._runner = runner or self._driver.load(archive, queue)
        self._calls: dict[str, Replay] = {}
        first, *others = archive.signature.specializations
        for function in [first, *(others if first.state else ())]:  # No step should have to wait.
            self.call_of(function)

    def call(
        self,
        entry: Entry,
        inputs: Mapping[str, Any],
        state: DeviceState | None,
        targets: Sequence[Region] | None = None,
    ) -> tuple[Entry, list[Region]]:
        """Queues a call. The entry that it gives also has the sizes that depend on the data.

        A result may be written straight to its one of the `targets`.
        """
        function = entry.specialization
        replay, call = self.begin(entry, inputs, state, targets)
        results = replay.finish(call)
        if state is not None:
            state.lens = entry.state_after
        return Entry(function, call.sizes) if function.inner_dims else entry, results

    def begin(
        self,
        entry: Entry,
        inputs: Mapping[str, Any],
        state: DeviceState | None,
        targets: Sequence[Region] | None = None,
    ) -> tuple[Replay, Call]:
        """A call with all its buffers, of which no step has run. The state keeps its length."""
        replay, regions = self.call_of(entry.specialization), bind_inputs(entry, inputs, self.queue)
        storage = None
        if state is not None:
            storage = state.prepare(self.queue, entry.state_before, entry.state_after)
        given = replay.blocks_in(targets, regions) if targets else None
        return replay, replay.begin(regions, entry.sizes, storage, given)

    def call_of(self, specialization: Specialization) -> Replay:
        if specialization.function not in self._calls:
            self._calls[specialization.function] = self._prepare(specialization)
            if not self._driver.is_host:
                self._archive.release_pages()
        return self._calls[specialization.function]

    def _prepare(self, specialization: Specialization) -> Replay:
        architecture = architecture_for(self._archive.signature.devices, self.queue.found.device)
        plan = self._archive.plan(specialization.function, architecture)
        if plan is None or not self._runner.prepare(plan):
            return Replay(self.queue, self._runner, plain_call(specialization), specialization)
        kind = FixedReplay if self._runner.has_fixed_slots else Replay
        return kind(self.queue, self._runner, plan, specialization)
