"""Sliding windows: their geometry, which convolutions share, and pooling."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from dotfuse.dialects.dims import indicator, maximum, stepping
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.operator import Operator, require
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops import numerics


@dataclass(frozen=True)
class WindowAxis:
    """Along one spatial axis, output `o` reads inputs `o * stride + tap * dilation - before`."""

    length: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    outputs: int

    @property
    def reach(self) -> int:
        """How far past the input's end the last window reads; in ceil mode, more than `after`."""
        last = (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation - self.before
        return maximum(0, last + 1 - self.length)


def window_axes(
    lens: Sequence[int],
    taps: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool = False,
) -> list[WindowAxis]:
    """`padding` has one entry an axis, or all starts and then all ends. Empty lists are neutral."""
    rank = len(lens)
    padding, stride, dilation = padding or [0] * rank, stride or [1] * rank, dilation or [1] * rank
    fits = len(taps) == len(stride) == len(dilation) == rank and len(padding) in (rank, 2 * rank)
    require(fits, f"the window's attributes do not fit {rank} spatial axes")
    for number in (*taps, *stride, *dilation, *(width + 1 for width in padding)):
        require(number > 0, "the window is not positive")
    axes = []
    for n, k, s, d, before, after in zip(
        lens, taps, stride, dilation, padding[:rank], padding[-rank:], strict=True
    ):
        room = n + before + after - (k - 1) * d - 1
        outputs = (-(-room // s) if ceil_mode else room // s) + 1
        if ceil_mode:  # A window may not start in the end padding.
            outputs -= indicator((outputs - 1) * s >= n + before)
        require(outputs > 0, "the window is larger than the padded input")
        axes.append(WindowAxis(n, k, s, d, before, after, outputs))
    return axes


def spatial_lens(x: Shape, channels_last: bool) -> tuple[int, ...]:
    require(x.rank >= 3, "needs a batch axis, a channel axis and a spatial one")
    return x.lens[1:-1] if channels_last else x.lens[2:]


def image_lens(
    batch: int, channels: int, axes: Sequence[WindowAxis], channels_last: bool
) -> tuple[int, ...]:
    spatial = [axis.outputs for axis in axes]
    return (batch, *spatial, channels) if channels_last else (batch, channels, *spatial)


def each_tap(
    x: Array, axes: Sequence[WindowAxis], fill: float
) -> Iterator[tuple[tuple[int, ...], Array]]:
    """For each tap, what every output reads there. `x` has its channels last."""
    widths = [(0, 0), *((axis.before, axis.reach) for axis in axes), (0, 0)]
    padded = np.pad(x, widths, constant_values=np.asarray(fill, x.dtype))
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        parts = (
            slice(t * a.dilation, t * a.dilation + (a.outputs - 1) * a.stride + 1, a.stride)
            for t, a in zip(tap, axes, strict=True)
        )
        yield tap, padded[(slice(None), *parts)]


@dataclass(frozen=True)
class Pooling(Operator, name="pooling"):
    """The `max` or `average` of each window of N,C,spatial (or N,spatial,C) data."""

    traits = Trait.COMPUTES | Trait.ROOT
    mode: str = "average"
    lengths: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    ceil_mode: bool = False
    count_include_pad: bool = False
    channels_last: bool = False

    def window(self, x: Shape) -> list[WindowAxis]:
        lens = spatial_lens(x, self.channels_last)
        return window_axes(
            lens, self.lengths, self.padding, self.stride, self.dilations, self.ceil_mode
        )

    def counted(self, axis: WindowAxis) -> range:
        """The input positions along an axis that count toward an average's divisor."""
        if self.count_include_pad:
            return stepping(-axis.before, axis.before + axis.length + axis.after)
        return stepping(0, axis.length)

    def divisors(self, x: Shape) -> Array:
        """How many elements each window averages, over the result's spatial axes."""
        counts = []
        for axis in self.window(x):
            starts = np.arange(axis.outputs) * axis.stride - axis.before
            read = starts[:, None] + np.arange(axis.taps) * axis.dilation
            counted = self.counted(axis)
            counts.append(((read >= counted.start) & (read < counted.stop)).sum(1))
        return np.asarray(reduce(np.multiply.outer, counts))

    def infer(self, x: Shape) -> Shape:
        require(self.mode in ("max", "average"), "the mode must be max or average")
        defined = x.dtype.is_float or (self.mode == "max" and x.dtype.is_integer)
        require(defined, f"is not defined on {x.dtype}")
        axes = self.window(x)
        channels = x.lens[-1 if self.channels_last else 1]
        return x.with_lens(image_lens(x.lens[0], channels, axes, self.channels_last))

    def compute(self, x: Array) -> Array:
        shape = Shape.of(x)
        image = numerics.for_summing(x if self.channels_last else np.moveaxis(x, 1, -1))
        fill = numerics.identity_of("max", DType.of(x.dtype)) if self.mode == "max" else 0
        taps = (values for _, values in each_tap(image, self.window(shape), fill))
        if self.mode == "max":
            pooled = reduce(np.maximum, taps)
        else:
            pooled = reduce(np.add, taps) / self.divisors(shape)[..., None]
        return pooled if self.channels_last else np.moveaxis(pooled, -1, 1)
