"""Convolutions whose tiles slide: a step loads a run of pixels once, for several taps.

Along a line with a stride of 1, the next tap reads the same pixels, a few rows further down the
tile. For that to hold at the end of a line too, each line gets spare rows, whose sums are dropped.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from dotfuse.dialects.dims import ceil_div, is_open, typical
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.lowering.kernels.bindings import Bindings
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.index import Coordinates, Index, unflatten
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.serial import window_position
from dotfuse.lowering.kernels.shared import PANEL, Layout, Tile

_MOST_TAPS = 12
_WORDS_DEEP = {
    "wgmma": (8, 16),
    "persistent_wgmma": (8,),
    "mma_sync": (2, 4, 6, 8, 16),
    "cooperative": (2, 4, 6, 8, 16),
}
"""The units that slide, and the depths that they try."""


@dataclass(frozen=True)
class Line:
    """The last spatial axis of a convolution."""

    taps: int = 1
    dilation: int = 1
    channels: int = 1
    """In one group."""
    outputs: int = 1
    """Their typical number."""

    @staticmethod
    def of(product: Product) -> Line | None:
        root = product.root
        if not isinstance(root.op, Convolution) or root.inputs[1].shape.is_open:
            return None
        axis = root.op.window(*(x.shape for x in root.inputs))[-1]
        if axis.stride != 1 or axis.taps == 1 or is_open(axis.dilation):
            return None
        channels = root.inputs[1].shape.lens[-1]
        return Line(axis.taps, axis.dilation, channels, max(typical(axis.outputs), 1))

    def steps(self, unit: str, per_word: int) -> list[tuple[int, int]]:
        """The depths and numbers of taps that are worth trying for a step."""
        counts = [n for n in range(2, _MOST_TAPS + 1) if self.taps % n == 0]
        depths = [words * per_word for words in _WORDS_DEEP.get(unit, ())]
        return [(k, taps) for k in depths if self.channels % k == 0 for taps in counts[-2:]]

    def suits(self, tiling: Tiling) -> bool:
        divides = self.taps % tiling.taps == 0 and self.channels % tiling.k == 0
        return divides and tiling.unit in _WORDS_DEEP

    def overlap(self, taps: int) -> int:
        """How many more pixels so many taps read than one does."""
        return (taps - 1) * self.dilation

    def kept_share(self, taps: int) -> float:
        return self.outputs / (self.outputs + self.overlap(taps))

    def layouts(self, tiling: Tiling, fragment: Fragment) -> tuple[Layout, Layout]:
        """Of A and B. A tile can start at any row only if it is padded, or if wgmma reads it.

        That instruction undoes a swizzle by the address of each word, not by its place in the tile.
        """
        rows = tiling.m + self.overlap(tiling.taps)
        a, b = Layout(rows, tiling.k, fragment.a), Layout(tiling.n, tiling.k, fragment.b)
        if tiling.unit.endswith("wgmma") and a.line_words % PANEL == 0:
            a, b = replace(a, rows=ceil_div(rows, PANEL) * PANEL, padding=0), replace(b, padding=0)
        return a, replace(b, depth=tiling.k * tiling.taps)


@dataclass(frozen=True)
class Slide:
    line: Line
    tiling: Tiling

    def product(self, plain: Product, bindings: Bindings) -> Product:
        """With the spare rows. B is deeper than A, by the number of taps in a step."""
        root, taps, k = plain.root, self.tiling.taps, self.tiling.k
        assert isinstance(root.op, Convolution)
        *outer, last = root.op.window(*(x.shape for x in root.inputs))
        pixels = (*root.shape.lens[:-2], last.outputs + self.line.overlap(taps))
        channels, weights = self.line.channels, plain.b.repacked(bindings, along_depth=True)
        window = (*(axis.taps for axis in outer), last.taps // taps, channels)

        def image_place(group: Index, row: Index, depth: Index) -> Coordinates:
            image, *outputs = unflatten(row, pixels)
            *at, part, channel = unflatten(depth, window)
            position = window_position([*outer, last], outputs, [*at, part * taps])
            return (image, *position, group * channels + channel)

        def weight_place(group: Index, row: Index, depth: Index) -> Coordinates:
            steps = math.prod(window[:-1]), channels // k
            part, chunk, tap, channel = unflatten(depth, (*steps, taps, k))
            return weights.place(group, row, (part * taps + tap) * channels + chunk * k + channel)

        def result_place(group: Index, row: Index, column: Index) -> Coordinates:
            return (*unflatten(row, pixels), group * plain.b.rows + column)

        a = replace(plain.a, rows=math.prod(pixels), depth=math.prod(window), place=image_place)
        b = replace(weights, place=weight_place, as_matrices=None)
        return Product(root, a, b, result_place, spare_axes=(len(pixels) - 1,))

    def multiply(self, unit: Unit, a: Tile, b: Tile, sums: Values) -> Values:
        row_words = a.layout.pitch if a.layout.padding else PANEL

        def at_tap(at: Coordinates, sums: Values) -> Values:
            left = replace(a, start=a.start + at[0] * (self.line.dilation * row_words))
            right = replace(b, start=b.word(Index(), at[0] * self.tiling.k))
            return unit.multiply(left, right, sums)

        return unit.kernel.nest([self.tiling.taps], at_tap, sums, unit.kernel.unroll(_MOST_TAPS))
