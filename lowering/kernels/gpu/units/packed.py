"""The main loop for 8-bit integers with no matrix cores: four products in one instruction."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.units.base import Fragment
from dotfuse.lowering.kernels.gpu.units.fma import Fma
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.shared import Tile


class PackedDots(Fma):
    """A word of either operand holds 16 depths, of a row or of a column."""

    name = "packed_dots"

    @staticmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        suits = device.can(Ability.PACKED_DOTS) and {a, b} <= {DType.I8, DType.U8}
        return Fragment(1, 4, WORD, 1, a, b) if suits else None

    @staticmethod
    def orientations(fragment: Fragment, is_b: bool) -> tuple[bool, ...]:
        return (True,)

    def multiply(self, a: Tile, b: Tile, sums: Values) -> Values:
        def one_word(step: Index, sums: Values) -> Values:
            k, sums = self.first_k + step * WORD, list(sums)
            rows = [self._quad(a.word(self.first_row + i, k)) for i in range(self.down)]
            for j in range(self.across):
                columns = [self._quad(b.word(self._column(j) + lane, k)) for lane in range(4)]
                for i, row in enumerate(rows):
                    old = sums[i * self.across + j]
                    new = [
                        self._add(row, x, vectors.lane_of(old, n)) for n, x in enumerate(columns)
                    ]
                    sums[i * self.across + j] = vector.from_elements(old.type, new)
            return sums

        return self.kernel.loop(self.tiling.group_k // WORD, one_word, sums)

    def _add(self, row: ir.Value, column: ir.Value, total: ir.Value) -> ir.Value:
        a, b = self.fragment.a, self.fragment.b
        name = "SUDot" if a is not b else "UDot" if a.is_unsigned else "SDot"
        signed_first = (column, row) if a.is_unsigned else (row, column)
        packing = ir.Attribute.parse("#spirv.packed_vector_format<PackedVectorFormat4x8Bit>")
        for lane in range(4):
            operands = [vectors.lane_of(word, lane) for word in signed_first]
            dot = ir.Operation.create(f"spirv.{name}", [total.type], operands, {"format": packing})
            total = arith.addi(dot.result, total)
        return total
