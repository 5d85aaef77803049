"""Normalizations."""

from __future__ import annotations

import math

from dotfuse.dialects.dims import highest, is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, one_of, supported
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.tensors import element_type, type_code


def scale_and_shift(node: Node, x: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = node.mul(x, node.convert(scale, x.shape.dtype)) if scale else x
    return node.add(scaled, node.convert(bias, x.shape.dtype)) if bias else scaled


def moments(node: Node, x: Tensor, axes: Ints) -> tuple[Tensor, Tensor]:
    """The mean and the variance, in f32 at least."""
    x = node.widen(x)
    mean = node.reduce("mean", x, axes)
    centred = node.sub(x, mean)
    return mean, node.reduce("mean", node.mul(centred, centred), axes)


def inverse_rms(node: Node, x: Tensor, axes: Ints, epsilon: float) -> Tensor:
    x = node.widen(x)
    return node("rsqrt", node.add(node.reduce("mean", node.mul(x, x), axes), epsilon))


def _stashed(node: Node, x: Tensor, stash_type: int) -> Tensor:
    """A norm computes in f32 at least, so of the types that it may ask for only f64 matters."""
    return node.convert(x, DType.F64) if stash_type == type_code(DType.F64) else x


@converter("BatchNormalization", since=7)
def batch_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    lens = x.shape.lens
    if not spatial or x.shape.rank == 1:
        x = node.regroup(x, 1, x.shape.rank)
    statistics = [node.reshape(vector, [-1]) for vector in (mean, variance, scale, bias)]
    if any(vector.shape.is_open for vector in statistics):
        statistics = [node.conform(vector, x.shape.lens[1:2]) for vector in statistics]
    running = []
    if training_mode:
        others = [axis for axis in range(x.shape.rank) if axis != 1]
        for position, measured in enumerate(moments(node, x, others)):
            old = statistics[position]
            statistics[position] = new = node.reshape(measured, [-1])
            kept = node.mul(node.convert(old, new.shape.dtype), momentum)
            running.append(
                node.convert(node.add(kept, node.mul(new, 1 - momentum)), old.shape.dtype)
            )
    else:
        supported(not any(node.wanted[1:]), "training before opset 14 is not supported")
    result = node("batch_norm_inference", x, *statistics, epsilon=epsilon)
    return node.reshape(result, lens), *running


@converter("LayerNormalization")
def layer_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, ...]:
    axes, wide = range(x.shape.axis(axis), x.shape.rank), _stashed(node, x, stash_type)
    normalized = node.convert(node("layernorm", wide, axes=axes, epsilon=epsilon), x.shape.dtype)
    result = scale_and_shift(node, normalized, scale, bias)
    if not any(node.wanted[1:]):
        return (result,)
    mean, variance = moments(node, wide, axes)
    saved = (mean, node("rsqrt", node.add(variance, epsilon)))
    return result, *(node.convert(statistic, element_type(stash_type)) for statistic in saved)


@converter("RMSNormalization", "SimplifiedLayerNormalization")
def rms_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor]:
    x = _stashed(node, x, stash_type)
    factor = inverse_rms(node, x, range(x.shape.axis(axis), x.shape.rank), epsilon)
    normalized = node.convert(node.mul(node.widen(x), factor), scale.shape.dtype)
    return node.mul(normalized, scale), node.convert(factor, DType.F32)


@converter("MeanVarianceNormalization", widen=True)
def mean_variance_normalization(
    node: Node, x: Tensor, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    """Centring twice removes the error of a large mean. The squares are scaled to stay finite."""
    axes = axes or range(x.shape.rank)
    for _ in range(2):
        x = node.sub(x, node.reduce("mean", x, axes))
    unit = node.elementwise("max", node.reduce("max", node("abs", x), axes), 1e-30)
    scaled = node.div(x, unit)
    deviation = node.mul(node("sqrt", node.reduce("mean", node.mul(scaled, scaled), axes)), unit)
    return node.div(x, node.add(deviation, epsilon))


def _normalized_groups(node: Node, x: Tensor, groups: int, epsilon: float) -> Tensor:
    """Normalized, with the lengths [batch, groups, rest]."""
    rest = math.prod(x.shape.lens[1:]) // groups
    return node("layernorm", node.regroup(x, 1, x.shape.rank, [groups, rest]), epsilon=epsilon)


def _per_channel(node: Node, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return scale_and_shift(node, x, *(node.along(v, 1, x.shape.rank) for v in (scale, bias)))


@converter("InstanceNormalization")
def instance_normalization(
    node: Node, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    normalized = node("layernorm", x, axes=range(2, x.shape.rank), epsilon=epsilon)
    return _per_channel(node, normalized, scale, bias)


@converter("GroupNormalization")
def group_normalization(
    node: Node,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    """The scale and bias are per group in opset 18, and per channel from opset 21."""
    wide = _stashed(node, x, stash_type)
    normalized = node.convert(_normalized_groups(node, wide, num_groups, epsilon), x.shape.dtype)
    count, channels = scale.shape.elements, x.shape.lens[1]
    by_default = is_open(count, channels) and count != num_groups and not 18 <= node.opset < 21
    if count == channels or by_default:
        normalized = node.reshape(normalized, x.shape.lens)
    return node.reshape(_per_channel(node, normalized, scale, bias), x.shape.lens)


@converter("LpNormalization", widen=True)
def lp_normalization(node: Node, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    one_of("p", p, 1, 2)
    total = node.reduce("sum", node("abs", x) if p == 1 else node.mul(x, x), [axis])
    norm = total if p == 1 else node("sqrt", total)
    return node.where(node.equal(norm, 0), 0, node.div(x, norm))


@converter("LRN", widen=True)
def local_response_normalization(
    node: Node, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    channels = x.shape.lens[1]
    before, after = (min(reach, highest(channels)) for reach in ((size - 1) // 2, size // 2))
    padded = node.pad(x, 1, before, after)
    neighbours = (node.slice(padded, 1, i, i + channels) for i in range(before + after + 1))
    total = node.add(*(node.mul(value, value) for value in neighbours))
    return node.mul(
        x, node.elementwise("pow", node.add(node.mul(total, alpha / size), bias), -beta)
    )
