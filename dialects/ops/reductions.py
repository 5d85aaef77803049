"""Operators that combine or order the elements along axes. Reduced axes stay, with length 1."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.operator import OPERATORS, Operator, require
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops import numerics

# The elementwise operator that each reduction folds with, and numpy's.
_REDUCTIONS: dict[str, tuple[str, np.ufunc]] = {
    "sum": ("add", np.add),
    "mean": ("add", np.add),
    "prod": ("mul", np.multiply),
    "max": ("max", np.maximum),
    "min": ("min", np.minimum),
    "all": ("logical_and", np.logical_and),
    "any": ("logical_or", np.logical_or),
}


def _reduced(x: Shape, axes: tuple[int, ...]) -> Shape:
    resolved = x.axes(axes)
    return x.with_lens(1 if axis in resolved else n for axis, n in enumerate(x.lens))


@dataclass(frozen=True)
class Reduce(Operator):
    """`reduce_sum`, `reduce_mean` and their kin. With no axes, nothing is reduced.

    Integer sums wrap, and their mean truncates.
    """

    name: str
    axes: tuple[int, ...] = ()

    @property
    def traits(self) -> Trait:
        return Trait.COMPUTES | (Trait.CONTINUOUS if self.combiner == "add" else Trait.NONE)

    @property
    def kind(self) -> str:
        return self.name.removeprefix("reduce_")

    @property
    def combiner(self) -> str:
        """The name of the elementwise operator that folds two values into one."""
        return _REDUCTIONS[self.kind][0]

    def infer(self, x: Shape) -> Shape:
        require(x.dtype is not DType.F8E8M0, f"is not defined on {x.dtype}")
        if self.kind not in ("max", "min"):
            logical = self.kind in ("all", "any")
            require(logical == (x.dtype is DType.BOOL), f"is not defined on {x.dtype}")
        return _reduced(x, self.axes)

    def compute(self, x: Array) -> Any:
        initial = numerics.identity_of(self.kind, DType.of(x.dtype))
        wide = numerics.for_summing(x)
        fold = _REDUCTIONS[self.kind][1]
        total = fold.reduce(wide, self.axes, wide.dtype, keepdims=True, initial=initial)
        if self.kind != "mean":
            return total
        count = math.prod(x.shape[axis] for axis in self.axes)
        if wide.dtype.kind == "f":
            return total / count
        return _truncated_quotient(np.asarray(total).astype(x.dtype), count)


def _truncated_quotient(total: Array, count: int) -> Array:
    wide = total.astype(np.uint64 if total.dtype == np.uint64 else np.int64)
    return numerics.divide(wide, np.asarray(count, wide.dtype))


OPERATORS.update({f"reduce_{kind}": partial(Reduce, f"reduce_{kind}") for kind in _REDUCTIONS})


@dataclass(frozen=True)
class ArgExtreme(Operator):
    """`argmax` and `argmin`, as i64. NaN counts as the extreme."""

    traits = Trait.COMPUTES
    name: str
    axis: int = 0
    select_last_index: bool = False

    def infer(self, x: Shape) -> Shape:
        require(x.lens[x.axis(self.axis)] > 0, "the axis is empty")
        return _reduced(x, (self.axis,)).with_dtype(DType.I64)

    def compute(self, x: Array) -> Any:
        find = np.argmax if self.name == "argmax" else np.argmin
        x = numerics.for_arithmetic(x)
        if not self.select_last_index:
            return find(x, self.axis, keepdims=True)
        return x.shape[self.axis] - 1 - find(np.flip(x, self.axis), self.axis, keepdims=True)


OPERATORS.update({name: partial(ArgExtreme, name) for name in ("argmax", "argmin")})


@dataclass(frozen=True)
class PrefixScanSum(Operator, name="prefix_scan_sum"):
    traits = Trait.COMPUTES
    axis: int = 0
    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: Shape) -> Shape:
        require(x.dtype is not DType.F8E8M0, f"is not defined on {x.dtype}")
        x.axis(self.axis)
        require(x.dtype is not DType.BOOL, "is not defined on bool")
        return x

    def compute(self, x: Array) -> Array:
        direction = slice(None, None, -1 if self.reverse else 1)
        rows = np.moveaxis(numerics.for_summing(x), self.axis, 0)[direction]
        sums = np.cumsum(rows, 0, rows.dtype)
        if self.exclusive:
            sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
        return np.moveaxis(sums[direction], 0, self.axis)


@dataclass(frozen=True)
class TopK(Operator, name="topk"):
    """The k extreme values in order, and their i64 indices. Ties go to the lower index.

    NaN is larger than any number.
    """

    traits = Trait.COMPUTES
    k: int = 1
    axis: int = 0
    largest: bool = True

    def infer(self, x: Shape) -> Shape:
        axis = x.axis(self.axis)
        for condition in (self.k >= 0, self.k <= x.lens[axis]):
            require(condition, f"k is {self.k}, but the axis has {x.lens[axis]}")
        values = x.with_lens((*x.lens[:axis], self.k, *x.lens[axis + 1 :]))
        return Shape.tuple_of([values, values.with_dtype(DType.I64)])

    def compute(self, x: Array) -> tuple[Array, Array]:
        keys, last = numerics.for_arithmetic(x), x.shape[self.axis] - 1
        if self.largest:
            backwards = np.argsort(np.flip(keys, self.axis), self.axis, kind="stable")
            order = last - np.flip(backwards, self.axis)
        else:
            order = np.argsort(keys, self.axis, kind="stable")
        indices = np.take(order, np.arange(self.k), self.axis)
        return np.take_along_axis(x, indices, self.axis), indices
