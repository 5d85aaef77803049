"""Attention on CUDA's tensor cores."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler.dialects import arith

from dotfuse.lowering.kernels import ptx, vectors
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.attention.base import OnlineSoftmax
from dotfuse.lowering.kernels.gpu.epilogue import drain
from dotfuse.lowering.kernels.gpu.units.nvidia import MmaSync
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.shared import Tile


class InRegisters(OnlineSoftmax):
    """mma.sync leaves the scores where the next product wants its weights, so they never move.

    A thread holds parts of two rows, 8 apart, and shares each with three neighbours.
    """

    def emit(self) -> None:
        plan = self.plan
        scorer = MmaSync(self.shared, self.thread, plan.scoring, plan.fragment)
        mixer = MmaSync(self.shared, self.thread, plan.mixing, plan.fragment)
        top, left = scorer.first_row + scorer.member // 4, scorer.member % 4 * 2

        def consume(step: Index, tiles: Sequence[Tile], state: Values) -> Values:
            products = scorer.multiply(self.queries, tiles[0], scorer.zeros())
            rows, factors, pairs = [], [], []
            for half in range(2):
                scores = [
                    self.scores(
                        vectors.pack(products[i : i + 2]), top + half * 8, step, left + i // 4 * 8
                    )
                    for i in range(half * 2, len(products), 4)
                ]
                weights, factor, *row = self.advance(
                    scores, state[half * 2 : half * 2 + 2], sharing=4
                )
                rows += row
                factors.append(factor)
                pairs.append(
                    [
                        ptx.pack_pair(vectors.lane_of(w, 0), vectors.lane_of(w, 1), plan.fragment.a)
                        for w in weights
                    ]
                )
            sums = self._scaled(state[4:], factors)
            for block in range(0, len(pairs[0]), 2):
                fragment = [pairs[half][block + deeper] for deeper in range(2) for half in range(2)]
                sums = mixer.multiply_registers([fragment], tiles[1], Index(block * 8), sums)
            return rows + sums

        state = self.walk_keys(consume, self.initial_row() * 2 + mixer.zeros())
        sums = self._scaled(state[4:], [self.normalizer(total, 4) for total in state[1:4:2]])
        drain(mixer, sums, plan.sums, self.thread, self.destination)

    @staticmethod
    def _scaled(sums: Values, factors: Values) -> Values:
        return [arith.mulf(value, factors[i // 2 % 2]) for i, value in enumerate(sums)]
