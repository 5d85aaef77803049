"""The thin kernel's course: its first weights, the rows' norm, rounds along the depth, the end."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.dims import ceil_div, is_open, surely
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.epilogue import Destination, destination_of
from dotfuse.lowering.kernels.gpu.thin import plans
from dotfuse.lowering.kernels.gpu.thin.early import constants_first
from dotfuse.lowering.kernels.gpu.thin.operands import StagedRows, read_row, read_weights
from dotfuse.lowering.kernels.gpu.thin.plans import QUAD, reductions_before
from dotfuse.lowering.kernels.gpu.thin.sums import exchange
from dotfuse.lowering.kernels.index import Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.rows import supply_row


def emit_thin(elements: Elements, product: Product, rows: int) -> None:
    _Thin(elements, product, rows).emit()


class _Thin:
    """A thread's sums are vectors of four columns, listed by row and then by column."""

    def __init__(self, elements: Elements, product: Product, rows: int) -> None:
        self.elements, self.kernel, self.product = elements, elements.kernel, product
        self.shares = shares = plans.shares_of(self.kernel.device, product, rows)
        a, b = product.a, product.b
        grid = a.batch, ceil_div(a.rows, rows), ceil_div(b.rows, shares.width)
        workgroup, self.thread = self.kernel.launch(math.prod(grid), shares.threads, wait=False)
        self.batch, band, block = unflatten(workgroup, grid)
        self.corner = self.batch, band * rows, block * shares.width
        self.rows = [(band * rows + row).confined(a.rows) for row in range(rows)]
        self.slice, strip = divmod(self.thread, shares.strips)
        packed = b.repacked(elements.bindings, shares.along_depth)
        self.b = product.in_tile_order(packed, shares.width)
        strip = (block * shares.strips + strip).confined(ceil_div(b.rows, shares.columns))
        self.first_column = strip * shares.columns
        self.runs = ceil_div(a.depth, shares.run)
        self.staged: StagedRows | None = None

    def emit(self) -> None:
        kernel, shares, depth = self.kernel, self.shares, self.product.a.depth
        sums = [scalar.constant(0, DType.F32, QUAD)] * (len(self.rows) * shares.columns // QUAD)
        rounds = ceil_div(self.runs, shares.slices)
        ahead = 0 if is_open(depth) else 1
        with constants_first(self.elements.bindings):
            kernel.await_inputs()
            self._prepare_rows()
            sums = self._round(Index(), sums) if ahead else sums

        def later_rounds() -> Values:
            return kernel.loop(rounds - ahead, lambda i, sums: self._round(i + ahead, sums), sums)

        sums = self.elements.unless_zero(depth, later_rounds, sums)
        scalars = [vectors.lane_of(quad, lane) for quad in sums for lane in range(QUAD)]
        total_at = exchange(kernel, scalars, self.thread, shares)
        destination = destination_of(self.elements, self.product, self.corner, shares.width)
        destination.each_section(partial(self._finish, total_at))

    def _prepare_rows(self) -> None:
        """Rows that are normalized here are staged, if several threads will read each part."""
        elements, a = self.elements, self.product.a
        if not (reductions := reductions_before(self.product)):
            return
        for row in self.rows:
            supply_row(elements, reductions, row, self.thread)
        needed = len(self.rows) * StagedRows.quads_for(a.depth) * WORD
        room = int(plans.STAGED_SHARE * self.kernel.device.workgroup_memory)
        if self.shares.strips > 1 and surely(needed <= room):
            self.staged = StagedRows(elements, a, self.batch, self.rows, self.thread)

    def _round(self, number: Index, sums: Values) -> Values:
        """A thread past the end of the depth repeats the last run, and drops what that gives."""
        run = number * self.shares.slices + self.slice
        added = self._multiply(run.confined(self.runs) * self.shares.run, sums)
        if conditions := guards(run, self.runs):
            is_inside = vectors.spread(self.kernel.holds(conditions), QUAD)
            return [arith.select(is_inside, *pair) for pair in zip(added, sums, strict=True)]
        return added

    def _multiply(self, first: Index, sums: Values) -> Values:
        """Adds one run to the sums. A scale multiplies the sum of the weights that share it."""
        quads, zero = self.shares.columns // QUAD, scalar.constant(0, DType.F32, QUAD)
        parts: list[dict[ir.Value | None, ir.Value]] = [{None: total} for total in sums]
        for k in (first + depth for depth in range(0, self.shares.run, QUAD)):
            rows = [self._factors(number, k) for number in range(len(self.rows))]
            blocks = [self._weights(self.first_column + quad * QUAD, k) for quad in range(quads)]
            for depth in range(QUAD):
                for part, (row, block) in zip(parts, itertools.product(rows, blocks), strict=True):
                    factor = vectors.spread(vectors.lane_of(row, depth), QUAD)
                    weights, scale = block[depth]
                    part[scale] = math_ops.fma(factor, weights, part.get(scale, zero))
        sums = [part.pop(None) for part in parts]
        for number, part in enumerate(parts):
            for scale, total in part.items():
                sums[number] = math_ops.fma(total, scale, sums[number])
        return sums

    def _factors(self, number: int, k: Index) -> ir.Value:
        if self.staged:
            read = partial(self.staged.read, number, k)
        else:
            read = partial(
                read_row, self.elements, self.product.a, self.batch, self.rows[number], k
            )
        return self.kernel.once((self, number, k), read)

    def _weights(self, column: Index, k: Index) -> list[tuple[ir.Value, ir.Value | None]]:
        """For each of four depths, four columns and any scale that they lack."""
        b, lanes = self.b, lane_index(QUAD)

        def read(columns: Index, depths: Index) -> tuple[ir.Value, ir.Value | None]:
            at = b.place(self.batch, columns.confined(b.rows), depths.confined(b.depth))
            weights, scale = read_weights(self.elements, b.value, at)
            return self.elements.masked(weights, guards(depths, b.depth), 0, DType.F32), scale

        if not self.shares.along_depth:
            return [read(column + lanes, k + depth) for depth in range(QUAD)]
        columns = [read(column + offset, k + lanes)[0] for offset in range(QUAD)]
        return [
            (vectors.pack([vectors.lane_of(quad, depth) for quad in columns]), None)
            for depth in range(QUAD)
        ]

    def _finish(self, total_at: Callable[[Index, Index], ir.Value], to: Destination) -> None:
        slots, threads = self.shares.width // to.sides, self.shares.threads
        count = len(self.rows) * slots

        def finish(step: Index, _: Values) -> Values:
            number = step * threads + self.thread
            with self.kernel.when(guards(number, count)):
                row, slot = divmod(number.confined(count), slots)
                totals = (total_at(row, column) for column in to.columns_of(slot))
                to.write([to.stores(row, slot, *totals)])
            return []

        self.kernel.loop(ceil_div(count, threads), finish)
