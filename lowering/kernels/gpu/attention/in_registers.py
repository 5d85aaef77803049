"""Attention on NVIDIA's tensor cores, through CUDA or Vulkan."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.dialects import arith

from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.attention.base import OnlineSoftmax
from dotfuse.lowering.kernels.gpu.attention.chains import HELD, Chain
from dotfuse.lowering.kernels.gpu.epilogue import drain
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.shared import Tile

_SHARING = 4


class InRegisters(OnlineSoftmax):
    """The scores are left where the next product wants its weights, so they never move.

    Of each row of fragments a thread holds parts of two rows, 8 apart, as pairs of neighbouring
    columns. It shares each row with three other threads.
    """

    def emit(self) -> None:
        plan, chain = self.plan, self.plan.unit
        assert issubclass(chain, Chain)
        scorer = chain(self.shared, self.thread, plan.scoring, plan.fragment)
        mixer = chain(self.shared, self.thread, plan.mixing, plan.fragment)
        warp, lane = divmod(scorer.member, 32)
        top, left = scorer.first_row + warp * 16 + lane // _SHARING, lane % _SHARING * 2
        rows = [top + i * plan.fragment.m + half for i in range(scorer.down) for half in (0, 8)]
        columns = [left + first for first in range(0, plan.scoring.n, 8)]
        held = 2 * len(rows)

        def pair_at(row: int, column: int) -> slice:
            first = row // 2 * scorer.across * HELD + column * 4 + row % 2 * 2
            return slice(first, first + 2)

        def scaled(sums: Values, factors: Values) -> Values:
            each = mixer.across * HELD
            return [arith.mulf(x, factors[i // each * 2 + i // 2 % 2]) for i, x in enumerate(sums)]

        def consume(step: Index, tiles: Sequence[Tile], state: Values) -> Values:
            products = scorer.products(self.queries, tiles[0])
            pairs = [
                [vectors.pack(products[pair_at(i, j)]) for j in range(len(columns))]
                for i in range(len(rows))
            ]
            scores, unit = self.scores(pairs, rows, columns, step)
            weights, factors, running = list(products), [], []
            for i, line in enumerate(scores):
                found, factor, *row = self.advance(line, unit, state[2 * i : 2 * i + 2], _SHARING)
                running += row
                factors.append(factor)
                for j, pair in enumerate(found):
                    weights[pair_at(i, j)] = vectors.lane_of(pair, 0), vectors.lane_of(pair, 1)
            sums, clears_nan = scaled(state[held:], factors), self.heads.op.zero_nan_rows
            return running + mixer.mix(weights, tiles[1], sums, clears_nan=clears_nan)

        state = self.walk_keys(consume, self.initial_row() * len(rows) + mixer.zeros())
        factors = [
            self.end_row(row, state[2 * i], state[2 * i + 1], _SHARING)
            for i, row in enumerate(rows)
        ]
        factors = mixer.checked(factors, self.thread, plan.streamed_end)
        drain(mixer, scaled(state[held:], factors), plan.sums, self.thread, self.destination)
