"""Quantization, and products of quantized tensors."""

from __future__ import annotations

from typing import Any

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.lengths import joint_lens
from dotfuse.dialects.onnx.node import Ints, Node, Tensor
from dotfuse.dialects.onnx.ops.windows import add_bias, taps_of, window_geometry
from dotfuse.dialects.onnx.registry import MICROSOFT, converter
from dotfuse.dialects.onnx.tensors import element_type
from dotfuse.dialects.ops.linear import QuantConvolution, QuantDot
from dotfuse.dialects.zero_points import centred_product


def spread(node: Node, parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, given per tensor, per axis or per block, for each element of x."""
    has_no_axis = parameter.shape.is_open and not -x.shape.rank <= axis < x.shape.rank
    if parameter.shape.elements == 1 or has_no_axis:
        return node.broadcast(node.reshape(parameter, ()), x.shape.lens)
    axis = x.shape.axis(axis)
    if not block_size:
        require(parameter.shape.rank == 1, "a scale or zero point per axis must be a vector")
        return node.broadcast_at(parameter, axis, x.shape.lens)
    lens = parameter.shape.lens
    blocks = [*lens[: axis + 1], block_size, *lens[axis + 1 :]]
    repeated = node.regroup(node.broadcast(node.unsqueeze(parameter, axis + 1), blocks), axis, 2)
    return node.conform(node.part(repeated, axis, 0, x.shape.lens[axis]), x.shape.lens)


def _usable(node: Node, scale: Tensor) -> Tensor:
    """Nothing can be computed in a type that holds only powers of two."""
    return node.widen(scale) if scale.shape.dtype is DType.F8E8M0 else scale


@converter("QuantizeLinear")
@converter("QuantizeLinear", domain=MICROSOFT)
def quantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.shape.dtype if zero else element_type(output_dtype) if output_dtype else DType.U8
    scale = _usable(node, scale)
    working = element_type(precision) if precision else scale.shape.dtype
    working = working if working.is_float else DType.F64
    x = node.convert(x, working)
    scale = spread(node, node.convert(scale, working), x, axis, block_size)
    zeros = [spread(node, zero, x, axis, block_size)] if zero else []
    if working.is_narrow_float:  # The quotient is rounded to that type first.
        x = node.convert(node.div(node.widen(x), node.widen(scale)), working)
        scale = node.splat(1, x)
    if dtype.is_float and not saturate:
        offsets = (node.convert(offset, working) for offset in zeros)
        return node.convert(node.add(node.div(x, scale), *offsets), dtype)
    return node("quantizelinear", x, scale, *zeros, out_type=None if zero else dtype)


@converter("DequantizeLinear")
@converter("DequantizeLinear", domain=MICROSOFT)
def dequantize(
    node: Node,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    scale = _usable(node, scale)
    dtype = element_type(output_dtype) if output_dtype else scale.shape.dtype
    if dtype is not scale.shape.dtype:
        scale = node.widen(scale)
    if zero and x.shape.dtype.is_float and node.is_always(zero, 0):
        zero = None
    if x.shape.dtype.bits == 2:  # Kernels read weights of 4 bits packed.
        nibble = DType.U4 if x.shape.dtype.is_unsigned else DType.I4
        x, zero = node.convert(x, nibble), zero and node.convert(zero, nibble)
    parameters = (spread(node, p, x, axis, block_size) for p in (scale, zero) if p)
    return node.convert(node("dequantizelinear", x, *parameters), dtype)


@converter("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = (
        node.elementwise(kind, node.reduce(kind, x, range(x.shape.rank), keep=False), 0)
        for kind in ("min", "max")
    )
    span = node.sub(high, low)
    scale = node.where(node.equal(span, 0), 1, node.div(span, 255))
    zero = node("quantizelinear", node("neg", low), scale, out_type=DType.U8)
    return quantize(node, x, scale, zero), scale, zero


def _per_row(node: Node, parameter: Tensor) -> Tensor:
    if parameter.shape.elements == 1:
        return node.reshape(parameter, ())
    return node.unsqueeze(parameter, 1) if parameter.shape.rank == 1 else parameter


def _as_matrices(node: Node, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """Vectors as a row and a column, and the axes that this adds to their product."""
    added = [axis for axis, x in ((-2, a), (-1, b)) if x.shape.rank == 1]
    a = node.unsqueeze(a, 0) if -2 in added else a
    return *node.factors(a, node.unsqueeze(b, 1) if -1 in added else b), added


@converter("MatMulInteger")
def integer_matmul(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a, b, added = _as_matrices(node, a, b)
    batch = joint_lens(a.shape.lens[:-2], b.shape.lens[:-2])
    lens, a_zero = (*batch, a.shape.lens[-2], b.shape.lens[-1]), a_zero and _per_row(node, a_zero)
    if b.shape.rank == 2 and not (a_zero and a_zero.shape.rank):
        a = node.regroup(a, 0, a.shape.rank - 1)
    else:
        a, b = (node.broadcast(x, batch + x.shape.lens[-2:]) for x in (a, b))
    product = centred_product(node, QuantDot(), a, b, a_zero, b_zero)
    return node.squeeze(node.reshape(product, lens), *added)


def requantize(node: Node, sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    scaled = node.mul(node.convert(sums, DType.F32), factor)
    return node.elementwise("quantizelinear", scaled, node.splat(1, scaled), zero)


@converter("QLinearMatMul")
def quantized_matmul(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    a, b, added = _as_matrices(node, a, b)
    if a.shape.dtype.is_float or b.shape.dtype.is_float:
        a, b, a_zero, b_zero = (node.convert(x, DType.F32) for x in (a, b, a_zero, b_zero))
        sums = node.matmul(node.sub(a, _per_row(node, a_zero)), node.sub(b, b_zero))
    else:
        sums = integer_matmul(node, a, b, a_zero, b_zero)
    a_scale, scale = (_per_row(node, node.widen(x)) for x in (a_scale, scale))
    factor = node.div(node.mul(a_scale, node.widen(b_scale)), scale)
    return node.squeeze(requantize(node, sums, factor, _per_row(node, zero)), *added)


@converter("ConvInteger")
def integer_convolution(
    node: Node,
    x: Tensor,
    weights: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    taps = taps_of(weights, kernel_shape)
    pads, strides, dilations = window_geometry(x, taps, auto_pad, pads, strides, dilations)
    op = QuantConvolution(tuple(pads), tuple(strides), tuple(dilations), group)
    zeros = (zero and node.along(zero, 1, x.shape.rank) for zero in (x_zero, w_zero))
    return centred_product(node, op, x, weights, *zeros)


@converter("QLinearConv")
def quantized_convolution(
    node: Node,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    sums = add_bias(node, integer_convolution(node, x, weights, x_zero, w_zero, **window), bias)
    factor = node.along(node.div(node.mul(x_scale, w_scale), scale), 1, x.shape.rank)
    return requantize(node, sums, factor, node.reshape(zero, ()))
