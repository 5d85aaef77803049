"""Scatter as the `iree_linalg_ext` op, which applies the updates one after another."""

from __future__ import annotations

from iree.compiler import ir

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.elementwise import TableOp
from dotfuse.dialects.ops.movement import Scatter
from dotfuse.lowering import scalar
from dotfuse.lowering.number import Number
from dotfuse.lowering.portable.group import Group, Held, Reader
from dotfuse.lowering.portable.loops import Loops
from dotfuse.lowering.sizes import having, lens_of
from dotfuse.lowering.tensors import apart
from dotfuse.lowering.types import storage_type


def lower_scatter(group: Group, scatter: Instruction) -> Reader:
    op, (data, indices, updates) = scatter.op, scatter.inputs
    assert isinstance(op, Scatter)
    dtype = data.shape.dtype
    if updates.shape.elements == 0:
        return Held(group.operand(data), dtype)
    held = DType.F32 if dtype.is_narrow_float and op.reduction != "none" else dtype
    with Loops([*indices.shape.lens, 1]) as loops:
        row = group.row_number(group.read(loops, indices, loops.index[:1]), data.shape.lens[0])
        rows = loops.collect([row.value])

    original = _own_copy(group.operand(data, held))
    lowered = ir.Operation.create(
        "iree_linalg_ext.scatter",
        results=[original.type],
        # GPU pipelines fail if what computes an operand is in the same dispatch.
        operands=list(map(apart, [group.operand(updates, held), *rows, original])),
        attributes={
            "dimension_map": ir.DenseI64ArrayAttr.get([0]),
            "unique_indices": ir.BoolAttr.get(False),
        },
        regions=1,
    )
    with ir.InsertionPoint(body := lowered.regions[0].blocks.append(*[storage_type(held)] * 2)):
        new, old = body.arguments
        combined = _combine(op.combiner(dtype), new, old, held)
        ir.Operation.create("iree_linalg_ext.yield", operands=[combined])
    return Held(having(data.shape.lens, lowered.result), held)


def _combine(combiner: str | None, new: ir.Value, old: ir.Value, dtype: DType) -> ir.Value:
    if combiner is None:
        return new
    operands = [scalar.widen(old, dtype), scalar.widen(new, dtype)]
    return scalar.narrow(scalar.emit(TableOp(combiner), operands, [dtype, dtype], dtype), dtype)


def _own_copy(source: ir.Value) -> ir.Value:
    """A copy that IREE cannot see to be one, for an op that writes in place.

    IREE makes its own copies of other values, but lets two such ops share one that is a broadcast.
    """
    hidden = Number(apart(scalar.constant(0, DType.I32)))
    with Loops(lens_of(source)) as loops:
        element = Number(loops.load(source, loops.index))
        return loops.collect([element.where(hidden.differs(0), 0).value])[0]
