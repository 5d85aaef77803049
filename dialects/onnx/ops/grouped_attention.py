"""GroupQueryAttention, on which onnxruntime's model builder bases language models."""

from __future__ import annotations

from dotfuse.dialects.dims import equal, indicator, is_open, maximum, possibly
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.lengths import common_lens
from dotfuse.dialects.onnx.node import Node, Tensor, one_of, supported
from dotfuse.dialects.onnx.ops.attention import as_bias, attend, merge_heads, per_batch, split_heads
from dotfuse.dialects.onnx.ops.indexing import gather_elements
from dotfuse.dialects.onnx.ops.microsoft_attention import rotary
from dotfuse.dialects.onnx.ops.norms import rms_normalization
from dotfuse.dialects.onnx.registry import MICROSOFT, converter


@converter(
    "GroupQueryAttention",
    domain=MICROSOFT,
    note="without a quantized or sliding cache, query_seqlens or output_qk",
)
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
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0.0,
    k_quant_type: str = "NONE",
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Tensor, ...]:
    """Each sequence starts at row 0 of the cache, and `last_keys` says where it now ends."""
    is_plain = not (key_scale or value_scale) and k_quant_type == v_quant_type == "NONE"
    supported(is_plain, "a quantized cache is not supported")
    one_of("sliding_window_cache", sliding_window_cache, 0)
    supported(not node.wants(3), "output_qk is not supported")
    if last_keys is None or total_length is None:
        raise InputError("it needs seqlens_k and total_sequence_length")
    q, k, v = _by_heads(node, q, k, v, num_heads, kv_num_heads)
    q, k = (
        rms_normalization(node, x, weights, epsilon=epsilon or qk_norm_epsilon)[0] if weights else x
        for x, weights, epsilon in ((q, q_norm, q_norm_epsilon), (k, k_norm, k_norm_epsilon))
    )
    (batch, _, tokens, _), held = k.shape.lens, past_key.shape.lens[2] if past_key else 0
    total = _total(node, total_length, held, tokens)
    ends = node.add(per_batch(node, node.conform(node.reshape(last_keys, [-1]), [batch])), 1)
    # A first prompt starts at 0, however much of its end is padding.
    latest = held * indicator(total > tokens) if total != held + tokens else held
    starts = node.clip(node.sub(ends, tokens), 0, latest)
    queries = node.add(starts, node.iota(tokens, 1, DType.I32))
    if do_rotary:
        if cos is None or sin is None:
            raise InputError("do_rotary needs cos_cache and sin_cache")
        turns = _turns(node, positions, queries, total)
        if not positions:
            require(total <= cos.shape.lens[0], "the sequence is longer than cos_cache")
        q, k = (rotary(node, x, turns, cos, sin, interleaved=rotary_interleaved) for x in (q, k))
    starts = node.reshape(starts, [batch])
    (k, present_key), (v, present_value) = (
        _extended(node, past, x, starts, total) for past, x in ((past_key, k), (past_value, v))
    )
    keys = node.iota(total, 0, DType.I32)
    if _grows(held, tokens, total):
        keys = node.unsqueeze(node("cache_positions", starts, past=held, tokens=tokens), 1, 2)
    distances = node.sub(keys, queries)
    allowed = [node.less(keys, ends), *([node.less(distances, 1)] if causal else [])]
    if local_window_size >= 0:
        allowed.append(node.less(-local_window_size, distances))
    biases = as_bias(node, allowed, q.shape.dtype)
    if score_bias:
        biases.append(_by_position(node, score_bias, keys))
    if smooth_softmax == 1 and not sinks:
        sinks = node.constant([0], q.shape.dtype)
    result = attend(
        node,
        *(q, k, v, biases, scale or None),
        softcap=softcap,
        zero_masked_rows=local_window_size >= 0,
        sinks=sinks,
    )
    return merge_heads(node, result), present_key, present_value


def _by_heads(
    node: Node, q: Tensor, k: Tensor | None, v: Tensor | None, heads: int, kv_heads: int
) -> list[Tensor]:
    if k is None or v is None:
        return node.split(
            split_heads(node, q, heads + 2 * kv_heads), 1, [heads, kv_heads, kv_heads]
        )
    outer = common_lens(*(x.shape.lens[:2] for x in (q, k, v)))
    return [
        split_heads(node, node.conform(x, [*outer, x.shape.lens[2]]), count)
        for x, count in ((q, heads), (k, kv_heads), (v, kv_heads))
    ]


def _total(node: Node, given: Tensor, held: int, tokens: int) -> int:
    """A past of an open length is one that grows. Any other may have room to spare."""
    if not is_open(held):
        total = node.integer(given, "total sequence length")
        require(total >= tokens, "total_sequence_length is less than the new tokens")
        return total
    (total,) = node.lengths(given)
    require(equal(total, held + tokens), "total_sequence_length is not the past and the new tokens")
    return held + tokens


def _grows(held: int, tokens: int, total: int) -> bool:
    return is_open(held) and total == held + tokens


def _turns(node: Node, positions: Tensor | None, queries: Tensor, total: int) -> Tensor:
    """Each token's row of the rotary tables. A first prompt counts from its first position."""
    batch, _, tokens, _ = queries.shape.lens
    if positions is None:
        return node.reshape(queries, [batch, tokens])
    if not possibly(equal(total, tokens)):
        return positions
    first = node.slice(node.reshape(positions, [-1]), 0, 0, 1)
    counted = node.add(first, node.iota(tokens, 0, positions.shape.dtype))
    is_prompt = node.constant(indicator(equal(total, tokens)), DType.BOOL)
    return node.broadcast(node.where(is_prompt, counted, positions), [batch, tokens])


def _extended(
    node: Node, past: Tensor | None, new: Tensor, starts: Tensor, total: int
) -> tuple[Tensor, Tensor]:
    """The `total` rows that attention reads, and the present."""
    batch, heads, tokens, width = new.shape.lens
    past = past or node.slice(new, 2, 0, 0)
    held = past.shape.lens[2]
    if held == 0 and total == tokens:
        return new, new
    operands = node.conform(past, [batch, heads, held, width]), new, starts
    present = node("extend_cache", *operands, length=maximum(total, held))
    if _grows(held, tokens, total):
        return node("extend_cache", *operands, length=total, any_order=True), present
    return node.part(present, 2, 0, total), present


def _by_position(node: Node, bias: Tensor, keys: Tensor) -> Tensor:
    """Each row of the cache takes the column of its position."""
    total = keys.shape.lens[-1]
    bias = node.part(bias, 3, 0, total)
    if keys.shape.rank == 1:
        return bias
    lens = [keys.shape.lens[0], *bias.shape.lens[1:]]
    columns = node.broadcast(node.elementwise("min", keys, total - 1), lens)
    return gather_elements(node, node.broadcast(bias, lens), columns, axis=3)
