"""Attention on NVIDIA's tensor cores, through CUDA or Vulkan."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import Generic, TypeVar, cast

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.dims import ceil_div, highest
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import quick, vectors
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.attention.base import LOG2_E, OnlineSoftmax
from dotfuse.lowering.kernels.gpu.attention.chains import (
    HELD,
    Chain,
    CooperativeChain,
    WarpgroupChain,
    runs,
)
from dotfuse.lowering.kernels.gpu.attention.plans import Plan
from dotfuse.lowering.kernels.gpu.direct import ROLLED_LOOPS
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.index import Index, guards, lane_index
from dotfuse.lowering.kernels.partials import Partial, Partials, merged
from dotfuse.lowering.kernels.rows import shuffle_fold, shuffled
from dotfuse.lowering.kernels.shared import Tile
from dotfuse.lowering.number import Number

_SHARING = 4
_MODERATE = 4096
"""The limit on a row's peak and on a thread's new weights, within which the peak need not rise."""
_FEWEST_TO_KEEP_PEAKS = 4
"""With fewer blocks than this, trying the old peaks first is not worth its code."""
_FEWEST_TO_ROLL = 32
"""Vulkan's driver would unroll the loop over blocks, which pays only if there are fewer."""

ChainT = TypeVar("ChainT", bound=Chain)


class InRegisters(OnlineSoftmax, Generic[ChainT]):
    """The scores are left where the next product wants its weights, so they never move.

    Of each row of fragments a thread holds parts of two rows, 8 apart, as pairs of neighbouring
    columns. It shares each row with three other threads. The state of its walk over the keys is
    the peak and the total of each of those rows, and then the sums of values.
    """

    def __init__(
        self, elements: Elements, heads: Heads, plan: Plan, partials: Partials | None
    ) -> None:
        super().__init__(elements, heads, plan, partials)
        chain = cast("type[ChainT]", plan.unit)
        self.mixer = mixer = chain(self.shared, self._thread_by_warp(), plan.mixing, plan.fragment)
        # A slice of the keys is some of the scorer's columns, which it numbers innermost.
        place = (mixer.band * plan.slices + mixer.slice) * plan.fragment.threads + mixer.member
        self.scorer = scorer = chain(self.shared, place, plan.scoring, plan.fragment)
        warp, lane = divmod(scorer.member, 32)
        top, height = scorer.first_row + warp * 16 + lane // _SHARING, plan.fragment.m
        self.rows = [top + i * height + half for i in range(scorer.down) for half in (0, 8)]
        self.columns = [scorer.first_column + x for x in self._pair_columns(scorer.tiling.group_n)]
        self._held_queries: Values = []

    def _thread_by_warp(self) -> Index:
        kernel, (warp, lane) = self.kernel, divmod(self.thread, 32)
        if self.plan.unit is not WarpgroupChain or self.plan.scoring.groups == 1:
            return self.thread
        return kernel.index_of(self.agreed(kernel.numeric(warp)), kernel.threads // 32) * 32 + lane

    def emit(self) -> None:
        self.conclude(*self.parts_of(self.walk(self.initial_state())))

    def initial_state(self) -> Values:
        return self.initial_row() * len(self.rows) + self.mixer.zeros()

    def conclude(self, running: Values, sums: Values) -> None:
        if self.plan.slices > 1:
            self._merge_slices(running, sums)
            return
        factors = [
            self.end_row(row, peak, total, _SHARING)
            for row, (peak, total) in zip(self.rows, runs(running, 2), strict=True)
        ]
        for row, quads in zip(self.rows, self._results(sums, factors), strict=True):
            self.write_quads(row, self._quad_columns(), quads)

    def walk(self, state: Values) -> Values:
        scorer = self.scorer
        if self.plan.unit is CooperativeChain and highest(self.blocks) >= _FEWEST_TO_ROLL:
            self.kernel.mark(ROLLED_LOOPS)

        def consume(step: Index, tiles: Sequence[Tile], state: Values) -> Values:
            terms = self.early_terms(step)
            if self.plan.holds_queries:
                products = scorer.multiply_held(self._held_queries, tiles[0], scorer.zeros())
            else:
                products = scorer.multiply(self.queries, tiles[0], scorer.zeros())
            weights, running, sums = self.weigh(step, scorer.scalars(products), terms, state)
            return running + self.mixer.multiply_held(weights, tiles[1], sums)

        return self.walk_keys(consume, state)

    def early_terms(self, step: Index) -> Values:
        """A block's bias and mask, to load while it is multiplied. Spans seldom need them."""
        if self.heads.op.spans:
            return []
        return self.terms([column + lane_index(2) for column in self.columns], step)

    def load_queries(self) -> None:
        if self.blocks == 1:  # With no loop, the block finds its terms already on their way.
            self.early_terms(Index())
        if not self.plan.holds_queries:
            super().load_queries()
            return
        elements, q = self.elements, self.heads.q

        def pair(row: Index, column: Index) -> ir.Value:
            depths = column + lane_index(2)
            at = q.place(self.batch, (self.first_row + row).confined(q.rows), depths)
            value = vectors.spread(elements.value_or(q.value, at, 0, *guards(depths, q.depth)), 2)
            return (Number(value) * self.scoring.query_factor).value

        columns = self._pair_columns(self.plan.scoring.k)
        lines = [[pair(row, column) for column in columns] for row in self.rows]
        self._held_queries = self.scorer.operand_of(_as_sums(lines))

    def parts_of(self, state: Values) -> tuple[Values, Values]:
        return state[: 2 * len(self.rows)], state[2 * len(self.rows) :]

    def weigh(
        self, step: Index, products: Values, terms: Values, state: Values, *, is_last: bool = False
    ) -> tuple[Values, Values, Values]:
        """A block's weights, and the peaks, totals and sums that they go with.

        A peak need not be the maximum, as long as no weight is large. So a block first tries the
        peaks that the rows have, which saves finding the maxima and scaling the sums.
        """
        kernel, scorer, (running, sums) = self.kernel, self.scorer, self.parts_of(state)
        scores, unit = self.scores(self._as_lines(products), self.columns, step, terms)
        if is_last or highest(self.blocks) < _FEWEST_TO_KEEP_PEAKS:
            return self._with_new_peaks(scores, unit, running, sums)
        peaks = list(map(Number, running[::2]))
        unused = scorer.operand_of([scalar.constant(0, DType.F32)] * len(products))
        untried = unused + [scalar.constant(math.inf, DType.F32)] * len(peaks)
        tried = kernel.choose(
            self._are_moderate(peaks),
            [x.type for x in untried],
            lambda: self._with_old_peaks(scores, unit, peaks),
            untried.copy,
        )
        weights, added = tried[: len(unused)], tried[len(unused) :]
        totals = map(arith.addf, running[1::2], added)
        kept = [
            *weights,
            *(x for row in zip(running[::2], totals, strict=True) for x in row),
            *sums,
        ]
        chosen = kernel.choose(
            ~self._are_moderate(list(map(Number, added))),
            [x.type for x in kept],
            lambda: [x for part in self._with_new_peaks(scores, unit, running, sums) for x in part],
            kept.copy,
        )
        return chosen[: len(weights)], *self.parts_of(chosen[len(weights) :])

    def _are_moderate(self, numbers: Sequence[Number]) -> Number:
        return self.scorer.all_agree(reduce(operator.and_, (abs(x) < _MODERATE for x in numbers)))

    def _with_old_peaks(
        self, scores: list[Values], unit: Number | None, peaks: Sequence[Number]
    ) -> Values:
        """The weights, and then this thread's sum of them in each row."""
        lines, added = [], []
        for line, peak in zip(scores, peaks, strict=True):
            parts = peak.like(LOG2_E) if unit is None else unit * LOG2_E, peak * -LOG2_E
            slope, offset = (Number(vectors.spread(x.value, 2)) for x in parts)
            powers = [self.scoring.multiply_add(Number(x), slope, offset) for x in line]
            lines.append([quick.exp2(self.kernel.device, power).value for power in powers])
            added.append(vectors.fold(reduce(arith.addf, lines[-1]), arith.addf))
        return self.scorer.operand_of(_as_sums(lines)) + added

    def _with_new_peaks(
        self, scores: list[Values], unit: Number | None, running: Values, sums: Values
    ) -> tuple[Values, Values, Values]:
        lines, factors, raised = [], [], []
        for line, row in zip(scores, runs(running, 2), strict=True):
            weights, factor, *row = self.advance(line, unit, row, _SHARING)
            lines.append(weights)
            factors.append(factor)
            raised += row
        scaled = self.mixer.sums_of(_as_sums(self._scaled(sums, factors)))
        scorer = self.scorer
        rounded = scorer.operand_without_nan if self.heads.op.zero_nan_rows else scorer.operand_of
        return rounded(_as_sums(lines)), raised, scaled

    def _scaled(self, sums: Values, factors: Values) -> list[Values]:
        lines = zip(self._as_lines(self.mixer.scalars(sums)), factors, strict=True)
        return [[arith.mulf(x, vectors.spread(factor, 2)) for x in line] for line, factor in lines]

    def _as_lines(self, scalars: Values) -> list[Values]:
        """The pairs in each of this thread's rows, of scalars that lie as sums do."""
        bands = runs(list(map(vectors.pack, runs(scalars, 2))), len(scalars) // len(self.rows))
        return [band[half::2] for band in bands for half in range(2)]

    def _pair_columns(self, width: int) -> list[Index]:
        return [self.thread % _SHARING * 2 + first for first in range(0, width, HELD)]

    def _quad_columns(self) -> list[Index]:
        left = self.thread % 2 * 8 + self.thread // 2 % 2 * 4
        return [left + first for first in range(0, self.plan.mixing.n, 16)]

    def _results(self, sums: Values, factors: Values) -> list[Values]:
        """The scaled sums of each row, as quads. Neighbouring threads trade pairs to make them."""
        kernel = self.kernel
        factors = self.mixer.checked(factors, self.thread, self.plan.checking_start)
        is_even = kernel.holds(guards(self.thread % 2, 1))

        def quad(left: ir.Value, right: ir.Value) -> ir.Value:
            lows, highs = [], []
            for lane in range(2):
                low, high = vectors.lane_of(left, lane), vectors.lane_of(right, lane)
                got = shuffled(kernel, arith.select(is_even, high, low), 1)
                lows.append(arith.select(is_even, low, got))
                highs.append(arith.select(is_even, got, high))
            return vectors.pack(lows + highs)

        return [[quad(*two) for two in runs(line, 2)] for line in self._scaled(sums, factors)]

    def _merge_slices(self, running: Values, sums: Values) -> None:
        """Each slice of the keys has had a softmax of its own. They meet in workgroup memory."""
        kernel, plan, heads, shared = self.kernel, self.plan, self.heads, self.shared
        i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
        results = self._results(sums, [scalar.constant(1, DType.F32)] * len(self.rows))
        tile = Tile(plan.sums, Index())
        kernel.barrier()
        for row, (peak, total), quads in zip(self.rows, runs(running, 2), results, strict=True):
            line = self.mixer.slice * plan.mixing.m + row
            for column, quad in zip(self._quad_columns(), quads, strict=True):
                shared.store(tile.word(line, column), vectors.reinterpret(quad, i32))
            pair = vectors.pack([peak, shuffle_fold(kernel, total, _SHARING, arith.addf)] * 2)
            with kernel.when(guards(self.thread % _SHARING, 1)):
                shared.store(tile.word(line, Index(plan.mixing.n)), vectors.reinterpret(pair, i32))
        kernel.barrier()
        across = ceil_div(min(plan.mixing.n, highest(heads.width)), 4)
        count = plan.mixing.m * across

        def merge(item: Index) -> None:
            row, quad = divmod(item.confined(count), across)

            def read(part: Index) -> Partial:
                words = (tile.word(part * plan.mixing.m + row, x) for x in (ends, quad * 4))
                pair, sums = (vectors.reinterpret(shared.load(word), f32) for word in words)
                return Partial(vectors.lane_of(pair, 0), vectors.lane_of(pair, 1), sums)

            ends, place = Index(plan.mixing.n), self.first_row + row
            _, total, sums = merged(self.scoring, plan.slices, read, Index(), 1)
            conditions = guards(item, count) + guards(place, heads.rows)
            columns = self.first_column + quad * 4 + lane_index(4)
            place = place.confined(heads.rows)
            self.scoring.conclude(self.batch, place, columns, total, sums, conditions)

        for first in range(0, count, plan.threads):
            merge(self.thread + first)


def _as_sums(lines: list[Values]) -> Values:
    """The inverse of `InRegisters._as_lines`."""
    bands = zip(lines[::2], lines[1::2], strict=True)
    pairs = (pair for band in bands for both in zip(*band, strict=True) for pair in both)
    return [vectors.lane_of(pair, lane) for pair in pairs for lane in range(2)]
