"""Adding up the sums of the threads that shared a depth."""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.emitter import Kernel, Values
from dotfuse.lowering.kernels.gpu.thin.plans import Shares, adding_together
from dotfuse.lowering.kernels.index import Index, guards
from dotfuse.lowering.kernels.rows import shuffled
from dotfuse.lowering.kernels.shared import LocalBuffer


def exchange(
    kernel: Kernel, sums: Values, thread: Index, shares: Shares
) -> Callable[[Index, Index], ir.Value]:
    """Shares each thread's scalars, by row and column. Gives the total at any place in the tile."""
    count, strips = len(sums), shares.strips
    together, first = adding_together(kernel.device, strips), Index()
    for bit in (1 << n for n in range(strips.bit_length() - 1, together.bit_length() - 1)):
        if len(sums) % 2:
            sums = [arith.addf(x, shuffled(kernel, x, bit)) for x in sums]
        else:
            sums = _halved(kernel, sums, thread, bit)
            first += thread // bit % 2 * len(sums)
    parts = shares.threads // together
    memory = LocalBuffer(kernel, DType.F32, parts * strips * count)
    for number, total in enumerate(sums):  # Threads that hold the same sum store the same bits.
        memory.store(
            (thread // together * strips + thread % strips) * count + first + number, total
        )
    kernel.barrier()

    def total_at(row: Index, column: Index) -> ir.Value:
        strip, within = divmod(column, shares.columns)
        place = strip * count + row * shares.columns + within

        def add(at: tuple[Index, ...], total: Values) -> Values:
            return [arith.addf(total[0], memory.load(place + (at[0] + 1) * (strips * count)))]

        return kernel.nest([parts - 1], add, [memory.load(place)], kernel.unroll(32))[0]

    return total_at


def _halved(kernel: Kernel, sums: Values, thread: Index, bit: int) -> Values:
    """Of two threads that differ in this bit, each adds up one half of their sums."""
    is_lower, half = kernel.holds(guards(thread // bit % 2, 1)), len(sums) // 2
    return [
        arith.addf(
            arith.select(is_lower, low, high),
            shuffled(kernel, arith.select(is_lower, high, low), bit),
        )
        for low, high in zip(sums[:half], sums[half:], strict=True)
    ]
