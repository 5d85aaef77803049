"""Attention as one `iree_linalg_ext` op, which IREE schedules on AMD's matrix instructions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from iree.compiler import ir

from dotfuse.dialects.device import Device
from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Transpose
from dotfuse.lowering import scalar
from dotfuse.lowering.number import Number, splat
from dotfuse.lowering.portable.contractions import contracted, has_matrix_instruction
from dotfuse.lowering.portable.group import Group, Held, Reader, is_deferred, nearest_inside, stored
from dotfuse.lowering.portable.loops import Index, Loops
from dotfuse.lowering.portable.reductions import fold
from dotfuse.lowering.tensors import apart, block, empty, lens_of
from dotfuse.lowering.types import native_type

_TILE = 32
"""IREE uses no matrix instruction unless the lengths are multiples of 16; 32 suits all."""
_LOWEST_BIAS = -2e38
"""IREE multiplies the bias by log2(e), which must not make a finite one infinite."""


def is_one_op(value: Instruction, device: Device) -> bool:
    """Otherwise attention expands into two dots and a softmax."""
    if not isinstance(value.op, Attention) or device.api != "rocm":
        return False
    queries, keys, values = (x.shape for x in value.inputs[:3])
    fits = queries.lens[-1] % 16 == values.lens[-1] % 16 == 0 and queries.lens[-2] >= 16
    is_empty = 0 in queries.lens + keys.lens + values.lens
    return fits and not is_empty and value.shape.dtype in (DType.F16, DType.BF16, DType.F32)


def lower_attention(group: Group, attention: Instruction) -> Reader:
    op, rank = attention.op, attention.shape.rank
    assert isinstance(op, Attention)
    rows, keys = (x.shape.lens[-2] for x in attention.inputs[:2])
    zeroes_rows = op.zero_masked_rows and len(attention.inputs) == 4
    if rows % 16 == keys % 16 == 0 or not has_matrix_instruction(
        group.device, attention.shape.dtype
    ):
        operands = [contracted(group, x) for x in attention.inputs[:3]]
        sums = _attend(group, attention, operands, rows, keys)
        group.readers[attention] = _by_row(Held(sums, DType.F32), range(rank))
    else:
        _attend_padded(group, attention, with_epilogue=not zeroes_rows)
    result = group.readers[attention]
    if not zeroes_rows:
        return result
    bias = attention.inputs[3]
    highest = fold(group.reader(bias), bias.shape.lens, [rank - 1], "max", -math.inf)

    def unless_masked(loops: Loops, index: Index) -> Number:
        return result(loops, index).where(highest(loops, index[:-1]).equals(-math.inf), 0)

    return unless_masked


def _attend_padded(group: Group, attention: Instruction, with_epilogue: bool) -> None:
    """The epilogue runs on the padded rows too, since IREE fuses nothing across their removal."""
    (*batch, rows, columns), rank = attention.shape.lens, attention.shape.rank
    lengths = [-(-x.shape.lens[-2] // _TILE) * _TILE for x in attention.inputs[:3]]
    padded = [(x, list(range(rank))) for x in _padded(group, attention.inputs[:3], lengths)]
    sums = _attend(group, attention, padded, lengths[0], lengths[1])
    group.readers[attention] = _by_row(Held(sums, DType.F32), range(rank))
    end, axes = _epilogue_end(attention) if with_epilogue else (attention, list(range(rank)))
    with Loops(lens_of(sums)) as loops:
        row, *outer, column = loops.index
        element = group.read(loops, end, tuple((*outer, row, column)[axis] for axis in axes))
        (whole,) = loops.collect([stored(loops, element, end.shape.dtype)])
    real = block(apart(whole), [0] * rank, [rows, *batch, columns])
    group.readers[end] = _by_row(Held(real, end.shape.dtype), axes)


def _epilogue_end(attention: Instruction) -> tuple[Instruction, list[int]]:
    """The last value that treats all rows alike, and attention's axis for each of its own."""
    end, axes = attention, list(range(attention.shape.rank))

    def suits(x: Instruction) -> bool:
        if not isinstance(x.op, MultiBroadcast):
            return x is end
        source = x.inputs[0]
        lens = (1,) * (len(axes) - source.shape.rank) + source.shape.lens
        if isinstance(source.op, Reshape) and is_deferred(source):
            source = source.inputs[0]
        return not source.inputs and lens[axes.index(len(axes) - 2)] == 1

    while end.user_count == 1:
        (user,) = end.users
        if isinstance(user.op, Transpose):
            axes = [axes[axis] for axis in user.op.permutation]
        elif not (isinstance(user.op, Elementwise) and all(map(suits, user.inputs))):
            break
        end = user
    return end, axes


def _by_row(held: Held, axes: Sequence[int]) -> Reader:
    """Reads a tensor whose first axis is attention's rows, as a value with those of its axes."""

    def read(loops: Loops, index: Index) -> Number:
        *outer, row, column = (index[axes.index(axis)] for axis in range(len(axes)))
        return held(loops, (row, *outer, column))

    return read


def _attend(
    group: Group,
    attention: Instruction,
    operands: list[tuple[ir.Value, list[int]]],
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
    indexed.append((output := empty([rows, *batch_lens, columns], single), [row, *batch, column]))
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
