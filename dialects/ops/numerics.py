"""Arithmetic that several operator families share, and that numpy lacks or does differently."""

from __future__ import annotations

import math

import numpy as np

from dotfuse.dialects.ir.dtypes import Array, DType


def for_arithmetic(x: Array) -> Array:
    """The same values in a type that numpy computes with: f32 or i8, for narrower ones."""
    dtype = DType.of(x.dtype)
    if dtype.is_narrow_float:
        return x.astype(np.float32)
    return x.astype(np.int8) if dtype.bits < 8 else x


def for_summing(x: Array) -> Array:
    """The same values in the wider type that sums of them are kept in."""
    return x.astype(np.float64) if x.dtype == np.float32 else for_arithmetic(x)


def convert(x: Array, target: DType) -> Array:
    """Floats round to nearest even. Toward an integer they truncate and saturate, NaN giving 0.

    Integers wrap, and everything but zero is true.
    """
    x = for_arithmetic(np.asarray(x))
    if target is DType.BOOL:
        return np.asarray(x != 0)
    if not (target.is_integer and x.dtype.kind == "f"):
        return x.astype(target.numpy)
    lowest, highest = target.limits
    whole = np.trunc(np.nan_to_num(x.astype(np.float64), nan=0.0))
    too_high = whole >= float(highest + 1)
    wide = np.uint64 if target is DType.U64 else np.int64
    inside = np.where(too_high, 0, np.maximum(whole, float(lowest))).astype(wide)
    return np.where(too_high, wide(highest), inside).astype(target.numpy)


def identity_of(reduction: str, dtype: DType) -> float:
    """The value that leaves a `max`, `min`, `prod`, `all`, `any` or `sum` unchanged."""
    if reduction not in ("max", "min"):
        return int(reduction in ("prod", "all"))
    lowest, highest = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    return lowest if reduction == "max" else highest


def erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


def divide(a: Array, b: Array) -> Array:
    """Integer division truncates, and gives 0 for a divisor of 0."""
    return np.asarray(a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def power(base: Array, exponent: Array) -> Array:
    """Integer powers are exact and wrap; a negative one is the truncated reciprocal."""
    if base.dtype.kind == "f":
        return np.asarray(np.power(base, exponent))
    negative = exponent < 0
    raised = np.power(base, np.where(negative, exponent & 1, exponent))
    return np.where(negative & (np.abs(base) != 1), 0, raised)
