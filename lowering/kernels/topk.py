"""Top-k, which with k as long as the axis is a sort."""

from __future__ import annotations

import math

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.reductions import TopK
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, along, flatten
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.sorting import sort
from dotfuse.lowering.kernels.sorting.records import Record, place_of
from dotfuse.lowering.number import Number
from dotfuse.lowering.ordering import sort_key


def emit_topk(job: Job, root: Instruction) -> None:
    op, (x,) = root.op, root.inputs
    assert isinstance(op, TopK)
    lens, axis, dtype = x.shape.lens, x.shape.axis(op.axis), x.shape.dtype

    def keys(elements: Elements, row: Index, column: Index) -> Number:
        element = elements.value(x, along(lens, axis, row, column))
        return sort_key(Number(element, signed=not dtype.is_unsigned), op.largest)

    def write(elements: Elements, row: Index, rank: Index, record: Record) -> None:
        column = elements.kernel.index_of(place_of(record), lens[axis])
        value = scalar.narrow(elements.value(x, along(lens, axis, row, column)), dtype)
        offset = flatten(along(lens, axis, row, rank), root.shape.parts[0].lens)
        elements.write([(0, offset, value), (1, offset, place_of(record).to_integer(64).value)])

    key = DType.I64 if dtype.size == 8 else DType.I32
    sort(job, math.prod((*lens[:axis], *lens[axis + 1 :])), lens[axis], op.k, key, keys, write)
