"""NVIDIA cards, through the CUDA driver."""

from __future__ import annotations

from dotfuse.dialects.device import Device
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.cuda import probe
from dotfuse.runtime.cuda.queue import CudaQueue
from dotfuse.runtime.cuda.runner import CudaRunner
from dotfuse.runtime.driver import Driver, workgroup_shortcomings
from dotfuse.runtime.found import Found
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import Runner

_HOPPER = 90


class Cuda(Driver):
    def find(self) -> list[Found]:
        return probe.find()

    def shortcomings(self, device: Device, need: Device) -> list[str]:
        """PTX runs on any later card, unless it is for Hopper and so uses wgmma."""
        have, needed = probe.compute_capability(device.arch), probe.compute_capability(need.arch)
        runs = have == needed if needed == _HOPPER else have >= needed
        lacks = [] if runs else [f"that architecture (it is {device.arch})"]
        return lacks + workgroup_shortcomings(device, need)

    def open(self, found: Found, threads: int) -> Queue:
        return CudaQueue(found)

    def load(self, archive: Archive, queue: Queue) -> Runner:
        assert isinstance(queue, CudaQueue)
        return CudaRunner(archive, queue)


DRIVER = Cuda()
