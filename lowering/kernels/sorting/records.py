"""What is sorted: records of a key and its place in the row, and the two ways to order them.

No two records of a row are equal. So there is one right order, and it is stable.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels.buffers import Buffer
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.shared import LocalBuffer
from dotfuse.lowering.number import Number

Record: TypeAlias = Sequence[Number]
"""Signed words that compare in order: a key and a place, or one i64 that holds both."""
Keys: TypeAlias = Callable[[Elements, Index, Index], Number]
"""Emits the signed integer key at a row and a column. The column may have lanes."""
Reader: TypeAlias = Callable[[Elements, Index, Index], Record]
Writer: TypeAlias = Callable[[Elements, Index, Index, Record], None]


@dataclass(frozen=True)
class Format:
    words: tuple[DType, ...]

    @property
    def size(self) -> int:
        return sum(word.size for word in self.words)

    def record(self, key: Number, place: Number) -> Record:
        if len(self.words) == 2:
            return key, place.to_integer(32)
        return (key.to_integer(64) << 32 | place.to_integer(64),)

    def padding(self) -> Record:
        """A record that comes after every real one."""
        return [Number(scalar.constant(word.limits[1], word)) for word in self.words]

    def local(self, kernel: Kernel, count: int) -> Records:
        return Records([LocalBuffer(kernel, word, count) for word in self.words])


def key_of(record: Record) -> Number:
    return record[0] if len(record) == 2 else (record[0] >> 32).to_integer(32)


def place_of(record: Record) -> Number:
    return record[-1].to_integer(32)


def precedes(a: Record, b: Record) -> Number:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | a[0].equals(b[0]) & (a[1] < b[1])


def pick(condition: Number, if_true: Record, if_false: Record) -> Record:
    return [b.where(condition, a) for a, b in zip(if_true, if_false, strict=True)]


class Records:
    """An array of records, as one buffer for each word."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self._buffers = buffers
        self.kernel, self._count = buffers[0].kernel, buffers[0].elements

    def __getitem__(self, at: Index | Number) -> Record:
        if isinstance(at, Number):
            at = self.kernel.index_of(at, self._count)
        return [Number(buffer.load(at)) for buffer in self._buffers]

    def nearest(self, at: Number) -> Record:
        """The record at a position, or an arbitrary one if the position is out of range."""
        return self[at.unsigned.minimum(self.kernel.numeric(self._count - 1))]

    def __setitem__(self, at: Index | Number, record: Record) -> None:
        if isinstance(at, Number):
            at = self.kernel.index_of(at, self._count)
        for buffer, word in zip(self._buffers, record, strict=True):
            buffer.store(at, word.value)


def sorted_in_registers(records: Sequence[Record]) -> list[Record]:
    """A few records in order, by Batcher's network of comparisons."""
    ordered, count = list(records), len(records)
    for level in range((count - 1).bit_length()):
        for gap in (1 << shift for shift in range(level, -1, -1)):
            for low in range(count - gap):
                high = low + gap
                same_pair = low >> level + 1 == high >> level + 1
                if same_pair and bool(low & gap) == (gap < 1 << level):
                    a, b = ordered[low], ordered[high]
                    swaps = precedes(b, a)
                    ordered[low], ordered[high] = pick(swaps, b, a), pick(swaps, a, b)
    return ordered


@dataclass(frozen=True)
class Merge:
    """Two sorted runs that lie side by side: from `start` to `middle`, and from there to `end`.

    A merge can begin at any rank of its result, so any number of threads can share it. Its state is
    a position in each run, and then the words of the records there.
    """

    records: Records
    start: Number
    middle: Number
    end: Number

    def at_rank(self, rank: Number, bits: Number) -> list[Number]:
        """The state once `rank` records are taken. The first run is shorter than 2^bits.

        A bisection finds how many of them come from the first run.
        """
        most = rank.minimum(self.middle - self.start)

        def step(number: Number, found: list[Number]) -> list[Number]:
            tried = (found[0] + (bits.like(1) << bits - 1 - number)).minimum(most)
            last = self.records.nearest(self.start + tried - 1)
            rival = self.records.nearest(self.middle + rank - tried)
            return [found[0].where(precedes(last, rival), tried)]

        fewest = (rank - (self.end - self.middle)).maximum(0)
        (taken,) = self.records.kernel.between(bits.like(0), bits, step, [fewest])
        return self._state(self.start + taken, self.middle + rank - taken)

    def take(self, state: Sequence[Number]) -> tuple[Record, list[Number]]:
        """The next record of the result, and the state after it."""
        left, right, *words = state
        a, b = words[: len(words) // 2], words[len(words) // 2 :]
        from_left = (right >= self.end) | (left < self.middle) & precedes(a, b)
        moved = from_left.to_integer(left.width)
        left, right = left + moved, right + (moved ^ 1)
        if self.records.kernel.on_cpu:  # LLVM would make unpredictable branches of the choices.
            return pick(from_left, a, b), self._state(left, right)
        following = self.records.nearest(right.where(from_left, left))
        heads = *pick(from_left, following, a), *pick(from_left, b, following)
        return pick(from_left, a, b), [left, right, *heads]

    def _state(self, left: Number, right: Number) -> list[Number]:
        return [left, right, *self.records.nearest(left), *self.records.nearest(right)]
