"""A reshape of a transposed tensor, seen from the order in which that tensor is stored."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import is_open, surely
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.pipelines.passes.matching import inverse, unbroadcast, varying_lens


class _Piece(NamedTuple):
    """A factor of one axis before a reshape, and of one after it."""

    length: int
    before: int
    after: int


@dataclass(frozen=True)
class Regrouping:
    """A group norm sees an image as [N, G, C/G*H*W], which is stored as [N, H, W, G, C/G]."""

    pieces: tuple[_Piece, ...]
    """In the order of the reshape."""
    stored: tuple[int, ...]
    """The numbers of the pieces, in the order of memory."""

    @staticmethod
    def of(order: Sequence[int], before: Sequence[int], after: Sequence[int]) -> Regrouping | None:
        """For a reshape after a transpose by `order`, if it only splits and merges axes."""
        if (pieces := _pieces(before, after)) is None:
            return None
        stored = sorted(range(len(pieces)), key=lambda i: order[pieces[i].before])
        return Regrouping(tuple(pieces), tuple(stored))

    @property
    def lens(self) -> tuple[int, ...]:
        return tuple(self.pieces[i].length for i in self.stored)

    def axes(self, reshaped_axes: Collection[int]) -> tuple[int, ...]:
        """The stored pieces of some axes of the reshape's result."""
        return tuple(n for n, i in enumerate(self.stored) if self.pieces[i].after in reshaped_axes)

    def store_broadcast(self, build: Builder, wide: Instruction) -> Instruction:
        """A broadcast to the reshape's result, as one to the stored pieces."""
        varying = varying_lens(wide)
        lens = [x.length if varying[x.after] != 1 else 1 for x in self.pieces]
        small = build.transpose(build.reshape(unbroadcast(wide), lens), self.stored)
        return build.broadcast(small, self.lens)

    def restore(self, build: Builder, stored: Instruction, lens: Sequence[int]) -> Instruction:
        return build.reshape(build.transpose(stored, inverse(self.stored)), lens)


def _pieces(before: Sequence[int], after: Sequence[int]) -> list[_Piece] | None:
    """It compares products and never divides one, so open lengths may be merged but not split."""
    ends = list(itertools.accumulate(after, operator.mul))
    if not ends or ends[-1] != math.prod(before) or not surely(ends[-1] > 0):
        return None
    pieces, target, reached = [], 0, 1
    for axis, length in enumerate(before):
        while length != 1:
            while ends[target] == reached:
                target += 1
            factors = [] if is_open(length) else _divisors(length)
            piece = next((n for n in factors if reached * n == ends[target]), length)
            pieces.append(_Piece(piece, axis, target))
            reached, length = reached * piece, 1 if piece == length else length // piece
    sizes = [math.prod(x.length for x in pieces if x.after == axis) for axis in range(len(after))]
    return pieces if sizes == list(after) else None


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
