"""Proving values finite, for the rules that hold only without NaN, infinity or overflow."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache

import ml_dtypes
import numpy as np

from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.numerics import for_arithmetic

_MAX_DEPTH = 10


def largest(value: Instruction) -> float:
    """A bound on the size of every element, or infinity if one might be infinite or NaN.

    It follows only the arithmetic between layers of integers, and only a few steps back.
    """

    @cache
    def bound(x: Instruction, depth: int) -> float:
        dtype = x.shape.dtype
        if not dtype.is_float:
            return float(max(map(abs, dtype.limits)))
        if x.literal is not None:
            found = float(_sizes(x.literal).max(initial=0))
        else:
            found = _combined(x, (bound(y, depth - 1) for y in x.inputs)) if depth else math.inf
        return found if found <= dtype.limits[1] else math.inf

    return bound(value, _MAX_DEPTH)


def _combined(value: Instruction, sizes: Iterator[float]) -> float:
    """A bound on a value, from those on its inputs."""
    match value.name:
        case "add" | "sub":
            return sum(sizes)
        case "mul":
            return math.prod(sizes)
        case "dequantizelinear":
            stored, scale, *zero = sizes
            return (stored + sum(zero)) * scale
        case "convert" | "relu" | "min" | "max" | "clip" | "concat":
            return max(sizes)
    return max(sizes) if value.op.has(Trait.VIEW) else math.inf


def are_normal(numbers: Array, dtype: DType) -> bool:
    """Whether the type holds each to its full precision: none is 0, subnormal, too large or NaN."""
    sizes, info = _sizes(numbers), ml_dtypes.finfo(dtype.numpy)
    return bool(((float(info.tiny) <= sizes) & (sizes <= float(info.max))).all())


def _sizes(numbers: Array) -> Array:
    return np.asarray(np.abs(for_arithmetic(np.asarray(numbers))))
