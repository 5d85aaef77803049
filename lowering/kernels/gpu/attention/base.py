"""What both variants of attention share: the grid, the loaders and the online softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.dims import ceil_div, is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import quick, vectors
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.attention.plans import Plan
from dotfuse.lowering.kernels.gpu.epilogue import Destination
from dotfuse.lowering.kernels.gpu.staging import (
    Loader,
    Step,
    stream_tiles,
    tile_start,
)
from dotfuse.lowering.kernels.index import Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.problem import Operand, matrix_operand
from dotfuse.lowering.kernels.rows import shuffle_fold
from dotfuse.lowering.kernels.scores import Scoring, softmax_shift
from dotfuse.lowering.kernels.shared import Shared, Tile
from dotfuse.lowering.number import Number


def _fused_multiply_add(a: Number, b: Number, c: Number) -> Number:
    return Number(math_ops.fma(a.value, b.value, c.value))


class OnlineSoftmax:
    def __init__(
        self, elements: Elements, root: Instruction, plan: Plan, q: Operand, k: Operand, v: Operand
    ) -> None:
        self.elements, self.kernel = elements, elements.kernel
        self.plan, self.scoring = plan, Scoring(elements, root, _fused_multiply_add)
        self.query_count, self.key_count = q.rows, k.rows
        rows, block = plan.scoring.m, plan.scoring.n
        blocks = ceil_div(q.rows, rows)
        workgroup, self.thread = self.kernel.launch(q.batch * blocks, plan.threads)
        self.batch, number = unflatten(workgroup, (q.batch, blocks))
        self.first_row = tile_start(self.kernel, number, rows, q.rows)
        self.shared = Shared(self.kernel, plan.words)
        common = (elements, self.shared, self.thread)
        self.query_loader = Loader(
            *common,
            q,
            plan.queries,
            self.batch,
            lambda _: (self.first_row, Index()),
            self.scoring.query_factor,
        )
        self.loaders = [
            Loader(*common, k, plan.keys, self.batch, lambda step: (step * block, Index())),
            Loader(*common, v, plan.values, self.batch, lambda step: (Index(), step * block)),
        ]
        self.queries = Tile(plan.queries, Index())
        place = matrix_operand(root, depth_is_last=True).place
        self.destination = Destination(
            elements,
            root,
            q.rows,
            v.rows,
            self.first_row,
            Index(),
            lambda row, column: place(self.batch, row, column),
        )

    def walk_keys(self, consume: Step, state: Values) -> Values:
        return self.elements.unless_zero(self.key_count, lambda: self._walk(consume, state), state)

    def _walk(self, consume: Step, state: Values) -> Values:
        plan = self.plan
        self.query_loader.begin(Index(), self.queries.start)
        steps, stages = ceil_div(self.key_count, plan.scoring.n), plan.scoring.stages
        return stream_tiles(
            self.loaders,
            steps,
            stages,
            consume,
            state,
            first_word=plan.queries.words,
            last_apart=is_open(steps),
        )

    def scores(self, products: ir.Value, row: Index, step: Index, column: Index) -> ir.Value:
        """A vector of scores. Those of keys past the last are -inf."""
        lanes = vectors.lanes_in(products)
        key = step * self.plan.scoring.n + column + lane_index(lanes)
        query = (self.first_row + row).confined(self.query_count)
        scores = self.scoring.scores(products, self.batch, query, key.confined(self.key_count))
        return self.elements.masked(scores, guards(key, self.key_count), -math.inf, DType.F32)

    def advance(
        self, scores: Sequence[ir.Value], row: Values, sharing: int
    ) -> tuple[Values, ir.Value, ir.Value, ir.Value]:
        """One step of a row: its weights, the factor for what came before, its maximum and sum.

        The sum covers only this thread's keys.
        """
        highest, total = row
        device, lanes = self.kernel.device, vectors.lanes_in(scores[0])
        local = vectors.fold(reduce(arith.maxnumf, scores), arith.maxnumf)
        raised = arith.maxnumf(highest, shuffle_fold(self.kernel, local, sharing, arith.maxnumf))
        shift = softmax_shift(Number(raised)).value
        weights = [
            quick.exp(device, Number(score) - Number(vectors.spread(shift, lanes))).value
            for score in scores
        ]
        factor = quick.exp(device, Number(highest) - Number(shift)).value
        added = vectors.fold(reduce(arith.addf, weights), arith.addf)
        total, mixing = math_ops.fma(total, factor, added), self.scoring.for_mixing
        return list(map(mixing, weights)), mixing(factor), raised, total

    def normalizer(self, total: ir.Value, sharing: int) -> ir.Value:
        return self.scoring.normalizer(shuffle_fold(self.kernel, total, sharing, arith.addf))

    @staticmethod
    def initial_row() -> Values:
        return [scalar.constant(-math.inf, DType.F32), scalar.constant(0, DType.F32)]
