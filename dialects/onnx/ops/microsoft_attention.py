"""The attention operators that onnxruntime's transformer optimizer and model builder emit."""

from __future__ import annotations

from operator import index
from typing import Any

import numpy as np

from dotfuse.dialects.dims import indicator, maximum, possibly
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, one_of
from dotfuse.dialects.onnx.ops.attention import (
    as_bias,
    attend,
    key_distances,
    merge_heads,
    per_batch,
    rotary_embedding,
    rotate,
    split_heads,
)
from dotfuse.dialects.onnx.ops.indexing import gather_elements
from dotfuse.dialects.onnx.registry import MICROSOFT, converter

_ROTARY_BASE = 10000.0


def _unpadded_keys(node: Node, mask: Tensor, q: Tensor, keys: int, held: int) -> Tensor:
    """A mask is given whole, as a corner of a larger one, or as each row's end.

    After the ends may come the starts, or offsets that only a packed batch needs.
    """
    batch, _, tokens, _ = q.shape.lens
    if mask.shape.rank == 4:
        return node.less(0, node.part(node.part(mask, 2, held, tokens), 3, 0, keys))
    if mask.shape.rank > 1:
        return node.less(0, node.unsqueeze(mask, *range(1, 5 - mask.shape.rank)))
    count, forms = mask.shape.elements, (batch, 2 * batch, 3 * batch + 2)
    if count not in forms:
        count, batch = index(count), index(batch)
    require(count in forms, f"a mask of rank 1 must have one of the lengths {list(forms)}")
    positions = node.iota(keys, 0, DType.I32)
    before_end = node.less(positions, per_batch(node, node.part(mask, 0, 0, batch)))
    if count != 2 * batch:
        return before_end
    starts = per_batch(node, node.part(mask, 0, batch, batch))
    return node.both(before_end, node("not", node.less(positions, starts)))


def _attend(
    node: Node,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    score_bias: Tensor | None,
    held: int,
    *,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
    stages: list[Tensor] | None = None,
) -> Tensor:
    """The first `held` keys are those of the past."""
    dtype, biases = q.shape.dtype, [score_bias] if score_bias else []
    if mask:
        unpadded = _unpadded_keys(node, mask, q, k.shape.lens[2], held)
        biases += as_bias(node, [unpadded], dtype, max(mask_filter_value, dtype.limits[0]))
    if unidirectional and possibly((tokens := q.shape.lens[2]) > 1):
        later = maximum(k.shape.lens[2] - held - tokens, 0)
        reach = 1 + later * indicator(tokens <= 1)  # A single query sees every key.
        biases += as_bias(node, [node.less(key_distances(node, q, k, held), reach)], dtype)
    return merge_heads(node, attend(node, q, k, v, biases, scale or None, stages=stages))


def _rows_held(node: Node, past: Tensor | None, used: Tensor | None) -> int:
    """A past that shares its buffer with the present has room to spare, and says what is `used`."""
    if past is None or used is None:
        return past.shape.lens[-2] if past else 0
    return node.lengths(used)[0]


def _extended(node: Node, past: Tensor | None, new: Tensor, held: int) -> Tensor:
    return node.concat([node.part(past, -2, 0, held), new], -2) if past else new


def _in_buffer(node: Node, rows: Tensor, past: Tensor) -> Tensor:
    used = rows.shape.lens[-2]
    require(used <= past.shape.lens[-2], "the shared buffer has no room for the new tokens")
    return node.concat([rows, node.part(past, -2, used, past.shape.lens[-2] - used)], -2)


def _from_beams(node: Node, past: Tensor, sources: Tensor) -> Tensor:
    """`sources[i, j, t]` is the beam of sequence i in which its beam j finds token t."""
    sequences, beams, _ = sources.shape.lens
    grouped = node.regroup(past, 0, 1, [sequences, beams])
    # Entries for tokens to come may hold anything.
    sources = node.clip(node.unsqueeze(sources, 2, 4), 0, beams - 1)
    chosen = gather_elements(node, grouped, node.broadcast(sources, grouped.shape.lens), axis=1)
    return node.reshape(chosen, past.shape.lens)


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
    past_length: Tensor | None = None,
    beams: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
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
    held, present, read = _rows_held(node, past_key, past_length), [], []
    for past, x in ((past_key, k), (past_value, v)):
        new = split_heads(node, x, num_heads)
        rows = _extended(node, past, new, held)
        present.append(_in_buffer(node, rows, past) if past and past_length else rows)
        read.append(
            _extended(node, _from_beams(node, past, beams), new, held) if past and beams else rows
        )
    stages: list[Tensor] = []
    result = _attend(
        node,
        *(split_heads(node, q, num_heads), read[0], read[1], mask, score_bias, held),
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
        stages=stages if node.wants(3) else None,
    )
    return result, *present, *stages[2:3]


@converter("Attention", domain=MICROSOFT)
def packed_attention(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor, ...]:
    projected = node.add(node.matmul(x, weights), *([bias] if bias else []))
    return attend_to_projections(
        node,
        *(node.split(projected, 2, qkv_hidden_sizes or 3), mask, past, score_bias, past_length),
        num_heads=num_heads,
        do_rotary=do_rotary,
        mask_filter_value=mask_filter_value,
        past_present_share_buffer=past_present_share_buffer,
        rotary_embedding_dim=rotary_embedding_dim,
        scale=scale,
        unidirectional=unidirectional,
    )


def attend_to_projections(
    node: Node,
    projections: list[Tensor],
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int,
    past_present_share_buffer: int,
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Attention whose past, and present, hold the keys and the values in one tensor."""
    is_shared = past is not None and bool(past_present_share_buffer)
    require(past_length or not is_shared, "past_present_share_buffer needs past_sequence_length")
    held = _rows_held(node, past, past_length if is_shared else None)
    q, k, v = (split_heads(node, x, num_heads) for x in projections)
    if do_rotary:
        q, k = (_turned(node, x, held, rotary_embedding_dim or x.shape.lens[3]) for x in (q, k))
    present = []
    if past or node.wants(1):
        rows = _extended(node, past, node.stack([k, v], 0), held)
        k, v = (node.at(rows, 0, i) for i in range(2))
        present.append(_in_buffer(node, rows, past) if past and is_shared else rows)
    return _attend(node, q, k, v, mask, score_bias, held, **attributes), *present


def _turned(node: Node, x: Tensor, first: int, features: int) -> Tensor:
    """GPT-NeoX's rotary embedding, for tokens from the position `first` on."""
    speeds = node.constant(_ROTARY_BASE ** (-np.arange(0, features, 2) / features), DType.F32)
    angles = node.mul(node.along(node.count(first, x.shape.lens[2], DType.F32), 0, 2), speeds)
    angles = node.reshape(angles, [1, x.shape.lens[2], features // 2])
    return rotate(node, x, node("cos", angles), node("sin", angles), interleaved=0)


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
