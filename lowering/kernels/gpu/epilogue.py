"""Turning a workgroup's sums into results.

In general the sums pass through workgroup memory. That frees the epilogue from each unit's register
layout: it is one loop, in which neighbouring threads store neighbouring vectors. NVIDIA's tensor
cores can instead be made to leave whole vectors in each thread's registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import TypeAlias

from iree.compiler import ir
from iree.compiler.dialects import vector

from dotfuse.dialects.dims import divides, highest
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cuts import Cut
from dotfuse.lowering.kernels.elements import Elements, Store
from dotfuse.lowering.kernels.emitter import Unschedulable, Values
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.gpu.units.nvidia import KnownLanes
from dotfuse.lowering.kernels.index import Coordinates, Guard, Index, guards, lane_index
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.shared import Layout, Tile, sums_layout
from dotfuse.lowering.kernels.views import innermost_axis
from dotfuse.lowering.types import register_type

_IN_FLIGHT, _RUNS_IN_FLIGHT = 4, 8
"""Vectors whose loads a thread issues before it stores any, in a loop and in straight code."""

Pending: TypeAlias = tuple[tuple[Guard, ...], list[Store]]
"""Stores, and the guards under which they may be made."""


@dataclass(frozen=True)
class Destination:
    """The part of the root that a workgroup computes."""

    elements: Elements
    root: Instruction
    rows: int
    columns: int
    first_row: Index
    first_column: Index
    place: Callable[[Index, Index], Coordinates]
    spare_axes: tuple[int, ...] = field(default=(), kw_only=True)
    """As those of a `Product`."""

    @property
    def sides(self) -> int:
        """How many columns are finished together. Such a set is a slot of the tile."""
        return 1

    @property
    def lies_by_column(self) -> bool:
        """Whether neighbouring rows lie together in every result, as channels first have them."""
        results = self.elements.module.results
        return all(innermost_axis(x, self.root) == self.root.shape.rank - 2 for x in results)

    def columns_of(self, slot: Index) -> list[Index]:
        return [slot]

    def each_section(self, finish: Callable[[Destination], object]) -> None:
        """Emits what finishes the tile, once for each part that has results of its own."""
        finish(self)

    def stores(self, row: Index, slot: Index, *values: ir.Value) -> Pending:
        """The epilogue of a place in the tile, given the root's value in each of its columns."""
        row, column = self.first_row + row, self.first_column + slot
        at = self.place(row.confined(self.rows), column.confined(self.columns))
        conditions = guards(row, self.rows) + guards(column, self.columns)
        for axis in self.spare_axes:
            length = self.root.shape.lens[axis]
            conditions += guards(at[axis], length)
            at = (*at[:axis], at[axis].confined(length), *at[axis + 1 :])
        return conditions, self.elements.finish(self.root, at, values[0])

    def run_stores(self, row: Index, slot: Index, *values: ir.Value) -> Pending:
        """`stores`, for vectors that start at a slot."""
        lanes = vectors.lanes_in(values[0])
        if not self.elements.kernel.pairs_halves:
            return self.stores(row, slot + lane_index(lanes), *values)
        stores: list[Store] = []
        for half in (range(lanes // 2), range(lanes // 2, lanes)):
            parts = [vectors.pack([vectors.lane_of(x, lane) for lane in half]) for x in values]
            conditions, own = self.stores(row, slot + half.start + lane_index(len(half)), *parts)
            stores += own
        return conditions, sorted(stores, key=lambda store: store[0])

    def write(self, pending: list[Pending]) -> None:
        for conditions, stores in pending:
            with self.elements.kernel.when(conditions):
                self.elements.write(stores)


@dataclass(frozen=True)
class CutDestination(Destination):
    """Its tile holds `width` columns in the order of `Cut.column_at`."""

    cut: Cut
    width: int
    section: range = range(0)

    @property
    def sides(self) -> int:
        return self.cut.sides

    def columns_of(self, slot: Index) -> list[Index]:
        run = self.cut.run_in(self.width)
        number, within = divmod(slot, run)
        return [(number * self.sides + side) * run + within for side in range(self.sides)]

    def each_section(self, finish: Callable[[Destination], object]) -> None:
        for section in self.cut.sections:
            last = self.first_column + self.width - 1
            overlaps = guards(last - section.start, len(section) + self.width - 1)
            with self.elements.kernel.when(overlaps):
                finish(replace(self, section=section))

    def stores(self, row: Index, slot: Index, *values: ir.Value) -> Pending:
        elements, cut, section = self.elements, self.cut, self.section
        row, count = self.first_row + row, len(section) // self.sides
        slot = self.first_column // self.sides + slot - section.start // self.sides
        period, within = divmod(slot.confined(count), cut.distance)
        columns = cut.partners(
            section, self._opaque(period, count // cut.distance), self._opaque(within, cut.distance)
        )
        inside = self._opaque(row.confined(self.rows), self.rows)
        seeds: list[Coordinates] = [(inside, column) for column in columns]
        if (places := cut.trace(seeds)) is None:
            raise Unschedulable("the epilogue reads columns that are not partners")
        for at, value in zip(seeds, values, strict=True):
            elements.supply(self.root, at, value)
        for view in (step for step in cut.steps if step.op.has(Trait.VIEW)):
            for at, source in places[view].items():
                elements.supply(view, at, elements.value(view.inputs[0], source))
        if any(result not in places for result in elements.module.results):
            raise Unschedulable("a result is not computed from the dot")
        stores = [
            elements.store_of(number, at)
            for number, result in enumerate(elements.module.results)
            for at in places[result]
        ]
        return guards(row, self.rows) + guards(slot, count), stores

    def _opaque(self, index: Index, extent: int) -> Index:
        """As a plain variable, so that indices simplify just as when the cut was found."""
        kernel, lanes = self.elements.kernel, index.lanes
        number = kernel.index_of(kernel.numeric(index.at_lane(0) // lanes), extent // lanes)
        return number * lanes + lane_index(lanes)


def destination_of(
    elements: Elements, product: Product, corner: tuple[Index, Index, Index], width: int
) -> Destination:
    """Where to store the tile that starts at a batch, a row and a column."""
    batch, *start = corner
    lens, place = (product.a.rows, product.b.rows), partial(product.place, batch)
    if product.cut is None:
        spare = product.spare_axes
        return Destination(
            elements, product.root, *lens, start[0], start[1], place, spare_axes=spare
        )
    return CutDestination(
        elements, product.root, *lens, start[0], start[1], place, product.cut, width
    )


def scratch_layout(tiling: Tiling, fragment: Fragment, words: int) -> Layout:
    """Room for as many rows of fragments at a time as fit in `words`, and for one at least."""
    down = tiling.group_m // fragment.m
    layouts = [
        sums_layout(count * fragment.m * tiling.groups_m * tiling.groups_k, tiling.n, fragment.sums)
        for count in range(1, down + 1)
        if down % count == 0
    ]
    return next((layout for layout in reversed(layouts) if layout.words <= words), layouts[0])


def drain(unit: Unit, sums: Values, scratch: Layout, thread: Index, to: Destination) -> None:
    """Overwrites the start of workgroup memory."""
    tiling, fragment = unit.tiling, unit.fragment
    tile = Tile(scratch, Index())
    count = scratch.rows // (tiling.groups_m * tiling.groups_k * fragment.m)
    for first in range(0, unit.down, count):
        if first * fragment.m < highest(to.rows):
            unit.kernel.barrier()
            unit.spill(sums, tile, range(first, first + count))
            unit.kernel.barrier()
            to.each_section(partial(_write_scratch, unit, tile, thread, first * fragment.m))


def store_registers(unit: KnownLanes, sums: Values, lanes: int, to: Destination) -> None:
    """Finishes each sum where it is. B's tile must have been in the order of `column_of_line`."""
    width = min(unit.tiling.group_n, highest(to.columns)) // to.sides

    def finish(to: Destination) -> None:
        pending: list[Pending] = []
        for left in map(Index, range(0, width, 4 * lanes)):
            sides = [unit.runs(sums, lanes, column.offset) for column in to.columns_of(left)]
            for number, runs in enumerate(zip(*sides, strict=True)):
                row, slot = unit.place_of_run(lanes, left, Index(number))
                values = [as_root(to, run, unit.fragment.sums) for run in runs]
                pending.append(to.run_stores(row, slot, *values))
            if len(pending) >= _RUNS_IN_FLIGHT:
                to.write(pending)
                pending = []
        to.write(pending)

    to.each_section(finish)


def as_root(to: Destination, sums: ir.Value, dtype: DType) -> ir.Value:
    wraps = dtype.is_integer  # A plain dot of narrow integers does.
    return to.elements.convert(sums, dtype, to.root.shape.dtype) if wraps else sums


def _write_scratch(unit: Unit, tile: Tile, thread: Index, skipped: int, to: Destination) -> None:
    kernel, tiling, dtype = unit.kernel, unit.tiling, tile.layout.dtype
    lines = tile.layout.rows // tiling.groups_k
    band_lines = lines // tiling.groups_m
    needed = min(lines, highest(to.rows)) if band_lines == tiling.group_m else lines
    lanes = 4 if divides(4, to.columns) else 1
    per_line = min(tiling.n, highest(to.columns)) // (lanes * to.sides)
    total, by_column = needed * per_line, to.lies_by_column
    rounds = -(-total // kernel.threads)
    together = math.gcd(rounds, kernel.unroll(_IN_FLIGHT))

    def read(line: Index, column: Index) -> ir.Value:
        quad = vectors.reinterpret(unit.shared.load(tile.word(line, column)), register_type(dtype))
        if lanes == 4:
            return quad
        dynamic = [ir.ShapedType.get_dynamic_size()]
        return vector.extract(quad, [kernel.subscript(column % 4)], dynamic)

    def sum_at(line: Index, column: Index) -> ir.Value:
        slices = [read(line + k * lines, column) for k in range(tiling.groups_k)]
        return as_root(to, reduce(partial(to.elements.apply, "add", dtype), slices), dtype)

    def some_rounds(step: Index, _: Values) -> Values:
        pending = []
        for offset in range(together):
            slot = (step * together + offset) * kernel.threads + thread
            line, number = divmod(slot.confined(total), per_line)
            if by_column:
                number, line = divmod(slot.confined(total), needed)
            values = [sum_at(line, column) for column in to.columns_of(number * lanes)]
            band, row = divmod(line, band_lines)
            column = number * lanes + lane_index(lanes)
            conditions, stores = to.stores(band * tiling.group_m + row + skipped, column, *values)
            pending.append((conditions + guards(slot, total), stores))
        to.write(pending)
        return []

    kernel.loop(rounds // together, some_rounds)
