"""Quantization, and products of quantized tensors."""

from __future__ import annotations

from typing import Any

from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.onnx.model import element_type
from dotfuse.dialects.onnx.node import Ints, Node, Tensor
from dotfuse.dialects.onnx.ops.shapes import pad
from dotfuse.dialects.onnx.ops.windows import add_bias, window_geometry
from dotfuse.dialects.onnx.registry import MICROSOFT, converter
from dotfuse.dialects.operator import require


def spread(node: Node, parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point, given per tensor, per axis or per block, for each element of x."""
    if parameter.shape.elements == 1:
        return node.broadcast(node.reshape(parameter, ()), x.shape.lens)
    axis = x.shape.axis(axis)
    if not block_size:
        require(parameter.shape.rank == 1, "a scale or zero point per axis must be a vector")
        return node.broadcast_at(parameter, axis, x.shape.lens)
    lens = parameter.shape.lens
    blocks = [*lens[: axis + 1], block_size, *lens[axis + 1 :]]
    repeated = node.regroup(node.broadcast(node.unsqueeze(parameter, axis + 1), blocks), axis, 2)
    return node.slice(repeated, axis, 0, x.shape.lens[axis])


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
    dtype = element_type(output_dtype) if output_dtype else scale.shape.dtype
    if dtype is not scale.shape.dtype:
        scale = node.widen(scale)
    parameters = (spread(node, p, x, axis, block_size) for p in (scale, zero) if p)
    return node.convert(node("dequantizelinear", x, *parameters), dtype)


@converter("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = (
        node.elementwise(kind, node.reduce(kind, x, range(x.shape.rank), keep=False), 0)
        for kind in ("min", "max")
    )
    span = node.sub(high, low)
    scale = node.div(node.where(node.equal(span, 0), 1, span), 255)
    zero = node("quantizelinear", node("neg", low), scale, out_type=DType.U8)
    return quantize(node, x, scale, zero), scale, zero


def _offset(node: Node, zero: Tensor | None) -> Tensor | None:
    """A zero point as i32, unless it is known to change nothing."""
    return None if zero is None or node.is_always(zero, 0) else node.convert(zero, DType.I32)


def _per_row(node: Node, parameter: Tensor) -> Tensor:
    if parameter.shape.elements == 1:
        return node.reshape(parameter, ())
    return node.unsqueeze(parameter, 1) if parameter.shape.rank == 1 else parameter


def _as_matrices(node: Node, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, list[int]]:
    """Vectors as a row and a column, and the axes that this adds to their product."""
    added = [axis for axis, x in ((-2, a), (-1, b)) if x.shape.rank == 1]
    a = node.unsqueeze(a, 0) if -2 in added else a
    return a, node.unsqueeze(b, 1) if -1 in added else b, added


@converter("MatMulInteger")
def integer_matmul(
    node: Node, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    """(a - p)(b - q) = a b - q sum(a) - p sum(b - q), so the product itself stays in 8 bits."""
    a, b, added = _as_matrices(node, a, b)
    product, p, q = node.matmul(a, b, "quant_dot"), _offset(node, a_zero), _offset(node, b_zero)
    if q:
        row_sums = node.reduce("sum", node.convert(a, DType.I32), [-1])
        product = node.sub(product, node.mul(row_sums, q))
    if p:
        column_sums = node.reduce("sum", node.convert(b, DType.I32), [-2])
        if q:
            column_sums = node.sub(column_sums, node.mul(q, a.shape.lens[-1]))
        product = node.sub(product, node.mul(_per_row(node, p), column_sums))
    return node.squeeze(product, *added)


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
    """As MatMulInteger. The input is padded with its zero point, which stands for 0."""
    filters, *window = weights.shape.lens
    pads, strides, dilations = window_geometry(x, window[1:], auto_pad, pads, strides, dilations)
    p, q, rank = _offset(node, x_zero), _offset(node, w_zero), x.shape.rank
    if p:
        x, pads = pad(node, x, pads, x_zero, node.constant(range(2, rank))), []
    geometry = {"padding": pads, "stride": strides, "dilation": dilations, "group": group}
    sums = node("quant_convolution", x, weights, **geometry)
    centred = node.convert(weights, DType.I32)
    if q:
        ones = node.full([group, *window], 1, weights.shape.dtype)
        totals = node.unsqueeze(node("quant_convolution", x, ones, **geometry), 2)
        lens = node.regroup(sums, 1, 1, [group, filters // group]).shape.lens
        totals = node.reshape(node.broadcast(totals, lens), sums.shape.lens)
        sums = node.sub(sums, node.mul(totals, node.along(q, 1, rank)))
        centred = node.sub(centred, node.along(q, 0, rank))
    if p:
        per_filter = node.reduce("sum", centred, range(1, rank), keep=False)
        sums = node.sub(sums, node.along(node.mul(per_filter, node.reshape(p, ())), 1, rank))
    return sums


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
