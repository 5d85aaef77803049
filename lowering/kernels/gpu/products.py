"""The tiled kernel for dots and convolutions on a GPU: loaders, a main loop and the epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.epilogue import Destination, drain
from dotfuse.lowering.kernels.gpu.plans import Plan
from dotfuse.lowering.kernels.gpu.staging import Loader, stream_tiles
from dotfuse.lowering.kernels.index import Index, unflatten
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.shared import Layout, Shared, Tile

_CACHED_BYTES = 8 << 20


def emit_product(elements: Elements, product: Product, plan: Plan) -> None:
    kernel, tiling, problem = elements.kernel, plan.tiling, plan.problem
    workgroup, thread = kernel.launch(plan.workgroups, plan.threads, wait=False)
    batch, first_row, first_column = _corner(workgroup, plan)
    shared = Shared(kernel, plan.words)
    unit = plan.unit(shared, thread, tiling, plan.fragment)

    def loader(operand: Operand, layout: Layout, first: Index) -> Loader:
        packed = operand.repacked(elements.bindings, layout.along_depth)
        return Loader(
            elements, shared, thread, packed, layout, batch, lambda step: (first, step * tiling.k)
        )

    def multiply(step: Index, tiles: Sequence[Tile], sums: Values) -> Values:
        return unit.multiply(tiles[0], tiles[1], sums)

    loaders = [loader(product.a, plan.a, first_row), loader(product.b, plan.b, first_column)]
    sums = stream_tiles(
        loaders,
        plan.steps,
        tiling.stages,
        multiply,
        unit.zeros(),
        background=unit.background(tiling),
    )
    destination = Destination(
        elements,
        product.root,
        problem.m,
        problem.n,
        first_row,
        first_column,
        lambda row, column: product.place(batch, row, column),
    )
    drain(unit, unit.settle(sums), plan.scratch, thread, destination)


def _corner(workgroup: Index, plan: Plan) -> tuple[Index, Index, Index]:
    """A workgroup's batch, first row and first column.

    Neighbours share rows of A. Where B is too large to stay in the cache meanwhile, several rows of
    tiles advance across it together.
    """
    problem, (down, across) = plan.problem, plan.grid
    large = problem.n * problem.k * problem.b.size > _CACHED_BYTES
    together = max(n for n in range(1, 17) if down % n == 0) if large else 1
    batch, band, column, row = unflatten(
        workgroup, (problem.batch, down // together, across, together)
    )
    return batch, (band * together + row) * plan.tiling.m, column * plan.tiling.n
