"""Copies between the host's arrays and a device, which can reach only pinned host memory.

Data passes through a pinned buffer. One core fills that much more slowly than the bus empties it,
so several threads copy it in shares, and the bus moves those that are ready meanwhile. Shares are
few, since each costs a thread a wait for the interpreter's lock.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.chores import crew
from dotfuse.runtime.found import Found
from dotfuse.runtime.memory import ALIGNMENT, Block, Lease, Pool, Region
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.receiving import Share, receive

WAVE_BYTES = 32 << 20
"""The most that a staging buffer holds."""
SHARE_BYTES = 512 << 10
"""The least that is worth waking a thread for."""
_SHARES_PER_THREAD = 3
"""Of an upload. With more than one, a thread that is slow or late holds up little."""

Marker: TypeAlias = Callable[[], None]
"""Returns when the work that was queued before it was made is done. Once that work has been
flushed, any thread may call it."""


class Piece(NamedTuple):
    """Some of an array's bytes, and their places in the device's memory and in pinned memory."""

    array: Array | None
    """None if the pinned memory is the array's own."""
    on_device: Region
    pinned: Region

    def part(self, start: int, size: int) -> Piece:
        array = None if self.array is None else self.array[start : start + size]
        return Piece(array, self.on_device.part(start, size), self.pinned.part(start, size))


Pieces: TypeAlias = Sequence[Piece]


@dataclass
class Buffer:
    """For staging. It grows to what has been needed."""

    on_host: Region | None = None
    on_device: Region | None = None
    """Where an upload lands first, if it runs beside other work."""
    marker: Marker | None = None
    """Of the device's last use of either."""


class StagedQueue(Queue):
    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self._buffers = [Buffer(), Buffer()]
        """They take turns, so that the host fills one while the device reads the other."""
        self._fetched = Pool(self._allocate_pinned, self._clean_up)
        """The host only reads these, so a block is free to take at once."""
        self._has_pinned = False
        self._direct: list[Marker] = []
        """Of the copies that read or write a caller's pinned arrays."""
        self._download_wait = 1.0
        """The seconds until the last large download began to arrive: a guess for the next."""

    def upload(self, arrays: Sequence[Array], targets: Sequence[Region]) -> None:
        if small := self._stage_whole(arrays):
            buffer, parts = small
            for array, part in zip(arrays, parts, strict=True):
                part.host_bytes()[:] = array
            self.copy(parts, targets)
            buffer.marker = self._marker()
            return
        for buffer, pieces, staged in self._waves(arrays, targets):
            with closing(self._filled(pieces, staged)) as shares:
                sent = self._send(buffer, pieces, shares)
            if any(piece.array is None for piece in pieces):
                self._direct.append(sent)

    def download(self, sources: Sequence[Region], arrays: Sequence[Array]) -> None:
        if small := self._stage_whole(arrays):
            buffer, parts = small
            buffer.marker = self.finish  # In case of Ctrl-C.
            self.copy(sources, parts)
            self.finish()
            buffer.marker = None
            for array, part in zip(arrays, parts, strict=True):
                array[:] = part.host_bytes()
            return
        for number, (buffer, pieces, staged) in enumerate(self._waves(arrays, sources)):
            shares = []
            for start, stop in pairwise(_bounds(staged, crew().size)):
                own = _between(pieces, start, stop)
                copies = [(x.pinned.host_bytes(), x.array) for x in own if x.array is not None]
                shares.append(Share(self._request(buffer, own), copies))
            if number == 0:
                self._download_wait = receive(shares, self._download_wait)
            else:
                receive(shares, expected=0)
            buffer.marker = None

    def fetch(self, source: Region) -> Callable[[], Array]:
        staged = self._fetched.take(source.size)
        self.copy([source], [staged])
        wait = self._marker()

        def fetched() -> Array:
            wait()
            return staged.host_bytes().copy()

        return fetched

    def pinned(self, size: int) -> Array:
        self._has_pinned = True
        return np.asarray(_Pinned(self, Lease(self._allocate_pinned(max(size, 1)))))[:size]

    def _stage_whole(self, arrays: Sequence[Array]) -> tuple[Buffer, list[Region]] | None:
        """A free buffer and each array's part of it, unless any is pinned or they are worth sharing
        among threads. Most calls need only this, which takes less time than planning waves."""
        starts, end = [], 0
        for array in arrays:
            starts.append(end)
            end += _padded(array.size)
        if end >= 2 * SHARE_BYTES or (self._has_pinned and any(map(self._region_of, arrays))):
            return None
        buffer, (lease, _, _) = self._next_buffer(end)
        return buffer, [Region(lease, at, x.size) for at, x in zip(starts, arrays, strict=True)]

    def _waves(
        self, arrays: Sequence[Array], regions: Sequence[Region]
    ) -> Iterator[tuple[Buffer, Pieces, int]]:
        """The arrays, a bufferful at a time: a free buffer, the pieces, and its bytes in use."""
        for wave in _in_waves(arrays, regions):
            owned = [self._region_of(array) for array, _ in wave]
            sizes = [0 if own else _padded(x.size) for own, (x, _) in zip(owned, wave, strict=True)]
            buffer, staging = self._next_buffer(sum(sizes))
            pieces, used = [], 0
            for (array, region), own, size in zip(wave, owned, sizes, strict=True):
                pinned = own or staging.part(used, array.size)
                pieces.append(Piece(None if own else array, region, pinned))
                used += size
            yield buffer, pieces, used

    def _next_buffer(self, size: int) -> tuple[Buffer, Region]:
        self._buffers.reverse()
        buffer = self._buffers[0]
        if buffer.marker is not None:
            buffer.marker()
        if buffer.on_host is None or buffer.on_host.size < size:
            room = room_for(size)
            buffer.on_host = Region(Lease(self._allocate_pinned(room)), 0, room)
        return buffer, buffer.on_host

    def _region_of(self, array: Array) -> Region | None:
        """Where the array lies, if it is a view of one that `pinned` gave."""
        owner: object = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if not (isinstance(owner, _Pinned) and owner.queue is self):
            return None
        return Region(owner.lease, array.ctypes.data - owner.address, array.size)

    def _filled(self, pieces: Pieces, staged: int) -> Generator[Pieces]:
        """The pieces a stretch at a time, as they reach pinned memory.

        Once it is closed, even by Ctrl-C, nothing writes to the buffer.
        """
        bounds, sent = _bounds(staged, crew().size * _SHARES_PER_THREAD), 0
        jobs = [partial(_fill, pieces, start, stop) for start, stop in pairwise(bounds)]
        with closing(crew().progress(jobs)) as progress:
            for done in progress:
                yield _between(pieces, bounds[sent], bounds[done])
                sent = done
                if done < len(jobs):
                    self._flush()

    def _send(self, buffer: Buffer, pieces: Pieces, shares: Iterable[Pieces]) -> Marker:
        """Queues the pieces' copies to the device, as their shares come. The marker is of the last
        read of the host's memory."""
        for share in shares:
            self.copy([piece.pinned for piece in share], [piece.on_device for piece in share])
        buffer.marker = self._marker()
        return buffer.marker

    def _request(self, buffer: Buffer, share: Pieces) -> Marker:
        try:
            self.copy([piece.on_device for piece in share], [piece.pinned for piece in share])
        finally:
            buffer.marker = marker = self._marker()
            if any(piece.array is None for piece in share):  # In case of Ctrl-C.
                self._direct.append(marker)
        self._flush()
        return marker

    def _leave(self) -> None:
        self._flush()
        while self._direct:
            self._direct.pop()()

    def _flush(self) -> None:
        """Hands the device whatever was held back to be submitted together."""

    @abstractmethod
    def _marker(self) -> Marker: ...

    @abstractmethod
    def _allocate_pinned(self, size: int) -> Block:
        """Host memory that the device can copy from and to."""


class _Pinned:
    """The base of a pinned array and of all its views."""

    def __init__(self, queue: Queue, lease: Lease) -> None:
        assert lease.block.host is not None
        self.queue, self.lease, self.address = queue, lease, lease.block.address
        self.__array_interface__ = lease.block.host.__array_interface__


def room_for(size: int) -> int:
    """A power of two, since pinning takes a millisecond for each megabyte."""
    return 1 << (max(size, SHARE_BYTES) - 1).bit_length()


def _padded(size: int) -> int:
    return size + -size % ALIGNMENT


def _in_waves(
    arrays: Sequence[Array], regions: Sequence[Region]
) -> Iterator[list[tuple[Array, Region]]]:
    wave, room = [], WAVE_BYTES
    for array, region in zip(arrays, regions, strict=True):
        done = 0
        while size := min(array.size - done, room):
            wave.append((array[done : done + size], region.part(done, size)))
            done, room = done + size, room - _padded(size)
            if not room:
                yield wave
                wave, room = [], WAVE_BYTES
    if wave:
        yield wave


def _bounds(staged: int, most: int) -> list[int]:
    """Of equal shares of a buffer's first bytes."""
    count = max(min(most, staged // SHARE_BYTES), 1)
    return [_padded(staged * number // count) for number in range(count + 1)]


def _between(pieces: Pieces, start: int, stop: int) -> Pieces:
    """What lies in that part of the buffer. What needs no staging goes with the first part."""
    found = [piece for piece in pieces if piece.array is None and not start]
    for piece in pieces:
        _, at, size = piece.pinned
        first, end = max(start - at, 0), min(stop - at, size)
        if piece.array is not None and first < end:
            found.append(piece.part(first, end - first))
    return found


def _fill(pieces: Pieces, start: int, stop: int) -> None:
    for array, _, pinned in _between(pieces, start, stop):
        if array is not None:
            pinned.host_bytes()[:] = array
