"""Attention on a CPU: a task walks the keys for a block of queries.

Both products are computed transposed, with a query in each lane. So the online softmax never looks
across lanes, and keys and values are read an element at a time, in the layout that they have.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.dims import ceil_div, clamped, highest, is_open, maximum, possibly
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels.cpu import decoding
from dotfuse.lowering.kernels.cpu.functions import decay
from dotfuse.lowering.kernels.cpu.registers import Multiplier, Strips, multiply, transposed
from dotfuse.lowering.kernels.cpu.scratch import (
    STACK_BYTES,
    Scratch,
    each_in_block,
    each_vector,
    prefetch_run,
    repeat,
    unless_zero,
)
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Condition, Unschedulable, Values
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.index import Index, guards, lane_index
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.partials import Partials
from dotfuse.lowering.kernels.problem import Operand
from dotfuse.lowering.kernels.scores import Scoring, Span, softmax_shift
from dotfuse.lowering.kernels.views import Chain
from dotfuse.lowering.number import Number

F32 = DType.F32
_MOST_KEYS = 72
_MOST_QUERIES = 128
_WIDEST_OPEN = 32
"""Queries in a panel, if their number is open. A few queries leave the rest of it idle."""


def schedule_attention(job: Job, root: Instruction) -> None:
    if root.shape.dtype is DType.F64:
        raise Unschedulable("the attention kernels compute in f32")
    heads = Heads(root)
    is_thin, splits = decoding.suits(heads), decoding.splits_for(job.device, heads)

    def add(role: str, runs: bool, emit: Callable[[Elements], None]) -> None:
        if possibly(runs):
            with job.kernel(role if is_open(is_thin) else "", [runs]) as elements:
                emit(elements)
            job.launches[-1] = replace(job.launches[-1], is_class=True)

    if possibly(is_thin > 0) and possibly(splits > 1):
        partials = Partials(heads, splits, decoding.MOST_QUERIES * heads.group)
        partials.schedule(job, is_thin, lambda x: decoding.Decoding(x, heads, partials).emit())
    else:
        add("thin", is_thin > 0, lambda x: decoding.Decoding(x, heads, None).emit())
    add("tiled", is_thin < 1, lambda x: _Attention(x, heads).emit())


class _Attention:
    def __init__(self, elements: Elements, heads: Heads) -> None:
        self.elements, self.kernel, self.heads = elements, elements.kernel, heads
        self.q, self.k, self.v = heads.q, heads.k, heads.v
        q, k, v, kernel = self.q, self.k, self.v, self.kernel
        self.scoring = Scoring(elements, heads)
        self.multiplier = Multiplier.of(kernel.device, F32, F32)
        line = max(highest(q.depth) + highest(v.depth), 1) * F32.size
        queries = min(highest(q.rows), _WIDEST_OPEN) if is_open(q.rows) else q.rows
        self.width = width = self.multiplier.width(q.depth, min(queries, STACK_BYTES // 3 // line))
        longest = max(1, min(_MOST_KEYS, STACK_BYTES // 3 // line))
        self.blocks = ceil_div(k.rows, longest)
        self.block = clamped(ceil_div(k.rows, self.blocks), 1, longest)
        room = STACK_BYTES - highest(self.block) * (line + width * F32.size)
        most = min(room // (width * (line + 2 * F32.size)), _MOST_QUERIES // width)
        if most < 1:
            raise Unschedulable("the heads are too wide, or may be")
        self.all_panels = ceil_div(q.rows, width)
        wanted = ceil_div(4 * kernel.device.compute_units, q.batch)
        tasks = maximum(ceil_div(self.all_panels, most), wanted)
        self.panels = clamped(ceil_div(self.all_panels, tasks), 1, most)
        self.batch = self.query_block = Index()
        self.queries = Scratch(kernel, F32, (self.panels, q.depth, width))
        self.sums = Scratch(kernel, F32, (self.panels, v.depth, width))
        self.peak, self.total = (Scratch(kernel, F32, (self.panels, width)) for _ in range(2))
        self.keys, self.values = (Scratch(kernel, F32, (self.block, x.depth)) for x in (k, v))
        self.scores = Scratch(kernel, F32, (self.block, width))
        self.factors = Scratch(kernel, F32, (width,))
        self.lane = lane_index(width)
        if heads.op.spans:
            self.spans = Scratch(kernel, DType.I64, (self.panels, len(Span._fields)))

    def emit(self) -> None:
        def each_panel(body: Callable[[Index, Index], object]) -> None:
            each_in_block(self.kernel, self.query_block, self.panels, self.all_panels, body)

        def one_block(block: Index) -> None:
            with self.kernel.when(self._reaches(span, block)):
                self._stage(self.k, self.keys, block)
                self._stage(self.v, self.values, block)
                each_panel(partial(one_panel, block))

        def one_panel(block: Index, panel: Index, number: Index) -> None:
            with self.kernel.when(self._reaches(self._span_of(panel), block)):
                self._attend(block, panel, number)

        query_blocks = ceil_div(self.all_panels, self.panels)
        with each_task(self.kernel, self.q.batch * query_blocks) as task:
            self.batch, self.query_block = divmod(task, query_blocks)
            if self.heads.op.spans:  # Under a causal mask the last queries take longest.
                backwards = self.kernel.numeric(Index(query_blocks - 1) - self.query_block)
                self.query_block = self.kernel.index_of(backwards, query_blocks)
            span = self._find_spans()
            each_panel(self._begin)
            walk = partial(repeat, self.kernel, self.blocks, one_block)
            unless_zero(self.elements, self.k.rows, walk)
            each_panel(self._finish)

    def _find_spans(self) -> Span | None:
        """Stores that of each panel, and gives that of the whole task."""
        if not self.heads.op.spans:
            return None

        def joined(count: int, span_of: Callable[[Index], Span]) -> Span:
            def step(number: Index, edges: Values) -> Values:
                return [x.value for x in span_of(number).joined(Span(*map(Number, edges)))]

            keys, zero = map(self.kernel.constant, (self.k.rows, 0))
            return Span(*map(Number, self.kernel.loop(count, step, [keys, zero, zero, keys])))

        def of_panel(panel: Index) -> Span:
            first = (self.query_block * self.panels + panel) * self.width
            span = joined(self.width, lambda row: self.scoring.span(self.batch, [first + row]))
            for i, edge in enumerate(span):
                self.spans.store(edge.value, panel, Index(i))
            return span

        return joined(self.panels, of_panel)

    def _span_of(self, panel: Index) -> Span | None:
        if not self.heads.op.spans:
            return None
        return Span(*(Number(self.spans.load(panel, Index(i))) for i in range(len(Span._fields))))

    def _reaches(self, span: Span | None, block: Index) -> Condition:
        if span is None:
            return ()
        start, end = (self.kernel.numeric((block + i) * self.block) for i in (0, 1))
        return (start < span.stop) & (end > span.first)

    def _read(self, operand: Operand, row: Index, k: Index) -> ir.Value:
        """Rows past the last repeat it."""
        at = operand.place(self.batch, row.confined(operand.rows), k)
        return self.elements.value(operand.value, at)

    def _along(self, length: int, body: Callable[[Index], object]) -> None:
        each_vector(self.kernel, length, self.multiplier.lanes, body)

    def _begin(self, panel: Index, number: Index) -> None:
        lanes, zero = self.multiplier.lanes, scalar.constant(0, F32)

        def transpose(part: Index, k: Index) -> None:
            first = number * self.width + part * lanes
            rows = [self._read(self.q, first + i, k) for i in range(lanes)]
            for i, column in enumerate(transposed(rows, k.lanes)):
                scaled = (Number(column) * self.scoring.query_factor).value
                self.queries.store(scaled, panel, k.at_lane(i), part * lanes + lane_index(lanes))

        repeat(
            self.kernel,
            self.width // lanes,
            lambda part: self._along(self.q.depth, partial(transpose, part)),
        )
        repeat(self.kernel, self.v.depth, lambda i: self.sums.store(zero, panel, i, self.lane))
        self.peak.store(scalar.constant(-math.inf, F32), panel, self.lane)
        self.total.store(zero, panel, self.lane)

    def _stage(self, operand: Operand, staged: Scratch, block: Index) -> None:
        def copy(key: Index, k: Index) -> None:
            position = block * self.block + key
            value = self._read(operand, position, k)
            staged.store(
                self.elements.masked(value, guards(position, operand.rows), 0, F32), key, k
            )

        repeat(self.kernel, self.block, lambda key: self._along(operand.depth, partial(copy, key)))

    def _product(
        self,
        rows: int,
        depth: int,
        start: Callable[[Index, Index], ir.Value],
        a: Callable[[Index, Index], ir.Value],
        b: Callable[[Index, Index], ir.Value],
        store: Callable[[ir.Value, Index, Index], None],
    ) -> None:
        """`store(start(row, queries) + the sum of a(row, k) * b(k, queries), row, queries)`"""
        strips, lanes = Strips(rows, self.multiplier.tallest(self.width)), self.multiplier.lanes
        parts = [lane_index(lanes) + first for first in range(0, self.width, lanes)]

        def tile(first: Index, height: int) -> None:
            sums = multiply(
                self.kernel,
                self.multiplier,
                [[start(first + row, part) for part in parts] for row in range(height)],
                [depth],
                lambda row, k: a(first + row, k),
                lambda part, k: b(k, parts[part]),
            )
            for row, values in enumerate(sums):
                for value, part in zip(values, parts, strict=True):
                    store(value, first + row, part)

        repeat(
            self.kernel,
            strips.count,
            lambda i: strips.by_height(self.kernel, i, partial(tile, strips.first_row(i))),
        )

    def _attend(self, block: Index, panel: Index, number: Index) -> None:
        self._product(
            self.block,
            self.q.depth,
            lambda key, queries: self.multiplier.zeros(queries.lanes),
            self.keys.load,
            partial(self.queries.load, panel),
            self.scores.store,
        )
        self.factors.store(self._weigh(block, panel, number), self.lane)

        def rescaled(column: Index, queries: Index) -> ir.Value:
            return arith.mulf(self.sums.load(panel, column, queries), self.factors.load(queries))

        self._product(
            self.v.depth,
            self.block,
            rescaled,
            lambda column, key: self.values.load(key, column),
            self.scores.load,
            lambda value, *at: self.sums.store(value, panel, *at),
        )

    def _weigh(self, block: Index, panel: Index, number: Index) -> ir.Value:
        """Turns the block's products into weights. Gives the factor for what came before."""
        lane, before = self.lane, Number(self.peak.load(panel, self.lane))
        queries = (number * self.width + lane).confined(self.q.rows)

        def masked(key: Index, products: ir.Value) -> ir.Value:
            position, count = block * self.block + key, self.k.rows
            value = self.scoring.scores(products, self.batch, queries, position.confined(count))
            return self.elements.masked(value, guards(position, count), -math.inf, F32)

        def score_all(score: Callable[[Index, ir.Value], ir.Value]) -> Values:
            def step(key: Index, peak: Values) -> Values:
                value = score(key, self.scores.load(key, lane))
                self.scores.store(value, key, lane)
                return [Number(peak[0]).at_least(Number(value)).value]

            return self.kernel.loop(self.block, step, [before.value])

        if (span := self._span_of(panel)) is None:
            (raised,) = score_all(masked)
        else:
            start, count = self.kernel.numeric(block * self.block), self.kernel.numeric(self.block)
            (raised,) = self.kernel.choose(
                span.is_plain(start, count),
                [before.value.type],
                lambda: score_all(lambda _, products: self.scoring.plain_scores(products)),
                lambda: score_all(masked),
            )
        peak = Number(raised)
        shift = softmax_shift(peak)

        def weigh(key: Index, total: Values) -> Values:
            weight = decay(Number(self.scores.load(key, lane)) - shift).value
            self.scores.store(self.scoring.for_mixing(weight), key, lane)
            self._prefetch(block, key)
            return [arith.addf(total[0], weight)]

        factor = decay(before - shift).value
        carried = arith.mulf(self.total.load(panel, lane), factor)
        self.total.store(self.kernel.loop(self.block, weigh, [carried])[0], panel, lane)
        self.peak.store(peak.value, panel, lane)
        return self.scoring.for_mixing(factor)

    def _prefetch(self, block: Index, key: Index) -> None:
        """A key and a value of the next block, which after the last is the next head's first.

        A head's rows lie far apart, so the processor would not foresee them.
        """
        wraps, following = divmod(block + 1, self.blocks)
        batch = (self.batch + wraps).confined(self.q.batch)
        for operand in (self.k, self.v):
            if chain := Chain.ending_at(operand.value):
                row = (following * self.block + key).confined(operand.rows)
                offset, _ = chain.locate(operand.place(batch, row, Index()))
                prefetch_run(self.elements.bindings.input(chain.parameter), offset, operand.depth)

    def _finish(self, panel: Index, number: Index) -> None:
        elements, lanes = self.elements, self.multiplier.lanes
        square = Scratch(self.kernel, F32, (lanes, lanes))

        def write(part: Index, group: Index) -> None:
            queries = part * lanes + lane_index(lanes)
            inverse = self.scoring.normalizer(self.total.load(panel, queries))

            def some_columns(columns: Index) -> None:
                sums = [
                    arith.mulf(self.sums.load(panel, columns.at_lane(i), queries), inverse)
                    for i in range(columns.lanes)
                ]
                for i, row in enumerate(transposed(sums, lanes)):
                    square.store(row, Index(i), lane_index(columns.lanes))

                def one_row(i: Index, query: Index) -> None:
                    value = square.load(i, lane_index(columns.lanes))
                    at = self.heads.place(self.batch, query, columns)
                    elements.write(elements.finish(self.heads.root, at, value))

                each_in_block(self.kernel, group, lanes, self.q.rows, one_row)

            self._along(self.v.depth, some_columns)

        each_in_block(self.kernel, number, self.width // lanes, -(-self.q.rows // lanes), write)
