"""The main loop for f32, and for devices without matrix cores: a small tile in each thread."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import arith, math

from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.shared import Tile
from dotfuse.lowering.types import register_type


class Fma(Unit):
    """A word of A holds four depths of a row, and a word of B four columns at one depth."""

    name = "fma"

    @staticmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        if max(a.size, b.size) > 4:
            return None
        wide = DType.F32 if a.is_float else DType.I32
        return Fragment(1, 4, 4, 1, wide, wide)

    @staticmethod
    def orientations(fragment: Fragment, is_b: bool) -> tuple[bool, ...]:
        return (not is_b,)

    def zeros(self) -> Values:
        quad = vectors.with_lanes(register_type(self.fragment.sums), 4)
        return [vectors.zeros(quad)] * (self.down * self.across)

    def multiply(self, a: Tile, b: Tile, sums: Values) -> Values:
        def four_depths(step: Index, sums: Values) -> Values:
            k, sums = self.first_k + step * 4, list(sums)
            rows = [self._quad(a.word(self.first_row + i, k)) for i in range(self.down)]
            for depth in range(4):
                columns = [
                    self._quad(b.word(self._column(j), k + depth)) for j in range(self.across)
                ]
                for i, row in enumerate(rows):
                    factor = vectors.spread(vectors.lane_of(row, depth), 4)
                    for j, column in enumerate(columns, i * self.across):
                        sums[j] = self._add_product(factor, column, sums[j])
            return sums

        return self.kernel.loop(self.tiling.group_k // 4, four_depths, sums)

    def spill(self, sums: Values, to: Tile, fragments: range) -> None:
        i32 = ir.IntegerType.get_signless(32)
        for offset, i in enumerate(fragments):
            for j in range(self.across):
                word = to.word(self._spill_row(fragments) + offset, self._column(j))
                self.shared.store(word, vectors.reinterpret(sums[i * self.across + j], i32))

    def _column(self, j: int) -> Index:
        """Neighbouring threads take neighbouring words, which lie in different banks."""
        return (self.strip + j * self.tiling.groups_n) * 4

    def _quad(self, word: Index) -> ir.Value:
        return vectors.reinterpret(self.shared.load(word), register_type(self.fragment.sums))

    def _add_product(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        if self.fragment.sums.is_float:
            return math.fma(a, b, total)
        return arith.addi(arith.muli(a, b), total)
