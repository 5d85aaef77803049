"""Turning a workgroup's sums into results.

The sums pass through workgroup memory. That frees the epilogue from each unit's register layout:
it is one loop, in which neighbouring threads store neighbouring vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from iree.compiler import ir
from iree.compiler.dialects import vector

from dotfuse.dialects.dims import divides, highest
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.elements import Elements, Store
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.index import Coordinates, Guard, Index, guards, lane_index
from dotfuse.lowering.kernels.shared import Layout, Tile, sums_layout
from dotfuse.lowering.types import register_type

_IN_FLIGHT = 4
"""Vectors whose loads a thread issues before it stores any."""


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

    def stores(
        self, row: Index, column: Index, value: ir.Value
    ) -> tuple[tuple[Guard, ...], list[Store]]:
        """The epilogue of a place in the tile, and the guards under which it may be written."""
        row, column = self.first_row + row, self.first_column + column
        at = self.place(row.confined(self.rows), column.confined(self.columns))
        conditions = guards(row, self.rows) + guards(column, self.columns)
        return conditions, self.elements.finish(self.root, at, value)

    def write(self, pending: list[tuple[tuple[Guard, ...], list[Store]]]) -> None:
        for conditions, stores in pending:
            with self.elements.kernel.when(conditions):
                self.elements.write(stores)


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
            _write_scratch(unit, tile, thread, first * fragment.m, to)


def _write_scratch(unit: Unit, tile: Tile, thread: Index, skipped: int, to: Destination) -> None:
    kernel, tiling, dtype = unit.kernel, unit.tiling, tile.layout.dtype
    lines = tile.layout.rows // tiling.groups_k
    band_lines = lines // tiling.groups_m
    needed = min(lines, highest(to.rows)) if band_lines == tiling.group_m else lines
    lanes = 4 if divides(4, to.columns) else 1
    per_line = min(tiling.n, highest(to.columns)) // lanes
    total = needed * per_line
    rounds = -(-total // kernel.threads)
    together = math.gcd(rounds, kernel.unroll(_IN_FLIGHT))

    def read(line: Index, column: Index) -> ir.Value:
        quad = vectors.reinterpret(unit.shared.load(tile.word(line, column)), register_type(dtype))
        if lanes == 4:
            return quad
        dynamic = [ir.ShapedType.get_dynamic_size()]
        return vector.extract(quad, [kernel.subscript(column % 4)], dynamic)

    def some_rounds(step: Index, _: Values) -> Values:
        pending = []
        for offset in range(together):
            slot = (step * together + offset) * kernel.threads + thread
            line, number = divmod(slot.confined(total), per_line)
            slices = [read(line + k * lines, number * lanes) for k in range(tiling.groups_k)]
            value = reduce(partial(to.elements.apply, "add", dtype), slices)
            if dtype.is_integer:  # A plain dot of narrow integers wraps.
                value = to.elements.convert(value, dtype, to.root.shape.dtype)
            band, row = divmod(line, band_lines)
            column = number * lanes + lane_index(lanes)
            conditions, stores = to.stores(band * tiling.group_m + row + skipped, column, value)
            pending.append((conditions + guards(slot, total), stores))
        to.write(pending)
        return []

    kernel.loop(rounds // together, some_rounds)
