"""Operators that read an image at coordinates that are themselves data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dotfuse.dialects.dims import is_open, maximum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.onnx import computed
from dotfuse.dialects.onnx.lengths import require_equal
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, one_of
from dotfuse.dialects.onnx.ops.indexing import flat_index, position
from dotfuse.dialects.onnx.ops.windows import add_bias, taps_of, window_coordinates, window_geometry
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.submodules import Step, repeat
from dotfuse.dialects.ops.windows import window_axes

_MOST_SAMPLES_AT_ONCE = 4
"""Along each axis of a RoiAlign's bin."""


class _Tap(NamedTuple):
    """A whole position along one axis, which may lie outside the image, and its weight."""

    position: Tensor
    weight: Tensor | None = None


def linear_weight(node: Node, distance: Tensor) -> Tensor:
    return node("relu", node.sub(1, node("abs", distance)))


def cubic_weight(node: Node, distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys' cubic convolution kernel."""
    d = node("abs", distance)
    near = node.add(node.mul(node.sub(node.mul(d, a + 2), a + 3), d, d), 1)
    far = node.mul(node.sub(d, 1), node.sub(d, 2), node.sub(d, 2), a)
    return node.where(node.less(d, 1), near, node.where(node.less(d, 2), far, 0))


def _taps(node: Node, coordinate: Tensor, mode: str = "linear") -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(node("nearbyint", coordinate))]
    below = node("floor", coordinate)
    fraction = node.sub(coordinate, below)
    if mode == "linear":
        return [_Tap(below, node.sub(1, fraction)), _Tap(node.add(below, 1), fraction)]
    return [
        _Tap(node.add(below, i), cubic_weight(node, node.sub(fraction, i))) for i in range(-1, 3)
    ]


def _corners(
    node: Node, image: Tensor, batch: Tensor, taps: Sequence[Sequence[_Tap]]
) -> Iterator[Tensor]:
    """The weighted pixels at each combination of taps, channels last. Outside they are 0."""
    lens = image.shape.lens[2:]
    pixels = node.regroup(node.move_axis(image, 1, -1), 0, 1 + len(lens))
    for corner in itertools.product(*taps):
        clamped = [node.clip(tap.position, 0, n - 1) for tap, n in zip(corner, lens, strict=True)]
        inside = (node.equal(tap.position, c) for tap, c in zip(corner, clamped, strict=True))
        rows = flat_index(node, [batch, *clamped], [image.shape.lens[0], *lens])
        values = node.where(node.unsqueeze(node.both(*inside), -1), node.take(pixels, 0, rows), 0)
        if weights := [tap.weight for tap in corner if tap.weight]:
            weight = node.convert(node.mul(*weights), values.shape.dtype)
            values = node.mul(values, node.unsqueeze(weight, -1))
        yield values


@converter("AffineGrid", widen=True)
def affine_grid(node: Node, theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    batch, _, *lens = computed.sizes(node, size, "size")
    rank, dtype = len(lens), theta.shape.dtype
    require_equal(theta.shape.lens, (batch, rank, rank + 1), f"{theta.shape} does not fit the size")
    theta = node.unsqueeze(theta, *range(1, rank + 1))
    terms = [node.at(theta, -1, rank)]
    for axis, length in enumerate(lens):
        span = maximum(length - 1, 1) if align_corners else length
        places = node.add(
            node.mul(node.iota(length, rank - axis), 2), 1 - bool(align_corners) - span
        )
        along = node.folded(node.div(node.convert(places, dtype), span))
        terms.append(node.mul(node.at(theta, -1, rank - 1 - axis), along))
    return node.add(*terms)


@converter("GridSample", widen=True)
def grid_sample(
    node: Node,
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    mode = mode.removeprefix("bi")
    one_of("mode", mode, "nearest", "linear", "cubic")
    one_of("padding_mode", padding_mode, "zeros", "border", "reflection")
    margin = 0.0 if align_corners else 0.5

    def span_of(length: int, factor: float, shift: float = 0.0) -> Tensor | float:
        """A function of the distance between the places that -1 and 1 stand for."""
        span = length - bool(align_corners)
        if not is_open(span):
            return span * factor + shift
        return node.add(node.mul(node.constant(span, grid.shape.dtype), factor), shift)

    def brought_inside(place: Tensor, length: int) -> Tensor:
        if padding_mode == "reflection" and (span := length - bool(align_corners)) != 0:
            phase = node.elementwise("mod", node.add(place, margin), maximum(2 * span, 1))
            place = node.sub(span_of(length, 1, -margin), node("abs", node.sub(phase, span)))
        return place if padding_mode == "zeros" else node.clip(place, 0, length - 1)

    taps = []
    for axis, length in enumerate(x.shape.lens[2:]):
        unit = node.add(node.at(grid, -1, -1 - axis), 1)
        coordinate = node.sub(node.mul(unit, span_of(length, 0.5)), margin)
        if mode == "cubic":
            found = _taps(node, coordinate, mode)
            taps.append([_Tap(brought_inside(p, length), weight) for p, weight in found])
        else:
            taps.append(_taps(node, brought_inside(coordinate, length), mode))
    image = x if x.shape.dtype.is_float or mode == "nearest" else node.convert(x, grid.shape.dtype)
    batch = node.iota(x.shape.lens[0], len(taps), DType.I32)
    sampled = node.add(*_corners(node, image, batch, taps))
    return node.convert(node.move_axis(sampled, -1, 1), x.shape.dtype)


@converter("RoiAlign", widen=True)
def roi_align(
    node: Node,
    x: Tensor,
    regions: Tensor,
    batches: Tensor,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    """A few samples for each bin are taken at once.

    If they are many, or their number depends on data, a loop takes one of every bin at a time.
    """
    default = "half_pixel" if node.opset >= 16 else "output_half_pixel"
    transformation = coordinate_transformation_mode or default
    one_of("the transformation", transformation, "half_pixel", "output_half_pixel")
    one_of("mode", mode, "avg", "max")
    count, bins, dtype = regions.shape.lens[0], (output_height, output_width), x.shape.dtype
    edges = node.sub(node.mul(regions, spatial_scale), 0.5 * (transformation == "half_pixel"))
    batches = position(node, batches, x.shape.lens[0], from_end=False)
    starts, sizes, samples = [], [], []
    for column, length in zip((1, 0), bins, strict=True):
        low, high = (node.reshape(node.at(edges, 1, column + i), [count, 1, 1]) for i in (0, 2))
        size = node.sub(high, low)
        size = size if transformation == "half_pixel" else node.elementwise("max", size, 1)
        starts.append(low)
        sizes.append(node.div(size, length))
        adaptive = node("relu", node("ceil", sizes[-1]))
        samples.append(node.constant(sampling_ratio, dtype) if sampling_ratio > 0 else adaptive)
    total = node.mul(*samples)

    def sampled(inner: Node, numbers: Sequence[Tensor]) -> Tensor:
        """Folds the samples that have these numbers along each axis."""
        places = []
        for axis, number in enumerate(numbers):
            within = inner.div(inner.add(inner.convert(number, dtype), 0.5), samples[axis])
            offset = inner.add(inner.iota(bins[axis], 1, dtype), within)
            places.append(inner.add(starts[axis], inner.mul(offset, sizes[axis])))
        terms = _weighted_corners(inner, x, batches, places)
        return inner.reduce("sum" if mode == "avg" else "max", terms, [3], keep=False)

    def step(inner: Node, index: Tensor, state: list[Tensor]) -> Step:
        across = inner.convert(inner.elementwise("max", samples[1], 1), DType.I64)
        value = sampled(inner, [inner.div(index, across), inner.elementwise("fmod", index, across)])
        value = inner("add" if mode == "avg" else "max", value, state[0])
        real = inner.less(inner.convert(index, dtype), total)
        return Step([inner.where(inner.unsqueeze(real, -1), value, state[0])])

    if 0 < sampling_ratio <= _MOST_SAMPLES_AT_ONCE:
        pooled = sampled(node, [node.iota(sampling_ratio)] * 2)
    else:
        steps: Tensor | int = sampling_ratio**2
        if sampling_ratio <= 0:
            steps = node.convert(node.reduce("max", total, range(3)), DType.I64)
        neutral = 0 if mode == "avg" else -math.inf
        nothing = node.full([count, *bins, x.shape.lens[1]], neutral, dtype)
        (pooled,) = repeat(node, steps, [nothing], step).state
    total = node.unsqueeze(total, -1)
    pooled = node.where(
        node.less(0, total), node.div(pooled, total) if mode == "avg" else pooled, 0
    )
    return node.move_axis(pooled, -1, 1)


def _weighted_corners(node: Node, x: Tensor, batches: Tensor, places: Sequence[Tensor]) -> Tensor:
    """From [region, bin, sample] along each axis, to [region, row, column, corner, channel].

    A sample within a pixel of the image moves to its edge, and one further out is 0.
    """
    taps = []
    for axis, (at, length) in enumerate(zip(places, x.shape.lens[2:], strict=True)):
        near = node.equal(node.clip(at, -1, length), at)
        pair = _taps(node, node.where(near, node.clip(at, 0, length - 1), -2))
        parts = (node.concat(both, 2) for both in zip(*pair, strict=True))
        taps.append([_Tap(*(node.unsqueeze(part, 2 - axis, 4 - axis) for part in parts))])
    (terms,) = _corners(node, x, node.along(batches, 0, 5), taps)
    return node.regroup(terms, 3, 2)


@converter("DeformConv", widen=True)
def deformable_convolution(
    node: Node,
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    batch, channels, *lens = x.shape.lens
    filters, kernel = weights.shape.lens[0], taps_of(weights, kernel_shape)
    axes = window_axes(
        lens, kernel, *window_geometry(x, kernel, "NOTSET", pads, strides, dilations)
    )
    outputs, images = [axis.outputs for axis in axes], batch * offset_group
    count, windows = math.prod(kernel), math.prod(outputs)
    offsets = node.reshape(offsets, [images, count, len(axes), windows])
    taps = []
    for i, places in enumerate(window_coordinates(node, axes)):
        plain = node.folded(node.convert(node.transpose(places, [1, 0]), x.shape.dtype))
        taps.append(_taps(node, node.add(node.at(offsets, 2, i), plain)))
    grouped = node.reshape(x, [images, channels // offset_group, *lens])
    columns = node.add(*_corners(node, grouped, node.iota(images, 2), taps))
    if mask:
        columns = node.mul(columns, node.reshape(mask, [*columns.shape.lens[:3], 1]))
    depth = channels // group * count
    columns = node.reshape(node.move_axis(columns, -1, 1), [batch, group, depth, windows])
    product = node.matmul(node.reshape(weights, [group, filters // group, depth]), columns)
    return add_bias(node, node.reshape(product, [batch, filters, *outputs]), bias)
