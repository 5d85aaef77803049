"""The tiled kernel for dots and convolutions on a GPU: loaders, a main loop and the epilogue."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dotfuse.dialects.dims import ceil_div, is_open
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel, Values
from dotfuse.lowering.kernels.gpu.epilogue import destination_of, drain
from dotfuse.lowering.kernels.gpu.plans import Plan, Problem
from dotfuse.lowering.kernels.gpu.sliding import Slide
from dotfuse.lowering.kernels.gpu.staging import Loader, stream_tiles, tile_start
from dotfuse.lowering.kernels.gpu.turning import turning_if_better
from dotfuse.lowering.kernels.index import Coordinates, Index, unflatten
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.shared import Layout, Shared, Tile

_CACHED_BYTES = 8 << 20
_BAND = 16


def emit_product(elements: Elements, product: Product, plan: Plan) -> None:
    kernel, tiling = elements.kernel, plan.tiling
    if slide := Slide(plan.line, tiling) if tiling.taps > 1 else None:
        product = slide.product(product, elements.bindings)
    batches, rows, columns, depth = product.lengths
    grid = batches, ceil_div(rows, tiling.m), ceil_div(columns, tiling.n)
    workgroup, thread = kernel.launch(math.prod(grid), plan.threads, wait=False)
    batch, down, across = _tile_of(kernel, workgroup, grid, plan.problem)
    first_row = tile_start(kernel, down, tiling.m, rows)
    first_column = tile_start(kernel, across, tiling.n, columns)
    shared = Shared(kernel, plan.words)
    unit = plan.unit(shared, thread, tiling, plan.fragment)

    def loader(operand: Operand, layout: Layout, first: Index) -> Loader:
        def corner(step: Index) -> tuple[Index, Index]:
            return first, step * layout.depth

        return turning_if_better(Loader(elements, shared, thread, operand, layout, batch, corner))

    def multiply(step: Index, tiles: Sequence[Tile], sums: Values) -> Values:
        a, b = tiles
        return slide.multiply(unit, a, b, sums) if slide else unit.multiply(a, b, sums)

    a = product.a.repacked(elements.bindings, plan.a.along_depth)
    b = product.in_tile_order(product.b.repacked(elements.bindings, plan.b.along_depth), tiling.n)
    loaders = [loader(a, plan.a, first_row), loader(b, plan.b, first_column)]
    zeros = unit.zeros()

    def walk_depth() -> Values:
        steps, background = ceil_div(depth, tiling.k), unit.background(tiling)
        sums = stream_tiles(loaders, steps, tiling.stages, multiply, zeros, background=background)
        return unit.settle(sums)

    sums = elements.unless_zero(depth, walk_depth, zeros)
    kernel.await_inputs()
    destination = destination_of(elements, product, (batch, first_row, first_column), tiling.n)
    drain(unit, sums, plan.scratch, thread, destination)


def _tile_of(
    kernel: Kernel, workgroup: Index, grid: tuple[int, int, int], problem: Problem
) -> Coordinates:
    """A workgroup's place in the grid of batches, rows and columns.

    Neighbours share rows of A. Where B is too large to stay in the cache meanwhile, a band of
    several rows advances across it together.
    """
    batches, down, across = grid
    if problem.n * problem.k * problem.b.size <= _CACHED_BYTES:
        return unflatten(workgroup, grid)
    if not is_open(down):
        height = max(n for n in range(1, _BAND + 1) if down % n == 0)
        batch, band, column, row = unflatten(workgroup, (batches, down // height, across, height))
        return batch, band * height + row, column
    batch, tile = unflatten(workgroup, (batches, down * across))
    band, within = divmod(tile, _BAND * across)
    top, place = kernel.numeric(band * _BAND), kernel.numeric(within)
    rows = (kernel.numeric(down) - top).minimum(_BAND)  # The last band may be lower.
    left = place / rows
    return batch, kernel.index_of(top + place - left * rows, down), kernel.index_of(left, across)
