"""The attention operators that onnxruntime's transformer optimizer and model builder emit."""

from __future__ import annotations

from operator import index
from typing import Any

from dotfuse.dialects.dims import equal, indicator, is_open, maximum, possibly
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, one_of, supported
from dotfuse.dialects.onnx.ops.attention import (
    after_past,
    as_bias,
    attend,
    key_distances,
    merge_heads,
    per_batch,
    rotary_embedding,
    split_heads,
)
from dotfuse.dialects.onnx.ops.indexing import overwritten
from dotfuse.dialects.onnx.registry import MICROSOFT, converter


def _unpadded_keys(node: Node, mask: Tensor, batch: int, keys: int) -> Tensor:
    """A mask is given whole, as each row's end, or as the ends and then the starts."""
    if mask.shape.rank > 1:
        supported(mask.shape.rank <= 3, "a mask of rank 4 is not supported")
        return node.less(0, node.unsqueeze(mask, *range(1, 5 - mask.shape.rank)))
    count = mask.shape.elements
    parts = 1 if count == batch else 2 if count == 2 * batch else index(count) // index(batch)
    supported(
        parts in (1, 2) and count == parts * batch, "a mask for packed batches is not supported"
    )
    end, *start = (per_batch(node, x) for x in node.split(mask, 0, parts))
    positions = node.iota(keys, 0, DType.I32)
    return node.both(
        node.less(positions, end), *(node("not", node.less(positions, x)) for x in start)
    )


@converter("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    node: Node,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if k is None:
        q, k, v = (node.regroup(node.at(q, 3, i), 2, 2) for i in range(3))
    elif v is None:
        k, v = (node.regroup(node.at(k, 3, i), 2, 2) for i in range(2))
    assert v is not None
    if bias:
        hidden = q.shape.lens[2]
        parts = node.split(bias, 0, [hidden, hidden, bias.shape.elements - 2 * hidden])
        # A key and a value that come by head are from a cache, and have their bias already.
        q, k, v = (
            node.add(x, part) if x.shape.rank == 3 else x
            for x, part in zip((q, k, v), parts, strict=True)
        )
    q, k, v = (split_heads(node, x, num_heads) for x in (q, k, v))
    k, v = after_past(node, past_key, k), after_past(node, past_value, v)
    dtype, biases = q.shape.dtype, [score_bias] if score_bias else []
    if mask:
        unpadded = _unpadded_keys(node, mask, q.shape.lens[0], k.shape.lens[2])
        biases += as_bias(node, [unpadded], dtype, max(mask_filter_value, dtype.limits[0]))
    if unidirectional and possibly((tokens := q.shape.lens[2]) > 1):
        offset = past_key.shape.lens[2] if past_key else 0
        later = maximum(k.shape.lens[2] - offset - tokens, 0)
        reach = 1 + later * indicator(tokens <= 1)  # A single query sees every key.
        biases += as_bias(node, [node.less(key_distances(node, q, k, offset), reach)], dtype)
    return merge_heads(node, attend(node, q, k, v, biases, scale or None)), k, v


@converter("Attention", domain=MICROSOFT)
def packed_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    projected = node.add(node.matmul(x, weights), *([bias] if bias else []))
    return attend_to_projections(
        node,
        *(node.split(projected, 2, qkv_hidden_sizes or 3), mask, past, score_bias),
        num_heads=num_heads,
        do_rotary=do_rotary,
        mask_filter_value=mask_filter_value,
        past_present_share_buffer=past_present_share_buffer,
        scale=scale,
        unidirectional=unidirectional,
    )


def attend_to_projections(
    node: Node,
    projections: list[Tensor],
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None,
    *,
    do_rotary: int,
    past_present_share_buffer: int,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Attention whose past, and present, hold the keys and the values in one tensor."""
    one_of("do_rotary", do_rotary, 0)
    one_of("past_present_share_buffer", past_present_share_buffer, 0)
    q, k, v = projections
    keys, values = (past and node.at(past, 0, i) for i in range(2))
    result, *present = multi_head_attention(
        node, q, k, v, None, mask, score_bias, keys, values, **attributes
    )
    return (result, node.stack(present, 0)) if node.wants(1) else (result,)


@converter("RotaryEmbedding", domain=MICROSOFT)
def rotary(
    node: Node,
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    one_of("is_packed_batching", is_packed_batching, 0)
    one_of("scale", scale, 1.0)
    if positions.shape.rank < 2:  # The first token's position.
        positions = node.add(node.reshape(positions, [1, 1]), node.iota(x.shape.lens[-2]))
    turned = rotary_embedding_dim or 2 * cos.shape.lens[-1]
    heads = num_heads or x.shape.lens[-1] // turned
    return rotary_embedding(
        node,
        *(x, cos, sin, positions),
        interleaved=interleaved,
        num_heads=heads,
        rotary_embedding_dim=turned,
    )


@converter("GroupQueryAttention", domain=MICROSOFT, note="without sinks or a quantized cache")
def group_query_attention(
    node: Node,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    last_keys: Tensor | None = None,
    total_length: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    score_bias: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    do_rotary: int = 0,
    local_window_size: int = -1,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """The cache may have room to spare: `last_keys` says how much of each row is in use."""
    supported(smooth_softmax != 1, "smooth_softmax is not supported")
    if last_keys is None or total_length is None:
        raise InputError("it needs seqlens_k and total_sequence_length")
    if k is None or v is None:
        packed = split_heads(node, q, num_heads + 2 * kv_num_heads)
        q, k, v = node.split(packed, 1, [num_heads, kv_num_heads, kv_num_heads])
    else:
        q = split_heads(node, q, num_heads)
        k, v = (split_heads(node, x, kv_num_heads) for x in (k, v))
    tokens, total = q.shape.lens[2], node.integer(total_length, "total sequence length")
    ends = node.add(per_batch(node, last_keys), 1)
    has_past = 1 - indicator(equal(tokens, total))  # A first prompt may be padded at its end.
    starts = node.splat(0, ends) if has_past == 0 else node.sub(ends, tokens)
    starts = node.mul(starts, has_past) if is_open(has_past) else starts
    if do_rotary:
        if cos is None or sin is None:
            raise InputError("do_rotary needs cos_cache and sin_cache")
        counted = node.add(node.reshape(starts, [-1, 1]), node.iota(tokens, 0, DType.I32))
        q, k = (
            rotary(node, x, positions or counted, cos, sin, interleaved=rotary_interleaved)
            for x in (q, k)
        )
    k, v = (_cached(node, past, x, starts, total) for past, x in ((past_key, k), (past_value, v)))
    distances = key_distances(node, q, k, starts)
    allowed = [node.less(distances, 1), node.less(node.iota(k.shape.lens[2], 0, DType.I32), ends)]
    if local_window_size >= 0:
        allowed.append(node.less(-local_window_size, distances))
    biases = as_bias(node, allowed, q.shape.dtype)
    if score_bias:
        biases.append(node.pad(score_bias, 3, 0, k.shape.lens[2] - score_bias.shape.lens[3]))
    windowed = local_window_size >= 0
    result = attend(
        node, q, k, v, biases, scale or None, softcap=softcap, zero_masked_rows=windowed
    )
    return merge_heads(node, result), k, v


def _cached(node: Node, past: Tensor | None, x: Tensor, starts: Tensor, total: int) -> Tensor:
    """The part of the past that is in use, then the new tokens, then zeros."""
    past = past or node.slice(x, 2, 0, 0)
    room = node.pad(past, 2, 0, maximum(total - past.shape.lens[2], 0))
    in_use = node.less(node.iota(room.shape.lens[2], 1, DType.I32), starts)
    return overwritten(node, node.where(in_use, room, 0), x, node.reshape(starts, [-1]), axis=2)
