"""Random numbers, each a function of a key, a stream and its own position.

A key is a `u32[2]`. A stream is a number or an integer scalar, of which the low 32 bits count.
Draws that differ in either are independent. Every target gives the same bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Elementwise, common_shape

Stream: TypeAlias = Instruction | int

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA


def threefry(key: Sequence[Any], counter: Sequence[Any]) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds, on anything that has the arithmetic of u32."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    a, b = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + schedule[group % 3], b + schedule[(group + 1) % 3] + group
    return a, b


@dataclass(frozen=True)
class RandomBits(Elementwise, name="random_bits"):
    """The exclusive or of the two words that `threefry` makes of a key and a counter."""

    traits = Trait.COMPUTES | Trait.COSTLY

    def infer(self, key0: Shape, key1: Shape, counter0: Shape, counter1: Shape) -> Shape:
        require(key0.dtype is DType.U32, "the inputs must be u32")
        return common_shape(key0, key1, counter0, counter1)

    def compute(self, *words: Array) -> Any:
        a, b = threefry(words[:2], words[2:])
        return a ^ b


def bits(build: Builder, key: Instruction, stream: Stream, lens: Sequence[int]) -> Instruction:
    """u32 words. Those of lengths [2] are a new key."""
    places = build("iota", length=math.prod(lens), target_type=DType.I32)
    if not isinstance(stream, Instruction):
        stream = build.literal(np.array(stream % 2**32, np.uint32))
    halves = (build("slice", key, axes=[0], starts=[i], ends=[i + 1]) for i in range(2))
    words = (*(build.reshape(x, ()) for x in (*halves, stream)), build.reshape(places, lens))
    return build.elementwise("random_bits", *(build.convert(x, DType.U32) for x in words))


def uniform(
    build: Builder, key: Instruction, stream: Stream, lens: Sequence[int], dtype: DType = DType.F32
) -> Instruction:
    """In [0, 1), in steps that the type holds exactly, and of at least 2^-24."""
    digits = min(ml_dtypes.finfo(dtype.numpy).nmant + 1, 24)
    steps = _leading(build, bits(build, key, stream, lens), digits)
    return build.convert(build.elementwise("mul", steps, 2.0**-digits), dtype)


def normal(build: Builder, key: Instruction, stream: Stream, lens: Sequence[int]) -> Instruction:
    """f32 with mean 0 and variance 1, by the Box-Muller transform."""
    key, apply = bits(build, key, stream, [2]), build.elementwise
    radius = build("sqrt", apply("mul", _exponential(build, key, 0, lens), 2))
    return apply("mul", radius, build("cos", apply("mul", uniform(build, key, 1, lens), math.tau)))


def gumbel(build: Builder, key: Instruction, stream: Stream, lens: Sequence[int]) -> Instruction:
    """Finite f32 noise. The argmax of logits plus it is a sample of their softmax."""
    return build("neg", build("log", _exponential(build, key, stream, lens)))


def _exponential(
    build: Builder, key: Instruction, stream: Stream, lens: Sequence[int]
) -> Instruction:
    """Never 0 and never infinite."""
    middles = build.elementwise("add", _leading(build, bits(build, key, stream, lens), 23), 0.5)
    return build("neg", build("log", build.elementwise("mul", middles, 2.0**-23)))


def _leading(build: Builder, words: Instruction, digits: int) -> Instruction:
    return build.convert(build.elementwise("shift_right", words, 32 - digits), DType.F32)
