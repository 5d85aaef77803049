"""The main loops on AMD's matrix instructions: MFMA on CDNA, and WMMA on RDNA.

Both multiply blocks of 16 by 16, and lane `l` reads line `l % 16` of each operand. Each 16 lanes
are a team. The order of the depth is free as long as the operands agree on it, so a team takes one
whole word of the line, which may last for several instructions.

The operands are given in reverse, which turns the result. A lane's sums then lie in row `l % 16`,
as quads of neighbouring columns, and a quad is one word of the epilogue's tile.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, vector

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit, matrix_type
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.shared import Tile
from dotfuse.lowering.types import native_type

TEAM = 16


def _depth_of(device: Device, dtype: DType) -> int | None:
    """Of the device's instruction for operands of a type."""
    return next((shape.k for shape in device.matrix_shapes if shape.operand is dtype), None)


class AmdMatrices(Unit):
    """Accumulators are one vector for each fragment, by row and then by column."""

    ability: ClassVar[Ability]

    @classmethod
    def fragment_for(cls, device: Device, a: DType, b: DType) -> Fragment | None:
        if a is not b or not _depth_of(device, a):
            a, b = matrix_type(a), matrix_type(b)
        if not (device.can(cls.ability) and a is b and (depth := _depth_of(device, a))):
            return None
        teams = 1 if device.can(Ability.TWIN_TEAMS) else device.subgroup_size // TEAM
        return Fragment(TEAM, TEAM, max(depth, teams * WORD // a.size), device.subgroup_size, a, b)

    @staticmethod
    def orientations(fragment: Fragment, is_b: bool) -> tuple[bool, ...]:
        return (True,)

    @cached_property
    def are_twins(self) -> bool:
        return self.kernel.device.can(Ability.TWIN_TEAMS)

    @property
    def held(self) -> int:
        """A lane's sums of one fragment."""
        return TEAM * TEAM // self.fragment.threads

    def zeros(self) -> Values:
        return [scalar.constant(0, self.fragment.sums, self.held)] * (self.down * self.across)

    def multiply(self, a: Tile, b: Tile, sums: Values) -> Values:
        for depth in range(0, self.tiling.group_k, self.fragment.k):
            k = self.first_k + depth
            rows = [self._load(a, self.row_of(i), k) for i in range(self.down)]
            sums = self.multiply_registers(rows, b, k, sums)
        return sums

    def multiply_registers(self, rows: Sequence[Values], b: Tile, k: Index, sums: Values) -> Values:
        """One fragment's depth, with this lane's words of A already in registers."""
        sums, lefts = list(sums), list(map(self._operands, rows))
        for j in range(self.across):
            rights = self._operands(self._load(b, self._column_read(j), k))
            for step, right in enumerate(rights):
                for i, left in enumerate(lefts):
                    place = i * self.across + j
                    sums[place] = self._instruction(right, left[step], sums[place])
        return sums

    def spill(self, sums: Values, to: Tile, fragments: range) -> None:
        i32, top = ir.IntegerType.get_signless(32), self._spill_row(fragments) + self.member % TEAM
        for offset, i in enumerate(fragments):
            for column, quad in zip(self.columns, self.quads_of(sums, i), strict=True):
                word = to.word(top + offset * TEAM, column)
                self.shared.store(word, vectors.reinterpret(quad, i32))

    def row_of(self, i: int) -> Index:
        """This lane's row in a row of fragments."""
        return self.first_row + i * TEAM + self.member % TEAM

    @property
    def columns(self) -> list[Index]:
        """Where each of this lane's quads of a row starts."""
        team = self.member // TEAM
        own, apart = (team * 4, 2) if self.are_twins else (team * self.held, 1)
        return [
            self._column(j, own + first * apart)
            for j in range(self.across)
            for first in range(0, self.held, 4)
        ]

    def quads_of(self, sums: Values, i: int) -> Values:
        """Those of one row of fragments."""
        return [quad for x in sums[i * self.across : (i + 1) * self.across] for quad in cut(x, 4)]

    def _column(self, j: int, within: Index) -> Index:
        """The tile's column for one of a fragment's."""
        return self.first_column + j * TEAM + within

    def _column_read(self, j: int) -> Index:
        """Twins get every other line's sums, so they read the lines in an order that undoes it."""
        line = self.member % TEAM
        if self.are_twins:
            line = line // 8 * 8 + line % 2 * 4 + line % 8 // 2
        return self._column(j, line)

    def _load(self, tile: Tile, line: Index, k: Index) -> Values:
        share = self.fragment.k
        if not self.are_twins:
            share //= self.fragment.threads // TEAM
            k += self.member // TEAM * share
        firsts = range(0, share, tile.layout.per_word)
        return [self.shared.load(tile.word(line, k + first)) for first in firsts]

    @cached_property
    def depth(self) -> int:
        """Of one instruction."""
        depth = _depth_of(self.kernel.device, self.fragment.a)
        assert depth is not None
        return depth

    def _operands(self, words: Values) -> Values:
        """A lane's words, as the operands of consecutive instructions."""
        elements = vectors.reinterpret(joined(words), native_type(self.fragment.a))
        return cut(elements, vectors.lanes_in(elements) * self.depth // self.fragment.k)

    @abstractmethod
    def _instruction(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value: ...


class Mfma(AmdMatrices):
    name = "mfma"
    ability = Ability.MFMA

    def _instruction(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        return amdgpu.mfma(TEAM, TEAM, self.depth, a, b, total)


class Wmma(AmdMatrices):
    name = "wmma"
    ability = Ability.WMMA

    def _instruction(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        return amdgpu.wmma(TEAM, TEAM, self.depth, a, b, total)


def cut(value: ir.Value, lanes: int) -> Values:
    """A vector as shorter ones, or as scalars."""
    firsts = range(0, vectors.lanes_in(value), lanes)
    if lanes == 1 or len(firsts) == 1:
        return [vectors.lane_of(value, first) if lanes == 1 else value for first in firsts]
    return [vector.shuffle(value, value, list(range(first, first + lanes))) for first in firsts]


def joined(parts: Sequence[ir.Value]) -> ir.Value:
    """Vectors as one."""
    first, *others = parts
    for other in others:
        lanes = vectors.lanes_in(first) + vectors.lanes_in(other)
        first = vector.shuffle(first, other, list(range(lanes)))
    return first
