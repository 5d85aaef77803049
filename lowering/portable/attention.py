"""Attention as one `iree_linalg_ext` op, for ROCm.

Its tiles need sequences that they divide, and a head size that is a power of two. Sequences are
padded as they are loaded; a head is padded by a dispatch of its own.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Transpose
from dotfuse.lowering.number import Number, splat
from dotfuse.lowering.portable.contractions import contracted, contracted_source
from dotfuse.lowering.portable.group import Group, Held, Reader, is_deferred, stored
from dotfuse.lowering.portable.loops import START, Index, Loops
from dotfuse.lowering.portable.masks import as_bias, can_add_masks, limit_scores, normalizer
from dotfuse.lowering.tensors import filled, one_dispatch, trimmed, zero_padded
from dotfuse.lowering.types import native_type, tensor_type

_Lens: TypeAlias = tuple[int, ...]
_Operand: TypeAlias = tuple[ir.Value, list[int]]
"""A tensor, and for each of its axes that of the queries, keys or values which it holds."""

FRAGMENT = 16
"""The rows and columns of a matrix instruction."""
WIDEST_TILE = 128
"""Of values. IREE can pad keys and values as it loads them only if their tiles are equally wide."""
_WIDEST_HEAD = 256


def is_one_op(value: Instruction, device: Device) -> bool:
    """Otherwise attention expands into two dots and a softmax."""
    if not isinstance(value.op, Attention) or not device.can(Ability.PORTABLE_MATRICES):
        return False
    width = max(x.shape.lens[-1] for x in value.inputs[:3])
    fits = width <= _WIDEST_HEAD and all(x.shape.elements for x in value.inputs)
    return (
        fits and can_add_masks(value.op) and value.shape.dtype in (DType.F16, DType.BF16, DType.F32)
    )


def lower_attention(group: Group, attention: Instruction) -> Reader | None:
    """Gives None if the dispatch also computes the epilogue, whose end then has the reader."""
    matrices = attention.inputs[:3]
    real = [x.shape.lens for x in matrices]
    padded = _padded_lens(real)
    queries, keys, values = (set(contracted_source(group, x)[1]) for x in matrices)
    # IREE lets only the keys and the values, together, repeat along an axis.
    loads = len(queries) == attention.shape.rank and keys == values
    if loads and (real == padded or real[0][-1] == real[2][-1] == padded[0][-1] <= WIDEST_TILE):
        operands = [contracted(group, x) for x in matrices]
    else:
        operands = _padded_copies(group, matrices, padded)
    if loads and real == padded:
        return _attend(group, attention, operands, real)
    end, axes = _epilogue_end(attention, padded[0])

    def compute() -> ir.Value:
        loaded = [
            (zero_padded(tensor, [lens[axis] for axis in held]), held)
            for (tensor, held), lens in zip(operands, padded, strict=True)
        ]
        attended = _attend(group, attention, loaded, padded)
        with Loops([padded[0][axis] for axis in axes]) as loops:
            here = attended(loops, tuple(loops.index[axes.index(axis)] for axis in sorted(axes)))
            group.readers[attention] = lambda *_: here
            # The epilogue's other inputs have nothing beyond an axis of length 1.
            pairs = zip(loops.index, end.shape.lens, strict=True)
            element = group.read(loops, end, tuple(at if n > 1 else START for at, n in pairs))
            del group.readers[attention]
            (result,) = loops.collect([stored(loops, element, end.shape.dtype)])
        return trimmed(result, end.shape.lens)

    group.readers[end] = Held(one_dispatch(tensor_type(end.shape), compute), end.shape.dtype)
    return group.readers.get(attention)


def _padded_lens(real: Sequence[_Lens]) -> list[_Lens]:
    """A sequence that is padded anyway gets an even count of fragments, for larger tiles."""
    width = 1 << (max(FRAGMENT, *(lens[-1] for lens in real)) - 1).bit_length()

    def whole(length: int) -> int:
        unit = FRAGMENT if length <= FRAGMENT or length % FRAGMENT == 0 else 2 * FRAGMENT
        return -(-length // unit) * unit

    return [(*lens[:-2], whole(lens[-2]), width) for lens in real]


def _padded_copies(
    group: Group, values: Sequence[Instruction], shapes: Sequence[_Lens]
) -> list[_Operand]:
    """Those of one shape share a dispatch, unless they might be the same view of one tensor.

    IREE fails on a dispatch with two results that turn out to be equal.
    """
    views = list(map(_views_to, values))
    kinds = [(lens, views[:i].count(views[i])) for i, lens in enumerate(shapes)]
    tensors: dict[int, ir.Value] = {}
    for kind in dict.fromkeys(kinds):
        alike = [position for position, other in enumerate(kinds) if other == kind]
        with Loops(kind[0]) as loops:
            elements = []
            for value in map(values.__getitem__, alike):
                dtype, nearest = value.shape.dtype, loops.nearest(loops.index, value.shape.lens)
                bits = Number(stored(loops, group.read(loops, value, nearest.index), dtype))
                elements.append(nearest.or_else(bits).bitcast(native_type(dtype)).value)
            tensors.update(zip(alike, loops.collect(elements), strict=True))
    return [(tensors[position], list(range(len(lens)))) for position, lens in enumerate(shapes)]


def _views_to(value: Instruction) -> list[Operator]:
    views = []
    while value.inputs:
        views.append(value.op)
        value = value.inputs[0]
    return views


def _epilogue_end(attention: Instruction, padded: _Lens) -> tuple[Instruction, list[int]]:
    """The last value that can be computed in the padding too, and attention's axis for each."""
    end, axes = attention, list(range(attention.shape.rank))

    def suits(x: Instruction) -> bool:
        if not isinstance(x.op, MultiBroadcast):
            return x is end
        source = x.inputs[0]
        lens = (1,) * (len(axes) - source.shape.rank) + source.shape.lens
        if isinstance(source.op, Reshape) and is_deferred(source):
            source = source.inputs[0]
        fits = all(n in (1, padded[axis]) for n, axis in zip(lens, axes, strict=True))
        return fits and not source.inputs

    while end.user_count == 1:
        (user,) = end.users
        if isinstance(user.op, Transpose):
            axes = [axes[axis] for axis in user.op.permutation]
        elif not (isinstance(user.op, Elementwise) and all(map(suits, user.inputs))):
            break
        end = user
    return end, axes


def _attend(
    group: Group, attention: Instruction, operands: Sequence[_Operand], lens: Sequence[_Lens]
) -> Reader:
    """An online softmax."""
    op, loop_count, single = attention.op, attention.shape.rank + 2, ir.F32Type.get()
    assert isinstance(op, Attention)
    by_row, (keys, columns) = lens[0][:-1], lens[2][-2:]
    *batch, row, column, depth, key = map(ir.AffineDimExpr.get, range(loop_count))
    roles = [(row, depth), (key, depth), (key, column)]
    inputs = [
        (tensor, [[*batch, *role][axis] for axis in axes])
        for (tensor, axes), role in zip(operands, roles, strict=True)
    ]
    # IREE applies its own scale to the queries, which anything but a power of two would round.
    of_queries, scale = op.split_scale(attention.shape.dtype)
    inputs.append((splat(of_queries, operands[0][0].type.element_type), []))
    if (added := _added(group, attention, [*by_row, keys])) is not None:
        inputs.append((added, [*batch, row, key]))
    outputs = [
        (filled([*by_row, columns], splat(0, single)), [*batch, row, column]),
        (filled(by_row, splat(float(np.finfo(np.float32).min), single)), [*batch, row]),
        (filled(by_row, splat(0, single)), [*batch, row]),
    ]
    maps = [ir.AffineMap.get(loop_count, 0, index) for _, index in inputs + outputs]
    fused = ir.Operation.create(
        "iree_linalg_ext.online_attention",
        results=[tensor.type for tensor, _ in outputs],
        operands=[value for value, _ in inputs + outputs],
        attributes={"indexing_maps": ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, maps)))},
        regions=1,
    )
    with ir.InsertionPoint(scores := fused.regions[0].blocks.append(single)):
        scaled = limit_scores(op, Number(scores.arguments[0]) * scale)
        ir.Operation.create("iree_linalg_ext.yield", operands=[scaled.value])
    weighted, highest, totals = fused.results

    def normalized(loops: Loops, index: Index) -> Number:
        def of_row(tensor: ir.Value) -> Number:
            return Number(loops.load(tensor, index[:-1]))

        factor = normalizer(op, of_row(totals), lambda: of_row(highest))
        return Number(loops.load(weighted, index)) * factor

    return normalized


def _added(group: Group, attention: Instruction, lens: Sequence[int]) -> ir.Value | None:
    """What is added to the scores: -inf for keys that are padding. It needs no dispatch."""
    op, keys = attention.op, attention.inputs[1].shape.lens[-2]
    assert isinstance(op, Attention)
    if len(attention.inputs) == 3 and keys == lens[-1]:
        return None
    with Loops(lens) as loops:
        index = loops.nearest(loops.index, (*attention.shape.lens[:-1], keys)).index
        bias, mask = (
            None if x is None else group.read(loops, x, index)
            for x in op.bias_and_mask(attention.inputs)
        )
        element = as_bias(op, bias, mask)
        if keys < lens[-1]:
            element = element.where(loops.number_of(loops.index[-1]) >= keys, -math.inf)
        return loops.collect([element.value])[0]
