"""The kernel for a few rows times weights that must be computed, such as dequantized 4-bit ones.

Each weight is used once or a few times, so it goes from device memory to a register and no
further. Threads share out the depth, and add their sums at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, math, memref

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, divides, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel, Values
from dotfuse.lowering.kernels.gpu.epilogue import Destination
from dotfuse.lowering.kernels.index import Coordinates, Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.maps import workgroup_threads
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.shared import allocate_shared
from dotfuse.lowering.kernels.views import Chain

MAX_ROWS = 4
_MAX_THREADS = 512
"""More would leave each too few registers for the loads of a whole run."""
_QUADS = 2
"""Vectors of four columns in a thread: the eight weights of one 32-bit load."""
_RUN = 32
"""Consecutive depths in a thread: the usual block of weights that share a scale."""
_FAN_IN = 8
"""Sums that a thread adds in the first of two rounds."""


@dataclass(frozen=True)
class Thin:
    """A variant of the kernel."""

    rows: int
    """How many a workgroup takes."""


def suits(product: Product) -> bool:
    """Whether it would be thin, given few rows."""
    b = product.b
    floats = b.dtype.is_float and b.dtype is not DType.F64
    return floats and divides(4, b.rows) and Chain.ending_at(b.value) is None


def is_thin(product: Product) -> bool:
    return typical(product.a.rows) <= MAX_ROWS and suits(product)


def costs(rows: int) -> dict[Thin, float]:
    """Decoding a weight takes about as long as using it in two rows."""
    return {Thin(n): ceil_div(rows, n) * (2 + n) for n in range(1, MAX_ROWS + 1)}


def _threads(device: Device, product: Product, rows: int) -> tuple[int, int]:
    """How many lie across the columns, and how many along the depth: enough to fill the device."""
    columns, depth = typical(product.b.rows), typical(product.a.depth)
    strips = 8 if columns >= 60 * device.compute_units and not device.can(Ability.EMULATED) else 4
    threads = workgroup_threads(device)
    room = device.workgroup_memory // (_QUADS * WORD)
    most = 0 if device.can(Ability.EMULATED) else min(device.max_workgroup_threads, room) // rows
    while 2 * threads <= min(most, _MAX_THREADS) and threads // strips * _RUN < depth:
        threads *= 2
    return strips, threads // strips


def emit_thin(elements: Elements, product: Product, rows: int) -> None:
    kernel, a, b = elements.kernel, product.a, product.b
    strips, slices = _threads(kernel.device, product, rows)
    width, outputs = strips * _QUADS * 4, rows * _QUADS * strips
    grid = (a.batch, ceil_div(a.rows, rows), ceil_div(b.rows, width))
    workgroup, thread = kernel.launch(grid[0] * grid[1] * grid[2], strips * slices)
    batch, band, block = unflatten(workgroup, grid)
    part, strip = divmod(thread, strips)
    zero = scalar.constant(0, DType.F32, 4)
    columns = block * width + strip * _QUADS * 4 + lane_index(4)
    own = [band * rows + row for row in range(rows)]
    sums = _partial_sums(elements, product, batch, own, columns, part, slices, zero)
    total_of = _exchange(kernel, sums, thread, strips, slices, zero)
    destination = Destination(
        elements,
        product.root,
        a.rows,
        b.rows,
        band * rows,
        block * width,
        lambda m, n: product.place(batch, m, n),
    )
    with kernel.when(guards(thread, outputs)):
        mine = thread.confined(outputs)
        total = total_of(mine)
        row, quad, strip = unflatten(mine, (rows, _QUADS, strips))
        destination.write(
            [destination.stores(row, (strip * _QUADS + quad) * 4 + lane_index(4), total)]
        )


def _partial_sums(
    elements: Elements,
    product: Product,
    batch: Index,
    rows: Sequence[Index],
    columns: Index,
    part: Index,
    slices: int,
    zero: ir.Value,
) -> Values:
    """By row and quad, the sums over one run of the depth in each `slices`, from `part` on."""
    kernel, a, b = elements.kernel, product.a, product.b
    runs = ceil_div(a.depth, _RUN)

    def element(operand: Operand, row: Index, k: Index) -> ir.Value:
        at = operand.place(batch, row.confined(operand.rows), k.confined(a.depth))
        value = elements.value_or(operand.value, at, 0, *guards(k, a.depth))
        return vectors.spread(value, 4)

    def one_depth(k: Index, sums: Values) -> Values:
        return [
            math.fma(element(a, rows[i // _QUADS], k), element(b, columns + i % _QUADS * 4, k), x)
            for i, x in enumerate(sums)
        ]

    def one_round(number: Index, sums: Values) -> Values:
        run = number * slices + part
        first = run.confined(runs) * _RUN

        def add_run() -> Values:
            return kernel.nest(
                [_RUN],
                lambda at, totals: one_depth(first + at[0], totals),
                sums,
                kernel.unroll(_RUN),
            )

        return kernel.choose(guards(run, runs), [x.type for x in sums], add_run, sums.copy)

    zeros, rounds = [zero] * (len(rows) * _QUADS), ceil_div(runs, slices)
    return elements.unless_zero(a.depth, lambda: kernel.loop(rounds, one_round, zeros), zeros)


def _exchange(
    kernel: Kernel, sums: Values, thread: Index, strips: int, slices: int, zero: ir.Value
) -> Callable[[Index], ir.Value]:
    """Shares the threads' sums. The function given adds up those of one row, quad and strip."""
    part, strip = divmod(thread, strips)
    outputs = len(sums) * strips
    shared = allocate_shared(kernel, zero.type, slices * outputs)
    for i, total in enumerate(sums):
        memref.store(total, shared, [kernel.subscript(part * outputs + i * strips + strip)])
    kernel.barrier()

    def sum_of(parts: int, first: Index, stride: int) -> ir.Value:
        def add(at: Coordinates, total: Values) -> Values:
            place = kernel.subscript(first + at[0] * stride)
            return [arith.addf(total[0], memref.load(shared, [place]))]

        return kernel.nest([parts], add, [zero], kernel.unroll(parts))[0]

    remaining = slices
    if slices % _FAN_IN == 0:
        remaining //= _FAN_IN
        with kernel.when(guards(thread, outputs * remaining)):
            mine = thread.confined(outputs * remaining)
            total = sum_of(_FAN_IN, mine, outputs * remaining)
            memref.store(total, shared, [kernel.subscript(mine)])
        kernel.barrier()
    return lambda output: sum_of(remaining, output, outputs)
