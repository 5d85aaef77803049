"""A plan's launches as the table that a team reads."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.cpu.team import Field, Team, aligned_words
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan import Launch, Place, Stage

_WORD = 8


class _Leg(NamedTuple):
    """The launches between two addresses, and then some fills and copies, which numpy makes."""

    first: int
    stop: int
    after: Stage


class Table:
    """One serves every size, since each call writes its addresses and numbers into it.

    After the launches come the bindings of each, and then its constants.
    """

    def __init__(
        self, stages: Sequence[Stage], kernels: Mapping[str, int], weights: Mapping[int, Array]
    ) -> None:
        """`kernels` has their addresses by name, and `weights` their bytes by slot."""
        launches = [launch for stage in stages for launch in stage.launches]
        room = sum(Field.END + len(x.buffers) + len(x.constants) for x in launches)
        self._words = aligned_words(room)
        self._weights, self._start = weights, self._words.ctypes.data
        self._used = Field.END * len(launches)
        self._places: list[tuple[int, int, int]] = []
        """The word, slot and offset of each binding that a call gives."""
        self._lengths: dict[int, int] = {}
        """By the position of the half of a word that holds it."""
        self._legs: list[_Leg] = []
        first = position = 0
        for number, stage in enumerate(stages, 1):
            for launch in stage.launches:
                self._describe(position, launch, kernels[launch.kernel])
                position += Field.END
            if stage.launches:
                self._words[position - Field.END + Field.ENDS_STAGE] = True
            if stage.fills or stage.copies or number == len(stages):
                rest = Stage((), stage.fills, stage.copies)
                self._legs.append(_Leg(self._address(first), self._address(position), rest))
                first = position
        self._bindings, self._slots, self._offsets = (
            np.array(self._places, np.int64).reshape(-1, 3).T.copy()
        )
        self._halves = np.array(list(self._lengths), np.int64)
        self._starts: list[int] | None = None
        self._numbers: Array | None = None
        """These two are what the table holds now."""

    def numbers_at(self, sizes: Sizes) -> Array:
        return np.array(sizes.of(self._lengths.values()), np.uint32)

    def run(self, team: Team, numbers: Array, sizes: Sizes, slots: Sequence[Region]) -> None:
        starts = [x.lease.block.address + x.offset for x in slots]
        if starts != self._starts:
            self._starts = None  # Ctrl-C may come between the two lines below.
            self._words[self._bindings] = np.array(starts, np.int64)[self._slots] + self._offsets
            self._starts = starts
        if numbers is not self._numbers:
            self._numbers = None
            self._words.view(np.uint32)[self._halves] = numbers
            self._numbers = numbers
        for first, stop, after in self._legs:
            if first != stop:
                team.run(first, stop)
            for fill in after.fills:
                target = self._bytes(slots, fill.target, sizes[fill.size])
                target.view(f"u{fill.pattern_size}")[:] = fill.pattern % 256**fill.pattern_size
            for copy in after.copies:
                source, target = (self._bytes(slots, x, sizes[copy.size]) for x in copy.places)
                target[:] = source

    def _describe(self, position: int, launch: Launch, function: int) -> None:
        words, bindings = self._words[position:], self._used
        constants = bindings + len(launch.buffers)
        self._used = constants + len(launch.constants)
        words[Field.FUNCTION] = function
        words[Field.BINDINGS], words[Field.CONSTANTS] = map(self._address, (bindings, constants))
        self._lengths[2 * (position + Field.WORKGROUPS) + 1] = math.prod(launch.grid)
        self._lengths.update(enumerate(launch.constants, 2 * constants))
        for word, place in enumerate(launch.buffers, bindings):
            if place.slot in self._weights:
                self._words[word] = self._weights[place.slot].ctypes.data + place.offset
            else:
                self._places.append((word, place.slot, place.offset))

    def _address(self, word: int) -> int:
        return int(self._start + word * _WORD)

    def _bytes(self, slots: Sequence[Region], place: Place, size: int) -> Array:
        if place.slot in self._weights:
            return self._weights[place.slot][place.offset :][:size]
        return slots[place.slot].part(place.offset, size).host_bytes()
