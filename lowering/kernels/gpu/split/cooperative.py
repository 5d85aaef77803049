"""f32 on Vulkan's cooperative matrices of bf16. Operands are split on their way into the tiles."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import gpu

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.split.base import Split
from dotfuse.lowering.kernels.gpu.split.terms import THREE_BF16, TWO_BF16, Terms
from dotfuse.lowering.kernels.gpu.staging import Loader, stream_tiles
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment
from dotfuse.lowering.kernels.gpu.units.cooperative import BF16_MATRICES, Cooperative, matrix_of
from dotfuse.lowering.kernels.index import Coordinates, Index, guards, unflatten
from dotfuse.lowering.kernels.shared import Layout, Tile
from dotfuse.lowering.number import Number

_FEWEST_SUMS = 64 * 96


class _SplitCooperative(Split, Cooperative):
    @classmethod
    def fragment_for(cls, device: Device, a: DType, b: DType) -> Fragment | None:
        narrow = Cooperative.fragment_for(device, cls.terms.dtype, cls.terms.dtype)
        return replace(narrow, a=a, b=b) if narrow and cls.serves(device, a, b) else None

    @classmethod
    def variants(cls, tiling: Tiling, device: Device) -> list[Tiling]:
        """Each step waits long for its loads, so small tiles are slower than plain f32."""
        pays = tiling.stages == 1 and tiling.m * tiling.n >= _FEWEST_SUMS
        return [tiling] if pays or device.can(Ability.EMULATED) else []

    @classmethod
    def spare_words(cls, tiling: Tiling, a: Layout, b: Layout) -> int:
        """Tiles of terms take the place of those of f32."""
        return tiling.stages * sum(_layout_of(cls.terms, x).words - x.words for x in (a, b))

    @classmethod
    def held_registers(cls, tiling: Tiling, fragment: Fragment) -> int:
        halves = (tiling.group_n + fragment.m) * fragment.k * cls.terms.count
        return halves // (2 * fragment.threads)

    def walk(self, loaders: Sequence[Loader], steps: int) -> Values:
        def multiply(step: Index, tiles: Sequence[Tile], sums: Values) -> Values:
            return self.multiply(tiles[0], tiles[1], sums)

        splitting = [_SplittingLoader.of(loader, self.terms) for loader in loaders]
        sums = stream_tiles(splitting, steps, self.tiling.stages, multiply, self.zeros())
        fragment, kernel = self.fragment, self.kernel
        held = fragment.m * fragment.n // fragment.threads
        slots = [[kernel.subscript(Index(i))] for i in range(held)]
        numbering = self._numbering(sums[0].type)
        numbers = [gpu.subgroup_mma_extract_thread_local(numbering, at) for at in slots]

        def place(number: Index) -> tuple[Index, Index]:
            i, j, slot = unflatten(number, (self.down, self.across, held))
            found = Number(numbers[0])
            for other in range(1, held):
                found = found.where(kernel.numeric(slot).equals(other), Number(numbers[other]))
            row, column = divmod(kernel.index_of(found, held * fragment.threads), fragment.n)
            return (
                self.first_row + i * fragment.m + row,
                self.first_column + j * fragment.n + column,
            )

        scalars = [gpu.subgroup_mma_extract_thread_local(x, at) for x in sums for at in slots]
        finished, sums = iter(self._finished(scalars, place, loaders, steps)), self.zeros()
        for number, at in itertools.product(range(len(sums)), slots):
            matrix = sums[number]
            sums[number] = gpu.subgroup_mma_insert_thread_local(
                matrix.type, next(finished), matrix, at
            )
        return sums

    def _numbering(self, kind: ir.Type) -> ir.Value:
        """Sums that count up in row order. Vulkan has no other way to tell which a thread holds."""
        fragment, kernel = self.fragment, self.kernel
        table = Tile(Layout(fragment.m, fragment.n, DType.F32, padding=0), Index())
        kernel.barrier()
        with kernel.when(guards(self.slice + self.band + self.strip, 1)):
            for first in range(0, table.layout.words, fragment.threads):
                word = self.member + first
                start = kernel.numeric(word * 4).to_float(ir.F32Type.get())
                self.shared.store(word, vectors.pack([(start + i).bits().value for i in range(4)]))
        kernel.barrier()
        return self._load(kind, table, Index(), Index(), by_column=False)

    def multiply(self, a: Tile, b: Tile, sums: Values) -> Values:
        """Matrix cores cut their sums short, so exact terms are summed there only briefly."""
        fragment, terms = self.fragment, self.terms
        if terms.dtype is DType.BF16:
            self.kernel.mark(BF16_MATRICES)
        left = matrix_of(fragment.m, fragment.k, terms.dtype, "AOp")
        right = matrix_of(fragment.k, fragment.n, terms.dtype, "BOp")
        zeros, by_column = self.zeros()[: self.across], b.layout.along_depth

        def one_depth(step: Coordinates, sums: Values) -> Values:
            k, sums = self.first_k + step[0] * fragment.k, list(sums)
            depths = [k + number * self.tiling.k for number in range(terms.count)]
            starts = [self.first_column + j * fragment.n for j in range(self.across)]
            columns = [[self._load(right, b, j, k, by_column) for j in starts] for k in depths]
            for i in range(self.down):
                first = self.first_row + i * fragment.m
                line = slice(i * self.across, (i + 1) * self.across)
                rows = [self._load(left, a, first, k, by_column=False) for k in depths]
                parts = zeros if terms.is_exact else sums[line]
                for of_a, of_b in (pair for group in terms.pairs() for pair in group):
                    pairs = zip(columns[of_b], parts, strict=True)
                    parts = [gpu.subgroup_mma_compute(rows[of_a], *pair) for pair in pairs]
                if terms.is_exact:
                    parts = list(map(_added, sums[line], parts))
                sums[line] = parts
            return sums

        return self.kernel.nest(
            [self.tiling.group_k // fragment.k], one_depth, sums, self.kernel.unroll(2)
        )


def _layout_of(terms: Terms, whole: Layout) -> Layout:
    return replace(whole, depth=whole.depth * terms.count, dtype=terms.dtype)


def _added(a: ir.Value, b: ir.Value) -> ir.Value:
    return gpu.subgroup_mma_elementwise(a.type, [a, b], gpu.MMAElementwiseOp.ADDF)


class CooperativeX6(_SplitCooperative):
    name, terms = "cooperative_x6", THREE_BF16


class CooperativeX3(_SplitCooperative):
    """Vulkan has no TF32, and this stands in for it."""

    name, terms = "cooperative_x3", TWO_BF16


@dataclass(frozen=True, eq=False, kw_only=True)
class _SplittingLoader(Loader):
    """It fetches two neighbouring words of f32 for each word of terms."""

    whole: Loader
    terms: Terms

    @staticmethod
    def of(whole: Loader, terms: Terms) -> _SplittingLoader:
        fields: dict[str, Any] = vars(whole) | {"layout": _layout_of(terms, whole.layout)}
        return _SplittingLoader(**fields, whole=whole, terms=terms)

    def fetch(self, step: Index) -> Values:
        top, first_k = self.corner(step)
        halves = [(0, 0), (0, 4) if self.layout.along_depth else (4, 0)]
        return [
            self.whole._word(top + row + down, first_k + k + deeper, step)
            for row, k in self._runs()
            for down, deeper in halves
        ]

    def commit(self, words: Values, start: Index) -> None:
        device, tile = self.shared.kernel.device, Tile(self.layout, start)
        quads = [vectors.reinterpret(word, ir.F32Type.get()) for word in words]
        for number, (row, k) in enumerate(self._runs()):
            pairs = [
                self.terms.registers(device, [vectors.lane_of(quad, i + j) for j in (0, 1)])
                for quad in quads[2 * number : 2 * number + 2]
                for i in (0, 2)
            ]
            for term, word in enumerate(zip(*pairs, strict=True)):
                place = tile.word(row, k + term * self.whole.layout.depth)
                self.shared.store(place, vectors.pack(word))

    def _runs(self) -> Iterator[tuple[Index, Index]]:
        """The first row and depth of each of this thread's runs of eight elements."""
        whole = self.whole.layout
        count = whole.lines * whole.line_words // 2
        for first in range(0, count, self.shared.kernel.threads):
            line, run = divmod((self.thread + first).confined(count), whole.line_words // 2)
            yield (line, run * 8) if whole.along_depth else (run * 8, line)
