"""The convolution of an image with up to four channels, as in a network's first layer.

No word in memory suits a matrix unit, so a workgroup reads its patch of the image once, in any
layout and type, and spreads it out in its own memory. There a word holds two pixels. Each output
has a row of words for each line, with zeros past its window, so that no NaN enters from there.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.windows import WindowAxis
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx, vectors
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Unschedulable, Values
from dotfuse.lowering.kernels.gpu.epilogue import Destination, drain, scratch_layout
from dotfuse.lowering.kernels.gpu.staging import Loader, copies_asynchronously, word_of
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units import UNITS
from dotfuse.lowering.kernels.gpu.units.base import Fragment
from dotfuse.lowering.kernels.index import Coordinates, Index, guards, unflatten
from dotfuse.lowering.kernels.limits import PATCH_CHANNELS, is_patch_convolution, multiplies_patches
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.shared import PANEL, Layout, Shared, Tile

_WIDTH = 16
"""The outputs along a line of a tile."""
_PIXELS_IN_A_FRAGMENT = 4
_IN_FLIGHT = 6
"""How many pairs of pixels a thread loads before it stores any."""


@dataclass(frozen=True)
class _Patches:
    """The `k` of its tiling is the depth of one line of a window."""

    down: WindowAxis
    across: WindowAxis
    tiling: Tiling
    fragment: Fragment

    @property
    def height(self) -> int:
        return self.tiling.m // _WIDTH

    @property
    def lines(self) -> int:
        """Of the image, in a patch."""
        return (self.height - 1) * self.down.stride + self.down.taps

    @property
    def image(self) -> Layout:
        """A row has as many lines as the stride, so that a tile can slide down it."""
        rows = ceil_div(self.lines, self.down.stride) * _WIDTH
        return self._layout(rows, self.down.stride * self.tiling.k)

    @property
    def weights(self) -> Layout:
        return self._layout(self.tiling.n, self.down.taps * self.tiling.k)

    @property
    def scratch(self) -> Layout:
        return scratch_layout(self.tiling, self.fragment, self.image.words + self.weights.words)

    @property
    def words(self) -> int:
        return max(self.image.words + self.weights.words, self.scratch.words)

    def _layout(self, rows: int, depth: int) -> Layout:
        padded = Layout(rows, depth, self.fragment.a)
        if self.tiling.unit != "wgmma":
            return padded
        panel = PANEL * padded.per_word
        return replace(padded, depth=ceil_div(depth, panel) * panel, padding=0)


def _plan(root: Instruction, device: Device) -> _Patches:
    assert isinstance(root.op, Convolution)
    down, across = root.op.window(*(x.shape for x in root.inputs))
    k = ceil_div(across.taps, _PIXELS_IN_A_FRAGMENT) * _PIXELS_IN_A_FRAGMENT * PATCH_CHANNELS
    dtype = root.shape.dtype
    for name in ("wgmma", "mma_sync", "cooperative"):
        if fragment := UNITS[name].fragment_for(device, dtype, dtype):
            for m, n, groups_m, groups_n in _tiles(root, device, fragment):
                plan = _Patches(down, across, Tiling(name, m, n, k, groups_m, groups_n), fragment)
                if plan.words * WORD <= device.workgroup_memory:
                    return plan
    raise Unschedulable("a patch of the image does not fit a workgroup's memory")


def _tiles(
    root: Instruction, device: Device, fragment: Fragment
) -> list[tuple[int, int, int, int]]:
    """Rows and columns, and the groups along each, from the best to the smallest."""
    if device.can(Ability.EMULATED):
        return [(32, 16, 4, 1)]
    filters = root.shape.lens[-1]
    widths = sorted((96, 64, 32, 16), key=lambda n: ceil_div(filters, n) * (n + _WIDTH))
    pairs = [(m, n) for n in widths[:2] for m in (128, 64)] + [(64, 16), (32, 16)]
    if fragment.m == 64:
        return [(m, n, m // fragment.m, 1) for m, n in pairs if m >= fragment.m]
    return [(m, n, m // 32, 2 if n > 32 else 1) for m, n in pairs]


def takes_patches(product: Product, constants: Collection[Instruction], device: Device) -> bool:
    suits = is_patch_convolution(product.root) and multiplies_patches(device, product.a.dtype)
    return suits and product.b.is_constant(constants)


def emit_patches(elements: Elements, product: Product) -> None:
    kernel, root = elements.kernel, product.root
    plan, (batch, *_, filters) = _plan(root, kernel.device), root.shape.lens
    tiling, stride = plan.tiling, plan.down.stride
    tiles = batch, ceil_div(plan.down.outputs, plan.height), ceil_div(plan.across.outputs, _WIDTH)
    grid = math.prod(tiles), ceil_div(filters, tiling.n)
    threads = tiling.groups * plan.fragment.threads
    workgroup, thread = kernel.launch(math.prod(grid), threads, wait=False)
    tile, strip = unflatten(workgroup, grid)
    image, band, block = unflatten(tile, tiles)
    top, left, first_column = band * plan.height, block * _WIDTH, strip * tiling.n
    shared = Shared(kernel, plan.words)
    unit = UNITS[tiling.unit](shared, thread, tiling, plan.fragment)
    weights = _padded_weights(product.b, plan).repacked(elements.bindings, along_depth=True)
    loader = Loader(
        elements, shared, thread, weights, plan.weights, Index(), lambda _: (first_column, Index())
    )
    loader.begin(Index(), Index(plan.image.words))
    kernel.await_inputs()
    _spread(elements, root.inputs[0], plan, shared, thread, (image, top, left))
    if copies_asynchronously(kernel.device):
        ptx.commit_copies()
        ptx.await_copies(0)
        ptx.publish_copies(kernel.device)
    kernel.barrier()

    def multiply(line: Coordinates, sums: Values) -> Values:
        row, part = divmod(line[0], stride)
        a = Tile(plan.image, plan.image.word_holding(row * _WIDTH, part * tiling.k))
        b = Tile(plan.weights, plan.weights.word_holding(Index(), line[0] * tiling.k))
        return unit.multiply(a, replace(b, start=b.start + plan.image.words), sums)

    def place(row: Index, column: Index) -> Coordinates:
        return image, top + row // _WIDTH, left + row % _WIDTH, column

    sums = kernel.nest([plan.down.taps], multiply, unit.zeros(), kernel.unroll(plan.down.taps))
    area = tiling.m, filters, Index(), first_column
    destination = Destination(elements, root, *area, place, spare_axes=(1, 2))
    drain(unit, unit.settle(sums), plan.scratch, thread, destination)


def _padded_weights(weights: Operand, plan: _Patches) -> Operand:
    _, lines, taps, channels = weights.value.shape.lens
    pixels = plan.tiling.k // PATCH_CHANNELS

    def as_matrices(array: Array) -> Array:
        widths = [(0, 0), (0, 0), (0, pixels - taps), (0, PATCH_CHANNELS - channels)]
        return np.pad(array, widths).reshape(1, len(array), -1)

    return replace(weights, depth=lines * plan.tiling.k, as_matrices=as_matrices)


def _spread(
    elements: Elements,
    x: Instruction,
    plan: _Patches,
    shared: Shared,
    thread: Index,
    corner: Coordinates,
) -> None:
    """A thread reads a pair of pixels, and stores it for each output whose window has it."""
    kernel, down, across, layout = elements.kernel, plan.down, plan.across, plan.image
    (image, top, left), zero = corner, scalar.constant(0, DType.F32)
    words, step = plan.tiling.k // layout.per_word, across.stride // 2
    pairs = (_WIDTH - 1) * step + words
    count = plan.lines * pairs

    def pixel(line: Index, column: Index) -> ir.Value:
        at = top * down.stride + line - down.before, left * across.stride + column - across.before
        read = [elements.value_or(x, (image, *at, Index(c)), 0) for c in range(x.shape.lens[-1])]
        return vectors.pack([*read, *[zero] * (PATCH_CHANNELS - len(read))])

    def store(line: Index, pair: Index, pixels: Values) -> None:
        row, part = divmod(line, down.stride)
        for word in range(words):
            blank = vectors.spread(zero, PATCH_CHANNELS)
            kept = [p if 2 * word + i < across.taps else blank for i, p in enumerate(pixels)]
            output, rest = divmod(pair - word, step)
            place = layout.word(row * _WIDTH + output.confined(_WIDTH), part * words + word)
            with kernel.when(guards(output, _WIDTH) + guards(rest, 1)):
                shared.store(place, word_of(kept, layout))

    def some(number: Index, _: Values) -> Values:
        items = ((number * together + i) * kernel.threads + thread for i in range(together))
        places = [divmod(item.confined(count), pairs) for item in items]
        read = [[pixel(line, pair * 2 + i) for i in range(2)] for line, pair in places]
        for (line, pair), pixels in zip(places, read, strict=True):
            store(line, pair, pixels)
        return []

    rounds = ceil_div(count, kernel.threads)
    together = min(rounds, kernel.unroll(_IN_FLIGHT))
    kernel.loop(ceil_div(rounds, together), some)
