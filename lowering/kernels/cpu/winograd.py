"""Convolutions by Winograd's minimal filtering, in one dispatch: 3x3 ones, and those of one axis.

A run of inputs and the filter are evaluated as polynomials at a few points. There they multiply
pointwise, which over the channels is one matrix product for each point, and a run of outputs is
interpolated from the products. The points are 0, infinity and pairs of opposite sign. An image is
transformed along both axes: one pair gives 2x2 outputs for 4/9 of the multiplications, and two give
4x4 for 1/4. A long filter is cut into pieces, whose products are summed like those of channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeAlias

import numpy as np
from iree.compiler import ir
from numpy.polynomial import polynomial

from dotfuse.dialects.dims import ceil_div, clamped, highest, indicator, maximum, typical
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.windows import WindowAxis
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.cpu.functions import multiply_add
from dotfuse.lowering.kernels.cpu.registers import UNROLL, Multiplier, Strips, multiply
from dotfuse.lowering.kernels.cpu.scratch import (
    STACK_BYTES,
    Scratch,
    assume_within,
    each_in_block,
    each_vector,
    prefetch,
    repeat,
    sweep,
)
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, flatten, guards, lane_index, unflatten
from dotfuse.lowering.kernels.problem import Product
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
_CACHED_BYTES = 256 << 10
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


def tiling_for(elements: Elements, product: Product) -> Tiling | None:
    """The tiling that saves the most multiplications, or None if none would pay."""
    root, op = product.root, product.root.op
    if not isinstance(op, Convolution) or op.group > 1 or product.a.dtype is not F32:
        return None
    x, weights = root.inputs
    if (
        not elements.bindings.can_repack(weights)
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


def emit_convolution(elements: Elements, root: Instruction, tiling: Tiling) -> None:
    _Winograd(elements, root, tiling).emit()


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


class _Winograd:
    """A task takes blocks of tiles through all three steps, for some panels of the filters."""

    def __init__(self, elements: Elements, root: Instruction, tiling: Tiling) -> None:
        self.elements, self.kernel, self.root, self.tiling = elements, elements.kernel, root, tiling
        (x, weights), (images, *_, self.filters), kernel = root.inputs, root.shape.lens, self.kernel
        assert isinstance(root.op, Convolution)
        self.axes, self.span = root.op.window(x.shape, weights.shape), tiling.span
        self.channels, cores = x.shape.lens[-1], kernel.device.compute_units
        self.depth, self.area = tiling.pieces * self.channels, self.span ** len(self.axes)
        self.multiplier = Multiplier.of(kernel.device, F32, F32)
        self.width = self.multiplier.width(_FEWEST_TILES, self.filters)
        if len(self.axes) > 1:  # The stack must hold the products of enough tiles.
            self.width = min(self.width, 32)
        self.all_panels = -(-self.filters // self.width)
        runs = (ceil_div(a.outputs, tiling.side * a.dilation) * a.dilation for a in self.axes)
        self.grid = (images, *runs)
        self.all_tiles, area = math.prod(self.grid), self.area
        # Each block reads all the weights, so a block is as large as they are, or fits the cache.
        most = max(_CACHED_BYTES // (area * self.depth * F32.size), self.filters // 4, 6)
        most = min(most, STACK_BYTES // (area * self.width * F32.size))
        blocks = ceil_div(self.all_tiles, most)
        self.blocks = blocks + -blocks % cores * indicator(blocks > cores)
        self.tiles = clamped(ceil_div(self.all_tiles, self.blocks), 1, most)
        self.share = ceil_div(self.blocks, 2 * cores)
        down = ceil_div(self.blocks, self.share)
        self.panels = clamped(ceil_div(self.all_panels, ceil_div(cores, down)), 1, self.all_panels)
        self.across = ceil_div(self.all_panels, self.panels)
        self.tasks = down * self.across
        self.task = Index()
        # One more line keeps the rows of a register tile in different sets of the cache.
        self.stride: int = area * self.depth + _LINE
        lens = (self.tasks, self.tiles, self.stride)
        self.evaluated = elements.bindings.writing(Tensor(Shape(F32, lens)))
        self.products = Scratch(kernel, F32, (self.tiles, area, self.width))
        self.weights = self._transformed_weights()

    def _transformed_weights(self) -> Instruction:
        (taps, pieces), rank = (self.tiling.taps, self.tiling.pieces), len(self.axes)
        lens = (self.all_panels, self.area, self.depth, self.width)
        transform = reduce(np.kron, [_filter_transform(self.tiling.points, taps)] * rank)

        def arrange(weights: Array) -> Array:
            window = weights.reshape(self.filters, -1, self.channels)
            surplus = -self.filters % self.width, pieces * taps**rank - window.shape[1], 0
            window = np.pad(window, [(0, n) for n in surplus])
            panels = window.reshape(-1, self.width, pieces, taps**rank, self.channels)
            panels = panels.transpose(0, 3, 2, 4, 1).reshape(self.all_panels, taps**rank, -1)
            return np.asarray(transform @ panels, np.float32).reshape(lens)

        packed = self.elements.bindings.repack(self.root.inputs[1], lens, arrange)
        assert packed is not None
        return packed

    def emit(self) -> None:
        kernel = self.kernel

        def one_block(_: Index, block: Index) -> None:
            def one_panel(_: Index, panel: Index) -> None:
                repeat(kernel, self.area, partial(self._multiply, panel))
                finish = partial(self._finish, panel)
                each_in_block(kernel, block, self.tiles, self.all_tiles, finish)

            repeat(kernel, self.tiles, partial(self._transform_inputs, block))
            each_in_block(kernel, self.task % self.across, self.panels, self.all_panels, one_panel)

        with each_task(kernel, self.tasks) as self.task:
            each_in_block(kernel, self.task // self.across, self.share, self.blocks, one_block)

    def _offset(self, tile: Index, point: Index, channel: Index) -> Index:
        return (self.task * self.tiles + tile) * self.stride + point * self.depth + channel

    def _corner(self, number: Index) -> tuple[Index, list[Index]]:
        """A tile's image and first output. With a dilation, that many tiles interleave."""
        image, *runs = unflatten(number, self.grid)
        places = zip(runs, (axis.dilation for axis in self.axes), strict=True)
        return image, [i // step * (self.tiling.side * step) + i % step for i, step in places]

    def _transform_inputs(self, block: Index, tile: Index) -> None:
        """Along the rows, and then in place along any columns. Surplus tiles repeat the last."""
        x, span, points = self.root.inputs[0], self.span, self.tiling.points
        image, corner = self._corner((block * self.tiles + tile).confined(self.all_tiles))
        *top, left = (i - axis.before for i, axis in zip(corner, self.axes, strict=True))
        step = self.axes[-1].dilation

        def along_row(line: Index, channel: Index) -> None:
            row, piece = divmod(line, self.tiling.pieces)
            first, rows = left + piece * (self.tiling.taps * step), [i + row for i in top]
            places = [(image, *rows, first + i * step, channel) for i in range(span)]
            inputs = [Number(self.elements.value_or(x, at, 0)) for at in places]
            for i, value in enumerate(_evaluate(points, inputs)):
                offset = self._offset(tile, row * span + i, piece * self.channels + channel)
                self.evaluated.store(offset, value.value)

        def along_column(column: Index, channel: Index) -> None:
            offsets = [self._offset(tile, column + i * span, channel) for i in range(span)]
            inputs = [Number(self.evaluated.load(offset)) for offset in offsets]
            for offset, value in zip(offsets, _evaluate(points, inputs), strict=True):
                self.evaluated.store(offset, value.value)

        def each_channel(body: Callable[[Index, Index], None], line: Index) -> None:
            each_vector(self.kernel, self.channels, self.multiplier.lanes, partial(body, line))

        for body in (along_row, along_column)[: len(self.axes)]:
            repeat(self.kernel, self.area // span * self.tiling.pieces, partial(each_channel, body))

    def _multiply(self, panel: Index, point: Index) -> None:
        kernel, strips, lanes = self.kernel, Strips(self.tiles), self.multiplier.lanes
        parts = [lane_index(lanes) + first for first in range(0, self.width, lanes)]
        ahead = flatten((panel, point + 2, Index(), Index()), self.weights.shape.lens)
        pace = ceil_div(self.width, maximum(strips.count, UNROLL))
        weights = self.elements.bindings.input(self.weights)

        def tile(strip: Index, height: int) -> None:
            first = strips.first_row(strip)

            def b(part: int, k: Index) -> ir.Value:
                return self.elements.value(self.weights, (panel, point, k, parts[part]))

            sums = multiply(
                kernel,
                self.multiplier,
                [[self.multiplier.zeros(lanes)] * len(parts)] * height,
                [self.depth],
                lambda row, k: self.evaluated.load(self._offset(first + row, point, k)),
                b,
                lambda k: prefetch(weights, ahead + (strip * self.depth + k) * pace),
            )
            for row, values in enumerate(sums):
                for value, part in zip(values, parts, strict=True):
                    self.products.store(value, first + row, point, part)

        repeat(kernel, strips.count, lambda i: strips.by_height(kernel, i, partial(tile, i)))

    def _finish(self, panel: Index, tile: Index, number: Index) -> None:
        """Interpolates in place, along any columns and then along the rows."""
        kernel, elements, side, span = self.kernel, self.elements, self.tiling.side, self.span
        image, corner = self._corner(number)

        def interpolate(first: Index, step: int) -> None:
            places = [(tile, first + i * step, lane_index(self.width)) for i in range(span)]
            products = [Number(self.products.load(*at)) for at in places]
            outputs = _interpolate(self.tiling.points, products, side)
            for at, value in zip(places, outputs, strict=False):
                self.products.store(value.value, *at)

        def each_output(axis: int, body: Callable[[Index, Index], None]) -> None:
            length = self.axes[axis].outputs

            def one(i: Index) -> None:
                position = corner[axis] + i * self.axes[axis].dilation
                with kernel.when(guards(position, length)):
                    body(i, assume_within(kernel, position, length))

            repeat(kernel, side, one)

        def one_row(i: Index, *row: Index) -> None:
            def one_pixel(j: Index, column: Index) -> None:
                def write(local: Index, channel: Index) -> None:
                    value, at = self.products.load(tile, i * span + j, local), (*row, column)
                    elements.write(elements.finish(self.root, (image, *at, channel), value))

                sweep(kernel, panel, self.width, self.filters, self.width, write)

            interpolate(i * span, 1)
            each_output(-1, one_pixel)

        if len(self.axes) == 1:
            one_row(Index())
        else:
            repeat(kernel, span, lambda column: interpolate(column, span))
            each_output(0, one_row)
