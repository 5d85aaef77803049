"""Finding from a mask's data which keys each query can see, so that kernels skip the others.

The search is ordinary arithmetic on the mask, so it does not matter how that was spelled.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace

from dotfuse.dialects.builder import Builder, broadcast_lens
from dotfuse.dialects.dims import Dim, highest, is_open, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, Remark
from dotfuse.dialects.ops.movement import Iota
from dotfuse.dialects.ops.networks import Attention
from dotfuse.pipelines.passes.cleanup import ensure_return, erase_if_dead
from dotfuse.pipelines.passes.matching import compact, is_constant, origins, source_of, varying_lens

HIDING_GAP = 6e4
"""A key is hidden if its bias is this far below the largest of its row. The least f16 is enough."""
_FEWEST_QUERIES, _FEWEST_KEYS = 64, 256
_STEP_QUERIES, _CACHED_KEYS = 16, 512
_FEWEST_READERS = 4
"""Heads, in all layers, that must share a mask before searching it costs less than it saves."""


@dataclass(frozen=True)
class FindKeySpans:
    """Gives `attention` its `spans`, which layers with the same mask share."""

    name = "find_key_spans"

    def apply(self, module: Module) -> None:
        ensure_return(module)
        alike: dict[Hashable, list[Instruction]] = defaultdict(list)
        for x in module:
            if isinstance(op := x.op, Attention) and x.inputs[3:] and not op.spans:
                alike[op.fill, op.floor, op.bias_first, *x.inputs[3:]].append(x)
        for layers in filter(_can_pay, alike.values()):
            message = "attention skips the keys that its mask hides"
            module.remarks.append(Remark(self.name, True, message, origins(layers)))
            spans = _spans(Builder(module, layers[0], layers[0].origin), layers[0])
            for old in layers:
                assert isinstance(old.op, Attention)
                build = Builder(module, old, old.origin)
                module.redirect(old, build(replace(old.op, spans=True), *old.inputs, *spans))
                erase_if_dead(module, [old])


def _can_pay(layers: list[Instruction]) -> bool:
    """Whether the mask differs between many queries, or is for a step over a cache of fixed room.

    A length such as `past + 1` is that of a cache which grows, and has no unused part.
    """
    masks = layers[0].inputs[3:]
    queries, keys = masks[0].shape.lens[-2:]
    *batch, rows, columns = broadcast_lens(*map(varying_lens, masks))
    readers = len(layers) * typical(masks[0].shape.elements)
    searched = typical(masks[0].shape.with_lens((*batch, rows, columns)).elements)
    if columns == 1 or not (readers >= _FEWEST_READERS * searched or all(map(is_constant, masks))):
        return False
    if len(masks) == 1 and _hides_nothing(masks[0]):
        return False
    if highest(queries) <= _STEP_QUERIES:
        return (isinstance(keys, Dim) or not is_open(keys)) and typical(keys) >= _CACHED_KEYS
    return rows != 1 and highest(queries) >= _FEWEST_QUERIES and highest(keys) >= _FEWEST_KEYS


def _hides_nothing(mask: Instruction) -> bool:
    """Whether it is a constant bias of small numbers, such as those for relative positions."""
    array = source_of(mask).literal
    if array is None or not mask.shape.dtype.is_float:
        return False
    return float(array.max()) - float(array.min()) < HIDING_GAP


def _spans(build: Builder, attention: Instruction) -> list[Instruction]:
    """For each query, the first visible key, the end of the visible keys, and the end of the part
    in which the mask has no effect.

    In a row that is wholly hidden no key is below the others, so its span holds them all.
    """
    op, apply = attention.op, build.elementwise
    assert isinstance(op, Attention)
    bias, mask = (x and compact(build, x) for x in op.bias_and_mask(attention.inputs))
    added = bias and build.convert(bias, DType.F32)
    is_plain = added and apply("equal", added, 0)
    if mask is not None and op.fill is not None:
        shown = added or build.splat(0, build.convert(mask, DType.F32))
        hidden = op.fill if op.bias_first else apply("add", shown, op.fill)
        added = apply("where", mask, shown, hidden)
        is_plain = apply("logical_and", is_plain, mask) if is_plain else mask
    assert added is not None and is_plain is not None
    added = added if op.floor is None else apply("max", added, op.floor)
    *batch, _, keys = attention.inputs[3].shape.lens
    axes = [len(batch) + 1]
    key, count = build(Iota(keys, 0, DType.I32)), build(Iota(1, keys, DType.I32))
    peak = build("reduce_max", added, axes=axes)
    is_hidden = apply("less", added, apply("sub", peak, HIDING_GAP))
    first = build("reduce_min", apply("where", is_hidden, count, key), axes=axes)
    stop = build("reduce_max", apply("where", is_hidden, 0, apply("add", key, 1)), axes=axes)
    passes = apply("logical_or", is_plain, apply("less", key, first))
    plain_stop = build("reduce_min", apply("where", passes, count, key), axes=axes)
    lens = (*attention.shape.lens[:-1], 1)
    return [build.broadcast(edge, lens) for edge in (first, stop, plain_stop)]
