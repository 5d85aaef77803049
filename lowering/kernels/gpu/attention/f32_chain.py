"""Attention's two products in f32, on CUDA's tensor cores.

Each operand is split in registers into two terms of TF32, which takes fewer instructions than three
of bf16. The three products that matter are then a main one and two corrections.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.attention.chains import HELD, Chain, runs
from dotfuse.lowering.kernels.gpu.split.terms import ONE_TF32
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment
from dotfuse.lowering.kernels.gpu.units.nvidia import MmaSync
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.shared import Layout, Tile
from dotfuse.lowering.number import Number

_RUN = 32
"""The depth that tensor cores add up before their sums, which they cut short, are taken out."""
_MOST_PRODUCTS = 16 * 64 * 64
"""Of a warp in one step. More would spill registers, and take long to compile."""
_TF32_BITS = 0xFFFFE000
_LIFT = 2.0**12
"""A second term is multiplied by this, so that TF32 holds that of a subnormal number."""
_ROUND_UP = 1 + 2.0**-11
"""Tensor cores cut a second term to 11 bits. After this factor, that about rounds it."""

Fetch: TypeAlias = Callable[[int, int], Values]
"""The f32 scalars of a fragment, from its number and its depth."""


class F32Chain(MmaSync, Chain):
    """Its held operands stay f32. With `tf32`, it leaves out the corrections."""

    @staticmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        needed = Ability.TF32 if device.f32_products == "tf32" else Ability.QUICK_MATRICES
        suits = device.f32_products != "plain" and device.can(needed) and device.can(Ability.PTX)
        return Fragment(16, 16, 8, 32, a, b) if suits and a is b is DType.F32 else None

    @staticmethod
    def orientations(fragment: Fragment, is_b: bool) -> tuple[bool, ...]:
        return (True, False) if is_b else (True,)

    @staticmethod
    def accepts(tiling: Tiling, a: Layout, b: Layout) -> bool:
        return tiling.group_m * tiling.group_n * tiling.group_k <= _MOST_PRODUCTS

    def operand_of(self, scalars: Values) -> Values:
        return scalars

    def operand_without_nan(self, weights: Values) -> Values:
        return [arith.maxnumf(x, scalar.constant(0, DType.F32)) for x in weights]

    def multiply(self, a: Tile, b: Tile, sums: Values) -> Values:
        def load(tile: Tile, row: Index, depth: int, rows_first: bool) -> Values:
            found = self._load(tile, row, self.first_k + depth, rows_first=rows_first)
            return [arith.bitcast(ir.F32Type.get(), x) for x in found]

        return self._multiply(
            lambda i, depth: load(a, self.first_row + i * 16, depth, rows_first=True),
            lambda j, depth: load(b, self.first_column + j * 16, depth, rows_first=False),
            sums,
        )

    def multiply_held(self, operand: Values, b: Tile, sums: Values) -> Values:
        """A thread holds the depths 2q and 2q + 1 of each 8, so it loads those of B."""
        blocks = [runs(row, 4) for row in runs(operand, len(operand) // self.down)]

        def rows(i: int, depth: int) -> Values:
            return [blocks[i][depth // 8][place] for place in (0, 2, 1, 3)]

        def columns(j: int, depth: int) -> Values:
            first, k = self.first_column + self.member // 4, self.first_k + self.member % 4 * 2
            places = ((j * 16 + half, depth + deeper) for half in (0, 8) for deeper in (0, 1))
            return [self._element(b, first + column, k + line) for column, line in places]

        return self._multiply(rows, columns, sums)

    def _element(self, tile: Tile, row: Index, k: Index) -> ir.Value:
        byte = tile.word(row, k) * WORD + (k if tile.layout.along_depth else row) % 4 * 4
        return ptx.load_floats(self.shared, byte, 1)[0]

    def _multiply(self, rows: Fetch, columns: Fetch, sums: Values) -> Values:
        sums = list(sums)
        for first in range(0, self.tiling.group_k, _RUN):
            depths = range(first, min(first + _RUN, self.tiling.group_k), 8)
            lefts = [[self._terms(rows(i, k), True) for k in depths] for i in range(self.down)]
            for j in range(self.across):
                right = [self._terms(columns(j, k), False) for k in depths]
                for i, left in enumerate(lefts):
                    for half in (0, 2):
                        start = (i * self.across + j) * HELD + half * 2
                        halves = [[term[half : half + 2] for term in terms] for terms in right]
                        sums[start : start + 4] = self._add(sums[start : start + 4], left, halves)
        return sums

    def _add(self, sums: Values, left: list[list[Values]], right: list[list[Values]]) -> Values:
        """Beside an infinite operand, a correction is not finite, and the main product stands."""

        def product(pairs: list[tuple[int, int]], start: Values) -> Values:
            for a, b in zip(left, right, strict=True):
                for of_a, of_b in pairs:
                    start = self._mma("m16n8k8", start, a[of_a], b[of_b])
            return start

        if len(left[0]) == 1:
            return product([(0, 0)], sums)
        zeros, drop = ([scalar.constant(x, DType.F32)] * 4 for x in (0, 1 / _LIFT))
        corrections = map(Number, product([(0, 1), (1, 0)], zeros))
        finite = (x.like(0).where(abs(x) < math.inf, x).value for x in corrections)
        parts = map(math_ops.fma, finite, drop, product([(0, 0)], zeros))
        return list(map(arith.addf, sums, parts))

    def _terms(self, values: Values, rounds: bool) -> list[Values]:
        """Cutting is cheaper than rounding. If one side rounds, what is left out has no bias."""
        device, f32 = self.kernel.device, ir.F32Type.get()

        def rounded(x: Number) -> Number:
            return Number(ONE_TF32.registers(device, [x.value])[0])

        numbers = list(map(Number, values))
        if device.f32_products == "tf32":
            return [[rounded(x).value for x in numbers]]
        firsts = [x.bits() & _TF32_BITS for x in numbers]
        if rounds:
            pairs = zip(numbers, firsts, strict=True)
            firsts = [cut.where(abs(x) < 2.0**127, rounded(x)) for x, cut in pairs]
        rests = (x - first.bitcast(f32) for x, first in zip(numbers, firsts, strict=True))
        return [[x.value for x in firsts], [(x * (_LIFT * _ROUND_UP)).bits().value for x in rests]]

    def _types(self) -> str:
        return "f32.tf32.tf32"
