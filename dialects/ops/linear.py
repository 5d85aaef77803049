"""Dots and convolutions: the roots that fusion gathers other operators around."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dotfuse.dialects.dims import equal
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.operator import Operator, require
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops import numerics, windows


class Contraction(Operator):
    """Sums products of its two operands, in a type wider than theirs if they are floats."""

    traits = Trait.COMPUTES | Trait.ROOT

    def result_type(self, a: DType, b: DType) -> DType:
        require(a is b and a is not DType.BOOL, "operands must have one numeric type")
        require(a.is_integer or a.is_fp8 or a.size > 1, f"is not defined on {a}; convert first")
        return a

    def _widen(self, x: Array) -> Array:
        return numerics.for_summing(x)


class QuantizedContraction(Contraction):
    """i8 and u8, in any mix, give i32 exactly; fp8 gives f32."""

    def result_type(self, a: DType, b: DType) -> DType:
        if {a, b} <= {DType.I8, DType.U8}:
            return DType.I32
        require(a is b and a.is_fp8, "operands must be i8, u8 or one fp8 type")
        return DType.F32

    def _widen(self, x: Array) -> Array:
        return x.astype(np.float64)  # Exact, and far faster in numpy than integers.


@dataclass(frozen=True)
class Dot(Contraction, name="dot"):
    """[..., M, K] by [..., K, N], with equal batch lengths."""

    def infer(self, a: Shape, b: Shape) -> Shape:
        require(a.rank >= 2 and b.rank >= 2, "operands need at least two axes")
        require(a.lens[:-2] == b.lens[:-2], "batch lengths differ; broadcast first")
        require(a.lens[-1] == b.lens[-2], "inner lengths differ")
        return Shape(self.result_type(a.dtype, b.dtype), (*a.lens[:-1], b.lens[-1]))

    def compute(self, a: Array, b: Array) -> Array:
        return np.asarray(self._widen(a) @ self._widen(b))


@dataclass(frozen=True)
class QuantDot(QuantizedContraction, Dot, name="quant_dot"):
    pass


@dataclass(frozen=True)
class Convolution(Contraction, name="convolution"):
    """N,C,spatial by K,C/group,taps; with `channels_last`, N,spatial,C by K,taps,C/group."""

    padding: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    group: int = 1
    channels_last: bool = False

    def window(self, x: Shape, weights: Shape) -> list[windows.WindowAxis]:
        lens, taps = (windows.spatial_lens(shape, self.channels_last) for shape in (x, weights))
        return windows.window_axes(lens, taps, self.padding, self.stride, self.dilation)

    def infer(self, x: Shape, weights: Shape) -> Shape:
        axes = self.window(x, weights)
        channel_axis, filters = -1 if self.channels_last else 1, weights.lens[0]
        require(self.group > 0 and equal(filters % self.group, 0), "groups must divide the filters")
        read = weights.lens[channel_axis] * self.group
        require(equal(x.lens[channel_axis], read), f"the weights expect {read} input channels")
        lens = windows.image_lens(x.lens[0], filters, axes, self.channels_last)
        return Shape(self.result_type(x.dtype, weights.dtype), lens)

    def compute(self, x: Array, weights: Array) -> Array:
        axes = self.window(Shape.of(x), Shape.of(weights))
        if not self.channels_last:
            x, weights = np.moveaxis(x, 1, -1), np.moveaxis(weights, 1, -1)
        x, weights = self._widen(x), self._widen(weights)
        filters, channels = weights.shape[0], weights.shape[-1]
        lens = windows.image_lens(x.shape[0], filters, axes, channels_last=True)
        pixels = int(np.prod(lens[:-1]))
        total = np.zeros((self.group, pixels, filters // self.group), x.dtype)
        by_tap = np.moveaxis(weights, 0, -2)
        for tap, values in windows.each_tap(x, axes, 0):
            rows = values.reshape(pixels, self.group, channels).transpose(1, 0, 2)
            columns = by_tap[tap].reshape(self.group, total.shape[2], channels)
            total += rows @ np.ascontiguousarray(columns).transpose(0, 2, 1)
        result = total.transpose(1, 0, 2).reshape(lens)
        return result if self.channels_last else np.moveaxis(result, -1, 1)


@dataclass(frozen=True)
class QuantConvolution(QuantizedContraction, Convolution, name="quant_convolution"):
    pass
