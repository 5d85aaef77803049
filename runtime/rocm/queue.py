"""An AMD card, opened through HIP."""

from __future__ import annotations

import threading
from ctypes import c_size_t, c_void_p
from functools import partial

from dotfuse.runtime.found import Found
from dotfuse.runtime.memory import Region
from dotfuse.runtime.rocm.api import ANY_DIRECTION, STREAM, library
from dotfuse.runtime.streams import StreamApi, StreamQueue, pointer

_NON_BLOCKING = 1
_WITHOUT_TIMING = 2


class _Visits(threading.local):
    """The devices that a thread is to go back to. Its current one is also torch's."""

    def __init__(self) -> None:
        self.left: list[int] = []


class HipQueue(StreamQueue):
    def __init__(self, found: Found) -> None:
        self.hip = hip = library()
        api = StreamApi(
            new_stream=partial(hip.handle, "hipStreamCreateWithFlags", _NON_BLOCKING),
            is_idle=partial(hip.succeeds, "hipStreamQuery"),
            wait_for_stream=hip.hipStreamSynchronize,
            new_event=partial(hip.handle, "hipEventCreateWithFlags", _WITHOUT_TIMING),
            record_event=hip.hipEventRecord,
            wait_for_event=hip.hipEventSynchronize,
            make_stream_wait=hip.hipStreamWaitEvent,
            allocate=partial(hip.handle, "hipMalloc"),
            free=hip.hipFree,
            allocate_pinned=partial(hip.handle, "hipHostMalloc"),
            free_pinned=hip.hipHostFree,
        )
        super().__init__(found, api, c_void_p(STREAM))
        self._visits = _Visits()

    def _copy(self, source: Region, target: Region, stream: c_void_p) -> None:
        size = c_size_t(source.size)
        self.hip.hipMemcpyAsync(pointer(target), pointer(source), size, ANY_DIRECTION, stream)

    def _attach(self) -> None:
        self._visits.left.append(self.hip.integer("hipGetDevice"))
        self.hip.hipSetDevice(self.found.ordinal)

    def _detach(self) -> None:
        self.hip.hipSetDevice(self._visits.left.pop())
