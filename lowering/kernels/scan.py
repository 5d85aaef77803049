"""Prefix sums.

One thread adds up a row in order, as the reference does: always on a CPU, and on a GPU where rows
are short, or many and side by side. Otherwise a GPU's threads share a row. A row longer than a
workgroup's tile takes the totals of its tiles, the prefix sums of those, and then its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import common_factor, highest, is_open, possibly, surely, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.reductions import PrefixScanSum
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.cpu.scratch import assume_within
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.index import Coordinates, Index, along, flatten, guards, lane_index
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.maps import each_item, native_lanes, workgroup_threads
from dotfuse.lowering.kernels.shared import LocalBuffer
from dotfuse.lowering.number import Number

_Reader: TypeAlias = Callable[[Elements, Index, Index], Number]
_Writer: TypeAlias = Callable[[Elements, Index, Index, Number], None]

_TERMS_PER_THREAD = 4
_SHORT_ROW = 16
_NOTHING = -0.0
"""Adding it changes no sum, while +0.0 would change -0.0."""


@dataclass(frozen=True)
class _Scan:
    rows: int
    length: int
    stride: int
    """Between two terms of a row in memory, and so also how many rows lie side by side."""
    dtype: DType
    exclusive: bool
    read: _Reader
    write: _Writer

    def nothing(self, lanes: int = 1) -> Number:
        return Number(vectors.spread(scalar.constant(_NOTHING, self.dtype), lanes))


def emit_scan(job: Job, root: Instruction) -> None:
    op, (x,) = root.op, root.inputs
    assert isinstance(op, PrefixScanSum)
    lens, axis, dtype = x.shape.lens, x.shape.axis(op.axis), x.shape.dtype
    wide = _sum_type(dtype, job.device)

    def place(row: Index, column: Index) -> Coordinates:
        return along(lens, axis, row, column * -1 + (lens[axis] - 1) if op.reverse else column)

    def read(elements: Elements, row: Index, column: Index) -> Number:
        term = elements.convert(elements.value(x, place(row, column)), dtype, wide)
        return Number(vectors.spread(term, row.lanes))

    def write(elements: Elements, row: Index, column: Index, total: Number) -> None:
        if op.exclusive:  # The empty sum is +0.0.
            total = total.where(elements.kernel.numeric(column).equals(0), 0)
        value = total.value if dtype.is_narrow_float else elements.convert(total.value, wide, dtype)
        elements.write([(0, flatten(place(row, column), lens), scalar.narrow(value, dtype))])

    rows, stride = math.prod((*lens[:axis], *lens[axis + 1 :])), math.prod(lens[axis + 1 :])
    _scan(job, _Scan(rows, lens[axis], stride, wide, op.exclusive, read, write))


def _sum_type(dtype: DType, device: Device) -> DType:
    """The reference's, where the device has it. Integers wrap to the same bits in a wider type."""
    if dtype.is_integer:
        return dtype if dtype.size >= 4 else DType.I32
    return DType.F32 if dtype.is_narrow_float or DType.F64 not in device.types else DType.F64


def _scan(job: Job, scan: _Scan) -> None:
    threads = workgroup_threads(job.device)
    plenty = scan.stride != 1 and typical(scan.rows) >= threads * job.device.compute_units
    if job.on_cpu or plenty or surely(scan.length <= _SHORT_ROW):
        with job.kernel("sums") as elements:
            _in_order(elements, scan)
        return
    neighbours = min(8, 1 << max(typical(scan.stride), 1).bit_length() - 1)
    needed = 1 << ((highest(scan.length) - 1) // _TERMS_PER_THREAD).bit_length()
    sharing = min(needed, threads // neighbours)
    tiles = -(-scan.length // (sharing * _TERMS_PER_THREAD))
    if possibly(tiles <= 1):
        with job.kernel("sums", [tiles <= 1, scan.length > 0]) as elements:
            _Tile(elements, scan, sharing, 1).write_sums(None)
    if possibly(tiles > 1):
        _in_tiles(job, scan, sharing, tiles)


def _in_tiles(job: Job, scan: _Scan, sharing: int, tiles: int) -> None:
    totals, earlier = (Tensor(Shape(scan.dtype, [scan.rows, tiles])) for _ in range(2))
    with job.kernel("totals", [tiles > 1]) as elements:
        _Tile(elements, scan, sharing, tiles).write_total(totals)
    read, write = _reader(totals), _writer(earlier)
    of_totals = replace(scan, length=tiles, stride=1, exclusive=True, read=read, write=write)
    if is_open(tiles):  # A row has few tiles, and each further level would be three more kernels.
        with job.kernel("sums", [tiles > 1]) as elements:
            _in_order(elements, of_totals)
    else:
        _scan(job, of_totals)
    with job.kernel("sums", [tiles > 1]) as elements:
        _Tile(elements, scan, sharing, tiles).write_sums(earlier)


def _reader(tensor: Tensor) -> _Reader:
    return lambda elements, *at: Number(
        elements.bindings.reading(tensor).load(flatten(at, tensor.shape.lens))
    )


def _writer(tensor: Tensor) -> _Writer:
    return lambda elements, row, column, total: elements.bindings.writing(tensor).store(
        flatten((row, column), tensor.shape.lens), total.value
    )


def _in_order(elements: Elements, scan: _Scan) -> None:
    kernel = elements.kernel
    lanes = common_factor(scan.stride, 2 * native_lanes(kernel.device)) if kernel.on_cpu else 1
    with each_item(kernel, scan.rows // lanes, scan.length) as item:
        row = item * lanes + lane_index(lanes)

        def step(column: Index, sums: Values) -> Values:
            before = Number(sums[0])
            after = before + scan.read(elements, row, column)
            scan.write(elements, row, column, before if scan.exclusive else after)
            return [after.value]

        kernel.loop(scan.length, step, [scan.nothing(lanes).value])


class _Tile:
    """A part of a row that `sharing` threads add up, each holding a few consecutive terms."""

    def __init__(self, elements: Elements, scan: _Scan, sharing: int, tiles: int) -> None:
        self._elements, self._scan, self._sharing = elements, scan, sharing
        kernel, count = elements.kernel, scan.rows * tiles
        threads = workgroup_threads(kernel.device)
        slots = threads // sharing
        workgroup, thread = kernel.launch(-(-count // slots), threads)
        if scan.stride == 1:
            slot, self._member = divmod(thread, sharing)
        else:
            self._member, slot = divmod(thread, slots)
        self._is_real = guards(number := workgroup * slots + slot, count)
        self._tile, self._row = divmod(number.confined(count), scan.rows)
        first = (self._tile * sharing + self._member) * _TERMS_PER_THREAD
        self._columns = [first + step for step in range(_TERMS_PER_THREAD)]
        self._sums = list(accumulate(map(self._term, self._columns)))
        self._before = self._sum_of_earlier_threads(slot * sharing + self._member)

    def write_total(self, totals: Tensor) -> None:
        is_last = guards(self._member - (self._sharing - 1), 1)
        with self._elements.kernel.when(self._is_real + is_last):
            _writer(totals)(self._elements, self._row, self._tile, self._before + self._sums[-1])

    def write_sums(self, earlier: Tensor | None) -> None:
        elements, scan, before = self._elements, self._scan, self._before
        if earlier is not None:
            before = _reader(earlier)(elements, self._row, self._tile) + before
        sums = [before] * scan.exclusive + [before + own for own in self._sums]
        for column, total in zip(self._columns, sums, strict=False):
            with elements.kernel.when(self._is_real + guards(column, scan.length)):
                inside = assume_within(elements.kernel, column, scan.length)
                scan.write(elements, self._row, inside, total)

    def _term(self, column: Index) -> Number:
        """Past the row's end it is any term, which reaches only sums that nothing uses."""
        return self._scan.read(self._elements, self._row, column.confined(self._scan.length))

    def _sum_of_earlier_threads(self, own: Index) -> Number:
        """Each step adds the sum of a thread twice as far back, through two halves of a buffer."""
        kernel, threads = self._elements.kernel, self._elements.kernel.threads
        exchange = LocalBuffer(kernel, self._scan.dtype, 2 * threads)

        def received(total: Number, step: int, distance: int) -> Number:
            half = step % 2 * threads
            exchange.store(own + half, total.value)
            kernel.barrier()
            other = Number(exchange.load((own - distance).confined(threads) + half))
            return other.where(kernel.numeric(self._member) < distance, _NOTHING)

        total, steps = self._sums[-1], self._sharing.bit_length() - 1
        for step in range(steps):
            total = received(total, step, 1 << step) + total
        return received(total, steps, 1)
