"""The fused layers that onnxruntime's optimizers emit, taken apart again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.onnx.node import Node, Tensor, one_of, supported
from dotfuse.dialects.onnx.ops import activations, linear, norms, windows
from dotfuse.dialects.onnx.ops.recurrent import named_activations
from dotfuse.dialects.onnx.registry import MICROSOFT, converter


def _sum(node: Node, *terms: Tensor | None) -> Tensor:
    return node.add(*(term for term in terms if term))


@converter("Gelu", "BiasGelu", domain=MICROSOFT)
def gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return node("gelu", _sum(node, x, bias))


@converter("FastGelu", domain=MICROSOFT)
def fast_gelu(node: Node, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return node("gelu", _sum(node, x, bias), approximate=True)


@converter("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return fast_gelu(node, node.matmul(x, weights), bias)


@converter("QuickGelu", domain=MICROSOFT, widen=True)
def quick_gelu(node: Node, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return activations.swish(node, x, alpha=alpha)


@converter("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(node: Node, x: Tensor, bias: Tensor) -> Tensor:
    value, gate = node.split(node.add(x, bias), -1, 2)
    return node.mul(value, node("gelu", gate))


@converter("BiasAdd", domain=MICROSOFT)
def bias_add(node: Node, x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return node.add(x, bias, skip)


@converter("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _sum(node, x, bias, skip)
    normalized = node("layernorm", total, epsilon=epsilon)
    mean, variance = (node.convert(x, DType.F32) for x in norms.moments(node, total, [-1]))
    factor = node("rsqrt", node.add(variance, epsilon))
    return norms.scale_and_shift(node, normalized, scale, shift), mean, factor, total


@converter("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    node: Node,
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = _sum(node, x, bias, skip)
    result, factor = norms.rms_normalization(node, total, scale, epsilon=epsilon)
    return result, node.splat(0, factor), factor, total


@converter("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    node: Node,
    words: Tensor,
    segments: Tensor | None = None,
    word_table: Tensor | None = None,
    position_table: Tensor | None = None,
    segment_table: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens = words.shape.lens
    lookups = zip(
        (word_table, position_table, segment_table),
        (words, positions or node.iota(tokens), segments),
        strict=True,
    )
    total = node.add(*(node.take(table, 0, ids) for table, ids in lookups if table and ids))
    result = norms.scale_and_shift(node, node("layernorm", total, epsilon=epsilon), scale, shift)
    ones = (
        node.convert(node.equal(mask, 1), DType.I32)
        if mask
        else node.full([batch, 1], 0, DType.I32)
    )
    return result, node.reduce("sum", ones, [1], keep=False), total


@converter("GroupNorm", domain=MICROSOFT)
def group_norm(
    node: Node,
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Tensor:
    one_of("activation", activation, 0, 1)
    channels = -1 if channels_last else 1
    x = node.move_axis(x, channels, 1)
    result = norms.group_normalization(node, x, scale, shift, num_groups=groups, epsilon=epsilon)
    return node.move_axis(activations.swish(node, result) if activation else result, 1, channels)


@converter("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    node: Node,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = (
        node.move_axis(x, 0, -2) if move else x for x, move in ((a, transBatchA), (b, transBatchB))
    )
    transA, transB = (flip and x.shape.rank > 1 for x, flip in ((a, transA), (b, transB)))
    return linear.gemm(node, a, b, alpha=alpha, transA=transA, transB=transB)


def _activated(node: Node, x: Tensor, name: str, parameters: Sequence[float]) -> Tensor:
    if name == "Clip":
        return node.clip(x, *parameters)
    return named_activations([name], parameters[:1], parameters[1:])[0](node, x) if name else x


@converter("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    node: Node,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **product: Any,
) -> Tensor:
    parameters = [p for p in (activation_alpha, activation_beta) if p is not None]
    supported(activation_beta is None or len(parameters) == 2, "activation_beta needs an alpha")
    return _activated(node, linear.gemm(node, a, b, c, **product), activation, parameters)


@converter("FusedConv", domain=MICROSOFT)
def fused_convolution(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Tensor:
    result = _sum(node, windows.convolution(node, x, weights, bias, **window), residual)
    return _activated(node, result, activation, activation_params)
