"""The kernel for reductions with their neighbours: norms, softmax, global pooling.

Some threads share each row. A short row stays in their registers, so that it is read once however
many reductions pass over it; a long one is read again for each.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, gpu, memref

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, common_factor, is_open, possibly, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.numerics import identity_of
from dotfuse.dialects.ops.reductions import ArgExtreme, Reduce
from dotfuse.dialects.ops.views import MultiBroadcast
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import serial, vectors
from dotfuse.lowering.kernels.classes import emit_classes
from dotfuse.lowering.kernels.cpu.scratch import assume_within
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements, Store
from dotfuse.lowering.kernels.emitter import Kernel, Unschedulable, Values
from dotfuse.lowering.kernels.index import (
    Coordinates,
    Index,
    flatten,
    guards,
    lane_index,
    unflatten,
)
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.maps import native_lanes, workgroup_threads
from dotfuse.lowering.kernels.shared import allocate_shared
from dotfuse.lowering.number import Number

ROW_ROOTS = (Reduce, ArgExtreme)
_STEPS_IN_REGISTERS, _MOST_UNROLLED = 8, 16
_STEPS_IN_FLIGHT = 8
"""How many steps of a longer row are loaded together."""
_WIDE_WORKGROUP = 512
"""For rows that are too few to give each compute unit a workgroup."""
_SLOTS_IN_A_SECTOR = 4
_FEW_PARTIALS = 8
_CPU_ELEMENTS_PER_TASK = 8192
_MISFIT = 0.1
"""The time lost with twice or half the best number of threads in a row. It grows as a square."""


def shuffle_fold(
    kernel: Kernel,
    value: ir.Value,
    sharing: int,
    combine: Callable[[ir.Value, ir.Value], ir.Value],
    apart: int = 1,
) -> ir.Value:
    """Folds a scalar over each `sharing` threads, so far `apart` in a subgroup; all get it."""
    for bit in range(sharing.bit_length() - 1):
        value = combine(value, shuffled(kernel, value, apart << bit))
    return value


def shuffled(kernel: Kernel, value: ir.Value, bits: int) -> ir.Value:
    """The scalar of the thread whose place in the subgroup differs in these bits."""
    i32, mode = ir.IntegerType.get_signless(32), ir.Attribute.parse("#gpu.shuffle_mode<xor>")
    width = arith.constant(i32, kernel.device.subgroup_size)
    return gpu.ShuffleOp(value, arith.constant(i32, bits), width, mode).results[0]


@dataclass(frozen=True)
class _Domain:
    """The reductions' input, as rows of equal length."""

    lens: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.lens[axis] for axis in self.axes)

    @property
    def rows(self) -> int:
        return math.prod(n for axis, n in enumerate(self.lens) if axis not in self.axes)

    @property
    def rows_are_contiguous(self) -> bool:
        innermost = max((axis for axis, n in enumerate(self.lens) if n != 1), default=None)
        return innermost in self.axes

    def at(self, row: Index, column: Index) -> Coordinates:
        kept = [1 if axis in self.axes else n for axis, n in enumerate(self.lens)]
        reduced = [n if axis in self.axes else 1 for axis, n in enumerate(self.lens)]
        return tuple(map(Index.__add__, unflatten(row, kept), unflatten(column, reduced)))


def schedule_rows(job: Job) -> None:
    """On a GPU, its size classes differ in how many threads share a row."""
    reductions = [found for found in job.module if isinstance(found.op, ROW_ROOTS)]
    domains = {_domain(reduction) for reduction in reductions}
    sizes = {result.shape.elements for result in job.module.results}
    domain = domains.pop()
    if domains or not sizes <= {domain.rows, domain.rows * domain.length}:
        raise Unschedulable("the reductions or the results do not share their rows")

    def emit(elements: Elements, sharing: int) -> None:
        _Rows(elements, domain, reductions, sharing).emit()

    def costs() -> dict[int, float]:
        best = _threads_per_row(job.device, domain)
        powers = range(_most_threads(job.device).bit_length())
        return {1 << n: 1 + _MISFIT * (n - math.log2(best)) ** 2 for n in powers}

    if job.on_cpu:
        with job.kernel() as elements:
            emit(elements, sharing=1)
    else:
        work = math.prod(filter(is_open, (domain.rows, domain.length)))
        emit_classes(job, work, _threads_per_row(job.device, domain), costs, emit)


def supply_row(
    elements: Elements, reductions: list[Instruction], row: Index, thread: Index
) -> None:
    """The whole workgroup makes some reductions over one row, for what it evaluates afterwards."""
    domain, threads = _domain(reductions[0]), elements.kernel.threads
    rows = _Rows(elements, domain, reductions, threads)
    rows.threads, rows.member = threads, thread
    rows.supply(row)


def _domain(reduction: Instruction) -> _Domain:
    shape, op = reduction.inputs[0].shape, reduction.op
    assert isinstance(op, ROW_ROOTS)
    axes = op.axes if isinstance(op, Reduce) else [op.axis]
    return _Domain(shape.lens, tuple(sorted(shape.axes(axes))))


def _lanes(device: Device, domain: _Domain) -> tuple[int, int]:
    """How many lanes of a vector lie across the rows, and how many along them."""
    along = domain.rows_are_contiguous
    lanes = common_factor(domain.length if along else domain.rows, native_lanes(device))
    if device.can(Ability.HOST_CODE):
        lanes = _cpu_lanes(device, domain, lanes)
    return (1, lanes) if along else (lanes, 1)


def _threads_per_row(device: Device, domain: _Domain) -> int:
    """Enough to keep a row in registers, and more while the device would otherwise idle."""
    row_lanes, column_lanes = _lanes(device, domain)
    rows, columns = typical(domain.rows // row_lanes), typical(domain.length // column_lanes)
    most = workgroup_threads(device)
    if not domain.rows_are_contiguous:
        most = max(1, most // min(8, max(rows, 1)))
    sharing, most = 1, 1 << most.bit_length() - 1
    while sharing < min(columns, most) and (
        sharing * _STEPS_IN_REGISTERS < columns
        or (domain.rows_are_contiguous and sharing < min(device.subgroup_size, columns // 2))
        or rows * sharing < 256 * device.compute_units
    ):
        sharing *= 2
    while (
        sharing * _STEPS_IN_REGISTERS < columns
        and rows * sharing <= _threads(device, domain, sharing) * device.compute_units
        and sharing * _fewest_slots(domain) < _most_threads(device)
    ):
        sharing *= 2
    return sharing


def _most_threads(device: Device) -> int:
    is_wide = device.max_workgroup_threads >= _WIDE_WORKGROUP and not device.can(Ability.EMULATED)
    return _WIDE_WORKGROUP if is_wide else workgroup_threads(device)


def _fewest_slots(domain: _Domain) -> int:
    """How many vectors of rows a workgroup must take to use whole sectors of memory."""
    is_narrow = domain.rows_are_contiguous or typical(domain.rows) <= _SLOTS_IN_A_SECTOR
    return 1 if is_narrow else _SLOTS_IN_A_SECTOR


def _threads(device: Device, domain: _Domain, sharing: int) -> int:
    """In a workgroup."""
    wanted = min(sharing * _fewest_slots(domain), _most_threads(device))
    return max(wanted, workgroup_threads(device))


def _cpu_lanes(device: Device, domain: _Domain, dividing: int) -> int:
    """Several vectors where they fit the innermost axis, so that their sums do not wait in turn."""
    native, innermost = native_lanes(device), next((n for n in domain.lens[::-1] if n != 1), 1)
    ragged = domain.rows_are_contiguous and possibly(domain.length > native)
    return max(native if ragged else dividing, common_factor(innermost, 4 * native))


class _Rows:
    def __init__(
        self, elements: Elements, domain: _Domain, reductions: list[Instruction], sharing: int
    ) -> None:
        self.elements, self.kernel = elements, elements.kernel
        self.domain, self.reductions, self.sharing = domain, reductions, sharing
        self.row_lanes, self.column_lanes = _lanes(self.kernel.device, domain)
        self.rows, self.columns = domain.rows // self.row_lanes, domain.length // self.column_lanes
        self.threads = 1 if self.kernel.on_cpu else _threads(self.kernel.device, domain, sharing)
        self.steps = -(-self.columns // self.sharing)
        self.unroll = 1 if self.kernel.on_cpu else self.kernel.unroll(_MOST_UNROLLED)
        self.slot = self.member = Index()

    def emit(self) -> None:
        kernel, sharing = self.kernel, self.sharing
        if kernel.on_cpu:
            length = max(typical(self.domain.length), 1)
            share = max(1, _CPU_ELEMENTS_PER_TASK // (length * self.row_lanes))
            tasks = -(-self.rows // share)
            share = -(-self.rows // tasks)
            with each_task(kernel, tasks) as task:
                kernel.loop(share, lambda step, _: self._row(task * share + step))
            return
        slots = self.threads // sharing
        workgroup, thread = kernel.launch(-(-self.rows // slots), self.threads)
        if self.domain.rows_are_contiguous:
            self.slot, self.member = divmod(thread, sharing)
        else:
            self.member, self.slot = divmod(thread, slots)
        self._row(workgroup * slots + self.slot)

    def _row(self, number: Index) -> Values:
        elements, domain = self.elements, self.domain
        row = number.confined(self.rows) * self.row_lanes + lane_index(self.row_lanes)
        seeds = self.supply(row)
        if domain.length != 1:
            self._write_full(row, seeds)
        stores = elements.stores(row, domain.rows, elements.follow(seeds))
        if stores:
            with self.kernel.when(guards(self.member, 1)):
                elements.write(stores)
        return []

    def supply(self, row: Index) -> dict[Instruction, Coordinates]:
        """Makes the reductions of a row, and gives the place of each."""
        head = self.domain.at(row, Index())
        for reduction in self.reductions:
            self.elements.supply(reduction, head, self._reduce(reduction, row))
        return dict.fromkeys(self.reductions, head)

    def _column(self, step: Index) -> Index:
        """Past the row's end for the last step of some threads, if `sharing` does not divide it."""
        return (step * self.sharing + self.member) * self.column_lanes + lane_index(
            self.column_lanes
        )

    def _write_full(self, row: Index, seeds: dict[Instruction, Coordinates]) -> None:
        elements, domain = self.elements, self.domain
        per_row = elements.follow(seeds)
        spreading = [
            found
            for found in elements.module
            if isinstance(found.op, MultiBroadcast)
            and found.shape.lens == domain.lens
            and found.inputs[0] in per_row
        ]

        def stores(column: Index) -> list[Store]:
            at = domain.at(row, column.confined(domain.length))
            places = elements.follow(dict.fromkeys(spreading, at))
            return elements.stores(flatten(at, domain.lens), math.prod(domain.lens), places)

        def body(step: Index, _: Values) -> Values:
            elements.write(stores(self._column(step)))
            return []

        if not is_open(self.steps) and self.steps <= self.unroll:
            columns = [self._column(Index(step)) for step in range(self.steps)]
            elements.write([store for column in columns for store in stores(column)])
        else:
            self.kernel.loop(self.steps, body)

        def last(column: Index, _: Values) -> Values:
            elements.write(stores(column))
            return []

        self._tail(last)

    def _tail(
        self, body: Callable[[Index, Values], Values], carried: Sequence[ir.Value] = ()
    ) -> Values:
        """On a CPU, a row may end in a shorter vector or, at an open length, in single elements."""
        length, kernel = self.domain.length, self.kernel
        first = self.columns * self.column_lanes
        if not is_open(rest := length - first):
            return body(lane_index(rest) + first, list(carried)) if rest else list(carried)
        return kernel.loop(
            rest,
            lambda step, values: body(assume_within(kernel, step + first, length), values),
            carried,
        )

    def _reduce(self, reduction: Instruction, row: Index) -> ir.Value:
        op, (x,), elements = reduction.op, reduction.inputs, self.elements
        dtype = DType.F32 if x.shape.dtype.is_narrow_float else x.shape.dtype

        def element(column: Index) -> ir.Value:
            return elements.value(x, self.domain.at(row, column))

        if isinstance(op, Reduce):
            return serial.conclude(elements, reduction, self._fold(op, dtype, element))
        assert isinstance(op, ArgExtreme)
        extreme = self._fold(Reduce(f"reduce_{op.name.removeprefix('arg')}"), dtype, element)
        pick, missing = ("max", -1) if op.select_last_index else ("min", self.domain.length)
        places = DType.I32 if self.kernel.is_short(self.domain.length) else DType.I64

        def place_if_extreme(column: Index) -> ir.Value:
            place = vectors.by_lane(column.lanes, lambda i: self.kernel.number(column.at_lane(i)))
            value, best, place = map(
                Number, vectors.spread_together([element(column), extreme, place])
            )
            found = value.equals(best) | value.is_nan() if dtype.is_float else value.equals(best)
            absent = Number(vectors.spread(elements.constant(missing, places), place.lanes or 1))
            return place.to_integer(8 * places.size).where(~found, absent).value

        first = self._fold(Reduce(f"reduce_{pick}"), places, place_if_extreme)
        return elements.convert(first, places, DType.I64)

    def _fold(self, op: Reduce, dtype: DType, term: Callable[[Index], ir.Value]) -> ir.Value:
        """Combines a term for each column of the row. Every thread of the row gets the result."""
        elements, length, neutral = self.elements, self.domain.length, identity_of(op.kind, dtype)

        def combine(a: ir.Value, b: ir.Value) -> ir.Value:
            return elements.apply(op.combiner, dtype, a, b)

        steps = [self.steps]
        if self.unroll > 1 and not is_open(self.steps) and self.steps > self.unroll:
            rounds = ceil_div(self.steps, _STEPS_IN_FLIGHT)
            steps = [rounds, ceil_div(self.steps, rounds)]

        def body(step: Sequence[Index], totals: Values) -> Values:
            column = self._column(flatten(step, steps))
            value = term(column.confined(length))
            return [
                combine(totals[0], elements.masked(value, guards(column, length), neutral, dtype))
            ]

        start = vectors.spread(scalar.constant(neutral, dtype), self.row_lanes * self.column_lanes)
        (total,) = self.kernel.nest(steps, body, [start], self.unroll)
        if self.column_lanes > 1:
            total = vectors.fold(total, combine)

        def last(column: Index, totals: Values) -> Values:
            terms = vectors.spread(term(column), column.lanes)
            return [combine(totals[0], vectors.fold(terms, combine))]

        (total,) = self._tail(last, [total])
        return self._across_threads(total, dtype, combine)

    def _across_threads(
        self, value: ir.Value, dtype: DType, combine: Callable[[ir.Value, ir.Value], ir.Value]
    ) -> ir.Value:
        kernel, device, folded = self.kernel, self.kernel.device, 1
        slots = self.threads // self.sharing
        apart = 1 if self.domain.rows_are_contiguous else slots
        if "subgroup_shuffle" in device.features and dtype.size == 4:
            folded = max(min(self.sharing, device.subgroup_size // apart), 1)

        def among(threads: int, own: ir.Value) -> ir.Value:
            lanes = [vectors.lane_of(own, lane) for lane in range(vectors.lanes_in(own))]
            return vectors.pack([shuffle_fold(kernel, x, threads, combine, apart) for x in lanes])

        value, partials = among(folded, value), self.sharing // folded
        if partials == 1:
            return value
        stored = scalar.narrow(value, dtype)
        exchange = allocate_shared(kernel, stored.type, self.threads // folded)

        def place(number: Index) -> ir.Value:
            """Neighbouring threads take neighbouring places, which lie in different banks."""
            if self.domain.rows_are_contiguous:
                return kernel.subscript(self.slot * partials + number)
            return kernel.subscript(number * slots + self.slot)

        with kernel.when(guards(self.member % folded, 1)):
            memref.store(stored, exchange, [place(self.member // folded)])
        kernel.barrier()

        readers = 1 if partials <= _FEW_PARTIALS else min(folded, partials)

        def partial(step: Index) -> ir.Value:
            number = step * readers + self.member % readers
            return scalar.widen(memref.load(exchange, [place(number)]), dtype)

        (total,) = kernel.nest(
            [partials // readers - 1],
            lambda at, totals: [combine(totals[0], partial(at[0] + 1))],
            [partial(Index())],
            unroll=kernel.unroll(32),
        )
        return among(readers, total)
