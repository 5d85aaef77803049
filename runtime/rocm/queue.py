"""An AMD card, opened through HIP."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p
from functools import partial
from weakref import finalize

from dotfuse.runtime.found import Found
from dotfuse.runtime.memory import Block, Region, bytes_at
from dotfuse.runtime.queues import StagedQueue
from dotfuse.runtime.rocm.api import ANY_DIRECTION, STREAM, library

_WITHOUT_TIMING = 2


class _Visits(threading.local):
    """The devices that a thread is to go back to. Its current one is also torch's."""

    def __init__(self) -> None:
        self.left: list[int] = []


class HipQueue(StagedQueue):
    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.hip, self._visits = library(), _Visits()
        with self:
            self._staged = self._new_event()

    def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source.size:
                ends = pointer(target), pointer(source)
                self.hip.hipMemcpyAsync(*ends, c_size_t(source.size), ANY_DIRECTION, STREAM)
            if source.lease.block.host is not None or target.lease.block.host is not None:
                self.hip.hipEventRecord(self._staged, STREAM)

    def finish(self) -> None:
        self.hip.hipStreamSynchronize(STREAM)

    def _marker(self) -> Callable[[], None]:
        event = self._new_event()
        self.hip.hipEventRecord(event, STREAM)
        wait = partial(self.hip.hipEventSynchronize, event)
        finalize(wait, self.hip.hipEventDestroy, event).atexit = False
        return wait

    def _new_event(self) -> c_void_p:
        return self.hip.handle("hipEventCreateWithFlags", _WITHOUT_TIMING)

    def _attach(self) -> None:
        self._visits.left.append(self.hip.integer("hipGetDevice"))
        self.hip.hipSetDevice(self.found.ordinal)

    def _detach(self) -> None:
        self.hip.hipSetDevice(self._visits.left.pop())

    def _is_done(self, submission: int, timeout: int) -> bool:
        """Only staging memory is waited for by number, and its last use covers the others."""
        self.hip.hipEventSynchronize(self._staged)
        return True

    def _allocate_staging(self, size: int) -> Block:
        start = self.hip.handle("hipHostMalloc", c_size_t(size), 0)
        block = Block(start.value, bytes_at(start, size))
        self.free_with(block, partial(self.hip.hipHostFree, start))
        return block

    def _allocate(self, size: int) -> Block:
        start = self.hip.handle("hipMalloc", c_size_t(size))
        block = Block(start.value)
        self.free_with(block, partial(self.hip.hipFree, start))
        return block


def pointer(region: Region) -> c_void_p:
    return c_void_p(region.buffer + region.offset)
