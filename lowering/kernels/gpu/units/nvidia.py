"""The main loops on CUDA's tensor cores: mma.sync from Turing on, and Hopper's wgmma.

Both leave a warp with blocks of 16 rows by 8 columns. In each, lane `l` holds four sums: columns
`2 * (l % 4)` and the next, of row `l // 4` and then of the row 8 below.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx, vectors
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.emitter import Values, assembly
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Background, Fragment, Unit, matrix_type
from dotfuse.lowering.kernels.index import Index, unflatten
from dotfuse.lowering.kernels.shared import PANEL, Layout, Tile

WARPGROUP = 128
FP8_TYPES = {DType.F8E4M3FN, DType.F8E5M2}
_OPERAND_TYPES = {DType.F16, DType.BF16, DType.I8, DType.U8}


def _fragment(m: int, threads: int, a: DType, b: DType) -> Fragment | None:
    a, b = matrix_type(a), matrix_type(b)
    return Fragment(m, 16, 32 // a.size, threads, a, b) if {a, b} <= _OPERAND_TYPES else None


def column_of_line(line: Index, lanes: int) -> Index:
    """An order for B's tile in which each thread's sums are runs of `lanes` columns."""
    group, block, thread, within = unflatten(line, (line.high + 1, lanes // 2, 4, 2))
    return (group * 4 + thread) * lanes + block * 2 + within


class KnownLanes(Unit):
    """Its sums can be had as scalars, ordered by fragment row, then block of 8 columns."""

    def runs(self, sums: Values, lanes: int, left: int) -> list[ir.Value]:
        """This thread's sums among the `4 * lanes` columns from `left`, as a vector for each row.

        B's tile must have been in the order of `column_of_line`.
        """
        in_row = self.tiling.group_n // 2
        firsts = [i * in_row + lower for i in range(self.down) for lower in (0, 2)]
        return [
            vectors.pack(
                [sums[first + (left + lane // 2 * 8) // 2 + lane % 2] for lane in range(lanes)]
            )
            for first in firsts
        ]

    def place_of_run(self, lanes: int, left: Index, number: Index) -> tuple[Index, Index]:
        """The row and first column in the tile of one of those `runs`."""
        warp, row, thread = unflatten(self.member, (self.fragment.threads // 32, 8, 4))
        row += number // 2 * self.fragment.m + warp * 16 + number % 2 * 8
        return self.first_row + row, self.first_column + left + thread * lanes


class TensorCores(KnownLanes):
    """Its accumulators are those scalars."""

    swizzles = True

    def zeros(self) -> Values:
        return [scalar.constant(0, self.fragment.sums)] * (self.down * self.across * 8)

    def spill(self, sums: Values, to: Tile, fragments: range) -> None:
        warp, lane = divmod(self.member, 32)
        top = self._spill_row(fragments) + warp * 16 + lane // 4
        left = (self.first_column + lane % 4 * 2) * 4
        for offset, i in enumerate(fragments):
            for pair in range(self.across * 4):
                row = top + offset * self.fragment.m + pair % 2 * 8
                byte = to.word(row, Index()) * WORD + left + pair // 2 * 32
                first = (i * self.across * 4 + pair) * 2
                ptx.store_pair(self.shared, byte, sums[first : first + 2], self.fragment.sums)

    def _types(self) -> str:
        fragment = self.fragment
        return ".".join(ptx.TYPE_NAMES[dtype] for dtype in (fragment.sums, fragment.a, fragment.b))

    def _update(
        self, text: str, sums: Sequence[ir.Value], operands: Sequence[ir.Value] = ()
    ) -> Values:
        """Assembly that changes the sums in place. Operands are numbered from twice their count."""
        constraints = [f"={ptx.register_class(self.fragment.sums)}"] * len(sums)
        constraints += [*map(str, range(len(sums))), *["r"] * len(operands)]
        return assembly(text, constraints, [*sums, *operands], [sums[0].type] * len(sums))


class MmaSync(TensorCores):
    name = "mma_sync"

    @staticmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        is_shallow = device.can(Ability.SHALLOW_MATRICES) and DType.BF16 not in (a, b)
        return _fragment(16, 32, a, b) if is_shallow or device.can(Ability.WARP_MATRICES) else None

    def multiply(self, a: Tile, b: Tile, sums: Values) -> Values:
        for depth in range(0, self.tiling.group_k, self.fragment.k):
            k = self.first_k + depth
            rows = [
                self._load(a, self.first_row + i * 16, k, rows_first=True) for i in range(self.down)
            ]
            sums = self.multiply_registers(rows, b, k, sums)
        return sums

    def multiply_registers(self, rows: Sequence[Values], b: Tile, k: Index, sums: Values) -> Values:
        """One fragment's depth, with A's fragments already in registers."""
        sums = list(sums)
        for j in range(self.across):
            columns = self._load(b, self.first_column + j * 16, k, rows_first=False)
            for i, row in enumerate(rows):
                for half in range(2):
                    first = (i * self.across + j) * 8 + half * 4
                    block, operands = (
                        slice(first, first + 4),
                        [*row, *columns[half * 2 : half * 2 + 2]],
                    )
                    sums[block] = self._multiply_block(sums[block], operands)
        return sums

    def _multiply_block(self, sums: Values, operands: Values) -> Values:
        """Turing takes half of the depth at a time, and of integers also half of the rows."""
        a, b, k = operands[:4], operands[4:], self.fragment.k
        if not self.kernel.device.can(Ability.SHALLOW_MATRICES):
            return self._mma(f"m16n8k{k}", sums, a, b)
        for (upper, lower), right in zip((a[:2], a[2:]), b, strict=True):
            if self.fragment.a.is_float:
                sums = self._mma(f"m16n8k{k // 2}", sums, [upper, lower], [right])
            else:
                above = self._mma(f"m8n8k{k // 2}", sums[:2], [upper], [right])
                sums = [*above, *self._mma(f"m8n8k{k // 2}", sums[2:], [lower], [right])]
        return sums

    def _mma(self, shape: str, sums: Values, a: Values, b: Values) -> Values:
        total, first = ptx.registers(0, len(sums)), 2 * len(sums)
        text = (
            f"mma.sync.aligned.{shape}.row.col.{self._types()}."
            f"{ptx.TYPE_NAMES[self.fragment.sums]} {total}, {ptx.registers(first, len(a))}, "
            f"{ptx.registers(first + len(a), len(b))}, {total};"
        )
        return self._update(text, sums, [*a, *b])

    def _load(self, tile: Tile, row: Index, k: Index, *, rows_first: bool) -> Values:
        """A fragment's quarters. A lists both halves of its rows first; B both of its depth."""
        major, minor, line = self.member // 16, self.member // 8 % 2, self.member % 8
        lower, deeper = (minor, major) if rows_first else (major, minor)
        row, k = row + lower * 8, k + deeper * (self.fragment.k // 2)
        along_depth = tile.layout.along_depth
        word = tile.word(row + line, k) if along_depth else tile.word(row, k + line)
        return ptx.load_matrices(self.shared, word, transposed=not along_depth)


# The upper half of a matrix descriptor: groups of eight lines 1024 bytes apart, 128-byte swizzle.
DESCRIPTOR_HIGH = 1 << 30 | PANEL * PANEL


class Wgmma(TensorCores):
    """A warpgroup multiplies straight out of shared memory, while its threads go on."""

    name = "wgmma"

    @staticmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        return _fragment(64, WARPGROUP, a, b) if device.can(Ability.WARPGROUP_MATRICES) else None

    @staticmethod
    def accepts(tiling: Tiling, a: Layout, b: Layout) -> bool:
        return not (a.padding or b.padding) and (b.along_depth or tiling.group_n % 64 == 0)

    @staticmethod
    def background(tiling: Tiling) -> Background:
        lag = int(tiling.stages >= 4)
        return Background(lag, lambda: assembly(f"wgmma.wait_group.sync.aligned {lag};"))

    def multiply(self, a: Tile, b: Tile, sums: Values) -> Values:
        """The unit keeps about 14 bits of a sum of fp8 products, so it sums only one step."""
        if self.fragment.a not in FP8_TYPES:
            return self._issue(a, b, sums)
        step = self.settle(self._issue(a, b, self.zeros()))
        return [arith.addf(*pair) for pair in zip(sums, step, strict=True)]

    def _issue(self, a: Tile, b: Tile, sums: Values) -> Values:
        count, result = self.across * 8, []
        right = self._descriptor(b, self.first_column)
        for i in range(self.down):
            left = self._descriptor(a, self.first_row + i * 64)
            lines = ["wgmma.fence.sync.aligned;"] if i == 0 else []
            for depth in range(0, self.tiling.group_k, self.fragment.k):
                for name, tile, operand in (("a", a, 2 * count), ("b", b, 2 * count + 1)):
                    advance = tile.layout.word_holding(Index(), Index(depth)).offset
                    lines += [f"add.s32 low, ${operand}, {advance};"]
                    lines += [f"mov.b64 {name}, {{low, {DESCRIPTOR_HIGH}}};"]
                lines.append(self._instruction(a.layout, b.layout))
            declarations = ".reg .b64 a, b; .reg .b32 low; .reg .pred p; setp.eq.u32 p, 1, 1;"
            text = "\n".join(["{", declarations, *lines, "}"])
            result += self._update(text, sums[i * count : (i + 1) * count], [left, right])
        assembly("wgmma.commit_group.sync.aligned;")
        return result

    def settle(self, sums: Values) -> Values:
        """The wait takes the sums as operands, so that no use of them moves above it."""
        return self._update("wgmma.wait_group.sync.aligned 0;", sums)

    def _instruction(self, a: Layout, b: Layout) -> str:
        shape = f"m64n{self.tiling.group_n}k{self.fragment.k}"
        turns = f", {int(not a.along_depth)}, {int(not b.along_depth)}" * (a.dtype.size == 2)
        options = f", 1, 1{turns}"
        return (
            f"wgmma.mma_async.sync.aligned.{shape}.{self._types()} "
            f"{ptx.registers(0, self.across * 8)}, a, b, p{options if a.dtype.is_float else ''};"
        )

    def _descriptor(self, tile: Tile, row: Index) -> ir.Value:
        """The lower half: the first word's address, and the distance between panels."""
        kernel = self.kernel
        address = ptx.shared_address(self.shared, tile.word(row, self.first_k) * WORD)
        word = arith.andi(arith.shrui(address, kernel.constant(4)), kernel.constant(0x3FFF))
        return arith.ori(word, kernel.constant(tile.layout.lines * PANEL << 16))


class PersistentWgmma(Wgmma):
    """The same instructions, fed by a warpgroup that does nothing else. See `persistent.py`."""

    name = "persistent_wgmma"
