"""The tiled kernel for dots and convolutions on a GPU: loaders, a main loop and the epilogue."""

from __future__ import annotations

from collections.abc import Sequence

from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.clusters import Cluster
from dotfuse.lowering.kernels.gpu.direct import emit_direct
from dotfuse.lowering.kernels.gpu.epilogue import drain, store_registers
from dotfuse.lowering.kernels.gpu.persistent import emit_persistent
from dotfuse.lowering.kernels.gpu.plans import Plan
from dotfuse.lowering.kernels.gpu.split.base import Split
from dotfuse.lowering.kernels.gpu.staging import stream_tiles
from dotfuse.lowering.kernels.gpu.tiles import Tiles
from dotfuse.lowering.kernels.gpu.units.nvidia import TensorCores
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.shared import Shared, Tile


def emit_product(elements: Elements, product: Product, plan: Plan) -> None:
    if plan.is_persistent:
        emit_persistent(elements, product, plan)
        return
    if plan.is_direct:
        emit_direct(elements, product, plan)
        return
    kernel, tiling, tiles = elements.kernel, plan.tiling, Tiles(elements, product, plan)
    workgroup, thread = kernel.launch(tiles.count * tiling.splits, plan.threads, wait=False)
    tile, split = divmod(workgroup, tiling.splits)
    corner, shared = tiles.corner(tile), Shared(kernel, plan.words)
    unit = plan.unit(shared, thread, tiling, plan.fragment)
    loaders, zeros = tiles.loaders(shared, thread, corner, split), unit.zeros()
    cluster = None
    if tiling.splits > 1:
        assert isinstance(unit, TensorCores)
        (cluster := Cluster(unit, split, thread, plan.operand_words)).open()

    def multiply(step: Index, operands: Sequence[Tile], sums: Values) -> Values:
        return tiles.multiply(unit, operands, sums)

    def walk_depth() -> Values:
        steps, background = tiles.steps, unit.background(tiling)
        if isinstance(unit, Split):
            return unit.walk(loaders, steps)
        sums = stream_tiles(loaders, steps, tiling.stages, multiply, zeros, background=background)
        return unit.settle(sums)

    sums = elements.unless_zero(product.a.depth, walk_depth, zeros)
    kernel.await_inputs()
    destination = tiles.destination(corner)
    if cluster:
        cluster.finish(sums, destination)
    elif plan.lanes:
        assert isinstance(unit, TensorCores)
        store_registers(unit, sums, plan.lanes, destination)
    else:
        drain(unit, sums, plan.scratch, thread, destination)
