"""What the tiled variants of attention share: the grid, the loaders and the online softmax."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.device import Ability
from dotfuse.dialects.dims import ceil_div, divides, is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx, quick, vectors
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.attention.plans import Plan
from dotfuse.lowering.kernels.gpu.epilogue import Destination, Pending
from dotfuse.lowering.kernels.gpu.staging import Loader, Step, stream_tiles, tile_start
from dotfuse.lowering.kernels.gpu.turning import turning_if_better
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.index import Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.partials import Partials
from dotfuse.lowering.kernels.rows import shuffle_fold
from dotfuse.lowering.kernels.scores import SPAN_JOINS, Scoring, Span, softmax_shift
from dotfuse.lowering.kernels.shared import Shared, Tile
from dotfuse.lowering.number import Number

LOG2_E = math.log2(math.e)
_BAND = 16
"""So many heads advance together, whose keys then stay in the cache."""


class OnlineSoftmax:
    apart = 1
    """The distance between the threads that share a row."""
    rows: Sequence[Index]
    """Those of the tile of which this thread holds scores."""

    def __init__(
        self, elements: Elements, heads: Heads, plan: Plan, partials: Partials | None
    ) -> None:
        self.elements, self.kernel = elements, elements.kernel
        self.heads, self.plan, self.partials = heads, plan, partials
        self.scoring = Scoring(elements, heads)
        grid = (
            partials.splits if partials else 1,
            heads.batch * self._count(heads.rows, plan.rows),
            plan.strips,
        )
        workgroup, self.thread = self.kernel.launch(math.prod(grid), plan.threads, wait=False)
        self.split, tile, strip = unflatten(workgroup, grid)
        self.batch, self.first_row, self._first_stored = self._tile(tile)
        self.first_column = strip * plan.mixing.n
        self.shared = Shared(self.kernel, plan.words)
        self.queries = Tile(plan.queries, Index())
        self.blocks = self._count(heads.keys, plan.scoring.n)
        self._spans: dict[Index, Span] = {}
        self.first_block: Number | None = None
        area = elements, heads.root, heads.rows, heads.width, self.first_row, self.first_column
        self.destination = (
            _ToPartials(*area, lambda row, column: (self.batch, row, self.split, column), partials)
            if partials
            else Destination(*area, lambda row, column: heads.place(self.batch, row, column))
        )

    def _count(self, length: int, size: int) -> int:
        """The blocks along a length. A size class that needs only one has no loop to enter."""
        return 1 if self.kernel.is_sure(length <= size) else ceil_div(length, size)

    def _tile(self, tile: Index) -> tuple[Index, Index, Index]:
        """Its batch, its first row, and the first of those that no other tile stores.

        Under a causal mask the last rows take longest, so go first.
        """
        heads, rows = self.heads, self.plan.rows
        blocks = self._count(heads.rows, rows)
        if not heads.op.spans:
            batch, number = unflatten(tile, (heads.batch, blocks))
            return batch, tile_start(self.kernel, number, rows, heads.rows), number * rows
        band = max(n for n in range(1, _BAND + 1) if divides(n, heads.batch))
        outer, number, inner = unflatten(tile, (heads.batch // band, blocks, band))
        backwards = self.kernel.numeric(blocks - 1) - self.kernel.numeric(number)
        first = self.kernel.index_of(backwards, blocks) * rows
        return outer * band + inner, first, first

    def walk_keys(self, consume: Step, state: Values) -> Values:
        kernel, heads, plan = self.kernel, self.heads, self.plan

        def stream(state: Values, taken: Number | None) -> Values:
            loaders = self.loaders()
            if kernel.starts_early and self.partials and not heads.op.spans:
                for loader in loaders:
                    loader.prefetch(Index())
            kernel.await_inputs()
            self.load_queries()
            is_ragged = is_open(self.blocks) or not divides(plan.scoring.n, heads.keys)
            return stream_tiles(
                list(map(turning_if_better, loaders)),
                self.blocks,
                plan.scoring.stages,
                consume,
                state,
                first_word=plan.query_words,
                last_apart=taken is None and is_ragged,
                taken=taken,
            )

        return self.over_span(stream, state)

    def loaders(self) -> tuple[Loader, Loader]:
        """Of the keys and of the values."""
        common, heads, plan = (self.elements, self.shared, self.thread), self.heads, self.plan
        return (
            Loader(*common, heads.k, plan.keys, self.batch, lambda x: (self._key(x), Index())),
            Loader(
                *common,
                heads.turned_v,
                plan.values,
                self.batch,
                lambda step: (self.first_column, self._key(step)),
            ),
        )

    def load_queries(self) -> None:
        self.query_loader().begin(Index(), self.queries.start)

    def query_loader(self) -> Loader:
        """Its steps are the plan's rounds."""
        plan, factor = self.plan, self.scoring.query_factor

        def corner(step: Index) -> tuple[Index, Index]:
            return self.first_row + step * plan.scoring.m, Index()

        common = self.elements, self.shared, self.thread, self.heads.q, plan.queries
        return Loader(*common, self.batch, corner, factor)

    def over_span(self, stream: Callable[[Values, Number | None], Values], state: Values) -> Values:
        """`stream(state, taken)`, unless there is no block to take. None stands for all blocks."""
        kernel, heads, block = self.kernel, self.heads, self.plan.scoring.n

        def walk() -> Values:
            if not (heads.op.spans or self.partials):
                return stream(state, None)
            span = self._span_of_tile()
            edges = span.first.unsigned / block, (span.stop + (block - 1)).unsigned / block
            first, stop = (self.agreed(x) if heads.op.spans else Number(x.value) for x in edges)
            if self.partials:
                first, stop = self.partials.share(kernel, first, stop, self.split, 1)
            self.first_block, types = first, [value.type for value in state]
            return kernel.choose(
                stop > first, types, lambda: stream(state, stop - first), state.copy
            )

        if heads.op.spans or not self.partials:
            kernel.await_inputs()
        walked = self.elements.unless_zero(heads.keys, walk, state)
        kernel.await_inputs()
        return walked

    def agreed(self, number: Number) -> Number:
        """One that is the same throughout a subgroup."""
        return ptx.uniform(number) if self.kernel.device.can(Ability.PTX) else Number(number.value)

    def _span_of_tile(self) -> Span:
        """Each subgroup finds it for itself. Each thread also keeps those of its own rows."""
        kernel, rows = self.kernel, self.plan.scoring.m
        if not self.heads.op.spans:
            return self.scoring.span(self.batch, ())
        sharing = min(kernel.device.subgroup_size, 1 << rows.bit_length() - 1)
        own = [(self.thread % sharing + i).confined(rows) for i in range(0, rows, sharing)]
        span = self.scoring.span(self.batch, [self.first_row + row for row in own])
        self._spans = {x: self.scoring.span(self.batch, [self.first_row + x]) for x in self.rows}
        pairs = zip(span, SPAN_JOINS, strict=True)
        return Span(*(Number(shuffle_fold(kernel, x.value, sharing, join)) for x, join in pairs))

    def _key(self, step: Index) -> Index:
        """The first of a step. Steps that are loaded but not taken may repeat the last block."""
        kernel, first = self.kernel, self.first_block
        if first is not None:
            block = (first + kernel.numeric(step)).minimum(kernel.numeric(self.blocks - 1))
            step = kernel.index_of(block, self.blocks)
        return step * self.plan.scoring.n

    def terms(self, columns: Sequence[Index], step: Index) -> Values:
        """`Scoring.terms` for each of these vectors of keys, in each of this thread's rows."""
        heads, start = self.heads, self._key(step)
        rows = [(self.first_row + row).confined(heads.rows) for row in self.rows]
        keys = [(start + column).confined(heads.keys) for column in columns]
        places = itertools.product(rows, keys)
        return [x for place in places for x in self.scoring.terms(self.batch, *place)]

    def scores(
        self,
        products: list[Values],
        columns: Sequence[Index],
        step: Index,
        terms: Sequence[ir.Value] = (),
    ) -> tuple[list[Values], Number | None]:
        """The scores of a thread's vectors of products, and any factor that they still lack.

        Those of keys past the last are -inf. It reads the `terms` if it needs them and has none.
        """
        heads, scoring, start, rows = self.heads, self.scoring, self._key(step), self.rows
        columns = [x + lane_index(vectors.lanes_in(products[0][0])) for x in columns]
        keys = [start + column for column in columns]
        flat = [value for line in products for value in line]
        can_wait = scoring.scale > 0 and heads.op.floor is None

        def ended(values: Values) -> Values:
            return [
                self.elements.masked(x, guards(key, heads.keys), -math.inf, DType.F32)
                for x, key in zip(values, keys * len(rows), strict=True)
            ]

        def masked() -> Values:
            read = terms or self.terms(columns, step)
            each = len(read) // len(flat)
            return ended(
                [scoring.with_terms(x, read[i * each :][:each]) for i, x in enumerate(flat)]
            )

        def plain() -> Values:
            return flat if can_wait else list(map(scoring.plain_scores, flat))

        unit = Number(scalar.constant(scoring.scale, DType.F32)) if can_wait else None
        if heads.op.spans:
            spans, types = [self._spans[row] for row in rows], [x.type for x in flat]
            is_band = reduce(operator.and_, (span.plain_stop >= span.stop for span in spans))
            first = self.kernel.numeric(start)
            is_plain = reduce(Span.joined, spans).is_plain(first, self.plan.scoring.n)

            def banded() -> Values:
                edges = itertools.product(spans, keys)
                return [self._within(x, *at) for x, at in zip(plain(), edges, strict=True)]

            def hidden() -> Values:
                return self.kernel.choose(is_band, types, banded, masked)

            found = self.kernel.choose(is_plain, types, plain, hidden)
            unit = unit and unit.like(1).where(is_plain | is_band, unit)
        elif heads.root.inputs[3:]:
            found, unit = masked(), None
        else:
            found = ended(plain())
        return [found[i : i + len(keys)] for i in range(0, len(found), len(keys))], unit

    def _within(self, scores: ir.Value, span: Span, keys: Index) -> ir.Value:
        """-inf outside the span. That is all the mask does, if its plain part is the whole span."""
        base = keys.at_lane(0)
        skipped = 0 if is_open(base.offset) else base.offset
        past, count = self.kernel.numeric(base - skipped) - span.first, span.stop - span.first

        def lane(i: int) -> ir.Value:
            is_hidden = (past + (skipped + i)).unsigned >= count
            return Number(vectors.lane_of(scores, i)).where(is_hidden, -math.inf).value

        return vectors.by_lane(keys.lanes, lane)

    def advance(
        self, scores: Sequence[ir.Value], unit: Number | None, row: Values, sharing: int
    ) -> tuple[Values, ir.Value, ir.Value, ir.Value]:
        """One step of a row: its weights, the factor for what came before, its maximum and sum.

        The sum covers only this thread's keys. Scores meet their maximum before any factor, since
        what rounding leaves of a huge product could overflow as a power.
        """
        (highest, total), scoring = row, self.scoring
        device, lanes = self.kernel.device, vectors.lanes_in(scores[0])

        def spread(x: Number) -> Number:
            return Number(vectors.spread(x.value, lanes))

        local = vectors.fold(reduce(arith.maxnumf, scores), arith.maxnumf)
        top = Number(shuffle_fold(self.kernel, local, sharing, arith.maxnumf, self.apart))
        scaled = top if unit is None else top * unit
        raised = arith.maxnumf(highest, scaled.value)
        shift = softmax_shift(Number(raised))
        if unit is None:
            powers = [(Number(score) - spread(shift)) * LOG2_E for score in scores]
        else:
            parts = softmax_shift(top), unit * LOG2_E, (scaled - shift) * LOG2_E
            base, slope, offset = map(spread, parts)
            powers = [scoring.multiply_add(Number(x) - base, slope, offset) for x in scores]
        weights = [quick.exp2(device, power).value for power in powers]
        factor = scoring.decay(Number(highest) - shift).value
        added = vectors.fold(reduce(arith.addf, weights), arith.addf)
        return weights, scoring.for_mixing(factor), raised, math_ops.fma(total, factor, added)

    def end_row(self, row: Index, highest: ir.Value, total: ir.Value, sharing: int) -> ir.Value:
        """The factor for a row's sums. A split leaves them as they are, beside their total."""
        total = shuffle_fold(self.kernel, total, sharing, arith.addf, self.apart)
        if self.partials is None:
            return self.scoring.normalizer(total)
        row += self.first_row
        is_first = guards(self.thread // self.apart % sharing, 1)
        with self.kernel.when(guards(row, self.heads.rows) + is_first):
            self.partials.store_row(self.elements, (self.batch, row, self.split), highest, total)
        return scalar.constant(1, DType.F32)

    def write_quads(self, row: Index, columns: Sequence[Index], quads: Iterable[ir.Value]) -> None:
        """A thread's results in one row, each four columns from one of those.

        Where two tiles overlap only one stores a row, since its rounding depends on its neighbours.
        """
        pending = []
        for column, quad in zip(columns, quads, strict=True):
            if divides(4, self.destination.columns):
                parts = [(column + lane_index(4), quad)]
            else:
                parts = [(column + lane, vectors.lane_of(quad, lane)) for lane in range(4)]
            pending += [self.destination.stores(row, *part) for part in parts]
        with self.kernel.when(guards(self.first_row + row - self._first_stored, self.plan.rows)):
            self.destination.write(pending)

    @staticmethod
    def initial_row() -> Values:
        return [scalar.constant(-math.inf, DType.F32), scalar.constant(0, DType.F32)]


@dataclass(frozen=True)
class _ToPartials(Destination):
    """Takes a split's sums, which have no epilogue. `place` gives their place in the scratch."""

    partials: Partials

    def stores(self, row: Index, column: Index, value: ir.Value) -> Pending:
        row, column = self.first_row + row, self.first_column + column
        conditions = guards(row, self.rows) + guards(column, self.columns)
        return conditions, [(0, self.partials.offset(self.place(row, column)), value)]

    def write(self, pending: list[Pending]) -> None:
        for conditions, [(_, offset, value)] in pending:
            with self.elements.kernel.when(conditions):
                self.partials.buffer(self.elements).store(offset, value)
