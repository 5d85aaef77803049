"""The tiled product whose operands go from device memory straight into registers.

Vulkan gives a workgroup little memory, and no way to copy into it in the background. So here the
subgroups that share rows or columns find them in the multiprocessor's cache instead. The loop has
no barrier, and one subgroup multiplies while the others wait for their loads.
"""

from __future__ import annotations

from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.epilogue import drain, store_registers
from dotfuse.lowering.kernels.gpu.plans import Plan
from dotfuse.lowering.kernels.gpu.tiles import Tiles
from dotfuse.lowering.kernels.gpu.units.direct import Direct
from dotfuse.lowering.kernels.index import Coordinates, Index, flatten
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.shared import Shared

ROLLED_LOOPS = "dotfuse.rolled_loops"
"""Marks a function whose loops a driver must not unroll, as it would until its registers spill."""


def emit_direct(elements: Elements, product: Product, plan: Plan) -> None:
    kernel, tiling, tiles = elements.kernel, plan.tiling, Tiles(elements, product, plan)
    kernel.mark(ROLLED_LOOPS)
    tile, thread = kernel.launch(tiles.count, plan.threads)
    corner, shared = tiles.corner(tile), Shared(kernel, max(plan.words, 1))
    unit = Direct(shared, thread, tiling, plan.fragment)
    (a, b), zeros = tiles.loaders(shared, thread, corner, Index()), unit.zeros()
    loops = _loops(product, tiles.steps, tiling.k)

    def multiply(at: Coordinates, sums: Values) -> Values:
        step, (rows, columns) = flatten(at, loops), unit.lines()
        words = [
            ([a.word_at(x, k, step) for x in rows], [b.word_at(x, k, step) for x in columns])
            for k in unit.depths()
        ]
        for left, right in words:
            sums = unit.multiply_words(left, right, sums)
        return sums

    sums = elements.unless_zero(product.a.depth, lambda: kernel.nest(loops, multiply, zeros), zeros)
    kernel.pairs_halves = plan.lanes == 8
    if plan.lanes:
        store_registers(unit, unit.scalars(sums), plan.lanes, tiles.destination(corner))
    else:
        drain(unit, sums, plan.scratch, thread, tiles.destination(corner))


def _loops(product: Product, steps: int, depth: int) -> list[int]:
    """A convolution's taps get a loop of their own if they can, which then tests for padding."""
    if isinstance(product.root.op, Convolution):
        channels = product.root.inputs[1].shape.lens[-1]
        if not is_open(channels) and channels > 0 and channels % depth == 0:
            return [product.a.depth // channels, channels // depth]
    return [steps]
