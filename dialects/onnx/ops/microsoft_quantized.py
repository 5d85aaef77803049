"""The operators that onnxruntime's quantizers and its optimizer emit."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from dotfuse.dialects.errors import ShapeError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, one_of, supported
from dotfuse.dialects.onnx.ops.microsoft import embed_layer_normalization
from dotfuse.dialects.onnx.ops.microsoft_attention import attend_to_projections
from dotfuse.dialects.onnx.ops.quantized import (
    dequantize,
    dynamic_quantize,
    integer_matmul,
    quantize,
    quantized_convolution,
    requantize,
    spread,
)
from dotfuse.dialects.onnx.ops.recurrent import lstm
from dotfuse.dialects.onnx.ops.windows import average_pool
from dotfuse.dialects.onnx.registry import MICROSOFT, converter


def _like(node: Node, real: Tensor, stored: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """Quantizes a result. With no zero point it takes the type of an input."""
    return quantize(node, real, scale, zero or node.constant(0, stored.shape.dtype))


def _register_binary(name: str, op: str) -> None:
    @converter(name, domain=MICROSOFT)
    def binary(
        node: Node,
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None = None,
        b: Tensor | None = None,
        b_scale: Tensor | None = None,
        b_zero: Tensor | None = None,
        scale: Tensor | None = None,
        zero: Tensor | None = None,
    ) -> Tensor:
        if not (b and b_scale and scale):
            raise ShapeError("needs two tensors, and a scale for each and for the result")
        operands = dequantize(node, a, a_scale, a_zero), dequantize(node, b, b_scale, b_zero)
        return _like(node, node.elementwise(op, *operands), a, scale, zero)


_register_binary("QLinearAdd", "add")
_register_binary("QLinearMul", "mul")


def _unary(name: str) -> Callable[[Callable[..., Tensor]], None]:
    """Registers a function of a real tensor as the operator that takes and gives it quantized."""

    def register(function: Callable[..., Tensor]) -> None:
        def convert(
            node: Node,
            x: Tensor,
            x_scale: Tensor,
            x_zero: Tensor | None = None,
            scale: Tensor | None = None,
            zero: Tensor | None = None,
            **attributes: Any,
        ) -> Tensor:
            if not scale:
                raise ShapeError("needs a scale for the result")
            real = function(node, dequantize(node, x, x_scale, x_zero), **attributes)
            return _like(node, real, x, scale, zero)

        # The registry reads the attributes that a converter takes from its signature.
        inputs = list(inspect.signature(convert).parameters.values())[:-1]
        attributes = list(inspect.signature(function).parameters.values())[2:]
        convert.__signature__ = inspect.Signature(inputs + attributes)  # type: ignore[attr-defined]
        converter(name, domain=MICROSOFT)(convert)

    return register


@_unary("QLinearSigmoid")
def _sigmoid(node: Node, x: Tensor) -> Tensor:
    return node("sigmoid", x)


@_unary("QLinearLeakyRelu")
def _leaky_relu(node: Node, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return node("leaky_relu", x, alpha=alpha)


@_unary("QLinearSoftmax")
def _softmax(node: Node, x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    axis = x.shape.axis(axis)
    rows = x if opset >= 13 else node.regroup(x, axis, x.shape.rank - axis)
    return node.reshape(node("softmax", rows, axis=axis), x.shape.lens)


@_unary("QLinearReduceMean")
def _reduce_mean(node: Node, x: Tensor, *, axes: Ints, keepdims: int) -> Tensor:
    return node.reduce("mean", x, axes, keep=bool(keepdims))


@_unary("QLinearGlobalAveragePool")
def _global_average_pool(node: Node, x: Tensor, *, channels_last: int = 0) -> Tensor:
    return node.reduce("mean", x, range(2 - channels_last, x.shape.rank - channels_last))


@_unary("QLinearAveragePool")
def _average_pool(node: Node, x: Tensor, *, channels_last: int = 0, **window: Any) -> Tensor:
    axis = -1 if channels_last else 1
    return node.move_axis(average_pool(node, node.move_axis(x, axis, 1), **window), 1, axis)


@converter("QLinearConv", domain=MICROSOFT)
def convolution_in_either_layout(
    node: Node, x: Tensor, *others: Tensor, channels_last: int = 0, **window: Any
) -> Tensor:
    require(len(others) in (7, 8), "takes 8 inputs, and perhaps a bias")
    axis = -1 if channels_last else 1
    result = quantized_convolution(node, node.move_axis(x, axis, 1), *others, **window)
    return node.move_axis(result, 1, axis)


@converter("QLinearConcat", domain=MICROSOFT)
def concat(node: Node, scale: Tensor, zero: Tensor, *triples: Tensor, axis: int) -> Tensor:
    require(triples and len(triples) % 3 == 0, "each tensor needs a scale and a zero point")
    parts = (dequantize(node, *triples[i : i + 3]) for i in range(0, len(triples), 3))
    return node.concat([quantize(node, part, scale, zero) for part in parts], axis)


@converter("QLinearWhere", domain=MICROSOFT)
def where(
    node: Node,
    condition: Tensor,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
) -> Tensor:
    choices = dequantize(node, a, a_scale, a_zero), dequantize(node, b, b_scale, b_zero)
    return quantize(node, node.where(condition, *choices), scale, zero)


@converter("QGemm", domain=MICROSOFT)
def gemm(
    node: Node,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    zero: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = (node.move_axis(x, 0, 1) if flip else x for x, flip in ((a, transA), (b, transB)))
    sums = node.add(integer_matmul(node, a, b, a_zero, b_zero), *([bias] if bias else []))
    factor = node.mul(a_scale, alpha, b_scale)
    if scale and zero:
        return requantize(node, sums, node.div(factor, scale), zero)
    return node.mul(node.convert(sums, DType.F32), factor)


@converter("MatMulIntegerToFloat", domain=MICROSOFT)
def scaled_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = node.convert(integer_matmul(node, a, b, a_zero, b_zero), DType.F32)
    scaled = node.mul(sums, node.mul(node.widen(a_scale), node.widen(b_scale)))
    return node.add(node.convert(scaled, a_scale.shape.dtype), *([bias] if bias else []))


@converter("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_matmul(
    node: Node,
    x: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    a, a_scale, a_zero = dynamic_quantize(node, x)
    return scaled_matmul(node, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@converter("QAttention", domain=MICROSOFT)
def attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    projected = scaled_matmul(node, x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return attend_to_projections(
        node,
        *(node.split(projected, 2, 3), mask, past),
        num_heads=num_heads,
        do_rotary=do_rotary,
        mask_filter_value=mask_filter_value,
        past_present_share_buffer=past_present_share_buffer,
        scale=scale,
        unidirectional=unidirectional,
    )


@converter("QEmbedLayerNormalization", domain=MICROSOFT)
def embed(
    node: Node, words: Tensor, *others: Tensor | None, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    require(len(others) == 17, "takes 18 inputs")
    segments, stored, mask = others[0], others[1:6], others[6]
    triples = zip(stored, others[7:12], others[12:], strict=True)
    real = [dequantize(node, x, scale, zero) if x and scale else None for x, scale, zero in triples]
    inputs = [segments, *real, mask]
    return embed_layer_normalization(node, words, *inputs, epsilon=epsilon)[:2]


@converter("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_lstm(
    node: Node, x: Tensor, weights: Tensor, recurrence: Tensor, *others: Tensor, **attributes: Any
) -> tuple[Tensor, ...]:
    require(len(others) == 9 and all(others[5:]), "each weight needs a scale and a zero point")
    matrices = []
    for stored, parameters in ((weights, others[5:7]), (recurrence, others[7:])):
        scale, zero = (node.reshape(p, [stored.shape.lens[0], 1, -1]) for p in parameters)
        real = node.elementwise("dequantizelinear", stored, scale, zero)
        matrices.append(node.move_axis(real, 1, 2))
    return lstm(node, _rounded(node, x), *matrices, *others[:5], rounded=_rounded, **attributes)


def _rounded(node: Node, x: Tensor) -> Tensor:
    return dequantize(node, *dynamic_quantize(node, x))


def _unpacked(node: Node, packed: Tensor, bits: int) -> Tensor:
    """The fields of each byte, lowest first, along the last axis."""
    if bits == 8:
        return packed
    shifted = (node.elementwise("shift_right", packed, shift) for shift in range(0, 8, bits))
    fields = node.stack([node.elementwise("bitwise_and", x, 2**bits - 1) for x in shifted], -1)
    return node.convert(node.regroup(fields, -2, 2), DType.U4)


def _by_block(node: Node, values: Tensor, columns: int, blocks: int, each: int = 1) -> Tensor:
    """From a row for each column of the weights to [block, place in the block, column]."""
    rows = node.slice(node.reshape(values, [columns, -1]), 1, 0, blocks * each)
    return node.reshape(node.move_axis(rows, 0, 1), [blocks, each, columns])


@converter("MatMulNBits", domain=MICROSOFT, note="without g_idx; accuracy_level is always 0")
def blocked_matmul(
    node: Node,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Tensor:
    one_of("bits", bits, 2, 4, 8)
    one_of("weight_prepacked", weight_prepacked, 0)
    supported(not groups, "g_idx is not supported; quantize without reordering activations")
    require(block_size > 0, "the block size must be positive")
    by_block = partial(_by_block, node, columns=N, blocks=-(-K // block_size))
    stored, scale = by_block(_unpacked(node, packed, bits), each=block_size), by_block(scales)
    if zeros and zeros.shape.dtype.is_float:
        weights = node.mul(node.sub(node.convert(stored, x.shape.dtype), by_block(zeros)), scale)
    else:
        middle = node.constant(2 ** (bits - 1), stored.shape.dtype)
        zero = by_block(_unpacked(node, zeros, bits)) if zeros else middle
        weights = node.elementwise("dequantizelinear", stored, scale, zero)
    matrix = node.slice(node.regroup(weights, 0, 2), 0, 0, K)
    return node.add(node.matmul(x, matrix), *([bias] if bias else []))


@converter("GatherBlockQuantized", domain=MICROSOFT)
def blocked_gather(
    node: Node,
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    if data.shape.dtype is DType.U8:
        one_of("bits", bits, 2, 4, 8)
        data = _unpacked(node, data, bits)
        middle = node.constant(2 ** (bits - 1), data.shape.dtype)
        zeros = _unpacked(node, zeros, bits) if zeros else middle
    axes = [data.shape.axis(axis) for axis in (gather_axis, quantize_axis)]
    block_size = block_size or data.shape.lens[axes[1]]
    is_table = data.shape.rank == 2 and axes == [0, 1] and data in node.constants
    if is_table and scales.shape.elements * block_size == data.shape.elements:
        return _gathered_columns(node, data, indices, scales, zeros)
    parameters = (spread(node, p, data, quantize_axis, block_size) for p in (scales, zeros) if p)
    gathered = (node.take(x, gather_axis, indices) for x in (data, *parameters))
    return node("dequantizelinear", *gathered)


def _gathered_columns(
    node: Node, data: Tensor, indices: Tensor, scales: Tensor, zeros: Tensor | None
) -> Tensor:
    """The table takes the form of MatMulNBits' weights, so that a tied one is stored once."""
    (columns, depth), blocks = data.shape.lens, scales.shape.lens[1]
    flat = node.reshape(indices, [indices.shape.elements])
    gathered = (
        node.take(_by_block(node, x, columns, blocks, each), 2, flat) if x.shape.rank else x
        for x, each in ((data, depth // blocks), (scales, 1), (zeros, 1))
        if x
    )
    decoded = node.regroup(node.elementwise("dequantizelinear", *gathered), 0, 2)
    return node.reshape(node.move_axis(decoded, 0, 1), [*indices.shape.lens, depth])
