"""Convolutions by Winograd's minimal filtering: 3x3 ones, and those of one axis.

A run of inputs and the filter are evaluated as polynomials at a few points. There they multiply
pointwise, which over the channels is one matrix product for each point, and a run of outputs is
interpolated from the products. The points are 0, infinity and pairs of opposite sign. An image is
transformed along both axes: one pair gives 2x2 outputs for 4/9 of the multiplications, and two give
4x4 for 1/4. A long filter is cut into pieces, whose products are summed like those of channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeAlias

import numpy as np
from iree.compiler import ir
from numpy.polynomial import polynomial

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import ceil_div, clamped, highest, indicator, is_open, typical
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.windows import WindowAxis
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.cpu.blocking import cache_bytes
from dotfuse.lowering.kernels.cpu.functions import multiply_add
from dotfuse.lowering.kernels.cpu.registers import UNROLL, Multiplier, Strips, multiply
from dotfuse.lowering.kernels.cpu.scratch import (
    STACK_BYTES,
    Scratch,
    assume_within,
    each_in_block,
    each_vector,
    prefetch_share,
    repeat,
    sweep,
)
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, flatten, guards, lane_index, unflatten
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.views import constant_chain
from dotfuse.lowering.number import Number

Points: TypeAlias = tuple[float, ...]
"""The points of evaluation, which come in pairs of opposite sign. This lists the positive ones."""

F32 = DType.F32
_CHOICES = ((0.625, 1.5), (1.0,))  # Those two pairs halve the error of the usual 1 and 2.
_LINE_POINTS = (0.5, 1.0, 2.0)
"""Along one axis the error is not squared, so three pairs lose about as much as two in an image."""
_FEWEST_TILES = 40
"""With fewer tiles than this, the gain is not worth weights that are up to 4 times as large."""
_LEAST_EXPECTED = {1: (1, 160), 2: (4, 28, 28)}
"""By rank, the least batch and lengths to assume of open ones, since large sizes take most time."""
_FEWEST_CHANNELS = 16
_FEWEST_IN_BLOCK = 6
_LINE = 16


@dataclass(frozen=True)
class Tiling:
    """Along each axis, a tile gives `side` outputs from `span` inputs for each filter piece."""

    points: Points
    taps: int = 3
    """The taps in one piece of the filter."""
    pieces: int = 1

    @property
    def span(self) -> int:
        return 2 * len(self.points) + 2

    @property
    def side(self) -> int:
        return self.span - self.taps + 1


def tiling_for(root: Instruction, constants: Collection[Instruction]) -> Tiling | None:
    """The tiling that saves the most multiplications, or None if none would pay."""
    op, (x, weights) = root.op, root.inputs
    if not isinstance(op, Convolution) or op.group > 1 or x.shape.dtype is not F32:
        return None
    if (
        not op.channels_last
        or constant_chain(weights, constants) is None
        or min(weights.shape.lens[0], weights.shape.lens[-1]) < _FEWEST_CHANNELS
    ):
        return None
    axes = op.window(x.shape, weights.shape)
    for tiling in _tilings(axes):
        images, *outputs = (
            min(max(typical(length), least), highest(length))
            for length, least in zip(root.shape.lens, _LEAST_EXPECTED[len(axes)], strict=False)
        )
        tiles = images * math.prod(-(-length // tiling.side) for length in outputs)
        if tiles >= _FEWEST_TILES and min(outputs) >= tiling.side * axes[0].dilation:
            return tiling
    return None


def _tilings(axes: Sequence[WindowAxis]) -> list[Tiling]:
    match [(axis.taps, axis.stride, axis.dilation) for axis in axes]:
        case [(3, 1, 1), (3, 1, 1)]:
            return list(map(Tiling, _CHOICES))
        case [(taps, 1, _)] if taps > 2:
            cuts = (Tiling(_LINE_POINTS, n, ceil_div(taps, n)) for n in (3, 4, 5))
            return [min(cuts, key=lambda cut: cut.pieces / cut.side)]
    return []


def schedule_convolution(job: Job, root: Instruction, tiling: Tiling) -> None:
    cut = _Cut(job.device, root, tiling)
    if cut.is_split:
        with job.kernel("inputs") as elements:
            _Inputs(elements, cut).emit()
    with job.kernel("products" * cut.is_split) as elements:
        _Products(elements, cut).emit()


def _vanishing(points: Points, but: float | None = None) -> Array:
    """The polynomial in x^2 that is zero at the pairs, constant term first."""
    return np.asarray(polynomial.polyfromroots([p * p for p in points if p != but]))


def _filter_transform(points: Points, taps: int) -> Array:
    """Evaluates the taps at 0, each pair and infinity. It also holds Lagrange's denominators."""
    ends = np.eye(taps)
    rows = [ends[0] / _vanishing(points)[0]]
    for p in points:
        denominator = 2 * p * p * polynomial.polyval(p * p, _vanishing(points, p))
        rows += [x ** np.arange(taps) / denominator for x in (p, -p)]
    return np.array([*rows, ends[-1]])


def _combined(factors: Sequence[float] | Array, terms: Sequence[Number]) -> Number:
    (first, total), *others = reversed(list(zip(map(float, factors), terms, strict=False)))
    total = total if first == 1 else total * first
    for factor, term in others:
        total = multiply_add(term, factor, total)
    return total


def _evaluate(points: Points, inputs: Sequence[Number]) -> list[Number]:
    values = [_combined(_vanishing(points), inputs[::2])]
    for p in points:
        even, odd = (_combined(_vanishing(points, p), inputs[first::2]) for first in (2, 1))
        values += [multiply_add(odd, x, even) for x in (p, -p)]
    return [*values, _combined(_vanishing(points), inputs[1::2])]


def _interpolate(points: Points, products: Sequence[Number], count: int) -> list[Number]:
    pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
    outputs = [
        _combined([p**power for p in points], by_parity[power % 2]) for power in range(count)
    ]
    return [outputs[0] + products[0], *outputs[1:-1], outputs[-1] + products[-1]]


class _Cut:
    """How the tiles are cut into blocks, and the filters into panels.

    A task takes `share` blocks through all three steps, for `panels` panels. Where the weights are
    the larger operand, that would repeat the first step or read them again for each block. Then the
    work `is_split`: one launch transforms all the inputs, and the next keeps each panel in turn.
    """

    def __init__(self, device: Device, root: Instruction, tiling: Tiling) -> None:
        (x, weights), (images, *_, self.filters) = root.inputs, root.shape.lens
        assert isinstance(root.op, Convolution)
        self.root, self.tiling, self.axes = root, tiling, root.op.window(x.shape, weights.shape)
        self.channels, cores = x.shape.lens[-1], device.compute_units
        self.depth, self.area = tiling.pieces * self.channels, tiling.span ** len(self.axes)
        self.multiplier = Multiplier.of(device, F32, F32)
        self.width = self.multiplier.width(_FEWEST_TILES, self.filters)
        if len(self.axes) > 1:  # The stack must hold the products of enough tiles.
            self.width = min(self.width, 32)
        self.all_panels = ceil_div(self.filters, self.width)
        runs = (ceil_div(a.outputs, tiling.side * a.dilation) * a.dilation for a in self.axes)
        self.grid = (images, *runs)
        self.all_tiles = all_tiles = math.prod(self.grid)
        # Each block reads all the weights, so a block is as large as they are, or fits the cache.
        cached = cache_bytes(device) // 2 // (self.area * self.depth * F32.size)
        stacked = STACK_BYTES // (self.area * self.width * F32.size)
        most = min(max(cached, self.filters // 4, _FEWEST_IN_BLOCK), stacked)
        blocks = ceil_div(all_tiles, most)
        self.is_split = (
            not is_open(all_tiles)
            and all_tiles < self.filters
            and (blocks < cores or all_tiles <= cached < self.filters)
        )
        if self.is_split:
            self.blocks = self._even_blocks(ceil_div(all_tiles, stacked), cores)
            self.tiles = ceil_div(all_tiles, self.blocks)
            self.share = self.panels = 1
        else:
            if not is_open(all_tiles) and all_tiles >= max(self.filters, _FEWEST_IN_BLOCK * cores):
                blocks = max(blocks, cores)
            self.blocks = blocks + -blocks % cores * indicator(blocks > cores)
            self.tiles = clamped(ceil_div(all_tiles, self.blocks), 1, most)
            self.share = ceil_div(self.blocks, 2 * cores)
            sharing = ceil_div(cores, ceil_div(self.blocks, self.share))
            self.panels = clamped(ceil_div(self.all_panels, sharing), 1, self.all_panels)
        self.down = ceil_div(self.blocks, self.share)
        self.across = ceil_div(self.all_panels, self.panels)
        # One more line keeps the rows of a register tile in different sets of the cache.
        self.stride: int = self.area * self.depth + _LINE
        slots = self.blocks if self.is_split else self.down * self.across
        self.evaluated = Tensor(Shape(F32, (slots, self.tiles, self.stride)))

    def _even_blocks(self, fewest: int, cores: int) -> int:
        """How many leave the cores least idle. Reading a panel costs as much as some tiles."""

        def time(blocks: int) -> int:
            turns = ceil_div(blocks * self.all_panels, cores)
            return turns * (ceil_div(self.all_tiles, blocks) + self.multiplier.lanes)

        return min(range(fewest, max(fewest, self.all_tiles // _FEWEST_IN_BLOCK) + 1), key=time)

    def offset(self, slot: Index, tile: Index, point: Index, channel: Index) -> Index:
        """In `evaluated`, which has a slot for each block if it is split, or else for each task."""
        return (slot * self.tiles + tile) * self.stride + point * self.depth + channel

    def corner(self, number: Index) -> tuple[Index, list[Index]]:
        """A tile's image and first output. With a dilation, that many tiles interleave."""
        image, *runs = unflatten(number, self.grid)
        places = zip(runs, (axis.dilation for axis in self.axes), strict=True)
        return image, [i // step * (self.tiling.side * step) + i % step for i, step in places]


class _Inputs:
    """The first step."""

    def __init__(self, elements: Elements, cut: _Cut) -> None:
        self.elements, self.kernel, self.cut = elements, elements.kernel, cut
        self.evaluated = elements.bindings.writing(cut.evaluated)

    def emit(self) -> None:
        with each_task(self.kernel, self.cut.blocks * self.cut.tiles) as task:
            block, tile = divmod(task, self.cut.tiles)
            self.transform(block, block, tile)

    def transform(self, slot: Index, block: Index, tile: Index) -> None:
        """Along the rows, and then in place along any columns. Surplus tiles repeat the last."""
        cut = self.cut
        x, span, points = cut.root.inputs[0], cut.tiling.span, cut.tiling.points
        image, corner = cut.corner((block * cut.tiles + tile).confined(cut.all_tiles))
        *top, left = (i - axis.before for i, axis in zip(corner, cut.axes, strict=True))
        step = cut.axes[-1].dilation

        def along_row(line: Index, channel: Index) -> None:
            row, piece = divmod(line, cut.tiling.pieces)
            first, rows = left + piece * (cut.tiling.taps * step), [i + row for i in top]
            places = [(image, *rows, first + i * step, channel) for i in range(span)]
            inputs = [Number(self.elements.value_or(x, at, 0)) for at in places]
            for i, value in enumerate(_evaluate(points, inputs)):
                offset = cut.offset(slot, tile, row * span + i, piece * cut.channels + channel)
                self.evaluated.store(offset, value.value)

        def along_column(column: Index, channel: Index) -> None:
            offsets = [cut.offset(slot, tile, column + i * span, channel) for i in range(span)]
            inputs = [Number(self.evaluated.load(offset)) for offset in offsets]
            for offset, value in zip(offsets, _evaluate(points, inputs), strict=True):
                self.evaluated.store(offset, value.value)

        def each_channel(body: Callable[[Index, Index], None], line: Index) -> None:
            each_vector(self.kernel, cut.channels, cut.multiplier.lanes, partial(body, line))

        for body in (along_row, along_column)[: len(cut.axes)]:
            repeat(self.kernel, cut.area // span * cut.tiling.pieces, partial(each_channel, body))


class _Products:
    """The other two steps, and the first too unless the work is split."""

    def __init__(self, elements: Elements, cut: _Cut) -> None:
        self.elements, self.kernel, self.cut = elements, elements.kernel, cut
        self.inputs = None if cut.is_split else _Inputs(elements, cut)
        bindings = elements.bindings
        self.evaluated = self.inputs.evaluated if self.inputs else bindings.reading(cut.evaluated)
        self.products = Scratch(self.kernel, F32, (cut.tiles, cut.area, cut.width))
        self.weights = self._transformed_weights()
        self.slot = Index()

    def _transformed_weights(self) -> Instruction:
        cut = self.cut
        (taps, pieces), rank = (cut.tiling.taps, cut.tiling.pieces), len(cut.axes)
        lens = (cut.all_panels, cut.area, cut.depth, cut.width)
        transform = reduce(np.kron, [_filter_transform(cut.tiling.points, taps)] * rank)

        def arrange(weights: Array) -> Array:
            window = weights.reshape(cut.filters, -1, cut.channels)
            surplus = -cut.filters % cut.width, pieces * taps**rank - window.shape[1], 0
            window = np.pad(window, [(0, n) for n in surplus])
            panels = window.reshape(-1, cut.width, pieces, taps**rank, cut.channels)
            panels = panels.transpose(0, 3, 2, 4, 1).reshape(cut.all_panels, taps**rank, -1)
            return np.asarray(transform @ panels, np.float32).reshape(lens)

        packed = self.elements.bindings.repack(cut.root.inputs[1], lens, arrange)
        assert packed is not None
        return packed

    def emit(self) -> None:
        kernel, cut = self.kernel, self.cut

        def one_block(_: Index, block: Index) -> None:
            def one_panel(_: Index, panel: Index) -> None:
                repeat(kernel, cut.area, partial(self._multiply, panel))
                finish = partial(self._finish, panel)
                each_in_block(kernel, block, cut.tiles, cut.all_tiles, finish)

            if self.inputs:
                repeat(kernel, cut.tiles, partial(self.inputs.transform, self.slot, block))
            each_in_block(kernel, columns, cut.panels, cut.all_panels, one_panel)

        with each_task(kernel, cut.down * cut.across) as task:
            if cut.is_split:
                columns, rows = divmod(task, cut.down)
            else:
                rows, columns = divmod(task, cut.across)
            self.slot = rows if cut.is_split else task
            each_in_block(kernel, rows, cut.share, cut.blocks, one_block)

    def _multiply(self, panel: Index, point: Index) -> None:
        cut = self.cut
        kernel, strips, lanes = (
            self.kernel,
            Strips(cut.tiles, cut.multiplier.tallest(cut.width)),
            cut.multiplier.lanes,
        )
        parts = [lane_index(lanes) + first for first in range(0, cut.width, lanes)]
        ahead = flatten((panel, point + 2, Index(), Index()), self.weights.shape.lens)
        weights = self.elements.bindings.input(self.weights)

        def tile(strip: Index, height: int) -> None:
            first = strips.first_row(strip)

            def b(part: int, k: Index) -> ir.Value:
                return self.elements.value(self.weights, (panel, point, k, parts[part]))

            sums = multiply(
                kernel,
                cut.multiplier,
                [[cut.multiplier.zeros(lanes)] * len(parts)] * height,
                [cut.depth],
                lambda row, k: self.evaluated.load(cut.offset(self.slot, first + row, point, k)),
                b,
                lambda k: prefetch_share(
                    weights, ahead, strip * cut.depth + k, UNROLL, cut.width, strips.count
                ),
            )
            for row, values in enumerate(sums):
                for value, part in zip(values, parts, strict=True):
                    self.products.store(value, first + row, point, part)

        repeat(kernel, strips.count, lambda i: strips.by_height(kernel, i, partial(tile, i)))

    def _finish(self, panel: Index, tile: Index, number: Index) -> None:
        """Interpolates in place, along any columns and then along the rows."""
        cut = self.cut
        kernel, elements, side, span = self.kernel, self.elements, cut.tiling.side, cut.tiling.span
        image, corner = cut.corner(number)

        def interpolate(first: Index, step: int) -> None:
            places = [(tile, first + i * step, lane_index(cut.width)) for i in range(span)]
            products = [Number(self.products.load(*at)) for at in places]
            outputs = _interpolate(cut.tiling.points, products, side)
            for at, value in zip(places, outputs, strict=False):
                self.products.store(value.value, *at)

        def each_output(axis: int, body: Callable[[Index, Index], None]) -> None:
            length = cut.axes[axis].outputs

            def one(i: Index) -> None:
                position = corner[axis] + i * cut.axes[axis].dilation
                with kernel.when(guards(position, length)):
                    body(i, assume_within(kernel, position, length))

            repeat(kernel, side, one)

        def one_row(i: Index, *row: Index) -> None:
            def one_pixel(j: Index, column: Index) -> None:
                def write(local: Index, channel: Index) -> None:
                    value, at = self.products.load(tile, i * span + j, local), (*row, column)
                    elements.write(elements.finish(cut.root, (image, *at, channel), value))

                sweep(kernel, panel, cut.width, cut.filters, cut.width, write)

            interpolate(i * span, 1)
            each_output(-1, one_pixel)

        if len(cut.axes) == 1:
            one_row(Index())
        else:
            repeat(kernel, span, lambda column: interpolate(column, span))
            each_output(0, one_row)
