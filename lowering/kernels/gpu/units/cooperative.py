"""The main loop on Vulkan's cooperative matrices, in whatever shape the device offers."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import gpu

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit, matrix_type
from dotfuse.lowering.kernels.index import Coordinates, Index
from dotfuse.lowering.kernels.shared import Tile

BF16_MATRICES = "dotfuse.bf16_matrices"
"""Marks a function whose f16 matrices stand for bf16, which the gpu dialect cannot spell."""


class Cooperative(Unit):
    name = "cooperative"

    @staticmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        a, b = matrix_type(a), matrix_type(b)
        if (
            not device.can(Ability.SPIRV)
            or a is not b
            or a not in (DType.F16, DType.BF16, DType.I8)
        ):
            return None
        fragments = [
            Fragment(shape.m, shape.n, shape.k, device.subgroup_size, a, b)
            for shape in device.matrix_shapes
            if shape.operand is a and shape.accumulator.size == 4 and shape.k * a.size % WORD == 0
        ]
        return max(fragments, key=lambda found: found.m * found.n * found.k, default=None)

    def zeros(self) -> Values:
        fragment = self.fragment
        kind = matrix_of(fragment.m, fragment.n, fragment.sums, "COp")
        zero = gpu.subgroup_mma_constant_matrix(kind, scalar.constant(0, fragment.sums))
        return [zero] * (self.down * self.across)

    def multiply(self, a: Tile, b: Tile, sums: Values) -> Values:
        fragment = self.fragment
        if fragment.a is DType.BF16:
            self.kernel.mark(BF16_MATRICES)
        left = matrix_of(fragment.m, fragment.k, fragment.a, "AOp")
        right = matrix_of(fragment.k, fragment.n, fragment.b, "BOp")

        def one_depth(step: Coordinates, sums: Values) -> Values:
            k, sums = self.first_k + step[0] * fragment.k, list(sums)
            columns = [
                self._load(right, b, self.first_column + j * fragment.n, k, b.layout.along_depth)
                for j in range(self.across)
            ]
            for i in range(self.down):
                row = self._load(
                    left, a, self.first_row + i * fragment.m, k, not a.layout.along_depth
                )
                for j, column in enumerate(columns, i * self.across):
                    sums[j] = gpu.subgroup_mma_compute(row, column, sums[j])
            return sums

        return self.kernel.nest(
            [self.tiling.group_k // fragment.k], one_depth, sums, self.kernel.unroll(16)
        )

    def spill(self, sums: Values, to: Tile, fragments: range) -> None:
        for offset, i in enumerate(fragments):
            row = self._spill_row(fragments) + offset * self.fragment.m
            for j in range(self.across):
                word = to.word(row, self.first_column + j * self.fragment.n)
                gpu.subgroup_mma_store_matrix(
                    sums[i * self.across + j],
                    self.shared.memory,
                    [self.kernel.subscript(word)],
                    self._pitch(to),
                )

    def _load(self, kind: ir.Type, tile: Tile, row: Index, k: Index, by_column: bool) -> ir.Value:
        place = [self.kernel.subscript(tile.word(row, k))]
        return gpu.subgroup_mma_load_matrix(
            kind, self.shared.memory, place, self._pitch(tile), transpose=by_column
        )

    @staticmethod
    def _pitch(tile: Tile) -> ir.Attribute:
        """SPIR-V counts it in the array's elements, which are words."""
        return ir.IntegerAttr.get(ir.IndexType.get(), tile.layout.pitch)


def matrix_of(rows: int, columns: int, dtype: DType, role: str) -> ir.Type:
    element = {DType.I8: "si8", DType.BF16: "f16"}.get(dtype, dtype)
    return ir.Type.parse(f'!gpu.mma_matrix<{rows}x{columns}x{element}, "{role}">')
