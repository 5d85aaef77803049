"""Attention on cooperative matrices, or without matrix cores."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.attention.base import OnlineSoftmax
from dotfuse.lowering.kernels.gpu.staging import word_of
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.shared import Tile


class ThroughMemory(OnlineSoftmax):
    """Attention for units whose layout of registers is unknown.

    Both products are stored to workgroup memory, where threads then work on them row by row.
    """

    def emit(self) -> None:
        plan, kernel = self.plan, self.kernel
        sharing = plan.threads // plan.scoring.m
        row, member = divmod(self.thread, sharing)
        self.rows = [row]
        spilled = Tile(plan.sums, Index(plan.streamed_end))
        per_word = plan.weights.per_word
        key_words = [(member + i) * per_word for i in range(0, plan.weights.line_words, sharing)]
        columns = [(member + i) * 4 for i in range(0, plan.mixing.n // 4, sharing)]

        def product(tiling: Tiling, a: Tile, b: Tile) -> None:
            unit = plan.unit(self.shared, self.thread, tiling, plan.fragment)
            unit.spill(unit.multiply(a, b, unit.zeros()), spilled, range(unit.down))
            kernel.barrier()

        def read(column: Index) -> ir.Value:
            return vectors.reinterpret(
                self.shared.load(spilled.word(row, column)), ir.F32Type.get()
            )

        def consume(step: Index, tiles: Sequence[Tile], state: Values) -> Values:
            product(plan.scoring, self.queries, tiles[0])
            quads = [first + skip for first in key_words for skip in range(0, per_word, 4)]
            (scores,), unit = self.scores([list(map(read, quads))], quads, step)
            weights, factor, *running = self.advance(scores, unit, state[:2], sharing)
            weights = list(map(self.scoring.for_mixing, weights))
            spare = spilled.start + plan.sums.words
            weighted = Tile(plan.weights, tiles[0].start if plan.weights_replace_keys else spare)
            for i, first in enumerate(key_words):
                word = word_of(weights[i * per_word // 4 : (i + 1) * per_word // 4], plan.weights)
                self.shared.store(weighted.word(row, first), word)
            kernel.barrier()
            product(plan.mixing, weighted, tiles[1])
            factor = vectors.spread(factor, 4)
            return running + [
                math_ops.fma(before, factor, read(column))
                for before, column in zip(state[2:], columns, strict=True)
            ]

        state = self.walk_keys(
            consume, self.initial_row() + [scalar.constant(0, DType.F32, 4)] * len(columns)
        )
        inverse = vectors.spread(self.end_row(row, state[0], state[1], sharing), 4)
        self.write_quads(row, columns, (arith.mulf(sums, inverse) for sums in state[2:]))
