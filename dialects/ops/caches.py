"""Key-value caches in which each sequence of a batch has its own length.

New rows go where a sequence ends, which may be anywhere in the tensor. These operators stay whole
until a program is compiled, so that one with a state can store its rows in the order of their
arrival instead, and never move one.
"""

from __future__ import annotations

from dataclasses import dataclass

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.composite import Composite
from dotfuse.dialects.dims import maximum, minimum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.ir.traits import Trait


def counting(build: Builder, length: int) -> Instruction:
    return build("iota", length=length, target_type=DType.I32)


@dataclass(frozen=True)
class ExtendCache(Composite, name="extend_cache"):
    """For each sequence b, `length` rows: the first `starts[b]` of `past`, then `new`, then zeros.

    Both are [batch, heads, rows, width], and `starts` is i32[batch].
    """

    traits = Trait.MOVES
    length: int
    any_order: bool = False
    """Its readers learn from `cache_positions`, of the same starts, which row is which."""

    def expand(
        self, build: Builder, past: Instruction, new: Instruction, starts: Instruction
    ) -> Instruction:
        require(past.shape.rank == new.shape.rank == 4, "the caches must have rank 4")
        apply, (batch, heads, tokens, width) = build.elementwise, new.shape.lens
        require(tokens > 0, "there must be new rows")
        lens, held = (batch, heads, self.length, width), past.shape.lens[2]
        past = build("slice", past, axes=[2], starts=[0], ends=[minimum(held, self.length)])
        past = build("pad", past, pads=[0] * 6 + [maximum(self.length - held, 0), 0])
        offsets = apply("sub", counting(build, self.length), build.reshape(starts, [batch, 1, 1]))
        count = build("iota", length=1, start=tokens, target_type=DType.I32)
        sequences = build.reshape(counting(build, batch * heads), [batch, heads, 1])
        nearest = apply("clip", offsets, 0, apply("sub", count, 1))
        rows = apply("add", apply("mul", sequences, count), nearest)
        added = build("gather", build.reshape(new, [batch * heads * tokens, width]), rows)
        offsets = build.reshape(offsets, [batch, 1, self.length, 1])
        added = apply("where", apply("less", offsets, count), added, 0)
        return apply("where", apply("less", offsets, 0), build.broadcast(past, lens), added)


@dataclass(frozen=True)
class CachePositions(Composite, name="cache_positions"):
    """i32[batch, past + tokens]: the position in its sequence of each row of an `extend_cache`.

    Where rows are stored in another order, one that was overwritten lies beyond every position.
    """

    past: int
    tokens: int

    def expand(self, build: Builder, starts: Instruction) -> Instruction:
        require((starts.shape.dtype, starts.shape.rank) == (DType.I32, 1), "takes an i32 vector")
        total = self.past + self.tokens
        return build.broadcast(counting(build, total), [*starts.shape.lens, total])
