"""Choosing a token from each row of logits, as instructions that a device runs in parallel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.random import gumbel

NO_TOKEN = 2**31 - 1
"""What is chosen from a row that holds NaN."""

_PART = 1024
"""A longer row is reduced in parts of at most this length, so that many workgroups share it."""
_MOST_DRAWS = 32
_DRAW_BITS = 24
"""The resolution of a random number. A chance below it cannot be told from none."""


class Method(NamedTuple):
    """What the instructions depend on. With neither number, the choice is greedy."""

    candidates: int = 0
    """How many of the likeliest tokens are sorted, to draw one of them."""
    draws: int = 0
    """How many tokens are drawn from all, to take the first that lies within `top_p`."""


@dataclass(frozen=True)
class Sampling:
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        temperature, top_k, top_p = self.temperature, self.top_k, self.top_p
        if temperature is not None and not (
            isinstance(temperature, Real) and 0 <= temperature < math.inf
        ):
            raise InputError(f"the temperature is {temperature!r}; give a number from 0 up")
        if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 0):
            raise InputError(f"top_k is {top_k!r}; give a whole number, or 0 for no limit")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < top_p <= 1):
            raise InputError(f"top_p is {top_p!r}; give a number above 0 and up to 1")

    def method(self, vocabulary: int) -> Method:
        if self == Sampling() or self.temperature == 0 or self.top_k == 1:
            return Method()
        if self.top_k and self.top_k < vocabulary:
            return Method(candidates=int(self.top_k))
        if self.top_p is None or self.top_p == 1:
            return Method(draws=1)
        # A draw lies within top_p with at least that chance, so a few spare the sort of all.
        draws = _DRAW_BITS * math.log(0.5) / math.log1p(-self.top_p)
        if draws > _MOST_DRAWS:
            return Method(candidates=vocabulary)
        return Method(draws=4 * math.ceil(draws / 4))


@dataclass(frozen=True)
class Chooser:
    """`key` is a u32[2], and the other instructions have one element."""

    build: Builder
    key: Instruction
    step: Instruction
    temperature: Instruction
    top_p: Instruction

    def choose(self, logits: Instruction, method: Method) -> Instruction:
        """From floats of the lengths [rows,vocabulary] to i32[rows,1]."""
        if method.candidates:
            return self._among_likeliest(logits, method.candidates)
        logits = self.build.convert(logits, DType.F32)
        if not method.draws:
            return self._best(logits)
        scores = self.build.elementwise("div", logits, self.temperature)
        if method.draws == 1:
            return self._draw(scores)
        return self._first_within_top_p(logits, scores, method.draws)

    def _draw(self, scores: Instruction, tokens: Instruction | None = None) -> Instruction:
        noise = gumbel(self.build, self.key, self.step, scores.shape.lens)
        return self._best(self.build("add", scores, noise), tokens)

    def _among_likeliest(self, logits: Instruction, count: int) -> Instruction:
        build, apply = self.build, self.build.elementwise
        sorted_logits, tokens = build.unpack(build("topk", logits, k=count, axis=1))
        sorted_logits = build.convert(sorted_logits, DType.F32)
        first = build("slice", sorted_logits, axes=[1], starts=[0], ends=[1])
        scores = apply("div", apply("sub", sorted_logits, first), self.temperature)
        weights = build("exp", scores)
        above = build("prefix_scan_sum", weights, axis=1, exclusive=True)
        allowed = apply("mul", build("reduce_sum", weights, axes=[1]), self.top_p)
        scores = apply("where", apply("greater", above, allowed), -math.inf, scores)
        return self._draw(scores, build.convert(tokens, DType.I32))

    def _first_within_top_p(
        self, logits: Instruction, scores: Instruction, draws: int
    ) -> Instruction:
        """A token is within `top_p` if the likelier ones together have no greater chance."""
        build, apply = self.build, self.build.elementwise
        rows, vocabulary = scores.shape.lens
        repeated = build.reshape(scores, (rows, 1, vocabulary))
        tokens = self._draw(build.broadcast(repeated, (rows, draws, vocabulary)))
        starts = apply("mul", self._places((rows, 1, 1)), vocabulary)
        places = apply("add", apply("min", tokens, vocabulary - 1), starts)
        drawn = build("gather", build.reshape(logits, [-1]), places)

        parts = self._in_parts(build.reshape(logits, (rows, 1, vocabulary)), -math.inf)
        # Weights are relative to the drawn token's, which is never small enough to overflow them.
        leads = apply("sub", parts, build.reshape(drawn, (rows, draws, 1, 1)))
        weights = build("exp", apply("div", leads, self.temperature))
        shares = apply("sub", build.convert(apply("greater", leads, 0), DType.F32), self.top_p)
        excess = build("reduce_sum", apply("mul", weights, shares), axes=[3])
        excess = build.reshape(build("reduce_sum", excess, axes=[2]), (rows, draws))

        earliness = build.convert(apply("sub", draws, self._places((draws,))), DType.F32)
        merit = apply("where", apply("greater", excess, 0), 0, earliness)
        return self._best(merit, build.reshape(tokens, (rows, draws)))

    def _best(self, scores: Instruction, tokens: Instruction | None = None) -> Instruction:
        """The token with the highest score on the last axis. Of equal ones, it is the lowest."""
        build, apply = self.build, self.build.elementwise
        *outer, length = scores.shape.lens
        if length > _PART:
            scores = self._in_parts(scores, -math.inf)
            tokens = None if tokens is None else self._in_parts(tokens, NO_TOKEN)
        if tokens is None:
            tokens = self._places(scores.shape.lens[len(outer) :])
        for axis in reversed(range(len(outer), scores.shape.rank)):
            best = build("reduce_max", scores, axes=[axis])
            winners = apply("where", apply("equal", scores, best), tokens, NO_TOKEN)
            scores, tokens = best, build("reduce_min", winners, axes=[axis])
        return build.reshape(tokens, (*outer, 1))

    def _in_parts(self, x: Instruction, filler: float) -> Instruction:
        """With its last axis cut into equal parts, and padded only if no good length divides it."""
        *outer, length = x.shape.lens
        even = (n for n in range(_PART, _PART // 16, -16) if length % n == 0)
        each = length if length <= _PART else next(even, _PART)
        if missing := -length % each:
            pads = [0] * (2 * x.shape.rank - 1) + [missing]
            x = self.build("pad", x, pads=pads, value=filler)
        return self.build.reshape(x, (*outer, -1, each))

    def _places(self, lens: tuple[int, ...]) -> Instruction:
        places = self.build("iota", length=math.prod(lens), target_type=DType.I32)
        return self.build.reshape(places, lens)
