"""A whole trip of a recurrent loop in one launch: the dot, the gates, the stack and the counter.

A subgroup sums one unit's column of each gate along the depth, and then finishes the unit.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.dims import ceil_div, highest, maximum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.movement import Scatter
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.elements import Elements, Store
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.thin.early import constants_first
from dotfuse.lowering.kernels.index import Coordinates, Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.recurrence import Trip, written
from dotfuse.lowering.kernels.rows import shuffle_fold
from dotfuse.lowering.kernels.scatter import copy_to_result
from dotfuse.lowering.kernels.views import read_by

_BAND, _UNITS = 4, 4
"""The rows and the units that a workgroup takes."""
_UNROLLED = 8


def schedule_trip(job: Job, trip: Trip) -> None:
    for number, result in enumerate(job.module.results):
        if isinstance(result.op, Scatter):
            copy_to_result(job, result.inputs[0], number)
    with job.kernel() as elements:
        _emit(elements, trip)


def _emit(elements: Elements, trip: Trip) -> None:
    kernel, rows = elements.kernel, trip.dot.shape.lens[0]
    sharing, band = kernel.device.subgroup_size, min(highest(rows), _BAND)
    units = min(_UNITS, kernel.device.max_workgroup_threads // sharing)
    grid = maximum(ceil_div(rows, band), 1), ceil_div(trip.width, units)  # The counter needs one.
    workgroup, thread = kernel.launch(grid[0] * grid[1], units * sharing, wait=False)
    (down, across), (subgroup, member) = unflatten(workgroup, grid), divmod(thread, sharing)
    # Threads that share a result all store it. Under a guard, LLVM would delay their loads.
    unit = (across * units + subgroup).confined(trip.width)
    row = (down * band + member % band).confined(rows)
    columns = [unit + gate * trip.width for gate in range(trip.gates)]
    position = row * trip.width + unit
    with constants_first(elements.bindings):
        kernel.await_inputs()
        for value in (written(x) for x in elements.module.results if x.shape.rank):
            _read_ahead(elements, trip, value, unflatten(position, value.shape.lens))
        own_rows = [(down * band + i).confined(rows) for i in range(band)]
        sums = _sums(elements, Product.of(trip.dot), own_rows, columns, member)
    for gate, column in enumerate(columns):
        total, *others = sums[gate :: trip.gates]
        for i, other in enumerate(others, 1):
            total = arith.select(kernel.holds(guards(member % band - i, 1)), other, total)
        elements.supply(trip.dot, (row, column), total)
    results = list(enumerate(elements.module.results))
    stores = [_store(elements, i, position) for i, x in results if x.shape.rank]
    scalars = [elements.store_of(i, ()) for i, x in results if not x.shape.rank]
    with kernel.when(guards(Index(), rows)):
        elements.write(stores)
    with kernel.when(guards(workgroup + thread, 1)):
        elements.write(scalars)


def _read_ahead(elements: Elements, trip: Trip, value: Instruction, at: Coordinates) -> None:
    """Emits all that an element needs but the dot. Later, each load would wait for the last."""

    @cache
    def visit(x: Instruction, place: Coordinates) -> None:
        if x not in trip.after:
            elements.value(x, place)
        elif x is not trip.dot:
            for operand in x.inputs:
                visit(operand, read_by(x, place) if x.op.has(Trait.VIEW) else place)

    visit(value, at)


def _sums(
    elements: Elements,
    product: Product,
    rows: Sequence[Index],
    columns: Sequence[Index],
    member: Index,
) -> Values:
    """The dot in these rows and columns, listed by row. The whole subgroup gets it."""
    kernel, a = elements.kernel, product.a
    b, sharing = product.b.repacked(elements.bindings, True), kernel.device.subgroup_size

    def add(step: Coordinates, sums: Values) -> Values:
        k = (step[0] * sharing + member) * 4 + lane_index(4)
        left, right = (
            [elements.value_or(x.value, x.place(Index(), line, k), 0) for line in lines]
            for x, lines in ((a, rows), (b, columns))
        )
        pairs = (vectors.spread_together([x, y, zero])[:2] for x in left for y in right)
        return [math_ops.fma(*pair, total) for pair, total in zip(pairs, sums, strict=True)]

    zero = scalar.constant(0, DType.F32, 4)
    steps, zeros = [ceil_div(a.depth, 4 * sharing)], [zero] * (len(rows) * len(columns))
    sums = kernel.nest(steps, add, zeros, kernel.unroll(_UNROLLED))
    return [shuffle_fold(kernel, vectors.fold(x, arith.addf), sharing, arith.addf) for x in sums]


def _store(elements: Elements, number: int, position: Index) -> Store:
    result = elements.module.results[number]
    value = written(result)
    stored = elements.value(value, unflatten(position, value.shape.lens))
    if value is not result:
        line = elements.row_at(result.inputs[1], (Index(),), result.shape.lens[0])
        position += line * value.shape.elements
    return number, position, scalar.narrow(stored, value.shape.dtype)
