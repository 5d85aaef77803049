"""Scans, top-k and scatters: `iree_linalg_ext` ops, whose steps along an axis keep their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir

from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.ops.elementwise import TableOp
from dotfuse.dialects.ops.movement import Scatter
from dotfuse.dialects.ops.numerics import identity_of
from dotfuse.dialects.ops.reductions import PrefixScanSum, TopK
from dotfuse.lowering import scalar
from dotfuse.lowering.number import Number, splat
from dotfuse.lowering.portable.group import Group, Held, Reader, row_number
from dotfuse.lowering.portable.loops import Index, Loops, Position, position_at
from dotfuse.lowering.portable.reductions import for_summing, sum_dtype, sums_as
from dotfuse.lowering.tensors import apart, empty, filled, lens_of
from dotfuse.lowering.types import storage_type

_NO_INDEX = 2**31 - 1


def lower_scan(group: Group, scan: Instruction) -> Reader:
    op, (x,) = scan.op, scan.inputs
    assert isinstance(op, PrefixScanSum)
    axis, lens = x.shape.axis(op.axis), x.shape.lens
    element = storage_type(sum_dtype(x.shape.dtype))

    def in_order(index: Index) -> Index:
        return _with(index, axis, index[axis] * -1 + (lens[axis] - 1)) if op.reverse else index

    with Loops(lens) as loops:
        terms = loops.collect([for_summing(group.read(loops, x, in_order(loops.index))).value])
    start = filled(lens[:axis] + lens[axis + 1 :], splat(0, element))
    sums, _ = _linalg_ext(
        "scan",
        terms,
        [empty(lens, element), start],
        lambda total, term: (Number(total) + Number(term)).value,
        dimension=_i64(axis),
        inclusive=ir.BoolAttr.get(not op.exclusive),
    )
    read = sums_as(scan, sums)
    return lambda loops, index: read(loops, in_order(index))


def lower_topk(group: Group, topk: Instruction) -> list[Reader]:
    op, (x,) = topk.op, topk.inputs
    assert isinstance(op, TopK)
    axis, dtype, lens = x.shape.axis(op.axis), sum_dtype(x.shape.dtype), topk.shape.parts[0].lens

    def precedes(first: ir.Value, second: ir.Value) -> ir.Value:
        a, b = (Number(value, signed=not dtype.is_unsigned) for value in (first, second))
        high, low = (a, b) if op.largest else (b, a)
        return (~(high <= low) & ~low.is_nan() if a.is_float else high > low).value

    # A place not yet taken holds the last value in the order, and loses a tie by its index.
    last = identity_of("max" if op.largest else "min", dtype)
    last = float("nan") if dtype.is_float and not op.largest else last
    outputs = [
        filled(lens, splat(last, storage_type(dtype))),
        filled(lens, splat(_NO_INDEX, storage_type(DType.I32))),
    ]
    values, found = _linalg_ext(
        "topk", [group.operand(x, dtype)], outputs, precedes, dimension=_i64(axis)
    )
    apart(values)  # Unused, they would be kept on the stack or in workgroup memory, and not fit.
    places, source = Held(found, DType.I32), Held(group.operand(x), x.shape.dtype)
    return [
        lambda loops, index: source(loops, _with(index, axis, position_at(places(loops, index)))),
        lambda loops, index: places(loops, index).to_integer(64),
    ]


def lower_scatter(group: Group, scatter: Instruction) -> Reader:
    op, (data, indices, updates) = scatter.op, scatter.inputs
    assert isinstance(op, Scatter)
    dtype = data.shape.dtype
    if not updates.shape.elements:
        return Held(group.operand(data), dtype)
    held = DType.F32 if dtype.is_narrow_float and op.reduction != "none" else dtype
    with Loops([*indices.shape.lens, 1]) as loops:
        row = row_number(group.read(loops, indices, loops.index[:1]), data.shape.lens[0])
        rows = loops.collect([row.value])

    def combine(new: ir.Value, old: ir.Value) -> ir.Value:
        if op.reduction == "none":
            return new
        on_bools = {"add": "max", "mul": "min"} if dtype is DType.BOOL else {}
        combiner = TableOp(on_bools.get(op.reduction, op.reduction))
        operands = [scalar.widen(old, held), scalar.widen(new, held)]
        return scalar.narrow(scalar.emit(combiner, operands, [held, held], held), held)

    (result,) = _linalg_ext(
        "scatter",
        [group.operand(updates, held), *rows],
        [apart(_own_copy(group.operand(data, held)))],
        combine,
        dimension_map=ir.DenseI64ArrayAttr.get([0]),
        unique_indices=ir.BoolAttr.get(False),
    )
    return Held(result, held)


def _own_copy(source: ir.Value) -> ir.Value:
    """A copy that IREE cannot see to be one, for an op that writes in place.

    IREE makes its own copies of other values, but lets two such ops share one that is a broadcast.
    """
    hidden = Number(apart(scalar.constant(0, DType.I32)))
    with Loops(lens_of(source)) as loops:
        element = Number(loops.load(source, loops.index))
        return loops.collect([element.where(hidden.differs(0), 0).value])[0]


def _linalg_ext(
    name: str,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    body: Callable[[ir.Value, ir.Value], ir.Value],
    **attributes: Any,
) -> list[ir.Value]:
    """An op whose region takes two elements of its first input. The dialect has no bindings.

    What computes the inputs is kept out of its dispatch, where GPU pipelines fail on it.
    """
    op = ir.Operation.create(
        f"iree_linalg_ext.{name}",
        results=[output.type for output in outputs],
        operands=[*map(apart, inputs), *outputs],
        attributes=attributes,
        regions=1,
    )
    block = op.regions[0].blocks.append(*[inputs[0].type.element_type] * 2)
    with ir.InsertionPoint(block):
        ir.Operation.create("iree_linalg_ext.yield", operands=[body(*block.arguments)])
    return list(op.results)


def _with(index: Index, axis: int, position: Position) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def _i64(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)
