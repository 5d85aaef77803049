"""Giving buffers their places: those that are never live together share memory."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from dotfuse.dialects.dims import Sizes, dims_in, is_open, maximum, surely, typical
from dotfuse.pipelines.planning.draft import Buffer, Loop, Span, Steps, Together, in_order, spans_of

OFFSET_ALIGNMENT = 256
"""The most that a Vulkan device may ask of a binding's offset."""


@dataclass(frozen=True)
class Blocks:
    sizes: list[int]
    places: dict[Buffer, tuple[int, int]]
    """The number of each buffer's block, and its offset there."""


def assign_blocks(steps: Steps[Together], results: Sequence[Span], largest: int) -> Blocks:
    """Each result has a block of its own, and so has a temporary of more than `largest` bytes."""
    returned = list(dict.fromkeys(span.buffer for span in results if span.buffer.is_result))
    places = {buffer: (block, 0) for block, buffer in enumerate(returned)}
    sizes = [buffer.size for buffer in returned]
    lives = _lifetimes(steps)
    order = sorted((x for x in lives if not is_open(x.size)), key=lambda buffer: -buffer.size)
    first, last, block, start, end = np.zeros((5, len(order)), np.int64)
    for done, buffer in enumerate(order):
        size, (born, dies) = aligned(buffer.size), lives[buffer]
        (rivals,) = np.nonzero((first[:done] <= dies) & (last[:done] >= born))
        for number in range(len(returned), len(sizes) + 1):
            here = rivals[block[rivals] == number]
            offset = _lowest_gap(start[here], end[here], size)
            if offset + size <= largest or offset == 0:
                break
        sizes[number : number + 1] = [max([offset + size, *sizes[number : number + 1]])]
        places[buffer] = number, offset
        first[done], last[done], block[done] = born, dies, number
        start[done], end[done] = offset, offset + size
    for size, members in _open_blocks({x: life for x, life in lives.items() if is_open(x.size)}):
        places.update(dict.fromkeys(members, (len(sizes), 0)))
        sizes.append(size)
    return Blocks(sizes, places)


def _open_blocks(lives: Mapping[Buffer, tuple[int, int]]) -> list[tuple[int, list[Buffer]]]:
    """Buffers of open sizes take turns in a block, so that no offset depends on a size."""
    blocks: list[_Turns] = []
    least = {dim.name: dim.min for dim in dims_in(buffer.size for buffer in lives)}
    for buffer in sorted(lives, key=lambda x: (-typical(x.size), lives[x])):
        free = [block for block in blocks if block.is_free(*lives[buffer])]
        worst = Sizes(least | {dim.name: dim.max for dim in dims_in([buffer.size])})
        roomy = (block for block in free if block.holds(buffer.size, worst))
        if (block := next(roomy, free[0] if free else None)) is None:
            blocks.append(block := _Turns())
        block.add(buffer, *lives[buffer], worst)
    return [(_largest(block.sizes), block.members) for block in blocks]


def _largest(sizes: Sequence[int]) -> int:
    """The maximum, taken by halves so that many sizes do not make a deep expression."""
    half = len(sizes) // 2
    return maximum(_largest(sizes[:half]), _largest(sizes[half:])) if half else sizes[0]


class _Turns:
    def __init__(self) -> None:
        self.sizes: list[int] = []
        """The sizes of those members that may be the largest."""
        self.members: list[Buffer] = []
        self._busy: list[tuple[int, int]] = []

    def holds(self, size: int, worst: Sizes) -> bool:
        """A proof is slow, so it first tries the sizes that are likeliest to show that it fails."""
        return any(worst[size] <= worst[own] and surely(size <= own) for own in self.sizes)

    def is_free(self, born: int, dies: int) -> bool:
        earlier = bisect_left(self._busy, (dies + 1,))
        return not earlier or self._busy[earlier - 1][1] < born

    def add(self, buffer: Buffer, born: int, dies: int, worst: Sizes) -> None:
        insort(self._busy, (born, dies))
        self.members.append(buffer)
        if not self.holds(buffer.size, worst):
            self.sizes.append(buffer.size)


def most_live(steps: Steps[Together]) -> int:
    """The most bytes of temporaries that are live at once. No assignment can take fewer."""
    lives = _lifetimes(steps)
    changes = [0] * (max((dies for _, dies in lives.values()), default=0) + 2)
    for buffer, (born, dies) in lives.items():
        changes[born] += typical(buffer.size)
        changes[dies + 1] -= typical(buffer.size)
    return max(accumulate(changes))


def aligned(size: int) -> int:
    """Even an empty buffer takes room, since a binding cannot be empty."""
    return -(-max(size, 1) // OFFSET_ALIGNMENT) * OFFSET_ALIGNMENT


def _lifetimes(steps: Steps[Together]) -> dict[Buffer, tuple[int, int]]:
    """The first and last step of each temporary. One that a loop takes in lasts through it."""
    lives: dict[Buffer, tuple[int, int]] = {}
    entered: dict[object, int] = {}
    for time, (step, _) in enumerate(in_order(steps)):
        for buffer in (span.buffer for span in spans_of(step) if span.buffer.is_temporary):
            lives[buffer] = lives.get(buffer, (time, time))[0], time
        if isinstance(step, Loop) and (start := entered.setdefault(step, time)) < time:
            taken_in = [(x, born) for x, (born, dies) in lives.items() if born <= start < dies]
            lives.update((buffer, (born, time)) for buffer, born in taken_in)
    return lives


def _lowest_gap(starts: np.ndarray, ends: np.ndarray, size: int) -> int:
    """The lowest offset at which `size` bytes meet none of these ranges."""
    order = starts.argsort()
    free_from = np.concatenate([[0], np.maximum.accumulate(ends[order])])
    fits = np.append(starts[order] - free_from[:-1] >= size, True)
    return int(free_from[fits.argmax()])
