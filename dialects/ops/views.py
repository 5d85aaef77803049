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
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import Operator, require
from dotfuse.dialects.ir.shape import Shape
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
        lens = [
            x.lens[x.axis(axis)] if length == 0 and not self.allow_zero else length
            for axis, length in enumerate(self.dims)
        ]
        if lens.count(-1) == 1 and (known := -math.prod(lens)) > 0:
            lens[lens.index(-1)] = x.elements // known
        fits = math.prod(lens) == x.elements and min(lens, default=0) >= 0
        require(fits, f"{x.elements} elements cannot take the lengths {list(self.dims)}")
        return x.with_lens(lens)

    def compute(self, x: Array) -> Array:
        return x.reshape(self.infer(Shape.of(x)).lens)


@dataclass(frozen=True)
class MultiBroadcast(View, name="multibroadcast"):
    """Broadcasts as numpy does, aligning the last axes."""

    traits = _PRIMITIVE | Trait.KEEPS_VALUES
    out_lens: tuple[int, ...]

    def infer(self, x: Shape) -> Shape:
        pairs = zip(reversed(x.lens), reversed(self.out_lens), strict=False)
        fits = x.rank <= len(self.out_lens) and all(have in (1, want) for have, want in pairs)
        require(fits, f"cannot broadcast to {list(self.out_lens)}")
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
        return [range(length)[part] for length, part in zip(x.lens, self._slices(x), strict=True)]

    def infer(self, x: Shape) -> Shape:
        return x.with_lens(map(len, self.ranges(x)))

    def compute(self, x: Array) -> Array:
        return x[tuple(self._slices(Shape.of(x)))]

    def _slices(self, x: Shape) -> list[slice]:
        steps = self.steps or (1,) * len(self.axes)
        lists = (self.axes, self.starts, self.ends, steps)
        require(len(set(map(len, lists))) == 1, "needs a start, an end and a step for each axis")
        require(all(steps), "a step cannot be 0")
        chosen = dict(zip(x.axes(self.axes), map(slice, *lists[1:]), strict=True))
        return [chosen.get(axis, slice(None)) for axis in range(x.rank)]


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
        axes = x.shape.axes(self.axes) or [axis for axis, n in enumerate(lens) if n == 1]
        require(all(lens[axis] == 1 for axis in axes), "only axes of length 1 can be dropped")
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
        beyond = max(x.shape.lens, default=0) + 1
        starts = [0 if step > 0 else -1 for step in self.steps]
        ends = [beyond if step > 0 else -beyond for step in self.steps]
        return build("slice", x, axes=self.axes, starts=starts, ends=ends, steps=self.steps)


@dataclass(frozen=True)
class Reverse(ViewAlias, name="reverse"):
    axes: tuple[int, ...]

    def expand(self, build: Builder, x: Instruction) -> Instruction:
        return Step(self.axes, (-1,) * len(self.axes)).expand(build, x)
