"""A device that IREE drives."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

import iree.runtime as ireert
import numpy as np
from iree.runtime import BufferUsage, MemoryType
from iree.runtime._binding import create_hal_driver, disable_leak_checker

from dotfuse.runtime.found import Found
from dotfuse.runtime.memory import Block, Region
from dotfuse.runtime.submissions import MAX_IN_FLIGHT, NumberedQueue

HOST_MEMORY = MemoryType.HOST_LOCAL | MemoryType.DEVICE_VISIBLE
_MAPPED = BufferUsage.MAPPING_SCOPED | BufferUsage.MAPPING_PERSISTENT


@cache
def vm_instance() -> Any:
    disable_leak_checker()  # Open devices last as long as the process, which it would report.
    return ireert.VmInstance()


class HalQueue(NumberedQueue):
    def __init__(self, found: Found, hal: Any) -> None:
        super().__init__(found)
        vm_instance()
        self.hal = hal
        self._timeline = self.hal.create_semaphore(0)
        # At exit Python frees objects in any order, and a device must outlive what was made on it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def close(self) -> None:
        """Frees the device, and stops its threads. Nothing that was made on it may be left."""
        self.finish()
        del self._timeline, self.pool, self._buffers, self._fetched, self.hal
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(self))

    def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        if not (pairs := [pair for pair in zip(sources, targets, strict=True) if pair[0].size]):
            return
        commands = ireert.HalCommandBuffer(self.hal)
        for source, target in pairs:
            commands.copy(source.buffer, target.buffer, source.offset, target.offset, source.size)
        commands.end()
        waits, signals = [(self._timeline, self._last)], [(self._timeline, self._last + 1)]
        self._submit(self.hal.queue_execute, commands, waits, signals)

    def replay(self, context: Any, function: Any, commands: Any, slots: Sequence[Region]) -> None:
        """Queues a command buffer through a function's `replay`."""
        arguments = ireert.VmVariantList(3 + 2 * len(slots))
        arguments.push_ref(ireert.HalFence.create_at(self._timeline, self._last))
        arguments.push_ref(ireert.HalFence.create_at(self._timeline, self._last + 1))
        arguments.push_ref(commands)
        for region in slots:
            arguments.push_ref(region.buffer)
            arguments.push_int(region.offset)
        self._submit(context.invoke, function, arguments, ireert.VmVariantList(0))

    def _submit(self, function: Any, *arguments: Any) -> None:
        self._wait(self._last - MAX_IN_FLIGHT)
        self._last += 1  # First, since Python notices Ctrl-C only after IREE has taken the work.
        try:
            function(*arguments)
        except Exception:
            self._last -= 1
            raise

    def _is_done(self, submission: int, timeout: int) -> bool:
        if timeout:
            return bool(self._timeline.wait(submission, timeout))
        return bool(self._timeline.query() >= submission)

    def _allocate(self, size: int) -> Block:
        allocate = self.hal.allocator.allocate_buffer
        return Block(allocate(MemoryType.DEVICE_LOCAL, BufferUsage.DEFAULT, size))

    def _allocate_pinned(self, size: int) -> Block:
        memory = HOST_MEMORY | MemoryType.HOST_CACHED
        return self._allocate_mapped(memory, BufferUsage.TRANSFER, size)

    def _allocate_mapped(self, memory: int, usage: int, size: int) -> Block:
        buffer = self.hal.allocator.allocate_buffer(memory, usage | _MAPPED, size)
        return Block(buffer, buffer.map().asarray([size], np.dtype(np.uint8)))


def device_at(uri: str) -> Any:
    """IREE's device of a name such as `hip://0`."""
    return create_hal_driver(uri).create_device_by_uri(uri)
