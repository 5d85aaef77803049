"""A product's grid of tiles: where each lies, what loads its operands, and where it is stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dotfuse.dialects.dims import ceil_div, is_open
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.epilogue import Destination, destination_of
from dotfuse.lowering.kernels.gpu.plans import Plan
from dotfuse.lowering.kernels.gpu.sliding import Slide
from dotfuse.lowering.kernels.gpu.staging import Loader, tile_start
from dotfuse.lowering.kernels.gpu.turning import turning_if_better
from dotfuse.lowering.kernels.gpu.units.base import Unit
from dotfuse.lowering.kernels.gpu.units.nvidia import column_of_line
from dotfuse.lowering.kernels.index import Coordinates, Index, unflatten
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.shared import Layout, Shared, Tile

_CACHED_BYTES = 8 << 20
_BAND = 16
_PREFETCHED_BYTES = 16 << 20


class Tiles:
    """A corner is a tile's batch, its first row and its first column."""

    def __init__(self, elements: Elements, product: Product, plan: Plan) -> None:
        self._slide = Slide(plan.line, plan.tiling) if plan.tiling.taps > 1 else None
        if self._slide:
            product = self._slide.product(product, elements.bindings)
        self._elements, self._product, self._plan = elements, product, plan
        elements.kernel.prefetched_bytes = _PREFETCHED_BYTES
        tiling, (batches, rows, columns, depth) = plan.tiling, product.lengths
        self._grid = batches, ceil_div(rows, tiling.m), ceil_div(columns, tiling.n)
        self.count = math.prod(self._grid)
        self.steps = ceil_div(depth, tiling.k * tiling.splits)
        self._a = product.a.repacked(elements.bindings, plan.a.along_depth)
        self._b = product.b.repacked(elements.bindings, plan.b.along_depth)

    def corner(self, tile: Index) -> Coordinates:
        kernel, tiling = self._elements.kernel, self._plan.tiling
        batch, down, across = self._place(tile)
        is_direct, lanes = self._plan.is_direct, self._plan.lanes
        may_shift = is_direct and self._product.cut is None
        return (
            batch,
            tile_start(kernel, down, tiling.m, self._a.rows, always=lanes > 0 or is_direct),
            tile_start(kernel, across, tiling.n, self._product.b.rows, always=may_shift),
        )

    def loaders(
        self, shared: Shared, thread: Index, corner: Coordinates, split: Index
    ) -> list[Loader]:
        """Those of A and B, for one of the parts into which the depth is split."""
        plan, (batch, first_row, first_column) = self._plan, corner

        def loader(operand: Operand, layout: Layout, first: Index) -> Loader:
            def start(step: Index) -> tuple[Index, Index]:
                return first, (split * self.steps + step) * layout.depth

            plain = Loader(self._elements, shared, thread, operand, layout, batch, start)
            return turning_if_better(plain)

        b = loader(self._product.in_tile_order(self._b, plan.tiling.n), plan.b, first_column)
        if plan.lanes:
            b = replace(b, row_of=partial(column_of_line, lanes=plan.lanes))
        return [loader(self._a, plan.a, first_row), b]

    def multiply(self, unit: Unit, operands: Sequence[Tile], sums: Values) -> Values:
        """One step."""
        a, b = operands
        return self._slide.multiply(unit, a, b, sums) if self._slide else unit.multiply(a, b, sums)

    def destination(self, corner: Coordinates) -> Destination:
        batch, row, column = corner
        width = self._plan.tiling.n
        return destination_of(self._elements, self._product, (batch, row, column), width)

    def _place(self, tile: Index) -> Coordinates:
        """In the grid of batches, rows and columns.

        Neighbours share rows of A. Where B is too large to stay in the cache meanwhile, a band of
        several rows advances across it together.
        """
        kernel, problem = self._elements.kernel, self._plan.problem
        batches, down, across = self._grid
        if problem.n * problem.k * problem.b.size <= _CACHED_BYTES:
            return unflatten(tile, self._grid)
        if not is_open(down):
            height = max(n for n in range(1, _BAND + 1) if down % n == 0)
            batch, band, column, row = unflatten(tile, (batches, down // height, across, height))
            return batch, band * height + row, column
        batch, tile = unflatten(tile, (batches, down * across))
        band, within = divmod(tile, _BAND * across)
        top, place = kernel.numeric(band * _BAND), kernel.numeric(within)
        rows = (kernel.numeric(down) - top).minimum(_BAND)  # The last band may be lower.
        left = place / rows
        row = kernel.index_of(top + place - left * rows, down)
        return batch, row, kernel.index_of(left, across)
