"""The host's processor."""

from __future__ import annotations

from dotfuse.dialects.device import Device
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.cpu import probe
from dotfuse.runtime.cpu.queue import HostQueue
from dotfuse.runtime.cpu.runner import runner_for
from dotfuse.runtime.driver import Driver
from dotfuse.runtime.found import Found
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import Runner


class Cpu(Driver):
    is_host = True

    def find(self) -> list[Found]:
        return probe.find()

    def shortcomings(self, device: Device, need: Device) -> list[str]:
        needed = need.features | probe.X86_LEVELS.get(need.arch, frozenset())
        missing = sorted(needed - device.features)
        return [f"the features {', '.join(missing)}"] if missing else []

    def open(self, found: Found, threads: int) -> Queue:
        return HostQueue(found, threads)

    def load(self, archive: Archive, queue: Queue) -> Runner:
        assert isinstance(queue, HostQueue)
        return runner_for(archive, queue)


DRIVER = Cpu()
