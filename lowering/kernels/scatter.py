"""Scatter. Each row of the result has one writer, which applies its updates in their order.

So duplicates give the reference's result on every run, even in sums of floats. On a CPU, a task
owns a block of rows and looks through all the indices. On a GPU, a thread owns a few elements of a
row, and earlier launches find the updates that it needs.

A few updates of a large tensor are a copy, and then launches that touch only the updated rows. The
plan drops the copy wherever the old tensor is no longer needed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

from iree.compiler import ir

from dotfuse.dialects.dims import (
    ceil_div,
    common_factor,
    highest,
    maximum,
    minimum,
    possibly,
    surely,
    typical,
)
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.elementwise import TableOp
from dotfuse.dialects.ops.movement import Scatter
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.buffers import MAX_SHORT_ELEMENTS
from dotfuse.lowering.kernels.cpu.scratch import each_vector, repeat, sweep
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, lane_index, unflatten
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.maps import each_item, native_lanes
from dotfuse.lowering.kernels.shared import LocalBuffer
from dotfuse.lowering.kernels.sorting import sort
from dotfuse.lowering.kernels.sorting.records import Record, key_of, place_of
from dotfuse.lowering.number import Number

_Write: TypeAlias = tuple[Number, Number]
"""Whether a thread writes, and what."""

_FEW_UPDATES = 16
"""Every thread of a GPU looks through this many in less time than a launch takes."""
_FEW_IN_PLACE = 128
"""The limit for a scatter in place, where only one thread for each update looks through them."""
_ROWS_PER_UPDATE, _LARGE = 4, 1 << 12
_UPDATES_IN_FLIGHT = 8
_CPU_ELEMENTS_PER_TASK = 1 << 15
_CPU_BATCH = 1024
_ELEMENTS_PER_INDEX = 2
"""A CPU moves about this many in the time that it takes to look at an index."""


def emit_scatter(job: Job, root: Instruction) -> None:
    scatter = _Scatter(job, root)
    if scatter.is_sparse:
        copy_to_result(job, scatter.data, 0)
        scatter.in_place()
    elif job.on_cpu:
        scatter.by_blocks()
    elif surely(scatter.count <= _FEW_UPDATES):
        scatter.by_searching()
    elif scatter.combiner is None:
        scatter.by_last_update()
    else:
        scatter.by_sorting()


def copy_to_result(job: Job, parameter: Instruction, number: int) -> None:
    """Adds a launch that a plan can drop, by giving the two the same memory."""
    size = parameter.shape.elements
    lanes = common_factor(size, native_lanes(job.device))
    with job.kernel("copy") as elements, each_item(elements.kernel, size // lanes) as item:
        at = item * lanes + lane_index(lanes)
        elements.write([(number, at, elements.bindings.input(parameter).load(at))])
    job.launches[-1] = replace(job.launches[-1], is_copy=True)


class _Scatter:
    def __init__(self, job: Job, root: Instruction) -> None:
        assert isinstance(root.op, Scatter)
        self.job, self.dtype = job, root.shape.dtype
        self.combiner = root.op.combiner(self.dtype)
        self.data, self.indices, self.updates = root.inputs
        self.rows, self.count = root.shape.lens[0], self.indices.shape.elements
        self.width = math.prod(root.shape.lens[1:])

    @property
    def is_sparse(self) -> bool:
        """Whether to update a copy in place."""
        job, rows = self.job, typical(self.rows)
        if job.on_cpu:
            can_combine = not self.dtype.is_narrow_float
        else:
            can_combine = surely(self.count <= _FEW_IN_PLACE)
        return (
            self.data in job.sources
            and self.data not in job.constants
            and (self.combiner is None or can_combine)
            and rows * typical(self.width) >= _LARGE
            and typical(self.count) * _ROWS_PER_UPDATE <= rows
        )

    def in_place(self) -> None:
        if self.job.on_cpu:
            self.by_blocks(in_place=True)
            return
        if possibly(is_few := self.count <= _FEW_IN_PLACE):
            self._write_updates(self._search_later, [is_few])
        if possibly(is_many := self.count > _FEW_IN_PLACE):
            last = Tensor(Shape(DType.I32, [self.rows]))
            with self._each("clear", self.count, [is_many]) as (elements, update):
                row = self._row(elements, update)
                elements.bindings.writing(last).store(row, elements.kernel.constant(-1))
            self._claim(last, [is_many])

            def claimed(elements: Elements, update: Index, row: Index, column: Index) -> _Write:
                is_last = Number(elements.bindings.reading(last).load(row)).equals(
                    elements.kernel.numeric(update)
                )
                return is_last, self._read(elements, self.updates, update * self.width + column)

            self._write_updates(claimed, [is_many])

    def _search_later(self, elements: Elements, update: Index, row: Index, column: Index) -> _Write:
        """Whether an update is the last of its row, and the row's value after it."""
        kernel, own = elements.kernel, elements.kernel.numeric(update)

        def step(number: Number, carried: list[Number]) -> list[Number]:
            (last, *values), other = carried, kernel.index_of(number, self.count)
            hits = kernel.numeric(self._row(elements, other)).equals(kernel.numeric(row))
            if values:
                values = kernel.changed_if(
                    hits, values, lambda: [self._updated(elements, carried[1], other, column)]
                )
            return [last.where(hits, number), *values]

        stop = kernel.numeric(self.count)
        if self.combiner is None:
            (last,) = kernel.between(own + 1, stop, step, [own])
            return last.equals(own), self._read(
                elements, self.updates, update * self.width + column
            )
        old = Number(elements.bindings.results[0].read(row * self.width + column))
        last, value = kernel.between(own.like(0), stop, step, [own, old])
        return last.equals(own), value

    def _write_updates(
        self, find: Callable[[Elements, Index, Index, Index], _Write], only_if: Sequence[bool]
    ) -> None:
        """A thread for each vector of each update, of which a row's last writes it."""
        lanes = common_factor(self.width, native_lanes(self.job.device))
        with self._each("update", self.count * self.width // lanes, only_if) as (elements, item):
            update, vector = divmod(item, self.width // lanes)
            row, column = self._row(elements, update), vector * lanes + lane_index(lanes)
            writes, value = find(elements, update, row, column)
            with elements.kernel.when(writes):
                stored = scalar.narrow(value.value, self.dtype)
                elements.write([(0, row * self.width + column, stored)])

    def by_blocks(self, *, in_place: bool = False) -> None:
        """Narrow floats are combined in f32, in scratch, and rounded once."""
        work = (self.count if in_place else self.rows + self.count) * self.width
        worthwhile = work // maximum(_CPU_ELEMENTS_PER_TASK, _ELEMENTS_PER_INDEX * self.count)
        lanes, tasks = (
            native_lanes(self.job.device),
            minimum(self.job.device.compute_units, worthwhile),
        )
        unit = lanes // common_factor(lanes, self.width)  # A block is whole vectors.
        block = ceil_div(self.rows, maximum(1, tasks) * unit) * unit
        with (
            self.job.kernel() as elements,
            each_task(elements.kernel, ceil_div(self.rows, block)) as task,
        ):
            kernel, (result,) = elements.kernel, elements.bindings.results
            held = result
            if self.combiner and self.dtype.is_narrow_float:
                held = elements.bindings.writing(Tensor(self.data.shape.with_dtype(DType.F32)))

            def each_in_own(body: Callable[[Index], None]) -> None:
                span, size = block * self.width, self.data.shape.elements
                sweep(kernel, task, span, size, lanes, lambda _, at: body(at))

            def hold(at: Index, value: ir.Value) -> None:
                held.store(at, scalar.narrow(value, held.dtype))

            def apply(update: Index) -> None:
                row = self._row(elements, update)

                def combine(column: Index) -> None:
                    at = row * self.width + column
                    old = Number(held.read(at))
                    hold(at, self._updated(elements, old, update, column).value)

                each_vector(kernel, self.width, lanes, combine)

            if not in_place:
                each_in_own(lambda at: hold(at, self._read(elements, self.data, at).value))
            if surely(block >= self.rows):
                repeat(kernel, self.count, apply)
            else:
                self._each_update_of(elements, task * block, block, apply)
            if held is not result:
                each_in_own(lambda at: result.store(at, scalar.narrow(held.read(at), self.dtype)))

    def _each_update_of(
        self, elements: Elements, first: Index, rows: int, apply: Callable[[Index], None]
    ) -> None:
        """Applies the updates of some rows, listed in batches to avoid a branch on each."""
        kernel = elements.kernel
        listed = LocalBuffer(kernel, DType.I64, _CPU_BATCH)

        def collect(update: Number, counts: list[Number]) -> list[Number]:
            row = self._row(elements, kernel.index_of(update, self.count))
            listed.store(kernel.index_of(counts[0], _CPU_BATCH), update.value)
            is_own = kernel.numeric(row - first).unsigned < kernel.numeric(rows)
            return [counts[0] + is_own.to_integer(update.width)]

        def batch(number: Index) -> None:
            start = kernel.numeric(number * _CPU_BATCH)
            stop = (start + _CPU_BATCH).minimum(kernel.numeric(self.count))
            (count,) = kernel.between(start, stop, collect, [start.like(0)])
            with kernel.counting(kernel.constant(0), count.value, _CPU_BATCH) as entry:
                apply(kernel.index_of(Number(listed.load(entry)), self.count))

        repeat(kernel, -(-self.count // _CPU_BATCH), batch)

    def by_searching(self) -> None:
        def element(elements: Elements, row: Index, column: Index) -> Number:
            kernel = elements.kernel

            def step(number: Number, values: list[Number]) -> list[Number]:
                update = kernel.index_of(number, self.count)
                hits = kernel.numeric(self._row(elements, update)).equals(kernel.numeric(row))
                return kernel.changed_if(
                    hits, values, lambda: [self._updated(elements, values[0], update, column)]
                )

            old = self._read(elements, self.data, row * self.width + column)
            return kernel.between(kernel.numeric(0), kernel.numeric(self.count), step, [old])[0]

        self._write_rows(element)

    def by_last_update(self) -> None:
        """An atomic maximum finds the number of each row's last update, or leaves -1."""
        lanes = native_lanes(self.job.device)
        last = Tensor(Shape(DType.I32, [self.rows + -self.rows % lanes]))
        with self._each("clear", last.shape.elements // lanes) as (elements, item):
            places = item * lanes + lane_index(lanes)
            elements.bindings.writing(last).store(places, elements.kernel.constant(-1))
        self._claim(last)

        def element(elements: Elements, row: Index, column: Index) -> Number:
            kernel = elements.kernel
            number = Number(elements.bindings.reading(last).load(row))
            old = row * self.width + column
            new = kernel.index_of(number, self.count) * self.width + column
            # Each branch has one arm: MLIR merges two that are alike, which SPIR-V cannot take.
            values = [Number(vectors.spread(scalar.constant(0, self.dtype), column.lanes))]
            values = kernel.changed_if(
                number < 0, values, lambda: [self._read(elements, self.data, old)]
            )
            return kernel.changed_if(
                number >= 0, values, lambda: [self._read(elements, self.updates, new)]
            )[0]

        self._write_rows(element)

    def _claim(self, last: Tensor, only_if: Sequence[bool] = ()) -> None:
        with self._each("claim", self.count, only_if) as (elements, update):
            kernel, row = elements.kernel, self._row(elements, update)
            following = self._row(elements, (update + 1).confined(self.count))
            # Atomics on one address wait in turn, so of a run for one row only the last tries.
            ends_run = kernel.numeric(row).differs(kernel.numeric(following))
            with kernel.when(
                ends_run | kernel.numeric(update).equals(kernel.numeric(self.count - 1))
            ):
                elements.bindings.writing(last).raise_to(row, kernel.number(update))

    def by_sorting(self) -> None:
        """Sorts the updates by row, and finds where those of each row start."""
        targets, order = (Tensor(Shape(DType.I32, [maximum(self.count, 1)])) for _ in range(2))
        starts = Tensor(Shape(DType.I32, [self.rows + 1]))

        def keys(elements: Elements, _: Index, update: Index) -> Number:
            return elements.kernel.numeric(self._row(elements, update))

        def write(elements: Elements, _: Index, rank: Index, record: Record) -> None:
            elements.bindings.writing(targets).store(rank, key_of(record).value)
            elements.bindings.writing(order).store(rank, place_of(record).value)

        sort(self.job, 1, self.count, self.count, DType.I32, keys, write)
        with self._each("starts", self.rows + 1) as (elements, row):
            kernel = elements.kernel
            found = kernel.numeric(0)
            for bit in reversed(range(min(highest(self.count), MAX_SHORT_ELEMENTS).bit_length())):
                tried = (found + (1 << bit)).minimum(kernel.numeric(self.count))
                last = tried - 1 if surely(self.count > 0) else (tried - 1).maximum(0)
                target = elements.bindings.reading(targets).load(kernel.index_of(last, self.count))
                found = found.where(Number(target) < kernel.numeric(row), tried)
            elements.bindings.writing(starts).store(row, found.value)

        def element(elements: Elements, row: Index, column: Index) -> Number:
            kernel, reading = elements.kernel, elements.bindings.reading
            first, stop = (Number(reading(starts).load(row + step)) for step in (0, 1))

            def apply(rank: Number, values: list[Number]) -> list[Number]:
                number = Number(reading(order).load(kernel.index_of(rank, self.count)))
                return [
                    self._updated(elements, values[0], kernel.index_of(number, self.count), column)
                ]

            def apply_batch(batch: Number, values: list[Number]) -> list[Number]:
                for step in range(_UPDATES_IN_FLIGHT):
                    values = apply(first + batch * _UPDATES_IN_FLIGHT + step, values)
                return values

            batches = (stop - first) / _UPDATES_IN_FLIGHT
            values = [self._read(elements, self.data, row * self.width + column)]
            values = kernel.between(first.like(0), batches, apply_batch, values)
            return kernel.between(first + batches * _UPDATES_IN_FLIGHT, stop, apply, values)[0]

        self._write_rows(element)

    @contextmanager
    def _each(
        self, role: str, count: int, only_if: Sequence[bool] = ()
    ) -> Iterator[tuple[Elements, Index]]:
        with self.job.kernel(role, only_if) as elements, each_item(elements.kernel, count) as item:
            yield elements, item

    def _write_rows(self, element: Callable[[Elements, Index, Index], Number]) -> None:
        lanes = common_factor(self.width, native_lanes(self.job.device))
        with self._each("rows", self.rows * self.width // lanes) as (elements, item):
            row, vector = divmod(item, self.width // lanes)
            value = element(elements, row, vector * lanes + lane_index(lanes)).value
            elements.write(
                [(0, item * lanes + lane_index(lanes), scalar.narrow(value, self.dtype))]
            )

    def _row(self, elements: Elements, update: Index) -> Index:
        return elements.row_at(self.indices, (update,), self.rows)

    def _read(self, elements: Elements, value: Instruction, position: Index) -> Number:
        element = elements.value(value, unflatten(position, value.shape.lens))
        return Number(vectors.spread(element, position.lanes))

    def _updated(self, elements: Elements, old: Number, update: Index, column: Index) -> Number:
        new = self._read(elements, self.updates, update * self.width + column)
        if self.combiner is None:
            return new
        # Not `elements.apply`, whose cheaper maximum on a CPU picks the other of two zeros.
        operands, types = [old.value, new.value], [self.dtype] * 2
        return Number(scalar.emit(TableOp(self.combiner), operands, types, self.dtype))
