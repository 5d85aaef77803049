"""Turning products of dequantized values into products of 8-bit ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import surely
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Convert, DequantizeLinear, QuantizeLinear
from dotfuse.dialects.ops.linear import Convolution, QuantConvolution, QuantDot
from dotfuse.dialects.zero_points import SIGN_BIT, as_signed, centred_product
from dotfuse.pipelines.passes.magnitudes import are_normal, largest
from dotfuse.pipelines.passes.matching import (
    constant_of,
    is_constant,
    number_of,
    replay,
    source_of,
    varying_axes,
    view_chain,
)
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rebuild, rule
from dotfuse.pipelines.passes.simplify import SIMPLIFYING_RULES

MAX_EXACT_DEPTH = (2**31 - 1) // 255**2
"""How many products of centred 8-bit values are sure to have a sum that fits i32."""


def summed_axes(product: Instruction, position: int) -> range:
    """The axes of an operand along which its scale must not vary."""
    rank = product.shape.rank
    if isinstance(product.op, Convolution):
        return range(1, rank)
    return range(rank - 1 - position, rank - position)


def depth_of(product: Instruction) -> int:
    """How many products each element of the result sums."""
    return math.prod(product.inputs[1].shape.lens[axis] for axis in summed_axes(product, 1))


def sums_exactly(product: Instruction) -> bool:
    """Whether i32 holds its sums of 8-bit products at every size."""
    return surely(depth_of(product) <= MAX_EXACT_DEPTH)


@dataclass(frozen=True)
class _Operand:
    """views(dequantizelinear(stored, scale, zero point)), as one input of a product."""

    product: Instruction
    position: int
    views: Sequence[Instruction]
    decoding: Instruction

    @staticmethod
    def of(product: Instruction, position: int) -> _Operand | None:
        *views, source = view_chain(product.inputs[position])
        if isinstance(source.op, Convert) and source.inputs[0].shape.dtype.is_float:
            *earlier, source = view_chain(source.inputs[0])
            views += earlier
        if not isinstance(source.op, DequantizeLinear):
            return None
        if is_constant(scale := source.inputs[1]) and largest(scale) == math.inf:
            return None
        operand = _Operand(product, position, views, source)
        return operand if all(map(operand._factors_out, source.inputs[1:])) else None

    def _factors_out(self, parameter: Instruction) -> bool:
        """Whether it is one number, or can be read at the first place along the summed axes."""
        if source_of(parameter).shape.elements == 1:
            return True
        axes = summed_axes(self.product, self.position)
        lens = self.product.inputs[self.position].shape.lens
        varying = varying_axes([*self.views, *view_chain(parameter)])
        return varying.isdisjoint(axes) and all(surely(lens[axis] > 0) for axis in axes)

    @property
    def dtype(self) -> DType:
        return self.decoding.inputs[0].shape.dtype

    @property
    def has_zero_point(self) -> bool:
        zeros = map(constant_of, self.decoding.inputs[2:])
        return any(zero is None or zero.any() for zero in zeros)

    @property
    def scale_range(self) -> tuple[float, float]:
        """The least and the greatest size that a scale may have."""
        scales = source_of(self.decoding.inputs[1]).literal
        if scales is None:
            return math.nan, math.nan
        sizes = np.abs(scales.astype(np.float64))
        return sizes.min(), sizes.max()

    def stored(self, build: Builder) -> Instruction:
        return replay(build, self.views, self.decoding.inputs[0])

    def parameters(self, build: Builder) -> list[Instruction]:
        """The scale and any zero point, with the lengths of the product."""
        return [self._spread(build, parameter) for parameter in self.decoding.inputs[1:]]

    def _spread(self, build: Builder, parameter: Instruction) -> Instruction:
        op, axes = self.product.op, summed_axes(self.product, self.position)
        if (source := source_of(parameter)).shape.elements == 1:
            return build.broadcast(build.reshape(source, ()), self.product.shape.lens)
        viewed = replay(build, self.views, parameter)
        first = build("slice", viewed, axes=axes, starts=[0] * len(axes), ends=[1] * len(axes))
        if isinstance(op, Convolution) and self.position:
            axis = self.product.shape.rank - 1 if op.channels_last else 1
            return build.broadcast_at(build.reshape(first, [-1]), axis, self.product.shape.lens)
        return build.broadcast(first, self.product.shape.lens)


@rule("dot", "convolution")
def quantize_product(root: Instruction, build: Builder) -> Replacement:
    """dot(dequantize(a, s), dequantize(b, t)) -> dequantize(quant_dot(a, b), s * t)"""
    a, b = _Operand.of(root, 0), _Operand.of(root, 1)
    if a is None or b is None or not root.shape.dtype.is_float:
        return None
    if not surely(depth_of(root) > 0):
        return None  # The scale of an empty tensor may be NaN.
    integers = {a.dtype, b.dtype} <= {DType.I8, DType.U8} and sums_exactly(root)
    fp8 = a.dtype is b.dtype and a.dtype.is_fp8
    if not integers and not (fp8 and not a.has_zero_point and not b.has_zero_point):
        return None
    op = QuantConvolution(**root.op.attributes()) if root.name == "convolution" else QuantDot()
    (a_scale, *a_zero), (b_scale, *b_zero) = a.parameters(build), b.parameters(build)
    zeros = [found[0] if found and integers else None for found in (a_zero, b_zero)]
    sums = centred_product(build, op, a.stored(build), b.stored(build), *zeros)
    wide = DType.F64 if root.shape.dtype is DType.F64 else DType.F32
    s, t = build.convert(a_scale, wide), build.convert(b_scale, wide)
    if are_normal(np.outer(a.scale_range, b.scale_range), wide):
        return build.convert(build("dequantizelinear", sums, build("mul", s, t)), root.shape.dtype)
    # With the smaller scale first, nothing leaves the type's range unless the result does.
    swaps = build("less", build("abs", t), build("abs", s))
    smaller, larger = build("where", swaps, t, s), build("where", swaps, s, t)
    scaled = build("mul", build("dequantizelinear", sums, smaller), larger)
    return build.convert(scaled, root.shape.dtype)


@rule(QuantDot, QuantConvolution)
def multiply_signed(root: Instruction, build: Builder) -> Replacement:
    """quant_dot(u8, ...) -> quant_dot(i8, i8) + corrections"""
    assert isinstance(root.op, QuantDot | QuantConvolution)
    unsigned = any(x.shape.dtype is DType.U8 for x in root.inputs)
    return centred_product(build, root.op, *root.inputs) if unsigned else None


@rule(DequantizeLinear)
def dequantize_signed(root: Instruction, build: Builder) -> Replacement:
    """dequantizelinear(u8) -> the same from i8, so that one copy serves products and the rest"""
    x, scale, *zero = root.inputs
    if x.shape.dtype is not DType.U8 or not source_of(x).inputs:
        return None
    signed_zero = as_signed(build, zero[0] if zero else build.splat(0, x))
    return build(root.op, as_signed(build, x), scale, signed_zero)


@rule(Convert)
def quantize_signed(root: Instruction, build: Builder) -> Replacement:
    """as_signed(view(quantizelinear(x) to u8)) -> view(quantizelinear(x) to i8)"""
    (flipped,) = root.inputs
    if (flipped.name, flipped.shape.dtype, root.shape.dtype) != ("bitwise_xor", DType.U8, DType.I8):
        return None
    value, mask = flipped.inputs
    if number_of(mask) != SIGN_BIT:
        return None
    if value.op.has(Trait.VIEW):
        return build(value.op, as_signed(build, value.inputs[0]))
    if not isinstance(value.op, QuantizeLinear):
        return None
    x, scale, *zero = value.inputs
    signed_zero = as_signed(build, zero[0] if zero else build.splat(0, value))
    return rebuild(build, value, x, scale, signed_zero, op=QuantizeLinear())


@rule(DequantizeLinear, QuantizeLinear)
def expand_quantization(root: Instruction, build: Builder) -> Replacement:
    """quantizelinear and dequantizelinear -> arithmetic and converts"""
    x, scale, *zero = root.inputs
    dtype, scale = root.shape.dtype, build.widen(scale)
    if zero and x.shape.dtype.is_integer and x.shape.dtype.size > 2:  # A float would round each.
        x, zero = build("sub", *(build.convert(found, DType.I64) for found in (x, *zero))), []
    value, *offset = (build.convert(found, scale.shape.dtype) for found in (x, *zero))
    if isinstance(root.op, DequantizeLinear):
        centred = build("sub", value, *offset) if offset else value
        return build.convert(build("mul", centred, scale), dtype)
    value = build("div", value, scale)
    value = build("nearbyint", value) if dtype.is_integer else value
    value = build("add", value, *offset) if offset else value
    if dtype.is_float:
        return build.convert(build.elementwise("clip", value, *dtype.limits), dtype)
    return build.convert(build.elementwise("where", build("isnan", value), -math.inf, value), dtype)


def simplify_qdq() -> Rewrite:
    rules = (quantize_product, multiply_signed, dequantize_signed, quantize_signed)
    return Rewrite("simplify_qdq", (*SIMPLIFYING_RULES, *rules))


def rewrite_quantization() -> Rewrite:
    """No pipeline needs this, since kernels compute both operators directly."""
    return Rewrite("rewrite_quantization", (expand_quantization,))
