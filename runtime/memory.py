"""Device memory, and its reuse: allocating costs more than a small model's whole call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_void_p
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.failures import FAILURES

ALIGNMENT = 64
"""What compiled code assumes of the start of every buffer."""

_IDLE_BYTES = 256 << 20
_REACH = 2


@dataclass(eq=False)
class Block:
    """One allocation."""

    buffer: Any
    """IREE's HalBuffer, a VkBuffer, or an address on CUDA or ROCm."""
    host: Array | None = None
    """Its bytes, if the host can reach them."""
    size: int = 0
    """Its bytes in number, on a device that binds ranges of it."""
    serial: int = field(default_factory=count().__next__)
    """A number that no other block has, even once this one is freed."""

    @cached_property
    def address(self) -> int:
        """Where `host` starts."""
        assert self.host is not None
        return self.host.ctypes.data


class Lease:
    """The use of a block, which goes back to its pool when the last reference is dropped."""

    __slots__ = ("_pool", "block")

    def __init__(self, block: Block, pool: Pool | None = None) -> None:
        self.block, self._pool = block, pool

    def keep_from_pool(self) -> None:
        if self._pool is not None:
            self._pool.blocks.pop(self.block)
            self._pool = None

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.blocks[self.block].append(self.block)


class Region(NamedTuple):
    lease: Lease
    offset: int
    size: int

    @property
    def buffer(self) -> Any:
        return self.lease.block.buffer

    def part(self, offset: int, size: int) -> Region:
        return Region(self.lease, self.offset + offset, size)

    def host_bytes(self) -> Array:
        host = self.lease.block.host
        assert host is not None
        return host[self.offset : self.offset + self.size]


Launcher: TypeAlias = Callable[[Sequence[Region]], None]
"""Queues recorded commands, given a region for each slot of their plan but the constants."""


class Pool:
    """Blocks by size. A device runs its work in order, so a block is free to take at once.

    A block also serves sizes down to half its own, and replaces idle ones of those sizes, so that
    calls of ever new sizes leave few behind. A lease may end on any thread.
    """

    def __init__(
        self,
        allocate: Callable[[int], Block],
        clean_up: Callable[[], None],
        allocate_for_good: Callable[[int], Block] | None = None,
    ) -> None:
        self._allocate, self._clean_up = allocate, clean_up
        self._allocate_for_good = allocate_for_good or allocate
        self._idle: defaultdict[int, list[Block]] = defaultdict(list)
        self.blocks: dict[Block, list[Block]] = {}
        """Each block, and the list that it returns to. Holding them all keeps the collector from
        freeing one together with a lease that dies in a reference cycle."""

    def take(self, size: int) -> Region:
        padded = with_room(size)
        idle = self._idle[padded] or self._nearest(padded)
        if idle:
            return Region(Lease(idle.pop(), self), 0, size)
        self._free(length for length in list(self._idle) if padded / _REACH < length < padded)
        block = self._new(self._allocate, padded)
        self.blocks[block] = self._idle[padded]
        return Region(Lease(block, self), 0, size)

    def _nearest(self, size: int) -> list[Block]:
        """The idle blocks of the next larger size within reach."""
        fitting = (n for n, idle in self._idle.items() if idle and size < n <= _REACH * size)
        return self._idle[min(fitting, default=size)]

    def take_for_good(self, size: int) -> Region:
        """Memory that is freed, not kept, when its holder goes."""
        return Region(Lease(self._new(self._allocate_for_good, _padded(size))), 0, size)

    def _new(self, allocate: Callable[[int], Block], size: int) -> Block:
        if sum(length * len(blocks) for length, blocks in self._idle.items()) > _IDLE_BYTES:
            self.free_idle()
        try:
            return allocate(size)
        except FAILURES:
            self.free_idle()
            return allocate(size)

    def free_idle(self) -> None:
        self._free(list(self._idle))
        self._clean_up()

    def _free(self, sizes: Iterable[int]) -> None:
        for idle in map(self._idle.__getitem__, sizes):
            while idle:
                del self.blocks[idle.pop()]


def placement_of(regions: Iterable[Region]) -> tuple[tuple[int, int], ...]:
    """A key for where the regions start, which keeps none of them alive."""
    return tuple([(lease.block.serial, offset) for lease, offset, _ in regions])


def bytes_at(pointer: c_void_p, size: int, owner: object = None) -> Array:
    """A view of host memory, which keeps `owner` alive."""
    layout = {"data": (pointer.value or 0, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner))


@lru_cache(256)
def with_room(size: int) -> int:
    """Up to an eighth more, so that a size that keeps growing is seldom allocated again."""
    return _padded(size + -size % (1 << max(size.bit_length() - 4, 0)))


def _padded(size: int) -> int:
    return -(-max(size, 1) // ALIGNMENT) * ALIGNMENT
