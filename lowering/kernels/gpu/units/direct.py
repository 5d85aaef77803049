"""The main loop on cooperative matrices whose lanes are known, which needs no workgroup memory.

A product's depth may be summed in any order. So the word that a lane loads from a row serves, just
as it is, as that lane's share of two matrices, provided that both operands are read alike.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from functools import reduce

from iree.compiler import ir
from iree.compiler.dialects import arith, gpu

from dotfuse.dialects.device import Ability, Device, MatrixShape
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment
from dotfuse.lowering.kernels.gpu.units.cooperative import Cooperative, matrix_of
from dotfuse.lowering.kernels.gpu.units.nvidia import KnownLanes
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.shared import Shared
from dotfuse.lowering.number import Number

FRAGMENT = Fragment(16, 8, 32, 32, DType.F16, DType.F16)
"""Two instructions, for the two halves of a word."""
_INSTRUCTION = MatrixShape(16, 8, 16, DType.F16, DType.F32)
_SHARING = 4
"""Lanes that hold parts of the same row of a matrix."""


class Direct(Cooperative, KnownLanes):
    """`gpu/direct.py` loads its operands, each lane for itself."""

    name = "direct"

    def __init__(self, shared: Shared, thread: Index, tiling: Tiling, fragment: Fragment) -> None:
        super().__init__(shared, thread, tiling, fragment)
        zero = arith.constant(ir.F16Type.get(), 0.0)
        kinds = {role: matrix_of(16, n, DType.F16, role) for role, n in (("AOp", 16), ("BOp", 8))}
        self._blanks = {
            role: (kind, gpu.subgroup_mma_constant_matrix(kind, zero))
            for role, kind in kinds.items()
        }
        self._places = [[self.kernel.subscript(Index(i))] for i in range(8)]

    @staticmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        suits = device.can(Ability.MATRIX_LANES) and _INSTRUCTION in device.matrix_shapes
        return FRAGMENT if suits and a is b is DType.F16 else None

    @staticmethod
    def orientations(fragment: Fragment, is_b: bool) -> tuple[bool, ...]:
        return (True,)

    def lines(self) -> tuple[list[Index], list[Index]]:
        """The lines of A's tile and of B's from which this lane loads."""
        tiling, own = self.tiling, self.member // _SHARING
        return (
            [self.first_row + first + own for first in range(0, tiling.group_m, 8)],
            [self.first_column + first + own for first in range(0, tiling.group_n, 8)],
        )

    def depths(self) -> list[Index]:
        """Where its words start in each of those."""
        start = self.first_k + self.member % _SHARING * 8
        return [start + first for first in range(0, self.tiling.group_k, self.fragment.k)]

    def zeros(self) -> Values:
        """They are NaN instead if the driver puts elements in other lanes than is assumed."""
        is_wrong = self._has_other_lanes()
        start = Number(arith.constant(ir.F32Type.get(), 0.0)).where(is_wrong, math.nan)
        return [_filled(start.value)] * (self.down * self.across)

    def multiply_words(self, rows: Values, columns: Values, sums: Values) -> Values:
        """They are the words of the `lines` at one of the `depths`."""
        sums, a, b = list(sums), list(map(_halves, rows)), list(map(_halves, columns))
        rights = [[self._operand(half, "BOp") for half in halves] for halves in b]
        for i, half in itertools.product(range(self.down), range(2)):
            left = self._operand(a[2 * i][half] + a[2 * i + 1][half], "AOp")
            for place, right in enumerate(rights, i * self.across):
                sums[place] = gpu.subgroup_mma_compute(left, right[half], sums[place])
        return sums

    def scalars(self, sums: Values) -> Values:
        """This lane's elements of the matrices, in the order of `KnownLanes`."""
        places = self._places[:4]
        return [gpu.subgroup_mma_extract_thread_local(x, at) for x in sums for at in places]

    def _has_other_lanes(self) -> Number:
        """Tries a small product in which every element's lane and place make a difference."""
        f16, f32 = ir.F16Type.get(), ir.F32Type.get()
        lane = self.kernel.numeric(self.member).to_float(f16).value
        a, b = (
            self._operand([arith.constant(f16, float(x)) if x else lane for x in side], role)
            for side, role in (((0, 1, 2, 3, 4, 5, 6, 0), "AOp"), ((1, 0, 2, 4), "BOp"))
        )
        found = self.scalars([gpu.subgroup_mma_compute(a, b, _filled(arith.constant(f32, 0.0)))])
        row, pair = divmod(self.member, _SHARING)
        upper = self.kernel.numeric(row * 16 + pair * 32 + 76).to_float(f32)
        lower = self.kernel.numeric(row * 64 + pair * 160 + 118).to_float(f32)
        expected = upper, upper + 16, lower, lower + 80
        return reduce(operator.or_, map(Number.differs, map(Number, found), expected))

    def _operand(self, elements: Sequence[ir.Value], role: str) -> ir.Value:
        kind, matrix = self._blanks[role]
        for element, place in zip(elements, self._places, strict=False):
            matrix = gpu.subgroup_mma_insert_thread_local(kind, element, matrix, place)
        return matrix


def _filled(value: ir.Value) -> ir.Value:
    return gpu.subgroup_mma_constant_matrix(matrix_of(16, 8, DType.F32, "COp"), value)


def _halves(word: ir.Value) -> list[Values]:
    """The two halves of a word, as four f16 each."""
    halves = (vectors.half_of(word, half, ir.F16Type.get()) for half in range(2))
    return [[vectors.lane_of(half, i) for i in range(4)] for half in halves]
