"""A device of CUDA or HIP, whose streams, events and memory differ only in their names."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_size_t, c_void_p
from functools import cached_property, partial
from typing import NamedTuple

from dotfuse.runtime.found import Found
from dotfuse.runtime.memory import Block, Region, bytes_at
from dotfuse.runtime.staging import Buffer, Marker, Pieces, StagedQueue, room_for

_LEAST_ASIDE = 1 << 20


class StreamApi(NamedTuple):
    """The driver's functions. Those that make something return it."""

    new_stream: Callable[[], c_void_p]
    """One that does not wait for the default stream."""
    is_idle: Callable[[c_void_p], bool]
    wait_for_stream: Callable[[c_void_p], None]
    new_event: Callable[[], c_void_p]
    record_event: Callable[[c_void_p, c_void_p], None]
    wait_for_event: Callable[[c_void_p], None]
    make_stream_wait: Callable[[c_void_p, c_void_p, int], None]
    allocate: Callable[[c_size_t], c_void_p]
    free: Callable[[c_void_p], None]
    allocate_pinned: Callable[[c_size_t, int], c_void_p]
    free_pinned: Callable[[c_void_p], None]


class _Event:
    """A marker. The driver's event is used again once this is gone."""

    __slots__ = ("_idle", "_wait", "handle")

    def __init__(self, handle: c_void_p, api: StreamApi, idle: list[c_void_p]) -> None:
        self.handle, self._wait, self._idle = handle, api.wait_for_event, idle

    def __call__(self) -> None:
        self._wait(self.handle)

    def __del__(self) -> None:
        self._idle.append(self.handle)


class StreamQueue(StagedQueue):
    """All work goes on one stream. While that is busy, large uploads cross the bus on a second.

    Their targets may still be in use then, so they land in a buffer on the device first.
    """

    def __init__(self, found: Found, api: StreamApi, stream: c_void_p) -> None:
        super().__init__(found)
        self._api, self._stream = api, stream
        self._idle_events: list[c_void_p] = []

    def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        for source, target in zip(sources, targets, strict=True):
            if source.size:
                self._copy(source, target, self._stream)

    def finish(self) -> None:
        self._api.wait_for_stream(self._stream)

    @abstractmethod
    def _copy(self, source: Region, target: Region, stream: c_void_p) -> None: ...

    def _send(self, buffer: Buffer, pieces: Pieces, shares: Iterable[Pieces]) -> Marker:
        size = sum([piece.pinned.size for piece in pieces])
        if size < _LEAST_ASIDE or self._api.is_idle(self._stream):
            return super()._send(buffer, pieces, shares)
        if buffer.on_device is None or buffer.on_device.size < size:
            buffer.on_device = self.pool.take_for_good(room_for(size))
        landed, targets, used = [], [], 0
        for share in shares:
            for piece in share:
                landed.append(buffer.on_device.part(used, piece.pinned.size))
                self._copy(piece.pinned, landed[-1], self._aside)
                targets.append(piece.on_device)
                used += piece.pinned.size
        sent = self._order(self._aside, self._stream)
        self.copy(landed, targets)
        buffer.marker = self._marker()
        return sent

    @cached_property
    def _aside(self) -> c_void_p:
        return self._api.new_stream()

    def _order(self, first: c_void_p, second: c_void_p) -> Marker:
        """Holds back one stream until the work that is queued on another is done."""
        event = self._event_on(first)
        self._api.make_stream_wait(second, event.handle, 0)
        return event

    def _marker(self) -> Marker:
        return self._event_on(self._stream)

    def _event_on(self, stream: c_void_p) -> _Event:
        api, idle = self._api, self._idle_events
        event = _Event(idle.pop() if idle else api.new_event(), api, idle)
        api.record_event(event.handle, stream)
        return event

    def _allocate(self, size: int) -> Block:
        start = self._api.allocate(c_size_t(size))
        block = Block(start.value)
        self.free_with(block, partial(self._api.free, start))
        return block

    def _allocate_pinned(self, size: int) -> Block:
        start = self._api.allocate_pinned(c_size_t(size), 0)
        block = Block(start.value, bytes_at(start, size))
        self.free_with(block, partial(self._api.free_pinned, start))
        return block


def address(region: Region) -> int:
    start: int = region.lease.block.buffer
    return start + region.offset


def pointer(region: Region) -> c_void_p:
    return c_void_p(region.lease.block.buffer + region.offset)
