"""Attention on AMD's matrix instructions, whose lanes `units/amd.py` describes."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.attention.base import OnlineSoftmax
from dotfuse.lowering.kernels.gpu.attention.team_chains import TeamChain
from dotfuse.lowering.kernels.gpu.units.amd import TEAM
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.shared import Tile


class InTeams(OnlineSoftmax):
    """The scores stay in registers. A row is shared by one lane of each team."""

    apart = TEAM

    def emit(self) -> None:
        plan, chain = self.plan, self.plan.unit
        assert issubclass(chain, TeamChain)
        scorer = chain(self.shared, self.thread, plan.scoring, plan.fragment).as_scorer()
        mixer = chain(self.shared, self.thread, plan.mixing, plan.fragment)
        self.rows = rows = [scorer.row_of(i) for i in range(scorer.down)]
        held, teams = 2 * len(rows), plan.fragment.threads // TEAM

        def scaled(sums: Values, factors: Sequence[ir.Value]) -> Values:
            spread = [vectors.spread(factor, mixer.held) for factor in factors]
            return [arith.mulf(x, spread[i // mixer.across]) for i, x in enumerate(sums)]

        def consume(step: Index, tiles: Sequence[Tile], state: Values) -> Values:
            products = scorer.multiply(self.queries, tiles[0], scorer.zeros())
            quads = [scorer.quads_of(products, i) for i in range(len(rows))]
            scores, unit = self.scores(quads, scorer.columns, step)
            weights, factors, running = [], [], []
            for i, line in enumerate(scores):
                found, factor, *row = self.advance(line, unit, state[2 * i : 2 * i + 2], teams)
                running += row
                factors.append(factor)
                weights += found
            sums, clears_nan = scaled(state[held:], factors), self.heads.op.zero_nan_rows
            return running + mixer.mix(weights, tiles[1], sums, clears_nan=clears_nan)

        state = self.walk_keys(consume, self.initial_row() * len(rows) + mixer.zeros())
        factors = [
            self.end_row(row, state[2 * i], state[2 * i + 1], teams) for i, row in enumerate(rows)
        ]
        sums = scaled(state[held:], factors)
        for i, row in enumerate(rows):
            self.write_quads(row, mixer.columns, mixer.quads_of(sums, i))
