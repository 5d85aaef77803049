"""Finding the `mlir_op` that can store an `append`'s new rows straight into the state."""

from __future__ import annotations

from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.movement import Append
from dotfuse.dialects.ops.nested import GetTupleElem, MlirOp, Pointwise
from dotfuse.dialects.ops.views import Reshape


def appends_by_producer(module: Module) -> dict[Instruction, dict[int, Instruction]]:
    """For an `mlir_op`, and then by a result's number, the `append` that alone uses that result."""
    found: dict[Instruction, dict[int, Instruction]] = {}
    for append in (value for value in module if isinstance(value.op, Append)):
        rows, number = append.inputs[1], 0
        while rows.user_count == 1 and isinstance(rows.op, Reshape):
            rows = rows.inputs[0]
        if rows.user_count != 1:
            continue
        if isinstance(rows.op, GetTupleElem):
            picks, number, rows = rows.op, rows.op.index, rows.inputs[0]
            if sum(user.op == picks for user in rows.users) > 1:
                continue
        if isinstance(rows.op, MlirOp):
            found.setdefault(rows, {})[number] = append
    return found


def copier_of(append: Instruction) -> Instruction:
    """An `mlir_op` that only copies the new rows, for an `append` that no other one serves."""
    rows, body = append.inputs[1].shape, Module("append", bypass=True)
    body.add_return([body.add_parameter("x0", rows)])
    holder = Module("holder")
    return holder.add_instruction(
        MlirOp(Pointwise()), holder.add_parameter("rows", rows), modules=[body]
    )
