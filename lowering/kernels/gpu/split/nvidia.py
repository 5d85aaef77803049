"""f32 on CUDA's tensor cores.

Tiles of f32 stream into a ring, as for any product. At each step A is split into the registers of
the warps that use it, and B into a tile of terms.

`ldmatrix` gives a thread the depths q and q + 4 of each 8, where bf16's instructions expect 2q and
2q + 1. No sum depends on that order, so B's terms are shuffled to match.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, highest, lowest
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import ptx, vectors
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.emitter import Values, assembly
from dotfuse.lowering.kernels.gpu.split.base import Split
from dotfuse.lowering.kernels.gpu.split.terms import ONE_TF32, THREE_BF16
from dotfuse.lowering.kernels.gpu.staging import Loader, await_spare_copies
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment
from dotfuse.lowering.kernels.gpu.units.nvidia import DESCRIPTOR_HIGH, MmaSync, Wgmma
from dotfuse.lowering.kernels.index import Index, guards, unflatten
from dotfuse.lowering.kernels.shared import PANEL, Layout, Tile

_MOST_REGISTERS, _MOST_WITH_WINDOWS = 232, 200
"""For sums and operands, which leaves a thread enough for the rest."""
_REGISTERS_OF_TWO, _SPARE_REGISTERS = 128, 36
"""With no more than the first in each of 256 threads, two workgroups share a multiprocessor."""
_SPLITS = (2, 3, 4, 6, 8)
_TURNS = 2
"""Tiles of B's terms. Some warps fill one while others still multiply by the other."""


class _SplitInRegisters(Split):
    """Workgroup memory holds the tiles of B's terms, and after them the ring."""

    needs: ClassVar[Ability]
    group_rows: ClassVar[int]

    @classmethod
    def fragment_for(cls, device: Device, a: DType, b: DType) -> Fragment | None:
        return cls._fragment() if device.can(cls.needs) and cls.serves(device, a, b) else None

    @classmethod
    def _fragment(cls) -> Fragment:
        depth = 32 // cls.terms.dtype.size
        return Fragment(cls.group_rows, 16, depth, 2 * cls.group_rows, DType.F32, DType.F32)

    @classmethod
    def accepts(cls, tiling: Tiling, a: Layout, b: Layout) -> bool:
        return cls._registers(tiling) <= _MOST_REGISTERS

    @classmethod
    def suits_windows(cls, tiling: Tiling) -> bool:
        return cls._registers(tiling) <= _MOST_WITH_WINDOWS

    @classmethod
    def _registers(cls, tiling: Tiling) -> int:
        fragment = cls._fragment()
        sums = tiling.group_m * tiling.group_n // fragment.threads
        return sums + cls.held_registers(tiling, fragment)

    @classmethod
    def variants(cls, tiling: Tiling, device: Device) -> list[Tiling]:
        """A step takes long, so a short ring of shallow tiles hides the loads."""
        return [tiling] if tiling.stages <= 4 and tiling.group_k <= 64 and tiling.k <= 128 else []

    @classmethod
    def spare_words(cls, tiling: Tiling, a: Layout, b: Layout) -> int:
        return _TURNS * cls._terms_layout(tiling, b).words

    @classmethod
    def _terms_layout(cls, tiling: Tiling, b: Layout) -> Layout:
        """Lines are whole panels. Only 16-bit terms can be read across their depth."""
        found = Layout(tiling.n, tiling.k * cls.terms.count, cls.terms.dtype, padding=0)
        panel = PANEL * found.per_word
        if b.along_depth or found.dtype.size > 2:
            return replace(found, depth=ceil_div(found.depth, panel) * panel)
        return replace(found, rows=ceil_div(found.rows, panel) * panel, along_depth=False)

    def walk(self, loaders: Sequence[Loader], steps: int) -> Values:
        kernel, (a, b), stages = self.kernel, loaders, self.tiling.stages
        fits_twice = self._registers(self.tiling) + _SPARE_REGISTERS <= _REGISTERS_OF_TWO
        if fits_twice and kernel.threads == 256 and self.tiling.splits == 1:
            kernel.start_with_registers(_REGISTERS_OF_TWO)
        order = None if b.layout.along_depth else b.row_of
        streams = [a, b := replace(b, row_of=None) if order else b]
        layout, ahead = self._terms_layout(self.tiling, b.layout), min(stages, highest(steps))
        early = [loader for loader in streams if kernel.starts_early and loader.is_constant]

        def in_ring(loader: Loader, step: Index) -> Tile:
            start = _TURNS * layout.words + step % stages * (a.layout.words + b.layout.words)
            return Tile(loader.layout, start + a.layout.words * (loader is b))

        def begin(chosen: Sequence[Loader], step: Index, _: Values) -> Values:
            for loader in chosen:
                loader.begin(step, in_ring(loader, step).start)
            return []

        def starting(step: Index, _: Values) -> Values:
            begin([loader for loader in streams if loader not in early], step, [])
            ptx.commit_copies()
            return []

        def refill(step: Index) -> None:
            if ahead < highest(steps):
                with kernel.when(guards(step, steps)):
                    begin(streams, step.confined(steps), [])
            ptx.commit_copies()

        def one_step(step: Index, sums: Values) -> Values:
            """Past its barrier, its terms and the next tiles are in place, and its own are free."""
            rows = [self._load_a(in_ring(a, step), i) for i in range(self.down)]
            terms = Tile(layout, step % _TURNS * layout.words)
            self._split_b(in_ring(b, step), terms, b.thread, order)
            ptx.await_copies(max(ahead - 2, 0))
            ptx.publish_copies(kernel.device)
            kernel.barrier()
            return self._add_step(rows, terms, sums, partial(refill, step + ahead))

        kernel.loop(ahead, partial(begin, early))
        kernel.await_inputs()
        kernel.loop(ahead, starting)
        ptx.await_copies(ahead - 1)
        kernel.barrier()
        sums = kernel.loop(steps, one_step, self.zeros())
        await_spare_copies(ahead, lowest(steps))
        return self._finished(sums, self._place, loaders, steps) if self.terms.is_exact else sums

    @abstractmethod
    def _add_step(
        self, rows: Sequence[Values], b: Tile, sums: Values, refill: Callable[[], None]
    ) -> Values:
        """Adds one step's products, given `_load_a` of each row of fragments. Calls `refill`."""

    def _products(self) -> Iterator[tuple[int, int]]:
        """For each instruction, the smallest first: the number of its fragment in `_split_a`, and
        its depth in the tile of B's terms."""
        tiling, count = self.tiling, self.terms.count
        for pairs in self.terms.pairs():
            for number, depth in enumerate(range(0, tiling.group_k, self.fragment.k)):
                yield from ((number * count + a, depth + b * tiling.k) for a, b in pairs)

    def _place(self, number: Index) -> tuple[Index, Index]:
        i, block, lower, second = unflatten(number, (self.down, self.across * 2, 2, 2))
        warp, row, pair = unflatten(self.member, (self.fragment.threads // 32, 8, 4))
        row += self.first_row + i * self.fragment.m + warp * 16 + lower * 8
        return row, self.first_column + block * 8 + pair * 2 + second

    def _load_a(self, tile: Tile, i: int) -> Values:
        """Four f32 for each 8 of the depth, in a row of fragments."""
        warp, deeper, line = unflatten(self.member, (self.fragment.threads // 32, 2, 16))
        row, k = self.first_row + i * self.fragment.m + warp * 16 + line, self.first_k + deeper * 4
        words = (tile.word(row, k + depth) for depth in range(0, self.tiling.group_k, 8))
        loaded = (ptx.load_matrices(self.shared, word, transposed=False) for word in words)
        return [arith.bitcast(ir.F32Type.get(), x) for four in loaded for x in four]

    def _split_a(self, values: Values) -> list[Values]:
        """The four registers of each term of each fragment."""
        device, each = self.kernel.device, self.terms.dtype.size
        registers = [
            self.terms.registers(device, values[first + i : first + 4 : each])
            for first in range(0, len(values), 4)
            for i in range(each)
        ]
        fragments = (registers[first : first + 4] for first in range(0, len(registers), 4))
        return [list(term) for fragment in fragments for term in zip(*fragment, strict=True)]

    def _split_b(
        self, source: Tile, to: Tile, thread: Index, order: Callable[[Index], Index] | None
    ) -> None:
        """Eight neighbouring threads take eight lines, whose words lie in different banks.

        `order` gives the row of the source for each row of terms. It keeps pairs together.
        """
        layout, kernel, per_word = source.layout, self.kernel, to.layout.per_word
        height = 1 if layout.along_depth == to.layout.along_depth else 4
        grid = layout.lines // (8 * height), layout.line_words * 4 // per_word, 8

        def quad(row: Index, k: Index) -> Values:
            found = vectors.reinterpret(self.shared.load(source.word(row, k)), ir.F32Type.get())
            return [vectors.lane_of(found, lane) for lane in range(4)]

        def pair(row: Index, k: Index) -> Values:
            return ptx.load_floats(self.shared, source.word(row, k) * WORD + row % 4 * 4, 2)

        def split_run(band: Index, run: Index, within: Index) -> None:
            line, along = (band * 8 + within) * height, run * per_word
            if height > 1:  # It turns a block of 4 by 4.
                along = (run - run % 4 + (run % 4 ^ within // 2)) * per_word
                quads = [quad(along, line + i) for i in range(4)]
                for i, depths in enumerate(zip(*quads, strict=True)):
                    self._store_terms(depths, to, along + i, line)
            elif layout.along_depth:
                quads = [quad(line, along + i) for i in range(0, per_word, 4)]
                shuffled = [x for lane in zip(*quads, strict=True) for x in lane]
                self._store_terms(shuffled, to, line, along)
            else:
                k = band * 8 + within % 4 * 2 + within // 4
                if order:
                    values = [x for i in range(0, 8, 2) for x in pair(order(along + i), line)]
                else:
                    values = quad(along, line) + quad(along + 4, line)
                self._store_terms(values, to, along, k)

        count = grid[0] * grid[1] * 8
        for slot in (thread + first for first in range(0, count, kernel.threads)):
            with kernel.when(guards(slot, count)):
                split_run(*unflatten(slot.confined(count), grid))

    def _store_terms(self, values: Sequence[ir.Value], to: Tile, row: Index, k: Index) -> None:
        """One word of each term."""
        each, device = len(values) // 4, self.kernel.device
        parts = (values[first : first + each] for first in range(0, len(values), each))
        registers = [self.terms.registers(device, part) for part in parts]
        for term, word in enumerate(zip(*registers, strict=True)):
            self.shared.store(to.word(row, k + term * self.tiling.k), vectors.pack(word))

    def _with_step(self, sums: Values, add_to: Callable[[Values | None], Values]) -> Values:
        """Tensor cores cut their sums short, so exact terms are summed there for only a step."""
        return list(map(arith.addf, sums, add_to(None))) if self.terms.is_exact else add_to(sums)

    def _types(self) -> str:
        name = "bf16" if self.terms.dtype is DType.BF16 else "tf32"
        return f"f32.{name}.{name}"


class _SplitMmaSync(_SplitInRegisters, MmaSync):
    needs, group_rows = Ability.WARP_MATRICES, 16

    @classmethod
    def variants(cls, tiling: Tiling, device: Device) -> list[Tiling]:
        is_outdone = device.can(Ability.WARPGROUP_MATRICES) and tiling.m >= 64
        return [] if is_outdone else super().variants(tiling, device)

    @classmethod
    def held_registers(cls, tiling: Tiling, fragment: Fragment) -> int:
        size = cls.terms.count * cls.terms.dtype.size
        terms = (tiling.group_m + fragment.n) * tiling.group_k * size // (4 * fragment.threads)
        return terms + tiling.group_m // 2

    def _add_step(
        self, rows: Sequence[Values], b: Tile, sums: Values, refill: Callable[[], None]
    ) -> Values:
        refill()
        sums, lefts = list(sums), list(map(self._split_a, rows))
        for j in range(self.across):
            places = [(i * self.across + j) * 8 + n for i in range(self.down) for n in range(8)]
            strip = self._with_step([sums[n] for n in places], partial(self._add_to, lefts, b, j))
            for number, total in zip(places, strip, strict=True):
                sums[number] = total
        return sums

    def _add_to(self, lefts: list[list[Values]], b: Tile, j: int, sums: Values | None) -> Values:
        """One column of fragments. Instructions that depend on each other are kept apart."""
        sums, rights = sums or self.zeros()[: self.down * 8], {}
        for number, depth in self._products():
            if depth not in rights:
                place = self.first_column + j * 16, self.first_k + depth
                rights[depth] = self._load(b, *place, rows_first=False)
            for first in range(0, len(sums), 4):
                operands = lefts[first // 8][number], rights[depth][first % 8 // 2 :][:2]
                block = slice(first, first + 4)
                sums[block] = self._mma(f"m16n8k{self.fragment.k}", sums[block], *operands)
        return sums


class _SplitWgmma(_SplitInRegisters, Wgmma):
    """It takes one row of fragments at a time, which needs registers for only that one's step."""

    needs, group_rows = Ability.WARPGROUP_MATRICES, 64

    @classmethod
    def held_registers(cls, tiling: Tiling, fragment: Fragment) -> int:
        terms = tiling.group_k * cls.terms.count * cls.terms.dtype.size // 8
        waiting = (tiling.group_m - fragment.m) * tiling.group_k // fragment.threads
        return terms + waiting + tiling.group_n // 2 * cls.terms.is_exact

    @classmethod
    def accepts(cls, tiling: Tiling, a: Layout, b: Layout) -> bool:
        starts_panels = tiling.groups_n == 1 or tiling.group_n % 64 == 0
        return starts_panels and super().accepts(tiling, a, b)

    def _add_step(
        self, rows: Sequence[Values], b: Tile, sums: Values, refill: Callable[[], None]
    ) -> Values:
        def add_to(i: int, sums: Values | None) -> Values:
            sums = self._start_row(self._split_a(rows[i]), b, sums or [])
            if i == 0:
                refill()
            return self.settle(sums)

        count = self.across * 8
        lines = (sums[i * count : (i + 1) * count] for i in range(self.down))
        return [
            x for i, line in enumerate(lines) for x in self._with_step(line, partial(add_to, i))
        ]

    def _start_row(self, left: list[Values], b: Tile, sums: Values) -> Values:
        """With no sums, it starts new ones."""
        count, layout = self.across * 8, b.layout
        first, operands = count + len(sums), [self._descriptor(b, self.first_column)]
        shape = f"m64n{self.tiling.group_n}k{self.fragment.k}"
        turned = f", {int(not layout.along_depth)}" if layout.dtype.size == 2 else ""
        lines = ["{ .reg .b64 b; .reg .b32 low; wgmma.fence.sync.aligned;"]
        for position, (number, depth) in enumerate(self._products()):
            advance, adds = layout.word_holding(Index(), Index(depth)).offset, position or sums
            lines += [
                f"add.s32 low, ${first}, {advance}; mov.b64 b, {{low, {DESCRIPTOR_HIGH}}};",
                f"wgmma.mma_async.sync.aligned.{shape}.{self._types()} {ptx.registers(0, count)}, "
                f"{ptx.registers(first + 1 + number * 4, 4)}, b, {int(bool(adds))}, 1, 1{turned};",
            ]
        operands += [register for fragment in left for register in fragment]
        text = "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])
        if sums:
            return self._update(text, sums, operands)
        constraints = ["=f"] * count + ["r"] * len(operands)
        return assembly(text, constraints, operands, [ir.F32Type.get()] * count)


class WgmmaX6(_SplitWgmma):
    name, terms, reorders_rows = "wgmma_x6", THREE_BF16, True

    @classmethod
    def variants(cls, tiling: Tiling, device: Device) -> list[Tiling]:
        """Tiles with the shallowest steps may also share their depth among a cluster."""
        found = super().variants(tiling, device)
        is_plain = (tiling.k, tiling.groups_k, tiling.groups_n, tiling.stages) == (32, 1, 1, 3)
        counts = _SPLITS if is_plain and tiling.group_m == 64 else ()
        return found + [replace(x, splits=count) for x in found for count in counts]


class WgmmaTf32(_SplitWgmma):
    name, terms = "wgmma_tf32", ONE_TF32


class MmaSyncX6(_SplitMmaSync):
    name, terms = "mma_sync_x6", THREE_BF16


class MmaSyncTf32(_SplitMmaSync):
    name, terms = "mma_sync_tf32", ONE_TF32
