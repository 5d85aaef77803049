"""Operators that copy elements to new places without computing on them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dotfuse.dialects.dims import minimum
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.operator import Operator, require
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.numerics import for_arithmetic


@dataclass(frozen=True)
class Iota(Operator, name="iota"):
    """The `length` integers from `start`, as a vector. Both may be open, unlike a literal."""

    traits = Trait.COMPUTES | Trait.MOVES
    length: int
    start: int = 0
    target_type: DType = DType.I64

    def infer(self) -> Shape:
        require(self.target_type in (DType.I32, DType.I64), "the type must be i32 or i64")
        require(self.length >= 0, "the length cannot be negative")
        if self.target_type is DType.I32:
            low, high = DType.I32.limits
            require(self.start >= low, "it starts below i32")
            require(self.start + self.length <= high + 1, "it ends above i32")
        return Shape(self.target_type, [self.length])

    def compute(self) -> Array:
        return np.arange(self.length) + self.start


@dataclass(frozen=True)
class Concat(Operator, name="concat"):
    traits = Trait.COMPUTES | Trait.MOVES | Trait.KEEPS_VALUES
    axis: int = 0

    def infer(self, first: Shape, *rest: Shape) -> Shape:
        axis = first.axis(self.axis)
        outlines = {(x.dtype, x.rank, x.lens[:axis], x.lens[axis + 1 :]) for x in (first, *rest)}
        require(len(outlines) == 1, f"inputs may differ only along axis {axis}")
        total = sum(x.lens[axis] for x in (first, *rest))
        return first.with_lens((*first.lens[:axis], total, *first.lens[axis + 1 :]))

    def compute(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)


@dataclass(frozen=True)
class Append(Operator, name="append"):
    """`concat` along axis 0 of a state and its new rows, which a compiled call does in place."""

    traits = Trait.NEEDS_NO_KERNEL

    def infer(self, state: Shape, rows: Shape) -> Shape:
        return Concat().infer(state, rows)

    def compute(self, state: Array, rows: Array) -> Array:
        return Concat().compute(state, rows)


@dataclass(frozen=True)
class Pad(Operator, name="pad"):
    """Surrounds the input with `value`. `pads` lists every axis's start, then every axis's end."""

    traits = Trait.COMPUTES | Trait.MOVES | Trait.KEEPS_RANGE
    pads: tuple[int, ...]
    value: float = 0

    def widths(self) -> list[tuple[int, int]]:
        rank = len(self.pads) // 2
        return list(zip(self.pads[:rank], self.pads[rank:], strict=True))

    def infer(self, x: Shape) -> Shape:
        require(len(self.pads) == 2 * x.rank, f"needs {2 * x.rank} pads")
        for width in self.pads:
            require(width >= 0, "pads cannot be negative; slice instead")
        return x.with_lens(n + sum(width) for n, width in zip(x.lens, self.widths(), strict=True))

    def compute(self, x: Array) -> Array:
        padded = np.full(self.infer(Shape.of(x)).lens, np.asarray(self.value).astype(x.dtype))
        starts = self.pads[: x.ndim]
        padded[tuple(slice(s, s + n) for s, n in zip(starts, x.shape, strict=True))] = x
        return padded


@dataclass(frozen=True)
class Gather(Operator, name="gather"):
    """`numpy.take` along one axis. A negative index counts from the end.

    An index out of range is an error in the reference; compiled code clamps it.
    """

    traits = Trait.COMPUTES | Trait.MOVES | Trait.KEEPS_RANGE
    axis: int = 0

    def infer(self, data: Shape, indices: Shape) -> Shape:
        require(indices.dtype.is_integer, "indices must be integers")
        axis = data.axis(self.axis)
        require(data.lens[axis] >= minimum(indices.elements, 1), "there is nothing to gather from")
        return data.with_lens(data.lens[:axis] + indices.lens + data.lens[axis + 1 :])

    def compute(self, data: Array, indices: Array) -> Array:
        before = (slice(None),) * (self.axis % data.ndim)  # `take` would copy a broadcast whole.
        place: tuple[Any, ...] = (*before, np.asarray(indices, np.int64))
        return np.asarray(data[place], order="C")


_SCATTER_COMBINERS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


@dataclass(frozen=True)
class Scatter(Operator, name="scatter"):
    """`data[indices[i]] = updates[i]` for each i in turn, or combined by `reduction`.

    Indices follow the rules of `gather`.
    """

    traits = Trait.COMPUTES
    reduction: str = "none"

    def combiner(self, dtype: DType) -> str | None:
        """The name of the elementwise operator that folds an update into a row, if one does."""
        on_bools = {"add": "max", "mul": "min"} if dtype is DType.BOOL else {}
        return None if self.reduction == "none" else on_bools.get(self.reduction, self.reduction)

    def infer(self, data: Shape, indices: Shape, updates: Shape) -> Shape:
        known = ("none", *_SCATTER_COMBINERS)
        require(self.reduction in known, f"the reduction must be one of {', '.join(known)}")
        combines = self.reduction != "none"
        require(not combines or data.dtype is not DType.F8E8M0, f"is not defined on {data.dtype}")
        require(indices.dtype.is_integer and indices.rank == 1, "indices must be an integer vector")
        if data.is_open or indices.is_open:  # Where it is fixed, the index is what is wrong.
            require(
                data.lens[0] >= minimum(indices.elements, 1), "there is nothing to scatter into"
            )
        expected = data.with_lens(indices.lens + data.lens[1:])
        require(data.rank and updates == expected, f"updates must be {expected}")
        return data

    def compute(self, data: Array, indices: Array, updates: Array) -> Array:
        result, rows = for_arithmetic(data).copy(), indices.astype(np.int64)
        if self.reduction == "none":
            result[rows] = for_arithmetic(updates)
        else:
            _SCATTER_COMBINERS[self.reduction].at(result, rows, for_arithmetic(updates))
        return result
