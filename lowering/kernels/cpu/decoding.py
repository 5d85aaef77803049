"""Attention for one or two queries, as in a decoder's step, where lanes of queries would idle.

Scores are inner products along the depth, the softmax has keys in its lanes, and the result is a
weighted sum of rows of the values. A task takes a few rows at once, which share each load.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import ceil_div, clamped, highest, indicator, is_open, maximum, surely
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu.registers import Multiplier
from dotfuse.lowering.kernels.cpu.scratch import Scratch, each_vector, prefetch
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.cpu.thin import inner_product
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.index import Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.partials import Partials
from dotfuse.lowering.kernels.problem import Operand
from dotfuse.lowering.kernels.scores import Scoring, softmax_shift
from dotfuse.lowering.kernels.views import Chain
from dotfuse.lowering.number import Number

F32 = DType.F32
MOST_QUERIES = 2
_WIDEST = 1024
_MOST_ROWS = 4
_BLOCK = 64
"""The keys between two steps of the online softmax, and the fewest in a split."""
_MOST_SPLITS = 16
_AHEAD, _LINE_BYTES = 32, 64


def suits(heads: Heads) -> int:
    """1 at the sizes that it suits, and 0 at the others."""
    widths = heads.q.depth, heads.width
    return indicator(heads.queries <= MOST_QUERIES) * math.prod(
        indicator(width <= _WIDEST) for width in widths
    )


def splits_for(device: Device, heads: Heads) -> int:
    """Into how many parts to split the keys, so that each core gets a few tasks."""
    if device.compute_units == 1 or surely(heads.keys <= heads.queries):
        return 1
    most = min(_MOST_SPLITS, ceil_div(highest(heads.keys), _BLOCK))
    return clamped(4 * device.compute_units // maximum(heads.batch, 1), 1, max(most, 1))


class Decoding:
    def __init__(self, elements: Elements, heads: Heads, partials: Partials | None) -> None:
        self.elements, self.kernel, self.heads = elements, elements.kernel, heads
        self.scoring, self.partials = Scoring(elements, heads), partials
        self.multiplier = Multiplier.of(self.kernel.device, F32, F32)
        self.lanes = self.multiplier.lanes
        self.height = ceil_div(heads.group, ceil_div(heads.group, _MOST_ROWS))

        def scratch(length: int) -> Scratch:
            return Scratch(self.kernel, F32, (self.height, min(highest(length), _WIDEST)))

        self.queries, self.sums = scratch(heads.q.depth), scratch(heads.width)
        self.scores = scratch(_BLOCK)
        self.batch = self.split = Index()
        self.rows: list[Index] = []

    def emit(self) -> None:
        heads, kernel, zero = self.heads, self.kernel, scalar.constant(0, F32)
        splits = self.partials.splits if self.partials else 1
        grid = splits, heads.batch, ceil_div(heads.rows, self.height)
        with each_task(kernel, math.prod(grid)) as task:
            self.split, self.batch, block = unflatten(task, grid)
            self.rows = [(block * self.height + i).confined(heads.rows) for i in range(self.height)]
            for i, row in enumerate(self.rows):
                self._along(heads.q.depth, partial(self._stage_query, Index(i), row))
                self._along(heads.width, partial(self.sums.store, zero, Index(i)))
            state = [scalar.constant(-math.inf, F32), zero] * self.height
            state = self.elements.unless_zero(heads.keys, partial(self._walk, state), state)
            for i, row in enumerate(self.rows):
                with kernel.when(guards(block * self.height + i, heads.rows)):
                    self._finish(Index(i), row, state[2 * i], state[2 * i + 1])

    def _along(self, length: int, body: Callable[[Index], object]) -> None:
        each_vector(self.kernel, length, self.lanes, body)

    def _read(self, operand: Operand, row: Index, columns: Index) -> ir.Value:
        value = self.elements.value(operand.value, operand.place(self.batch, row, columns))
        return vectors.spread(value, columns.lanes)

    def _stage_query(self, local: Index, row: Index, k: Index) -> None:
        scaled = Number(self._read(self.heads.q, row, k)) * self.scoring.query_factor
        self.queries.store(scaled.value, local, k)

    def _walk(self, state: Values) -> Values:
        kernel = self.kernel
        first, stop, *_ = self.scoring.span(self.batch, self.rows)
        if self.partials:
            first, stop = self.partials.share(kernel, first, stop, self.split, self.lanes)

        def one_block(number: Index, state: Values) -> Values:
            start = first + kernel.numeric(number * _BLOCK)
            count = (stop - start).minimum(_BLOCK)

            def each_key(body: Callable[[Index, Index, Values], Values], carried: Values) -> Values:
                def step(local: Index, values: Values) -> Values:
                    key = kernel.index_of(start + kernel.numeric(local), self.heads.keys)
                    return body(local, key, values)

                return kernel.until(count, _BLOCK, step, carried)

            lowest = scalar.constant(-math.inf, F32)
            for i in range(self.height):
                self.scores.store(lowest, Index(i), lane_index(_BLOCK))
            peaks = each_key(self._score, state[::2])
            factors, changed = [], []
            for i, peak in enumerate(peaks):
                factor, total = self._weigh(Index(i), peak, state[2 * i], state[2 * i + 1])
                factors.append(factor)
                changed += [peak, total]

            def mix(columns: Index) -> None:
                def add(local: Index, key: Index, sums: Values) -> Values:
                    value = self._read(self.heads.v, key, columns)
                    weights = (self.scores.load(Index(i), local) for i in range(self.height))
                    pairs = zip(weights, sums, strict=True)
                    return [self.multiplier.accumulate(w, value, total) for w, total in pairs]

                before = [
                    arith.mulf(self.sums.load(Index(i), columns), vectors.spread(x, columns.lanes))
                    for i, x in enumerate(factors)
                ]
                for i, sums in enumerate(each_key(add, before)):
                    self.sums.store(sums, Index(i), columns)

            together = max(self.multiplier.registers // 2 // _MOST_ROWS, 1)
            each_vector(kernel, self.heads.width, together * self.lanes, mix)
            return changed

        blocks = (stop - first + (_BLOCK - 1)) / _BLOCK
        return kernel.until(blocks, self.heads.keys + 1, one_block, state)

    def _score(self, local: Index, key: Index, peaks: Values) -> Values:
        heads, raised = self.heads, []
        self._prefetch(heads.v, key)
        self._prefetch(heads.k, (key + _AHEAD).confined(heads.keys))
        for i, (row, peak) in enumerate(zip(self.rows, peaks, strict=True)):

            def factors(k: Index, i: int = i) -> tuple[ir.Value, ir.Value]:
                return self.queries.load(Index(i), k), self._read(heads.k, key, k)

            product = inner_product(self.elements, self.multiplier, heads.q.depth, factors)
            score = self.scoring.scores(product, self.batch, row, key)
            self.scores.store(score, Index(i), local)
            raised.append(Number(peak).at_least(Number(score)).value)
        return raised

    def _prefetch(self, operand: Operand, key: Index) -> None:
        """Prefetches a key's row, since rows may lie too far apart for the CPU to foresee."""
        chain = Chain.ending_at(operand.value)
        if chain is None or is_open(operand.depth):
            return
        for column in range(0, min(operand.depth, _WIDEST), _LINE_BYTES // operand.dtype.size):
            offset, _ = chain.locate(operand.place(self.batch, key, Index(column)))
            prefetch(self.elements.bindings.input(chain.parameter), offset)

    def _weigh(
        self, local: Index, peak: ir.Value, before: ir.Value, total: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """Turns a row's scores into weights. Gives the factor for earlier ones, and the total."""
        scoring, shift, keys = self.scoring, softmax_shift(Number(peak)), lane_index(_BLOCK)
        scores = Number(self.scores.load(local, keys))
        weights = scoring.decay(scores - Number(vectors.spread(shift.value, _BLOCK))).value
        self.scores.store(scoring.for_mixing(weights), local, keys)
        factor = scoring.decay(Number(before) - shift).value
        total = arith.addf(arith.mulf(total, factor), vectors.fold(weights, arith.addf))
        return scoring.for_mixing(factor), total

    def _finish(self, local: Index, row: Index, peak: ir.Value, total: ir.Value) -> None:
        line = self.batch, row, self.split

        def write(columns: Index) -> None:
            sums = self.sums.load(local, columns)
            if self.partials:
                self.partials.store_sums(self.elements, (*line, columns), sums)
            else:
                self.scoring.conclude(self.batch, row, columns, total, sums)

        self._along(self.heads.width, write)
        if self.partials:
            self.partials.store_row(self.elements, line, peak, total)
