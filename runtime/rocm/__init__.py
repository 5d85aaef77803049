"""AMD cards, through HIP."""

from __future__ import annotations

from dotfuse.dialects.device import Device
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.driver import Driver
from dotfuse.runtime.found import Found
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.rocm import probe
from dotfuse.runtime.rocm.queue import HipQueue
from dotfuse.runtime.rocm.runner import HipRunner
from dotfuse.runtime.runner import Runner


class Rocm(Driver):
    def find(self) -> list[Found]:
        return probe.find()

    def shortcomings(self, device: Device, need: Device) -> list[str]:
        return [] if device.arch == need.arch else [f"that architecture (it is {device.arch})"]

    def open(self, found: Found, threads: int) -> Queue:
        return HipQueue(found)

    def load(self, archive: Archive, queue: Queue) -> Runner:
        assert isinstance(queue, HipQueue)
        return HipRunner(archive, queue)


DRIVER = Rocm()
