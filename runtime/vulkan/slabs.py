"""Small buffers share large allocations, since asking the driver for one can take milliseconds."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable
from ctypes import c_void_p
from dataclasses import dataclass
from typing import NamedTuple

SLAB_BYTES = 64 << 20
LARGEST_SHARED = SLAB_BYTES // 2


@dataclass(eq=False)
class Slab:
    memory: c_void_p
    kind: int
    """Its memory type."""
    size: int
    gaps: list[tuple[int, int]]
    """The start and end of each free range, in order. No two touch."""

    @property
    def is_empty(self) -> bool:
        return self.gaps == [(0, self.size)]

    def take(self, size: int, alignment: int) -> Space | None:
        for position, (first, end) in enumerate(self.gaps):
            start = first + -first % alignment
            if start + size <= end:
                rest = (first, start), (start + size, end)
                self.gaps[position : position + 1] = [(a, b) for a, b in rest if a < b]
                return Space(self, start, start + size)
        return None

    def give_back(self, start: int, end: int) -> None:
        first = stop = bisect(self.gaps, (start, end))
        if first and self.gaps[first - 1][1] == start:
            first -= 1
            start = self.gaps[first][0]
        if stop < len(self.gaps) and self.gaps[stop][0] == end:
            end = self.gaps[stop][1]
            stop += 1
        self.gaps[first:stop] = [(start, end)]


class Space(NamedTuple):
    slab: Slab
    start: int
    end: int


class Slabs:
    """One empty slab of each memory type is kept, and any other is freed."""

    def __init__(
        self, allocate: Callable[[int, int], c_void_p], free: Callable[[c_void_p], None]
    ) -> None:
        self._allocate, self._free = allocate, free
        self._shared: defaultdict[int, list[Slab]] = defaultdict(list)

    def take(self, size: int, alignment: int, kind: int) -> Space:
        size += -size % alignment
        for slab in self._shared[kind]:
            if space := slab.take(size, alignment):
                return space
        slab = Slab(self._allocate(SLAB_BYTES, kind), kind, SLAB_BYTES, [(size, SLAB_BYTES)])
        self._shared[kind].append(slab)
        return Space(slab, 0, size)

    def take_whole(self, size: int, kind: int) -> Space:
        return Space(Slab(self._allocate(size, kind), kind, size, []), 0, size)

    def give_back(self, space: Space) -> None:
        slab, shared = space.slab, self._shared[space.slab.kind]
        slab.give_back(space.start, space.end)
        if not slab.is_empty:
            return
        if slab in shared:
            if sum(each.is_empty for each in shared) == 1:
                return
            shared.remove(slab)
        self._free(slab.memory)
