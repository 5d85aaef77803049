"""An open device, whose work runs in the order that it was queued."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any

import iree.runtime as ireert
import numpy as np
from iree.runtime import BufferUsage, MemoryType

from dotfuse.dialects.dtypes import Array
from dotfuse.runtime.devices.found import Found, Kind
from dotfuse.runtime.memory import Block, Pool, Region

_STAGING_MEMORY = MemoryType.HOST_LOCAL | MemoryType.HOST_CACHED | MemoryType.DEVICE_VISIBLE
_MAPPED = BufferUsage.MAPPING_SCOPED | BufferUsage.MAPPING_PERSISTENT
_MAX_IN_FLIGHT = 12
_POLL_SECONDS = 0.02

Transfer = tuple[Any, Any, int, int, int]
"""A source and a target HalBuffer, an offset in each, and a size."""


class Queue:
    """A GPU under IREE. Callers hold `lock`, except to `finish`. Arrays here are flat bytes."""

    def __init__(self, found: Found, hal: Any) -> None:
        self.found, self.hal = found, hal
        self.lock = threading.RLock()
        self.pool = Pool(self._allocate)
        self._staging = Pool(self._allocate_staging)
        self._timeline = hal.create_semaphore(0)
        self._submitted = 0
        self._polls = found.kind < Kind.CPU

    def enter(self) -> None:
        """Makes the device usable on the calling thread."""

    def upload(self, arrays: Sequence[Array], targets: Sequence[Region]) -> None:
        """Queues copies to the device. The arrays may be changed as soon as it returns."""
        staged = [self._staging.take(array.size) for array in arrays]
        for array, region in zip(arrays, staged, strict=True):
            self._wait(region.lease.block.read_until)
            host_bytes(region)[:] = array
        self.copy(staged, targets)
        for region in staged:
            region.lease.block.read_until = self._submitted

    def download(self, sources: Sequence[Region], arrays: Sequence[Array]) -> None:
        """Fills the arrays, once the work queued so far is done."""
        staged = [self._staging.take(array.size) for array in arrays]
        self.copy(sources, staged)
        self.finish()
        for array, region in zip(arrays, staged, strict=True):
            array[:] = host_bytes(region)

    def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        self._transfer(
            [
                (a.lease.block.buffer, b.lease.block.buffer, a.offset, b.offset, a.size)
                for a, b in zip(sources, targets, strict=True)
            ]
        )

    def adopt(self, views: Sequence[Any]) -> list[Region]:
        """Copies of IREE's own results, which may share memory with an input or a weight."""
        regions = [self.pool.take(view.byte_length) for view in views]
        self._transfer(
            [
                (view.get_buffer(), region.lease.block.buffer, 0, 0, region.size)
                for view, region in zip(views, regions, strict=True)
            ]
        )
        self._wait(self._submitted)
        return regions

    def buffer_of(self, region: Region) -> Any:
        return region.lease.block.buffer

    def submit(self, context: Any, replay: Any, commands: Any, regions: Sequence[Region]) -> None:
        """Queues a command buffer through a function's `replay`."""
        self._wait(self._submitted - _MAX_IN_FLIGHT)
        arguments = ireert.VmVariantList(3 + 2 * len(regions))
        arguments.push_ref(ireert.HalFence.create_at(self._timeline, self._submitted))
        arguments.push_ref(ireert.HalFence.create_at(self._timeline, self._submitted + 1))
        arguments.push_ref(commands)
        for region in regions:
            arguments.push_ref(self.buffer_of(region))
            arguments.push_int(region.offset)
        try:
            context.invoke(replay, arguments, ireert.VmVariantList(0))
        except KeyboardInterrupt:
            self._submitted += 1  # Python notices Ctrl-C only after IREE has taken the work.
            raise
        self._submitted += 1

    def finish(self) -> None:
        self._wait(self._submitted)

    def _wait(self, submission: int) -> None:
        """Polls at first: a thread that sleeps in the driver wakes up late."""
        query = self._timeline.query
        if query() >= submission:
            return
        deadline = time.perf_counter() + _POLL_SECONDS
        while self._polls and time.perf_counter() < deadline:
            if query() >= submission:
                return
        self._timeline.wait(submission)

    def _transfer(self, transfers: Sequence[Transfer]) -> None:
        if not (transfers := [transfer for transfer in transfers if transfer[-1]]):
            return
        commands = ireert.HalCommandBuffer(self.hal)
        for transfer in transfers:
            commands.copy(*transfer)
        commands.end()
        before = self._submitted
        self.hal.queue_execute(commands, [(self._timeline, before)], [(self._timeline, before + 1)])
        self._submitted = before + 1

    def _allocate(self, size: int) -> Block:
        allocate = self.hal.allocator.allocate_buffer
        return Block(allocate(MemoryType.DEVICE_LOCAL, BufferUsage.DEFAULT, size))

    def _allocate_staging(self, size: int) -> Block:
        return self._allocate_mapped(_STAGING_MEMORY, BufferUsage.TRANSFER, size)

    def _allocate_mapped(self, memory: int, usage: int, size: int) -> Block:
        buffer = self.hal.allocator.allocate_buffer(memory, usage | _MAPPED, size)
        return Block(buffer, buffer.map().asarray([size], np.dtype(np.uint8)))


class HostQueue(Queue):
    """The CPU. Work is done by the time that it is queued, and all memory is the host's."""

    def upload(self, arrays: Sequence[Array], targets: Sequence[Region]) -> None:
        for array, target in zip(arrays, targets, strict=True):
            host_bytes(target)[:] = array

    def download(self, sources: Sequence[Region], arrays: Sequence[Array]) -> None:
        for source, array in zip(sources, arrays, strict=True):
            array[:] = host_bytes(source)

    def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        self.upload([host_bytes(source) for source in sources], targets)

    def submit(self, context: Any, replay: Any, commands: Any, regions: Sequence[Region]) -> None:
        try:
            super().submit(context, replay, commands, regions)
        finally:
            self.finish()

    def _allocate(self, size: int) -> Block:
        memory = MemoryType.HOST_LOCAL | MemoryType.DEVICE_VISIBLE
        return self._allocate_mapped(memory, BufferUsage.DEFAULT, size)


def host_bytes(region: Region) -> Array:
    host = region.lease.block.host
    assert host is not None
    return host[region.offset : region.offset + region.size]
