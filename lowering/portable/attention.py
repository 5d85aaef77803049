"""Attention as one `iree_linalg_ext` op, which IREE schedules on AMD's matrix instructions."""

from __future__ import annotations

import math

from iree.compiler import ir

from dotfuse.dialects.device import Device
from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering.number import Number, splat
from dotfuse.lowering.portable.contractions import contracted
from dotfuse.lowering.portable.group import Group, Held, Reader
from dotfuse.lowering.portable.loops import Index, Loops
from dotfuse.lowering.portable.reductions import fold
from dotfuse.lowering.tensors import empty


def is_one_op(value: Instruction, device: Device) -> bool:
    """Otherwise attention expands into two dots and a softmax."""
    if not isinstance(value.op, Attention) or device.api != "rocm":
        return False
    operands = {shape.operand for shape in device.matrix_shapes} - {DType.F64}
    fits = value.shape.dtype in operands and value.shape.dtype.size > 1
    return fits and all(x.shape.elements for x in value.inputs)


def lower_attention(group: Group, attention: Instruction) -> Reader:
    op, rank = attention.op, attention.shape.rank
    assert isinstance(op, Attention)
    single = ir.F32Type.get()
    *batch, row, column, depth, key = map(ir.AffineDimExpr.get, range(rank + 2))
    roles = [(row, depth), (key, depth), (key, column), (row, key)]
    operands, indices = [], []
    for value, role in zip(attention.inputs, roles, strict=False):
        stored, axes = contracted(group, value)
        operands.append(stored)
        indices.append([[*batch, *role][axis] for axis in axes])
    # IREE's scale would round the queries, and its exp2 would overflow a mask's lowest value.
    operands.insert(3, splat(1, operands[0].type.element_type))
    indices.insert(3, [])
    output = empty(attention.shape.lens, single)
    maps = [ir.AffineMap.get(rank + 2, 0, index) for index in (*indices, [*batch, row, column])]
    fused = ir.Operation.create(
        "iree_linalg_ext.attention",
        results=[output.type],
        operands=[*operands, output],
        attributes={
            "indexing_maps": ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, maps))),
            "decomposition_config": ir.DictAttr.get({"use_exp2": ir.BoolAttr.get(False)}),
        },
        regions=1,
    )
    scores = fused.regions[0].blocks.append(single)
    with ir.InsertionPoint(scores):
        scaled = Number(scores.arguments[0]) * op.scale
        ir.Operation.create("iree_linalg_ext.yield", operands=[scaled.value])
    result = Held(fused.result, DType.F32)
    if not op.zero_masked_rows or len(attention.inputs) < 4:
        return result
    bias = attention.inputs[3]
    highest = fold(group, group.reader(bias), bias.shape.lens, [rank - 1], "max", -math.inf)

    def unless_masked(loops: Loops, index: Index) -> Number:
        masked = Number(loops.load(highest, index[:-1])).equals(-math.inf)
        return result(loops, index).where(masked, 0)

    return unless_masked
