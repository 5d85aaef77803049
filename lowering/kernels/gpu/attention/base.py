"""What both variants of attention share: the grid, the loaders and the online softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.networks import Attention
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
)
from dotfuse.lowering.kernels.index import Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.problem import Operand, matrix_operand
from dotfuse.lowering.kernels.rows import shuffle_fold
from dotfuse.lowering.kernels.shared import Shared, Tile
from dotfuse.lowering.number import Number


class OnlineSoftmax:
    def __init__(
        self, elements: Elements, root: Instruction, plan: Plan, q: Operand, k: Operand, v: Operand
    ) -> None:
        assert isinstance(root.op, Attention)
        self.elements, self.kernel = elements, elements.kernel
        self.root, self.op, self.plan = root, root.op, plan
        self.query_count, self.key_count = q.rows, k.rows
        rows, block = plan.scoring.m, plan.scoring.n
        blocks = -(-q.rows // rows)
        workgroup, self.thread = self.kernel.launch(q.batch * blocks, plan.threads)
        self.batch, number = unflatten(workgroup, (q.batch, blocks))
        self.first_row = number * rows
        self.shared = Shared(self.kernel, plan.words)
        common = (elements, self.shared, self.thread)
        self.query_loader = Loader(
            *common, q, plan.queries, self.batch, lambda _: (self.first_row, Index())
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
        plan = self.plan
        self.query_loader.begin(Index(), self.queries.start)
        steps = -(-self.key_count // plan.scoring.n)
        return stream_tiles(
            self.loaders, steps, plan.scoring.stages, consume, state, first_word=plan.queries.words
        )

    def scores(self, products: ir.Value, row: Index, step: Index, column: Index) -> ir.Value:
        """A vector of scaled and biased scores. Those of keys past the last are -inf."""
        lanes = vectors.lanes_in(products)
        key = step * self.plan.scoring.n + column + lane_index(lanes)
        scale = scalar.constant(self.op.scale, DType.F32, lanes)
        if len(self.root.inputs) == 3:
            scores = arith.mulf(products, scale)
        else:
            bias = self.root.inputs[3]
            query = (self.first_row + row).confined(self.query_count)
            at = matrix_operand(bias, depth_is_last=True).place(
                self.batch, query, key.confined(self.key_count)
            )
            added = self.elements.convert(
                self.elements.value(bias, at), bias.shape.dtype, DType.F32
            )
            scores = math_ops.fma(products, scale, vectors.spread(added, lanes))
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
        # While every score is -inf, subtracting the maximum would make NaN of them.
        empty = arith.cmpf(arith.CmpFPredicate.OEQ, raised, scalar.constant(-math.inf, DType.F32))
        shift = arith.select(empty, scalar.constant(0, DType.F32), raised)
        weights = [
            quick.exp(device, Number(score) - Number(vectors.spread(shift, lanes))).value
            for score in scores
        ]
        factor = quick.exp(device, Number(highest) - Number(shift)).value
        added = vectors.fold(reduce(arith.addf, weights), arith.addf)
        return weights, factor, raised, math_ops.fma(total, factor, added)

    def normalizer(self, total: ir.Value, sharing: int) -> ir.Value:
        total = shuffle_fold(self.kernel, total, sharing, arith.addf)
        inverse, zero = (
            arith.divf(scalar.constant(1, DType.F32), total),
            scalar.constant(0, DType.F32),
        )
        if not self.op.zero_masked_rows:
            return inverse
        return arith.select(arith.cmpf(arith.CmpFPredicate.OEQ, total, zero), zero, inverse)

    @staticmethod
    def initial_row() -> Values:
        return [scalar.constant(-math.inf, DType.F32), scalar.constant(0, DType.F32)]
