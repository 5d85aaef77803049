"""The convolution of an image with up to four channels, as in a network's first layer.

No word in memory suits a matrix unit, so a workgroup reads its patch of the image once, in any
layout and type, and spreads it out in its own memory. There a word holds two pixels. Each output
has a row of words for each line, with zeros past its window, so that no NaN enters from there.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, typical
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.windows import WindowAxis
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx, vectors, views
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Unschedulable, Values
from dotfuse.lowering.kernels.gpu.epilogue import (
    Destination,
    drain,
    scratch_layout,
    store_registers,
)
from dotfuse.lowering.kernels.gpu.staging import Loader, copies_asynchronously, word_of
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units import UNITS
from dotfuse.lowering.kernels.gpu.units.base import Fragment
from dotfuse.lowering.kernels.gpu.units.nvidia import TensorCores, column_of_line
from dotfuse.lowering.kernels.index import Coordinates, Index, guards, unflatten
from dotfuse.lowering.kernels.limits import PATCH_CHANNELS, is_patch_convolution, multiplies_patches
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.shared import PANEL, Layout, Shared, Tile

_WIDTH = 16
"""The outputs along a line of a tile."""
_PIXELS_IN_A_FRAGMENT = 4
_LANES = 8
_WORKGROUPS_A_UNIT, _MOST_TILES = 4, 8
_IN_FLIGHT = 6
"""How many pairs of pixels a thread loads before it stores any."""


@dataclass(frozen=True)
class _Plan:
    """The `k` of its tiling is the depth of one line of a window."""

    down: WindowAxis
    across: WindowAxis
    tiling: Tiling
    fragment: Fragment
    filters: int

    @property
    def height(self) -> int:
        return self.tiling.m // _WIDTH

    @property
    def lines(self) -> int:
        """Of the image, in a patch."""
        return (self.height - 1) * self.down.stride + self.down.taps

    @property
    def line_words(self) -> int:
        """Of a window."""
        return self.tiling.k // (2 * PATCH_CHANNELS)

    @property
    def pairs(self) -> int:
        """Of pixels, in a line of a patch."""
        return (_WIDTH - 1) * self.across.stride // 2 + self.line_words

    @property
    def lanes(self) -> int:
        """The length of the vectors that are finished in registers, or 0 if none can be."""
        is_whole = self.filters % _LANES == 0 and self.tiling.group_n % (4 * _LANES) == 0
        return _LANES if is_whole and issubclass(UNITS[self.tiling.unit], TensorCores) else 0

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
        return scratch_layout(self.tiling, self.fragment, self.image.words)

    @property
    def words(self) -> int:
        first = max(self.image.words, 0 if self.lanes else self.scratch.words)
        return ceil_div(first, PANEL * PANEL) * PANEL * PANEL + self.weights.words

    def _layout(self, rows: int, depth: int) -> Layout:
        padded = Layout(rows, depth, self.fragment.a)
        if self.tiling.unit != "wgmma":
            return padded
        panel = PANEL * padded.per_word
        return replace(padded, depth=ceil_div(depth, panel) * panel, padding=0)


def _plan(root: Instruction, device: Device) -> _Plan:
    assert isinstance(root.op, Convolution)
    down, across = root.op.window(*(x.shape for x in root.inputs))
    k = ceil_div(across.taps, _PIXELS_IN_A_FRAGMENT) * _PIXELS_IN_A_FRAGMENT * PATCH_CHANNELS
    dtype = root.shape.dtype
    for name in ("wgmma", "mma_sync", "cooperative"):
        if fragment := UNITS[name].fragment_for(device, dtype, dtype):
            for m, n, groups_m, groups_n in _tiles(root, device, fragment):
                plan = _Plan(
                    down,
                    across,
                    Tiling(name, m, n, k, groups_m, groups_n),
                    fragment,
                    root.shape.lens[-1],
                )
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
    return [(m, n, min(m // 16, 4), 2 if n > 32 else 1) for m, n in pairs]


def takes_patches(product: Product, constants: Collection[Instruction], device: Device) -> bool:
    suits = is_patch_convolution(product.root) and multiplies_patches(device, product.a.dtype)
    return suits and product.b.is_constant(constants)


def emit_patches(elements: Elements, product: Product) -> None:
    """A workgroup keeps its weights for several tiles, and loads each patch a tile ahead."""
    kernel, root = elements.kernel, product.root
    plan, (batch, *_, filters) = _plan(root, kernel.device), root.shape.lens
    tiling = plan.tiling
    tiles = batch, ceil_div(plan.down.outputs, plan.height), ceil_div(plan.across.outputs, _WIDTH)
    count, strips = math.prod(tiles), ceil_div(filters, tiling.n)
    share = _tiles_each(typical(count * strips), kernel.device)
    grid, threads = (ceil_div(count, share), strips), tiling.groups * plan.fragment.threads
    workgroup, thread = kernel.launch(math.prod(grid), threads, wait=False)
    group, strip = unflatten(workgroup, grid)
    shared, first_column = Shared(kernel, plan.words), strip * tiling.n
    unit = UNITS[tiling.unit](shared, thread, tiling, plan.fragment)
    weights = Tile(plan.weights, Index(plan.words - plan.weights.words))
    matrix = _padded_weights(product.b, plan).repacked(elements.bindings, along_depth=True)
    order = partial(column_of_line, lanes=plan.lanes) if plan.lanes else None
    loader = Loader(
        elements,
        shared,
        thread,
        matrix,
        plan.weights,
        Index(),
        lambda _: (first_column, Index()),
        row_of=order,
    )

    def patch(turn: Index) -> _Patch:
        image, band, block = unflatten((group * share + turn).confined(count), tiles)
        return _Patch(elements, root, plan, thread, image, band * plan.height, block * _WIDTH)

    def multiply(line: Coordinates, sums: Values) -> Values:
        row, part = divmod(line[0], plan.down.stride)
        a = Tile(plan.image, plan.image.word_holding(row * _WIDTH, part * tiling.k))
        b = replace(weights, start=weights.word(Index(), line[0] * tiling.k))
        return unit.multiply(a, b, sums)

    def compute(turn: Index, _: Values) -> Values:
        ptx.publish_copies(kernel.device)
        kernel.barrier()
        if share > 1:
            patch(turn + 1).fetch()
        lines = plan.down.taps
        sums = unit.settle(kernel.nest([lines], multiply, unit.zeros(), kernel.unroll(lines)))
        area = tiling.m, filters, Index(), first_column, patch(turn).place
        destination = Destination(elements, root, *area, spare_axes=(1, 2))
        if isinstance(unit, TensorCores) and plan.lanes:
            store_registers(unit, sums, plan.lanes, destination)
        else:
            drain(unit, sums, plan.scratch, thread, destination)
        if share > 1:
            kernel.barrier()
            patch(turn + 1).spread(shared)
        return []

    if not copies_asynchronously(kernel.device):
        patch(Index()).fetch()
    loader.begin(Index(), weights.start)
    kernel.await_inputs()
    patch(Index()).spread(shared)
    if copies_asynchronously(kernel.device):
        ptx.commit_copies()
        ptx.await_copies(0)
    kernel.loop(share, compute)


def _tiles_each(tiles: int, device: Device) -> int:
    """Where copies are asynchronous, workgroups hide each other's waits better than this does."""
    most = 1 if copies_asynchronously(device) else _MOST_TILES
    return max(1, min(tiles // (_WORKGROUPS_A_UNIT * device.compute_units), most))


def _padded_weights(weights: Operand, plan: _Plan) -> Operand:
    _, lines, taps, channels = weights.value.shape.lens
    pixels = plan.tiling.k // PATCH_CHANNELS

    def as_matrices(array: Array) -> Array:
        widths = [(0, 0), (0, 0), (0, pixels - taps), (0, PATCH_CHANNELS - channels)]
        return np.pad(array, widths).reshape(1, len(array), -1)

    return replace(weights, depth=lines * plan.tiling.k, as_matrices=as_matrices)


@dataclass(frozen=True)
class _Patch:
    """What one tile reads of the image. A thread takes pairs of its pixels."""

    elements: Elements
    root: Instruction
    plan: _Plan
    thread: Index
    image: Index
    top: Index
    left: Index
    """The tile's first output."""

    def place(self, row: Index, column: Index) -> Coordinates:
        """Of a result in the tile."""
        return self.image, self.top + row // _WIDTH, self.left + row % _WIDTH, column

    def fetch(self) -> None:
        """Starts the loads for `spread`, and does nothing that would wait for them."""
        x = self.root.inputs[0]
        for pair in self._pairs(Index()) if self._rounds == self._together else ():
            for at in (at for pixel in self._pixels(*pair) for at in pixel):
                self.elements.value(*views.stored_at(x, views.confined(at, x.shape.lens)))

    def spread(self, shared: Shared) -> None:
        """Stores each pair for every output whose window has it."""

        def some(number: Index, _: Values) -> Values:
            pairs = self._pairs(number)
            read = [list(map(self._read, self._pixels(*pair))) for pair in pairs]
            for pair, pixels in zip(pairs, read, strict=True):
                self._store(shared, *pair, pixels)
            return []

        self.elements.kernel.loop(ceil_div(self._rounds, self._together), some)

    @property
    def _rounds(self) -> int:
        return ceil_div(self.plan.lines * self.plan.pairs, self.elements.kernel.threads)

    @property
    def _together(self) -> int:
        return min(self._rounds, self.elements.kernel.unroll(_IN_FLIGHT))

    def _pairs(self, number: Index) -> list[tuple[Index, Index]]:
        """Some of this thread's, each as a line of the patch and a place in it."""
        plan, threads, together = self.plan, self.elements.kernel.threads, self._together
        items = ((number * together + i) * threads + self.thread for i in range(together))
        return [divmod(item.confined(plan.lines * plan.pairs), plan.pairs) for item in items]

    def _pixels(self, line: Index, pair: Index) -> list[list[Coordinates]]:
        """The places in the image of both pixels' channels."""
        down, across = self.plan.down, self.plan.across
        y = self.top * down.stride + line - down.before
        x = self.left * across.stride + pair * 2 - across.before
        channels = range(self.root.inputs[0].shape.lens[-1])
        return [[(self.image, y, x + i, Index(c)) for c in channels] for i in range(2)]

    def _read(self, channels: list[Coordinates]) -> ir.Value:
        values = [self.elements.value_or(self.root.inputs[0], at, 0) for at in channels]
        zeros = [scalar.constant(0, DType.F32)] * (PATCH_CHANNELS - len(values))
        return vectors.pack([*values, *zeros])

    def _store(self, shared: Shared, line: Index, pair: Index, pixels: Values) -> None:
        plan, blank = self.plan, scalar.constant(0, DType.F32, PATCH_CHANNELS)
        row, part = divmod(line, plan.down.stride)
        for word in range(plan.line_words):
            kept = [x if 2 * word + i < plan.across.taps else blank for i, x in enumerate(pixels)]
            output, rest = divmod(pair - word, plan.across.stride // 2)
            place = row * _WIDTH + output.confined(_WIDTH), part * plan.line_words + word
            with shared.kernel.when(guards(output, _WIDTH) + guards(rest, 1)):
                shared.store(plan.image.word(*place), word_of(kept, plan.image))
