"""Matrix units whose sums lie in known lanes, where the next product wants its first operand.

NVIDIA's give and take scalars, in the order that `units/nvidia.py` describes.
"""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import ClassVar

from iree.compiler import ir
from iree.compiler.dialects import arith, gpu

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx, vectors
from dotfuse.lowering.kernels.emitter import Values, assembly
from dotfuse.lowering.kernels.gpu.staging import word_of
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.gpu.units.cooperative import Cooperative, matrix_of
from dotfuse.lowering.kernels.gpu.units.nvidia import DESCRIPTOR_HIGH, MmaSync, Wgmma
from dotfuse.lowering.kernels.index import Index, guards
from dotfuse.lowering.kernels.shared import Layout, Tile
from dotfuse.lowering.number import Number

HELD = 8
"""The elements that a thread holds of a block of 16 by 16."""

_COOPERATIVE_ORDER = (0, 1, 4, 5, 2, 3, 6, 7)
"""For each of those elements, its number in a cooperative matrix, which lists them row by row."""


class Chain(Unit):
    checking_words: ClassVar[int] = 0

    def checked(self, factors: Values, thread: Index, first_word: int) -> Values:
        """Some factors of the results, or NaN if the elements do not lie where they should."""
        return factors

    def products(self, queries: Tile, keys: Tile) -> Values:
        return self.multiply(queries, keys, self.zeros())

    @abstractmethod
    def mix(self, weights: Values, values: Tile, sums: Values, *, clears_nan: bool) -> Values:
        """Adds the weights times the values. The weights lie as `products` left the scores."""

    def _blocks(self, weights: Values) -> Iterator[tuple[Index, list[Values]]]:
        """Each depth of 16, with the block there of each row of fragments."""
        blocks, deep = _runs(weights, HELD), self.tiling.k // 16
        return ((Index(j * 16), blocks[j::deep]) for j in range(deep))


def _runs(values: Values, length: int) -> list[Values]:
    return [values[first : first + length] for first in range(0, len(values), length)]


def _registers(block: Values, dtype: DType, clears_nan: bool) -> Values:
    pairs = [ptx.pack_pair(low, high, dtype) for low, high in _runs(block, 2)]
    if not clears_nan:
        return pairs
    text, zero = f"max.{ptx.TYPE_NAMES[dtype]}x2 $0, $1, $2;", scalar.constant(0, DType.I32)
    return [assembly(text, ["=r", "r", "r"], [x, zero], [x.type], pure=True)[0] for x in pairs]


class WarpChain(MmaSync, Chain):
    @staticmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        """Turing lacks the instructions that pack the weights."""
        return MmaSync.fragment_for(device, a, b) if device.can(Ability.WARP_MATRICES) else None

    def mix(self, weights: Values, values: Tile, sums: Values, *, clears_nan: bool) -> Values:
        for k, blocks in self._blocks(weights):
            rows = [_registers(block, self.fragment.a, clears_nan) for block in blocks]
            sums = self.multiply_registers(rows, values, k, sums)
        return sums


class WarpgroupChain(Wgmma, Chain):
    """A warpgroup has one row of fragments, and waits for each product while others go on."""

    def products(self, queries: Tile, keys: Tile) -> Values:
        count, lines = self.across * HELD, []
        for depth in range(0, self.tiling.k, self.fragment.k):
            lines += [self._advanced("a", count, queries, depth)]
            lines += [self._advanced("b", count + 1, keys, depth)]
            lines += [f"{self._start()}, a, b, {'p' if depth else 'fresh'}, 1, 1, 0, 0;"]
        operands = [self._descriptor(queries, self.first_row), self._descriptor(keys, Index())]
        kinds = [ir.F32Type.get()] * count
        return assembly(self._awaited(lines), ["=f"] * count + ["r", "r"], operands, kinds)

    def mix(self, weights: Values, values: Tile, sums: Values, *, clears_nan: bool) -> Values:
        operands, lines = [self._descriptor(values, Index())], []
        for k, (block,) in self._blocks(weights):
            registers = ptx.registers(2 * len(sums) + len(operands), 4)
            lines += [self._advanced("b", 2 * len(sums), values, k.offset)]
            lines += [f"{self._start()}, {registers}, b, p, 1, 1, 1;"]
            operands += _registers(block, self.fragment.a, clears_nan)
        return self._update(self._awaited(lines), sums, operands)

    def _start(self) -> str:
        shape, sums = f"m64n{self.tiling.n}k16", ptx.registers(0, self.across * HELD)
        return f"wgmma.mma_async.sync.aligned.{shape}.{self._types()} {sums}"

    @staticmethod
    def _advanced(name: str, operand: int, tile: Tile, depth: int) -> str:
        advance = tile.layout.word_holding(Index(), Index(depth)).offset
        return f"add.s32 low, ${operand}, {advance}; mov.b64 {name}, {{low, {DESCRIPTOR_HIGH}}};"

    @staticmethod
    def _awaited(lines: list[str]) -> str:
        return "\n".join(
            [
                "{ .reg .b64 a, b; .reg .b32 low; .reg .pred p, fresh;",
                "setp.eq.u32 p, 1, 1; setp.eq.u32 fresh, 0, 1; wgmma.fence.sync.aligned;",
                *lines,
                "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; }",
            ]
        )


class CooperativeChain(Cooperative, Chain):
    """Vulkan leaves the lanes of a matrix to the driver, so this needs `Ability.MATRIX_LANES`."""

    checking_words = 3 * 32

    @staticmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        known = Fragment(16, 16, 16, 32, DType.F16, DType.F16)
        suits = device.can(Ability.MATRIX_LANES) and Cooperative.fragment_for(device, a, b) == known
        return known if suits else None

    def zeros(self) -> Values:
        return [scalar.constant(0, DType.F32)] * (self.down * self.across * HELD)

    def products(self, queries: Tile, keys: Tile) -> Values:
        return self._scalars(self.multiply(queries, keys, super().zeros()))

    def mix(self, weights: Values, values: Tile, sums: Values, *, clears_nan: bool) -> Values:
        if clears_nan:
            weights = [arith.maxnumf(x, scalar.constant(0, DType.F32)) for x in weights]
        weights = [arith.truncf(ir.F16Type.get(), weight) for weight in weights]
        matrices, right = self._sums(sums), matrix_of(16, 16, DType.F16, "BOp")
        for k, blocks in self._blocks(weights):
            rows = [self._matrix(block, DType.F16, "AOp") for block in blocks]
            for j in range(self.across):
                column = self._load(right, values, Index(j * 16), k, by_column=False)
                for i, row in enumerate(rows):
                    place = i * self.across + j
                    matrices[place] = gpu.subgroup_mma_compute(row, column, matrices[place])
        return self._scalars(matrices)

    def checked(self, factors: Values, thread: Index, first_word: int) -> Values:
        """Loads both kinds of matrix from tables in which each element is its own number."""
        kernel, lane, tables = self.kernel, self.member, []

        def numbers(first: Index, offsets: Iterable[int]) -> Values:
            start = kernel.numeric(first).to_float(ir.F32Type.get())
            return [(start + offset).value for offset in offsets]

        for dtype, role in ((DType.F32, "COp"), (DType.F16, "AOp")):
            layout = Layout(16, 16, dtype, padding=0)
            with kernel.when(guards(thread, 32)):
                for word in (thread + first for first in range(0, layout.words, 32)):
                    quads = _runs(numbers(word * layout.per_word, range(layout.per_word)), 4)
                    table = word_of(list(map(vectors.pack, quads)), layout)
                    self.shared.store(word + first_word, table)
            tables.append((Tile(layout, Index(first_word)), role))
            first_word += layout.words
        kernel.barrier()
        offsets = (i % 2 + i // 2 % 2 * 8 * 16 + i // 4 * 8 for i in range(HELD))
        expected, differences = numbers(lane // 4 * 16 + lane % 4 * 2, offsets), []
        for tile, role in tables:
            kind, start = matrix_of(16, 16, tile.layout.dtype, role), kernel.subscript(tile.start)
            matrix = gpu.subgroup_mma_load_matrix(
                kind, self.shared.memory, [start], self._pitch(tile)
            )
            for found, number in zip(self._scalars([matrix]), expected, strict=True):
                differences.append(Number(found).to_float(number.type).differs(Number(number)))
        is_wrong = reduce(operator.or_, differences)
        return [Number(factor).where(is_wrong, math.nan).value for factor in factors]

    def spill(self, sums: Values, to: Tile, fragments: range) -> None:
        super().spill(self._sums(sums), to, fragments)

    def _sums(self, scalars: Values) -> Values:
        return [self._matrix(block, DType.F32, "COp") for block in _runs(scalars, HELD)]

    def _matrix(self, block: Values, dtype: DType, role: str) -> ir.Value:
        kind = matrix_of(16, 16, dtype, role)
        matrix = gpu.subgroup_mma_constant_matrix(kind, arith.constant(block[0].type, 0.0))
        for i, element in zip(_COOPERATIVE_ORDER, block, strict=True):
            place = [self.kernel.subscript(Index(i))]
            matrix = gpu.subgroup_mma_insert_thread_local(kind, element, matrix, place)
        return matrix

    def _scalars(self, matrices: Values) -> Values:
        places = [[self.kernel.subscript(Index(i))] for i in _COOPERATIVE_ORDER]
        return [gpu.subgroup_mma_extract_thread_local(x, at) for x in matrices for at in places]
