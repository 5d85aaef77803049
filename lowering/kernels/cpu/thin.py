"""Products with one or two rows or columns, whose operands both run along the depth.

A register tile would be mostly padding, or wait for a transpose. Here the lanes hold partial sums.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial

from iree.compiler import ir

from dotfuse.dialects.dims import ceil_div, indicator, is_open, maximum, possibly
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Dot
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu.registers import Multiplier
from dotfuse.lowering.kernels.cpu.scratch import assume_within, each_in_block, unless_zero
from dotfuse.lowering.kernels.cpu.staging import read_factor, runs_along_depth
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.index import Index, lane_index, unflatten
from dotfuse.lowering.kernels.problem import Product

_THIN = 2
_SHALLOWEST = 32
_TASK = 1 << 15


def suits(root: Instruction, constants: Collection[Instruction]) -> int:
    """1 at the sizes that it suits. Constants are packed instead, unless they are the thin side."""
    if not isinstance(root.op, Dot) or root.shape.dtype.bits < 8:
        return 0
    product = Product.of(root)
    a, b = product.a, product.b
    few_columns = indicator(b.rows <= _THIN) * runs_along_depth(a, 8)
    few_rows = indicator(a.rows <= _THIN) * (
        not b.is_constant(constants) and runs_along_depth(b, 8)
    )
    return indicator(a.depth >= _SHALLOWEST) * maximum(few_columns, few_rows)


def inner_product(
    elements: Elements,
    multiplier: Multiplier,
    depth: int,
    factors: Callable[[Index], Sequence[ir.Value]],
) -> ir.Value:
    """The sum over k of the product of the two `factors(k)`, by four vectors at a time."""
    add = partial(elements.apply, "add", multiplier.total)
    lanes = 4 * multiplier.lanes if is_open(depth) else min(4 * multiplier.lanes, depth)
    steps, rest = divmod(depth, lanes)

    def added(k: Index, total: ir.Value) -> ir.Value:
        a, b = (vectors.spread(factor, k.lanes) for factor in factors(k))
        return multiplier.accumulate(a, b, total)

    def summed(first: int, count: int, lanes: int) -> ir.Value:
        """The sum over `count` vectors, starting with the one numbered `first`."""

        def step(number: Index, totals: Values) -> Values:
            number = assume_within(elements.kernel, number + first, depth // lanes)
            return [added(number * lanes + lane_index(lanes), totals[0])]

        return vectors.fold(elements.kernel.loop(count, step, [multiplier.zeros(lanes)])[0], add)

    total = summed(0, steps, lanes)
    if is_open(rest):
        short = multiplier.lanes
        total = add(total, summed(4 * steps, depth // short - 4 * steps, short))
        return add(total, summed(depth // short * short, depth % short, 1))
    if not rest:
        return total
    last = added(lane_index(rest) + steps * lanes, multiplier.zeros(rest))
    return add(total, vectors.fold(last, add))


def emit_thin(elements: Elements, root: Instruction) -> None:
    product = Product.of(root)
    kernel, a, b = elements.kernel, product.a, product.b
    multiplier = Multiplier.of(kernel.device, a.dtype, root.shape.dtype).lanewise
    count, share = a.batch * a.rows * b.rows, maximum(2, _TASK // a.depth)
    is_tall = possibly(b.rows <= _THIN) and possibly(a.rows > b.rows)
    sides = (a.rows, b.rows) if is_tall else (b.rows, a.rows)

    def one_result(_: Index, number: Index) -> None:
        # The thin side changes fastest, so that the long one is read once.
        batch, long, thin = unflatten(number, (a.batch, *sides))
        row, column = (long, thin) if is_tall else (thin, long)

        def factors(k: Index) -> Values:
            sides = ((a, row), (b, column))
            return [read_factor(elements, x, multiplier.factor, batch, i, k) for x, i in sides]

        total = inner_product(elements, multiplier, a.depth, factors)
        elements.write(elements.finish(root, product.place(batch, row, column), total))

    with each_task(kernel, ceil_div(count, share)) as task:
        # It is launched only for a depth that `suits` takes.
        walk = partial(each_in_block, kernel, task, share, count, one_result)
        unless_zero(elements, a.depth, walk)
