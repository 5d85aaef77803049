"""3x3 convolutions by Winograd's minimal filtering, in one dispatch.

A square of inputs and the filter are evaluated as polynomials at a few points. There they multiply
pointwise, which over the channels is one matrix product for each point, and a square of outputs is
interpolated from the products. The points are 0, infinity and pairs of opposite sign: one pair
gives 2x2 outputs for 4/9 of the multiplications, and two give 4x4 for 1/4.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
from iree.compiler import ir
from numpy.polynomial import polynomial

from dotfuse.dialects.dims import ceil_div, clamped, highest, indicator, maximum, typical
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.cpu.functions import multiply_add
from dotfuse.lowering.kernels.cpu.registers import UNROLL, Multiplier, Strips, multiply
from dotfuse.lowering.kernels.cpu.scratch import (
    STACK_BYTES,
    Scratch,
    each_in_block,
    each_vector,
    prefetch,
    repeat,
    sweep,
)
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, flatten, lane_index, unflatten
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.number import Number

Points: TypeAlias = tuple[float, ...]
"""The positive one of each pair."""

F32 = DType.F32
_CHOICES = ((0.625, 1.5), (1.0,))  # Those two pairs halve the error of the usual 1 and 2.
_FEWEST_TILES = 40
"""The weights grow 4 or 16/9 times. With fewer tiles, that memory would buy little."""
_LEAST_EXPECTED = (4, 28, 28)
"""Images, height and width. One tile serves every open size, and large ones take the most time."""
_FEWEST_CHANNELS = 16
_CACHED_BYTES = 256 << 10
_LINE = 16


def points_for(elements: Elements, product: Product) -> Points:
    """Those for the largest tile that pays. None if the product does not suit."""
    root, op = product.root, product.root.op
    if not isinstance(op, Convolution) or op.group > 1 or product.a.dtype is not F32:
        return ()
    x, weights = root.inputs
    axes = op.window(x.shape, weights.shape)
    if (
        [(axis.taps, axis.stride, axis.dilation) for axis in axes] != [(3, 1, 1)] * 2
        or not elements.bindings.can_repack(weights)
        or min(weights.shape.lens[0], weights.shape.lens[-1]) < _FEWEST_CHANNELS
    ):
        return ()
    images, *outputs = (
        min(max(typical(length), least), highest(length))
        for length, least in zip(root.shape.lens, _LEAST_EXPECTED, strict=False)
    )
    for points in _CHOICES:
        side = 2 * len(points)
        tiles = images * math.prod(-(-length // side) for length in outputs)
        if tiles >= _FEWEST_TILES and min(outputs) >= side:
            return points
    return ()


def emit_convolution(elements: Elements, root: Instruction, points: Points) -> None:
    _Winograd(elements, root, points).emit()


def _vanishing(points: Points, but: float | None = None) -> Array:
    """The polynomial in x^2 that is zero at the pairs, constant term first."""
    return np.asarray(polynomial.polyfromroots([p * p for p in points if p != but]))


def _filter_transform(points: Points) -> Array:
    """Evaluates three taps at 0, each pair and infinity. It also holds Lagrange's denominators."""
    rows = [np.array([1 / _vanishing(points)[0], 0, 0])]
    for p in points:
        denominator = 2 * p * p * polynomial.polyval(p * p, _vanishing(points, p))
        rows += [np.array([1, x, x * x]) / denominator for x in (p, -p)]
    return np.array([*rows, [0, 0, 1]])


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


def _interpolate(points: Points, products: Sequence[Number]) -> list[Number]:
    pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    by_parity = [a + b for a, b in pairs], [a - b for a, b in pairs]
    outputs = [
        _combined([p**power for p in points], by_parity[power % 2])
        for power in range(2 * len(points))
    ]
    return [outputs[0] + products[0], *outputs[1:-1], outputs[-1] + products[-1]]


class _Winograd:
    """A task takes blocks of tiles through all three steps, for some panels of the filters."""

    def __init__(self, elements: Elements, root: Instruction, points: Points) -> None:
        self.elements, self.kernel, self.root, self.points = elements, elements.kernel, root, points
        self.side, self.span = 2 * len(points), 2 * len(points) + 2
        (images, *outputs, self.filters), kernel = root.shape.lens, self.kernel
        self.channels, cores = root.inputs[0].shape.lens[-1], kernel.device.compute_units
        self.multiplier = Multiplier.of(kernel.device, F32, F32)
        self.width = min(self.multiplier.width(_FEWEST_TILES, self.filters), 32)
        self.all_panels = -(-self.filters // self.width)
        self.grid = (images, *(-(-length // self.side) for length in outputs))
        self.all_tiles, area = math.prod(self.grid), self.span**2
        # Each block reads all the weights, so a block is as large as they are, or fits the cache.
        most = max(_CACHED_BYTES // (area * self.channels * F32.size), self.filters // 4, 6)
        most = min(most, STACK_BYTES // (area * self.width * F32.size))
        blocks = ceil_div(self.all_tiles, most)
        self.blocks = blocks + -blocks % cores * indicator(blocks > cores)
        self.tiles = clamped(ceil_div(self.all_tiles, self.blocks), 1, most)
        self.share = ceil_div(self.blocks, 2 * cores)
        down = ceil_div(self.blocks, self.share)
        self.panels = clamped(ceil_div(self.all_panels, ceil_div(cores, down)), 1, self.all_panels)
        self.across = ceil_div(self.all_panels, self.panels)
        self.tasks, self.task = down * self.across, Index()
        # One more line keeps the rows of a register tile in different sets of the cache.
        self.stride = area * self.channels + _LINE
        lens = (self.tasks, self.tiles, self.stride)
        self.evaluated = elements.bindings.writing(Tensor(Shape(F32, lens)))
        self.products = Scratch(kernel, F32, (self.tiles, area, self.width))
        self.weights = self._transformed_weights()

    def _transformed_weights(self) -> Instruction:
        lens = (self.all_panels, self.span**2, self.channels, self.width)
        transform, surplus = _filter_transform(self.points), -self.filters % self.width

        def arrange(weights: Array) -> Array:
            taps = np.pad(weights, [(0, surplus), (0, 0), (0, 0), (0, 0)])
            panels = taps.reshape(-1, self.width, 9, self.channels).transpose(0, 2, 3, 1)
            values = np.kron(transform, transform) @ panels.reshape(self.all_panels, 9, -1)
            return np.asarray(values, np.float32).reshape(lens)

        packed = self.elements.bindings.repack(self.root.inputs[1], lens, arrange)
        assert packed is not None
        return packed

    def emit(self) -> None:
        kernel = self.kernel

        def one_block(_: Index, block: Index) -> None:
            def one_panel(_: Index, panel: Index) -> None:
                repeat(kernel, self.span**2, partial(self._multiply, panel))
                finish = partial(self._finish, panel)
                each_in_block(kernel, block, self.tiles, self.all_tiles, finish)

            repeat(kernel, self.tiles, partial(self._transform_inputs, block))
            each_in_block(kernel, self.task % self.across, self.panels, self.all_panels, one_panel)

        with each_task(kernel, self.tasks) as self.task:
            each_in_block(kernel, self.task // self.across, self.share, self.blocks, one_block)

    def _offset(self, tile: Index, point: Index, channel: Index) -> Index:
        return (self.task * self.tiles + tile) * self.stride + point * self.channels + channel

    def _transform_inputs(self, block: Index, tile: Index) -> None:
        """Along the rows, and then in place along the columns. Surplus tiles repeat the last."""
        (x, weights), op, span = self.root.inputs, self.root.op, self.span
        assert isinstance(op, Convolution)
        image, *corner = unflatten((block * self.tiles + tile).confined(self.all_tiles), self.grid)
        axes = op.window(x.shape, weights.shape)
        top, left = (i * self.side - axis.before for i, axis in zip(corner, axes, strict=True))

        def along_row(row: Index, channel: Index) -> None:
            places = [(image, top + row, left + i, channel) for i in range(span)]
            inputs = [Number(self.elements.value_or(x, at, 0)) for at in places]
            for i, value in enumerate(_evaluate(self.points, inputs)):
                self.evaluated.store(self._offset(tile, row * span + i, channel), value.value)

        def along_column(column: Index, channel: Index) -> None:
            offsets = [self._offset(tile, column + i * span, channel) for i in range(span)]
            inputs = [Number(self.evaluated.load(offset)) for offset in offsets]
            for offset, value in zip(offsets, _evaluate(self.points, inputs), strict=True):
                self.evaluated.store(offset, value.value)

        def each_channel(body: Callable[[Index, Index], None], line: Index) -> None:
            each_vector(self.kernel, self.channels, self.multiplier.lanes, partial(body, line))

        for body in (along_row, along_column):
            repeat(self.kernel, span, partial(each_channel, body))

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
                [self.channels],
                lambda row, k: self.evaluated.load(self._offset(first + row, point, k)),
                b,
                lambda k: prefetch(weights, ahead + (strip * self.channels + k) * pace),
            )
            for row, values in enumerate(sums):
                for value, part in zip(values, parts, strict=True):
                    self.products.store(value, first + row, point, part)

        repeat(kernel, strips.count, lambda i: strips.by_height(kernel, i, partial(tile, i)))

    def _finish(self, panel: Index, tile: Index, number: Index) -> None:
        """Interpolates in place, along the columns and then along the rows."""
        kernel, elements, side, span = self.kernel, self.elements, self.side, self.span
        image, top, left = unflatten(number, self.grid)
        height, width = self.root.shape.lens[1:3]

        def interpolate(first: Index, step: int) -> None:
            places = [(tile, first + i * step, lane_index(self.width)) for i in range(span)]
            outputs = _interpolate(self.points, [Number(self.products.load(*at)) for at in places])
            for at, value in zip(places, outputs, strict=False):
                self.products.store(value.value, *at)

        def one_row(i: Index, row: Index) -> None:
            def one_pixel(j: Index, column: Index) -> None:
                def write(local: Index, channel: Index) -> None:
                    value = self.products.load(tile, i * span + j, local)
                    elements.write(elements.finish(self.root, (image, row, column, channel), value))

                sweep(kernel, panel, self.width, self.filters, self.width, write)

            interpolate(i * span, 1)
            each_in_block(kernel, left, side, width, one_pixel)

        repeat(kernel, span, lambda column: interpolate(column, span))
        each_in_block(kernel, top, side, height, one_row)
