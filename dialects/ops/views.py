"""Operators that only change how a value is indexed.

Four are primitive: transpose, reshape, multibroadcast and slice. The rest expand into those.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.composite import Composite
from dotfuse.dialects.dims import (
    MAX_LENGTH,
    Open,
    ceil_div,
    count_of,
    equal,
    highest,
    is_open,
    maximum,
    minimum,
    stepping,
)
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import Operator, require
from dotfuse.dialects.ir.shape import MAX_ELEMENTS, Shape
from dotfuse.dialects.ir.traits import Trait

_PRIMITIVE = Trait.VIEW | Trait.CONTINUOUS


class View(Operator):
    def output_alias(self) -> int:
        return 0


@dataclass(frozen=True)
class Transpose(View, name="transpose"):
    traits = _PRIMITIVE | Trait.REARRANGES | Trait.KEEPS_VALUES
    permutation: tuple[int, ...]

    def infer(self, x: Shape) -> Shape:
        permutes = sorted(self.permutation) == list(range(x.rank))
        require(permutes, f"{list(self.permutation)} does not permute the axes")
        return x.with_lens(x.lens[axis] for axis in self.permutation)

    def compute(self, x: Array) -> Array:
        return x.transpose(self.permutation)


@dataclass(frozen=True)
class Reshape(View, name="reshape"):
    """One length may be -1, to be inferred. A 0 copies the input's length unless `allow_zero`."""

    traits = _PRIMITIVE | Trait.REARRANGES | Trait.KEEPS_VALUES | Trait.NEEDS_NO_KERNEL
    dims: tuple[int, ...]
    allow_zero: bool = False

    def infer(self, x: Shape) -> Shape:
        complaint = f"{x.elements} elements cannot take the lengths {list(self.dims)}"
        lens = list(self.dims)
        for axis, length in enumerate(() if self.allow_zero else self.dims):
            if length == 0:
                lens[axis] = x.lens[x.axis(axis)]
            elif is_open(length) and (length,) != x.lens[axis : axis + 1]:
                require(length > 0, complaint)  # At 0 it would copy the input's length.
        if lens.count(-1) == 1:
            require((known := -math.prod(lens)) > 0, complaint)
            lens[lens.index(-1)] = x.elements // known
        for length in lens:
            require(length >= 0, complaint)
        require(equal(math.prod(lens), x.elements), complaint)
        return x.with_lens(lens)

    def compute(self, x: Array) -> Array:
        return x.reshape(self.infer(Shape.of(x)).lens)


@dataclass(frozen=True)
class MultiBroadcast(View, name="multibroadcast"):
    """Broadcasts as numpy does, aligning the last axes. An open length must equal its new one."""

    traits = _PRIMITIVE | Trait.KEEPS_VALUES
    out_lens: tuple[int, ...]

    def infer(self, x: Shape) -> Shape:
        pairs = zip(reversed(x.lens), reversed(self.out_lens), strict=False)
        complaint = f"cannot broadcast to {list(self.out_lens)}"
        require(x.rank <= len(self.out_lens), complaint)
        for have, want in pairs:
            require(have == 1 or equal(have, want), complaint)
        for length in filter(is_open, self.out_lens):
            require(length >= 0, complaint)
        return x.with_lens(self.out_lens)

    def compute(self, x: Array) -> Array:
        return np.broadcast_to(x, self.out_lens)


@dataclass(frozen=True)
class Slice(View, name="slice"):
    """`x[start:end:step]` on each of the axes, by Python's rules. Steps default to 1."""

    traits = _PRIMITIVE | Trait.KEEPS_RANGE
    axes: tuple[int, ...]
    starts: tuple[int, ...]
    ends: tuple[int, ...]
    steps: tuple[int, ...] = ()

    def ranges(self, x: Shape) -> list[range]:
        """For every axis of the input, the indices that are kept."""
        return list(map(kept_by, self._slices(x), x.lens))

    def infer(self, x: Shape) -> Shape:
        return x.with_lens(map(count_of, self.ranges(x)))

    def compute(self, x: Array) -> Array:
        return x[tuple(self._slices(Shape.of(x)))]

    def _slices(self, x: Shape) -> list[slice]:
        steps = self.steps or (1,) * len(self.axes)
        lists = (self.axes, self.starts, self.ends, steps)
        require(len(set(map(len, lists))) == 1, "needs a start, an end and a step for each axis")
        require(all(steps), "a step cannot be 0")
        chosen = dict(zip(x.axes(self.axes), map(slice, *lists[1:]), strict=True))
        return [chosen.get(axis, slice(None)) for axis in range(x.rank)]


def kept_by(part: slice, length: int) -> range:
    """`range(length)[part]`. An open start or end must have a sign that its range proves."""
    if not is_open(length, part.start, part.stop):
        return range(length)[part]
    step = part.step or 1
    first, last = (0, length) if step > 0 else (-1, length - 1)

    def place(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if not isinstance(bound, Open) and abs(bound) >= MAX_LENGTH:  # It means "to the end".
            require(abs(bound) >= MAX_ELEMENTS or length <= abs(bound), "the axis is too long")
            return last if bound > 0 else first
        return maximum(bound + length, first) if bound < 0 else minimum(bound, last)

    start, stop = map(place, (part.start, part.stop), (first, last)[:: 1 if step > 0 else -1])
    distance = stop - start if step > 0 else start - stop
    return stepping(start, maximum(ceil_div(distance, abs(step)), 0), step)


class ViewAlias(Composite, View):
    """Another spelling of a primitive view."""

    traits = Trait.KEEPS_VALUES


@dataclass(frozen=True)
class Identity(ViewAlias, name="identity"):
    def expand(self, build: Builder, x: Instruction) -> Instruction:
        return x

    def compute(self, x: Array) -> Any:
        return x


@dataclass(frozen=True)
class Contiguous(Identity, name="contiguous"):
    """The identity, since no result depends on strides."""


@dataclass(frozen=True)
class Broadcast(ViewAlias, name="broadcast"):
    """Broadcasts with the input's first axis aligned at `axis`."""

    out_lens: tuple[int, ...]
    axis: int = 0

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        require(0 <= self.axis <= len(self.out_lens) - x.shape.rank, "the axis is out of range")
        return build.broadcast_at(x, self.axis, self.out_lens)


@dataclass(frozen=True)
class Squeeze(ViewAlias, name="squeeze"):
    """Drops the axes, or with none given every axis of length 1."""

    axes: tuple[int, ...] = ()

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        lens = x.shape.lens
        axes = x.shape.axes(self.axes) or [axis for axis, n in enumerate(lens) if equal(n, 1)]
        for axis in axes:
            require(equal(lens[axis], 1), "only axes of length 1 can be dropped")
        return build.reshape(x, [n for axis, n in enumerate(lens) if axis not in axes])


@dataclass(frozen=True)
class Unsqueeze(ViewAlias, name="unsqueeze"):
    """Adds axes of length 1, at these positions of the result."""

    axes: tuple[int, ...]

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        lens = list(x.shape.lens)
        for axis in sorted(x.shape.with_lens(lens + [1] * len(self.axes)).axes(self.axes)):
            lens.insert(axis, 1)
        return build.reshape(x, lens)


@dataclass(frozen=True)
class Flatten(ViewAlias, name="flatten"):
    """A matrix whose rows are the axes before `axis`."""

    axis: int = 1

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        lens = x.shape.lens
        require(abs(self.axis) <= len(lens), "the axis is out of range")
        return build.reshape(x, [math.prod(lens[: self.axis]), math.prod(lens[self.axis :])])


@dataclass(frozen=True)
class Step(ViewAlias, name="step"):
    """Every n-th element along each of the axes; a negative step walks from the end."""

    traits = Trait.KEEPS_RANGE
    axes: tuple[int, ...]
    steps: tuple[int, ...]

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        beyond = min(max(map(highest, x.shape.lens), default=0), MAX_ELEMENTS) + 1
        starts = [0 if step > 0 else -1 for step in self.steps]
        ends = [beyond if step > 0 else -beyond for step in self.steps]
        return build("slice", x, axes=self.axes, starts=starts, ends=ends, steps=self.steps)


@dataclass(frozen=True)
class Reverse(ViewAlias, name="reverse"):
    axes: tuple[int, ...]

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        return Step(self.axes, (-1,) * len(self.axes)).expand(build, x)
