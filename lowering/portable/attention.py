"""Attention as one `iree_linalg_ext` op, which IREE schedules on AMD's matrix instructions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from iree.compiler import ir

from dotfuse.dialects.device import Device
from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering import scalar
from dotfuse.lowering.number import Number, splat
from dotfuse.lowering.portable.contractions import contracted, has_matrix_instruction
from dotfuse.lowering.portable.group import Group, Held, Reader, nearest_inside, stored
from dotfuse.lowering.portable.loops import Index, Loops
from dotfuse.lowering.portable.reductions import fold
from dotfuse.lowering.tensors import bitcast, block, empty
from dotfuse.lowering.types import native_type, storage_type

_TILE = 32
"""IREE uses no matrix instruction unless the lengths are multiples of 16; 32 suits all."""
_LOWEST_BIAS = -2e38
"""IREE multiplies the bias by log2(e), which must not make a finite one infinite."""


def is_one_op(value: Instruction, device: Device) -> bool:
    """Otherwise attention expands into two dots and a softmax."""
    if not isinstance(value.op, Attention) or value.shape.dtype.size == 1:
        return False
    queries, keys, values = (x.shape for x in value.inputs[:3])
    fits = queries.lens[-1] % 16 == values.lens[-1] % 16 == 0 and queries.lens[-2] >= 16
    is_empty = 0 in queries.lens + keys.lens + values.lens
    return fits and not is_empty and has_matrix_instruction(device, value.shape.dtype)


def lower_attention(group: Group, attention: Instruction) -> Reader:
    op, rank, dtype = attention.op, attention.shape.rank, attention.shape.dtype
    assert isinstance(op, Attention)
    (*batch, rows, columns), keys = attention.shape.lens, attention.inputs[1].shape.lens[-2]
    if rows % 16 == keys % 16 == 0:
        operands = [contracted(group, x) for x in attention.inputs[:3]]
        by_row = Held(_attend(group, attention, operands, DType.F32, rows, keys), DType.F32)
    else:
        lengths = [-(-length // _TILE) * _TILE for length in (rows, keys)]
        padded = _padded(group, attention.inputs[:3], [lengths[0], lengths[1], lengths[1]])
        whole = _attend(group, attention, [(x, list(range(rank))) for x in padded], dtype, *lengths)
        real = block(whole, [0] * rank, [rows, *batch, columns])
        by_row = Held(bitcast(real, storage_type(dtype)), dtype)

    def result(loops: Loops, index: Index) -> Number:
        return by_row(loops, (index[-2], *index[:-2], index[-1]))

    if not op.zero_masked_rows or len(attention.inputs) < 4:
        return result
    bias = attention.inputs[3]
    highest = fold(group.reader(bias), bias.shape.lens, [rank - 1], "max", -math.inf)

    def unless_masked(loops: Loops, index: Index) -> Number:
        masked = highest(loops, index[:-1]).equals(-math.inf)
        return result(loops, index).where(masked, 0)

    return unless_masked


def _attend(
    group: Group,
    attention: Instruction,
    operands: list[tuple[ir.Value, list[int]]],
    dtype: DType,
    rows: int,
    keys: int,
) -> ir.Value:
    """The rows are the result's first axis, so that dropping padded ones takes no copy."""
    op, rank, single = attention.op, attention.shape.rank, ir.F32Type.get()
    assert isinstance(op, Attention)
    *batch_lens, _, columns = attention.shape.lens
    *batch, row, column, depth, key = map(ir.AffineDimExpr.get, range(rank + 2))
    roles = [(row, depth), (key, depth), (key, column)]
    indexed = [
        (tensor, [[*batch, *role][axis] for axis in axes])
        for (tensor, axes), role in zip(operands, roles, strict=True)
    ]
    # IREE's own scale would be applied to the queries, and round them.
    indexed.append((splat(1, operands[0][0].type.element_type), []))
    if (mask := _mask(group, attention, [*batch_lens, rows, keys])) is not None:
        indexed.append((mask, [*batch, row, key]))
    indexed.append(
        (output := empty([rows, *batch_lens, columns], native_type(dtype)), [row, *batch, column])
    )
    maps = [ir.AffineMapAttr.get(ir.AffineMap.get(rank + 2, 0, index)) for _, index in indexed]
    fused = ir.Operation.create(
        "iree_linalg_ext.attention",
        results=[output.type],
        operands=[value for value, _ in indexed],
        attributes={"indexing_maps": ir.ArrayAttr.get(maps)},
        regions=1,
    )
    with ir.InsertionPoint(scores := fused.regions[0].blocks.append(single)):
        scaled = Number(scores.arguments[0]) * op.scale
        ir.Operation.create("iree_linalg_ext.yield", operands=[scaled.value])
    return fused.result


def _mask(group: Group, attention: Instruction, lens: Sequence[int]) -> ir.Value | None:
    """The bias, and -inf for the keys that are padding. IREE computes it in the same dispatch."""
    bias, keys = attention.inputs[3:], attention.inputs[1].shape.lens[-2]
    if not bias and keys == lens[-1]:
        return None
    with Loops(lens) as loops:
        element = Number(scalar.constant(0, DType.F32))
        if bias:
            index, _ = nearest_inside(loops, loops.index, bias[0].shape.lens)
            element = group.read(loops, bias[0], index).to_float(element.element)
            element = element.where(element > -math.inf, element.at_least(_LOWEST_BIAS))
        if keys < lens[-1]:
            element = element.where(loops.number_of(loops.index[-1]) >= keys, -math.inf)
        return loops.collect([element.value])[0]


def _padded(group: Group, values: Sequence[Instruction], rows: Sequence[int]) -> list[ir.Value]:
    """Each with its last row repeated to a number of rows. Those of one shape share a dispatch."""
    shapes = [(*x.shape.lens[:-2], n, x.shape.lens[-1]) for x, n in zip(values, rows, strict=True)]
    tensors: dict[int, ir.Value] = {}
    for lens in dict.fromkeys(shapes):
        alike = [position for position, shape in enumerate(shapes) if shape == lens]
        with Loops(lens) as loops:
            elements = []
            for value in map(values.__getitem__, alike):
                index, _ = nearest_inside(loops, loops.index, value.shape.lens)
                bits = stored(loops, group.read(loops, value, index), value.shape.dtype)
                elements.append(Number(bits).bitcast(native_type(value.shape.dtype)).value)
            tensors.update(zip(alike, loops.collect(elements), strict=True))
    return [tensors[position] for position in range(len(values))]
