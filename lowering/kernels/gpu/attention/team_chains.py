"""AMD's matrix units as chains. They give vectors of sums, and take their quads as weights."""

from __future__ import annotations

from typing import Self

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.units.amd import TEAM, AmdMatrices, Mfma, Wmma, joined
from dotfuse.lowering.kernels.gpu.units.base import Fragment, matrix_type
from dotfuse.lowering.kernels.index import Index, guards
from dotfuse.lowering.kernels.rows import shuffled
from dotfuse.lowering.kernels.shared import Tile
from dotfuse.lowering.number import Number


class TeamChain(AmdMatrices):
    _together = 1
    """Fragments whose columns are dealt out as one."""

    @classmethod
    def fragment_for(cls, device: Device, a: DType, b: DType) -> Fragment | None:
        """Weights need more bits than fp8 has."""
        return super().fragment_for(device, matrix_type(a), matrix_type(b))

    def as_scorer(self) -> Self:
        """Orders the keys so that a lane's scores are the very words that it will multiply."""
        self._together = self.fragment.k // TEAM
        return self

    def mix(self, weights: Values, values: Tile, sums: Values, *, clears_nan: bool) -> Values:
        """Adds the weights times the values. The weights lie as `multiply` left the scores."""
        if clears_nan:
            weights = [arith.maxnumf(x, Number(x).like(0).value) for x in weights]
        depths = range(0, self.tiling.k, self.fragment.k)
        each = len(weights) // (self.down * len(depths))
        blocks = [weights[first : first + each] for first in range(0, len(weights), each)]
        for step, k in enumerate(depths):
            rows = list(map(self._words, blocks[step :: len(depths)]))
            sums = self.multiply_registers(rows, values, Index(k), sums)
        return sums

    def _words(self, quads: Values) -> Values:
        """Twins each need the other's quads too, and the first one's come first."""
        i32, kernel = ir.IntegerType.get_signless(32), self.kernel
        parts = [vectors.reinterpret(scalar.narrow(x, self.fragment.a), i32) for x in quads]
        if not self.are_twins:
            return [joined(parts)]
        is_first, words = kernel.holds(guards(self.member, TEAM)), []
        for part in parts:
            own = [vectors.lane_of(part, lane) for lane in range(2)]
            pairs = [(x, shuffled(kernel, x, TEAM)) for x in own]
            orders = (*pairs, *(pair[::-1] for pair in pairs))
            words.append(vectors.pack([arith.select(is_first, *pair) for pair in orders]))
        return words

    def _column(self, j: int, within: Index) -> Index:
        if self._together == 1:
            return super()._column(j, within)
        (block, part), (team, place) = divmod(j, self._together), divmod(within, self.held)
        return (team * self._together + part) * self.held + place + block * self.fragment.k


class MfmaChain(Mfma, TeamChain):
    pass


class WmmaChain(Wmma, TeamChain):
    pass
