"""Attention and rotary embeddings, and the parts that their com.microsoft kin share."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dotfuse.dialects.dims import equal, is_open, maximum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.graph import Subgraph
from dotfuse.dialects.onnx.node import Node, Tensor, one_of
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.tensors import element_type


def split_heads(node: Node, x: Tensor, heads: int) -> Tensor:
    """[batch, heads, tokens, size], from that or from [batch, tokens, heads * size]."""
    if x.shape.rank == 4:
        return x
    require(x.shape.rank == 3 and heads > 0, f"cannot split {x.shape} into {heads} heads")
    return node.move_axis(node.regroup(x, 2, 1, [heads, x.shape.lens[2] // heads]), 2, 1)


def merge_heads(node: Node, x: Tensor) -> Tensor:
    return node.regroup(node.move_axis(x, 1, 2), 2, 2)


def after_past(node: Node, past: Tensor | None, x: Tensor) -> Tensor:
    return node.concat([past, x], 2) if past else x


def key_distances(node: Node, q: Tensor, k: Tensor, offset: Tensor | int) -> Tensor:
    """How far each key lies after each query, when the first query stands at `offset`."""
    queries = node.add(node.iota(q.shape.lens[2], 1, DType.I32), offset)
    return node.sub(node.iota(k.shape.lens[2], 0, DType.I32), queries)


def per_batch(node: Node, lengths: Tensor) -> Tensor:
    return node.reshape(node.convert(lengths, DType.I32), [-1, 1, 1, 1])


def as_bias(
    node: Node, allowed: Iterable[Tensor], dtype: DType, low: float = -math.inf
) -> list[Tensor]:
    """A bias of 0 where every condition holds and `low` elsewhere, or none with no conditions."""
    conditions = list(allowed)
    return [node.where(node.both(*conditions), 0, node.constant(low, dtype))] if conditions else []


def attend(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: list[Tensor],
    scale: float | None,
    *,
    zero_masked_rows: bool = False,
    softcap: float = 0.0,
    stages: list[Tensor] | None = None,
    precision: DType | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention by heads, several of which may share a key and a value.

    `stages` receives the scores: scaled, then capped, then biased, then after the softmax.
    `sinks` has for each head one more score, of a key whose value is 0.
    """
    batch, heads, _, size = q.shape.lens
    dtype = q.shape.dtype
    if scale is None and is_open(size):  # An attribute cannot hold this scale.
        q, scale = node.mul(node.widen(q), _default_scale(node, node.widen(q))), 1.0
    scale = 1 / math.sqrt(size) if scale is None else scale
    k, v = node.convert(k, dtype), node.convert(v, dtype)
    k, v = node.conform_axis(k, 3, size), node.conform_axis(v, 2, k.shape.lens[2])
    lens = (*q.shape.lens[:3], k.shape.lens[2])
    bias = [node.broadcast(node.add(*biases), lens)] if biases else []
    if not softcap and stages is None and precision is None and sinks is None:
        k, v = (_shared_heads(node, x, batch, heads) for x in (k, v))
        operands = (node.convert(x, q.shape.dtype) for x in (q, k, v))
        result = node("attention", *operands, *bias, scale=scale, zero_masked_rows=zero_masked_rows)
        return node.convert(result, dtype)
    scaled = node.mul(_by_groups(node, node.widen(q), node.widen(node.move_axis(k, 3, 2))), scale)
    capped = node.mul(node("tanh", node.div(scaled, softcap)), softcap) if softcap else scaled
    biased = node.add(capped, *(node.convert(b, capped.shape.dtype) for b in bias))
    scores = node.convert(biased, precision or biased.shape.dtype)
    if sinks:
        sinks = node.along(node.convert(sinks, scores.shape.dtype), 1, 4)
        scores = node.concat([scores, node.broadcast(sinks, [*lens[:3], 1])], 3)
    weights = node.part(node("softmax", scores, axis=3), 3, 0, lens[3])
    if zero_masked_rows:
        weights = node.where(node.equal(node.reduce("max", biased, [3]), -math.inf), 0, weights)
    if stages is not None:
        stages += [node.convert(stage, dtype) for stage in (scaled, capped, biased, weights)]
    return _by_groups(node, node.convert(weights, dtype), v)


def _by_groups(node: Node, x: Tensor, shared: Tensor) -> Tensor:
    """A product by heads, in which those that share a matrix are more rows of one product."""
    (batch, heads, rows, depth), own = x.shape.lens, shared.shape.lens[1]
    _require_groups(heads, own)
    grouped = node.reshape(x, [batch, own, heads // maximum(own, 1) * rows, depth])
    product = node("dot", grouped, node.broadcast(shared, [batch, *shared.shape.lens[1:]]))
    return node.reshape(product, [batch, heads, rows, shared.shape.lens[3]])


def _require_groups(heads: int, own: int) -> None:
    for condition in (own > 0, equal(heads % maximum(own, 1), 0)):
        require(condition, "the key's heads must divide the query's")


def _default_scale(node: Node, q: Tensor) -> Tensor | float:
    size = q.shape.lens[3]
    return (
        node("rsqrt", node.constant(size, q.shape.dtype)) if is_open(size) else 1 / math.sqrt(size)
    )


def _shared_heads(node: Node, x: Tensor, batch: int, heads: int) -> Tensor:
    _, own, *rest = x.shape.lens
    _require_groups(heads, own)
    if own == heads:
        return node.broadcast(x, [batch, heads, *rest])
    copies = node.broadcast(node.unsqueeze(x, 2), [batch, own, heads // own, *rest])
    return node.regroup(copies, 1, 2, [heads])


@converter("Attention")
def attention(
    node: Node,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
) -> tuple[Tensor, ...]:
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, 0, 1, 2, 3)
    q, dtype = split_heads(node, query, q_num_heads), query.shape.dtype
    k = after_past(node, past_key, split_heads(node, key, kv_num_heads))
    v = after_past(node, past_value, split_heads(node, value, kv_num_heads))
    for name, heads, x in (("q_num_heads", q_num_heads, q), ("kv_num_heads", kv_num_heads, k)):
        require(not heads or equal(heads, x.shape.lens[1]), f"{name} does not match {x.shape}")
    allowed, biases = [], []
    offset: Tensor | int = past_key.shape.lens[2] if past_key else 0
    if lengths:
        offset = node.sub(per_batch(node, lengths), q.shape.lens[2])
        allowed.append(
            node.less(node.iota(k.shape.lens[2], 0, DType.I32), per_batch(node, lengths))
        )
    if (right := 0 if is_causal else right_window_size) >= 0:
        allowed.append(node.less(key_distances(node, q, k, offset), min(right + 1, 2**30)))
    if (left := left_window_size) >= 0:
        allowed.append(node.less(-min(left + 1, 2**30), key_distances(node, q, k, offset)))
    if mask and mask.shape.dtype is DType.BOOL:
        allowed.append(_to_every_key(node, mask, k, False))
    elif mask:
        biases.append(_to_every_key(node, node.convert(mask, dtype), k, -math.inf))
    stages: list[Tensor] = []
    precision = element_type(softmax_precision) if softmax_precision else dtype
    result = attend(
        node,
        q,
        k,
        v,
        biases + as_bias(node, allowed, dtype),
        scale,
        zero_masked_rows=bool(mask or lengths or left >= 0),
        softcap=max(softcap, 0.0),
        stages=stages if node.wants(3) else None,
        precision=None if precision in (dtype, node.widen(q).shape.dtype) else precision,
    )
    result = merge_heads(node, result) if query.shape.rank == 3 else result
    return result, k, v, *stages[qk_matmul_output_mode:]


def _to_every_key(node: Node, mask: Tensor, k: Tensor, fill: float) -> Tensor:
    """Keys beyond a short mask are hidden. Before opset 24 a mask only broadcasts."""
    if not mask.shape.rank or node.opset < 24:
        return mask
    return node.pad(mask, -1, 0, maximum(k.shape.lens[2] - mask.shape.lens[-1], 0), fill)


@converter("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int = 0,
) -> Tensor:
    if not (prob_mod or score_mod or softmax_precision):
        return attend(node, q, k, v, [], scale)
    batch, heads = q.shape.lens[:2]
    k, v = (_shared_heads(node, node.widen(x), batch, heads) for x in (k, v))
    products = node.matmul(node.widen(q), node.move_axis(k, 3, 2))
    scores = node.mul(products, _default_scale(node, node.widen(q)) if scale is None else scale)
    scores = node.convert(scores, element_type(softmax_precision)) if softmax_precision else scores
    (scores,) = score_mod(node, [scores]) if score_mod else [scores]
    weights = node("softmax", scores, axis=3)
    (weights,) = prob_mod(node, [weights]) if prob_mod else [weights]
    return node.convert(node.matmul(node.convert(weights, v.shape.dtype), v), q.shape.dtype)


def rotate(node: Node, x: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turns the first features of [batch, heads, tokens, size] by [batch, tokens, pairs]."""
    dtype, pairs = x.shape.dtype, cos.shape.lens[-1]
    cos, sin = (node.unsqueeze(node.widen(table), -3) for table in (cos, sin))
    turned, rest = node.split(node.widen(x), 3, [2 * pairs, x.shape.lens[3] - 2 * pairs])
    axis = 4 if interleaved else 3
    turned = node.regroup(turned, 3, 1, [pairs, 2] if interleaved else [2, pairs])
    a, b = (node.at(turned, axis, i) for i in (0, 1))
    real = node.sub(node.mul(a, cos), node.mul(b, sin))
    imaginary = node.add(node.mul(a, sin), node.mul(b, cos))
    turned = node.regroup(node.stack([real, imaginary], axis), 3, 2)
    return node.convert(node.concat([turned, rest], 3), dtype)


@converter("RotaryEmbedding")
def rotary_embedding(
    node: Node,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = split_heads(node, x, num_heads)
    pairs = (rotary_embedding_dim or heads.shape.lens[3]) // 2
    cos, sin = (node.slice(table, -1, 0, pairs) for table in (cos, sin))
    if positions:
        cos, sin = (node.take(table, 0, positions) for table in (cos, sin))
    result = rotate(node, heads, cos, sin, interleaved)
    return merge_heads(node, result) if x.shape.rank == 3 else result
