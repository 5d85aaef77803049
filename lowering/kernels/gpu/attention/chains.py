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
from dotfuse.dialects.dims import ceil_div
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx, vectors
from dotfuse.lowering.kernels.emitter import Values, assembly
from dotfuse.lowering.kernels.gpu.staging import word_of
from dotfuse.lowering.kernels.gpu.tiling import Tiling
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
_PANEL_WIDTH = 64
"""The 16-bit floats in a line of a swizzled panel."""


class Chain(Unit):
    """As it stands, for PTX. Its sums are scalars there, and its operands are pairs in an i32."""

    checking_words: ClassVar[int] = 0

    def checked(self, factors: Values, thread: Index, first_word: int) -> Values:
        """Some factors of the results, or NaN if the elements do not lie where they should."""
        return factors

    def scalars(self, sums: Values) -> Values:
        return sums

    def sums_of(self, scalars: Values) -> Values:
        return scalars

    def operand_of(self, scalars: Values) -> Values:
        """Rounds f32 scalars that lie as sums do, to be the first operand of a product."""
        return [ptx.pack_pair(low, high, self.fragment.a) for low, high in runs(scalars, 2)]

    def operand_without_nan(self, weights: Values) -> Values:
        """`operand_of`, with 0 for NaN. No weight is negative."""
        text = f"max.{ptx.TYPE_NAMES[self.fragment.a]}x2 $0, $1, $2;"
        pairs = ([pair, scalar.constant(0, DType.I32)] for pair in self.operand_of(weights))
        return [assembly(text, ["=r", "r", "r"], x, [x[0].type], pure=True)[0] for x in pairs]

    def all_agree(self, condition: Number) -> Number:
        """Whether it holds in the whole warp."""
        text = "vote.sync.all.pred $0, $1, 0xffffffff;"
        return Number(assembly(text, ["=b", "b"], [condition.value], [condition.value.type])[0])

    @abstractmethod
    def multiply_held(self, operand: Values, b: Tile, sums: Values) -> Values:
        """`multiply`, with a result of `operand_of` in place of the first tile."""

    def _blocks(self, operand: Values) -> Iterator[tuple[Index, list[Values]]]:
        """Each depth of 16, with the block there of each row of fragments."""
        deep = self.tiling.group_k // 16
        blocks = runs(operand, len(operand) // (self.down * deep))
        return ((self.first_k + j * 16, blocks[j::deep]) for j in range(deep))


def runs(values: Values, length: int) -> list[Values]:
    return [values[first : first + length] for first in range(0, len(values), length)]


class WarpChain(MmaSync, Chain):
    @staticmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        """Turing lacks the instructions that pack the weights."""
        return MmaSync.fragment_for(device, a, b) if device.can(Ability.WARP_MATRICES) else None

    def multiply_held(self, operand: Values, b: Tile, sums: Values) -> Values:
        for k, rows in self._blocks(operand):
            sums = self.multiply_registers(rows, b, k, sums)
        return sums


class WarpgroupChain(Wgmma, Chain):
    """A warpgroup has one row of fragments. Its products run on until it is told to `settle`."""

    @classmethod
    def layout(cls, rows: int, depth: int, dtype: DType, along_depth: bool = True) -> Layout:
        """Lines are padded to whole panels, and the instructions leave that padding out."""
        if along_depth:
            depth = ceil_div(depth, _PANEL_WIDTH) * _PANEL_WIDTH
        else:
            rows = ceil_div(rows, _PANEL_WIDTH) * _PANEL_WIDTH
        return Layout(rows, depth, dtype, along_depth, padding=0)

    @staticmethod
    def accepts(tiling: Tiling, a: Layout, b: Layout) -> bool:
        return True

    def products(self, queries: Tile, keys: Tile) -> Values:
        count, lines = self.across * HELD, []
        for depth in range(0, self.tiling.k, self.fragment.k):
            lines += [self._advanced("a", count, queries, depth)]
            lines += [self._advanced("b", count + 1, keys, depth)]
            lines += [f"{self._start()}, a, b, {'p' if depth else 'fresh'}, 1, 1, 0, 0;"]
        operands = [
            self._descriptor(queries, self.first_row),
            self._descriptor(keys, self.first_column),
        ]
        kinds = [ir.F32Type.get()] * count
        return assembly(self._as_group(lines), ["=f"] * count + ["r", "r"], operands, kinds)

    def multiply_held(self, operand: Values, b: Tile, sums: Values) -> Values:
        first, lines = 2 * len(sums), []
        for number in range(self.tiling.group_k // 16):
            lines += [self._advanced("b", first, b, number * 16)]
            block = ptx.registers(first + 1 + number * 4, 4)
            lines += [f"{self._start()}, {block}, b, p, 1, 1, 1;"]
        return self._update(self._as_group(lines), sums, [self._descriptor(b, Index()), *operand])

    def _start(self) -> str:
        shape, sums = f"m64n{self.tiling.group_n}k16", ptx.registers(0, self.across * HELD)
        return f"wgmma.mma_async.sync.aligned.{shape}.{self._types()} {sums}"

    @staticmethod
    def _advanced(name: str, operand: int, tile: Tile, depth: int) -> str:
        advance = tile.layout.word_holding(Index(), Index(depth)).offset
        return f"add.s32 low, ${operand}, {advance}; mov.b64 {name}, {{low, {DESCRIPTOR_HIGH}}};"

    @staticmethod
    def _as_group(lines: list[str]) -> str:
        return "\n".join(
            [
                "{ .reg .b64 a, b; .reg .b32 low; .reg .pred p, fresh;",
                "setp.eq.u32 p, 1, 1; setp.eq.u32 fresh, 0, 1; wgmma.fence.sync.aligned;",
                *lines,
                "wgmma.commit_group.sync.aligned; }",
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

    def scalars(self, sums: Values) -> Values:
        places = [[self.kernel.subscript(Index(i))] for i in _COOPERATIVE_ORDER]
        return [gpu.subgroup_mma_extract_thread_local(x, at) for x in sums for at in places]

    def sums_of(self, scalars: Values) -> Values:
        return [self._matrix(block, DType.F32, "COp") for block in runs(scalars, HELD)]

    def operand_of(self, scalars: Values) -> Values:
        halves = [arith.truncf(ir.F16Type.get(), x) for x in scalars]
        return [self._matrix(block, DType.F16, "AOp") for block in runs(halves, HELD)]

    def operand_without_nan(self, weights: Values) -> Values:
        return self.operand_of([arith.maxnumf(x, scalar.constant(0, DType.F32)) for x in weights])

    def all_agree(self, condition: Number) -> Number:
        scope = {"execution_scope": ir.Attribute.parse("#spirv.scope<Subgroup>")}
        kind, operands = [condition.value.type], [condition.value]
        return Number(ir.Operation.create("spirv.GroupNonUniformAll", kind, operands, scope).result)

    def multiply_held(self, operand: Values, b: Tile, sums: Values) -> Values:
        sums, right = list(sums), matrix_of(16, 16, DType.F16, "BOp")
        for k, rows in self._blocks(operand):
            for j in range(self.across):
                column = self._load(right, b, self.first_column + j * 16, k, b.layout.along_depth)
                for i, (row,) in enumerate(rows):
                    place = i * self.across + j
                    sums[place] = gpu.subgroup_mma_compute(row, column, sums[place])
        return sums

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
                    quads = runs(numbers(word * layout.per_word, range(layout.per_word)), 4)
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
            for found, number in zip(self.scalars([matrix]), expected, strict=True):
                differences.append(Number(found).to_float(number.type).differs(Number(number)))
        is_wrong = reduce(operator.or_, differences)
        return [Number(factor).where(is_wrong, math.nan).value for factor in factors]

    def _matrix(self, block: Values, dtype: DType, role: str) -> ir.Value:
        kind = matrix_of(16, 16, dtype, role)
        matrix = gpu.subgroup_mma_constant_matrix(kind, arith.constant(block[0].type, 0.0))
        for i, element in zip(_COOPERATIVE_ORDER, block, strict=True):
            place = [self.kernel.subscript(Index(i))]
            matrix = gpu.subgroup_mma_insert_thread_local(kind, element, matrix, place)
        return matrix
