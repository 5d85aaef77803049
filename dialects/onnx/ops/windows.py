"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dotfuse.dialects.dims import maximum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import make_op, require
from dotfuse.dialects.onnx.computed import sizes
from dotfuse.dialects.onnx.lengths import require_equal
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, one_of, supported
from dotfuse.dialects.onnx.ops.indexing import flat_index
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.ops.windows import Pooling, WindowAxis, window_axes


def _per_axis(values: Ints, rank: int) -> list[int]:
    require(len(values) in (0, rank), f"{list(values)} does not fit {rank} spatial axes")
    return list(values) or [1] * rank


def _split_padding(totals: Ints, auto_pad: str) -> list[int]:
    starts = [n // 2 if auto_pad == "SAME_UPPER" else n - n // 2 for n in totals]
    return starts + [total - start for total, start in zip(totals, starts, strict=True)]


def taps_of(weights: Tensor, kernel_shape: Ints) -> Ints:
    """A convolution's window, which the attribute may repeat but not contradict."""
    taps = weights.shape.lens[2:]
    require_equal(kernel_shape or taps, taps, f"kernel_shape does not match {weights.shape}")
    return tuple(kernel_shape or taps)


def window_geometry(
    x: Tensor, taps: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints
) -> tuple[list[int], list[int], list[int]]:
    """The explicit pads, the strides and the dilations."""
    one_of("auto_pad", auto_pad, "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    lens = x.shape.lens[2:]
    require(lens and len(taps) == len(lens), f"the window {list(taps)} does not fit {x.shape}")
    strides, dilations = _per_axis(strides, len(lens)), _per_axis(dilations, len(lens))
    given = list(pads)
    if auto_pad.startswith("SAME"):
        totals = [
            maximum(0, (-(-n // s) - 1) * s + (k - 1) * d + 1 - n)
            for n, k, s, d in zip(lens, taps, strides, dilations, strict=True)
        ]
        pads = _split_padding(totals, auto_pad)
    elif auto_pad == "VALID" or not pads:
        pads = [0] * (2 * len(lens))
    require(len(pads) == 2 * len(lens), f"it needs {2 * len(lens)} pads")
    require_equal(given if any(given) else pads, pads, f"pads contradicts auto_pad={auto_pad}")
    return list(pads), strides, dilations


def add_bias(node: Node, x: Tensor, bias: Tensor | None) -> Tensor:
    return node("add", x, node.broadcast_at(bias, 1, x.shape.lens)) if bias else x


@converter("Conv")
def convolution(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    taps = taps_of(weights, kernel_shape)
    pads, strides, dilations = window_geometry(x, taps, auto_pad, pads, strides, dilations)
    op = make_op("convolution", padding=pads, stride=strides, dilation=dilations, group=group)
    return add_bias(node, node(op, x, weights), bias)


@converter("ConvTranspose")
def transposed_convolution(
    node: Node,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """One plain convolution computes every phase of the stride as channels, which then interleave.

    So no zeros are inserted into the input, and none is multiplied. The filters of one phase are
    neighbours, so that with channels last the interleaving moves whole pixels.
    """
    lens, taps = x.shape.lens[2:], taps_of(weights, kernel_shape)
    rank = len(lens)
    pads, strides, dilations = window_geometry(x, taps, auto_pad, pads, strides, dilations)
    spans = [(k - 1) * d + 1 for k, d in zip(taps, dilations, strict=True)]
    extra = list(output_padding) or [0] * rank
    full = [(n - 1) * s + k + e for n, s, k, e in zip(lens, strides, spans, extra, strict=True)]
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [n * s for n, s in zip(lens, strides, strict=True)]
        totals = [have - want for have, want in zip(full, wanted, strict=True)]
        pads = _split_padding([maximum(total, 0) for total in totals], auto_pad)
        pads[rank:] = [total - start for total, start in zip(totals, pads, strict=False)]

    channels, filters = weights.shape.lens[0] // group, weights.shape.lens[1]
    kernel = node.regroup(weights, 0, 1, [group, channels])
    steps = [-(-span // s) for span, s in zip(spans, strides, strict=True)]
    for i in reversed(range(rank)):
        kernel = _dilated(node, kernel, 3 + i, dilations[i])
        kernel = node.pad(kernel, 3 + i, 0, steps[i] * strides[i] - spans[i])
        kernel = node.flip(node.regroup(kernel, 3 + i, 1, [steps[i], strides[i]]), 3 + i)
    step_axes, phase_axes = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    kernel = node.transpose(kernel, [0, *phase_axes, 2, 1, *step_axes])
    kernel = node.regroup(kernel, 0, 2 + rank)
    phases = node("convolution", x, kernel, padding=[n - 1 for n in steps] * 2, group=group)

    result = node.regroup(phases, 1, 1, [group, math.prod(strides), filters])
    result = node.regroup(node.move_axis(result, 3, 2), 1, 3, [group * filters, *strides])
    interleaved = [axis for i in range(rank) for axis in (2 + rank + i, 2 + i)]
    result = node.transpose(result, [0, 1, *interleaved])
    for i in range(rank):
        result = node.regroup(result, 2 + i, 2)
        beyond = full[i] - pads[rank + i] - result.shape.lens[2 + i]
        result = node.pad(result, 2 + i, -pads[i], beyond)
    return add_bias(node, result, bias)


def _dilated(node: Node, x: Tensor, axis: int, dilation: int) -> Tensor:
    """With `dilation - 1` zeros between neighbours."""
    if dilation == 1:
        return x
    spread = node.pad(node.unsqueeze(x, axis + 1), axis + 1, 0, dilation - 1)
    return node.pad(node.regroup(spread, axis, 2), axis, 0, 1 - dilation)


def _pooling(
    x: Tensor,
    mode: str,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Pooling:
    geometry = window_geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    padding, stride, dilation = map(tuple, geometry)
    ceil = bool(ceil_mode) and auto_pad in ("NOTSET", "")
    return Pooling(
        mode, tuple(kernel_shape), padding, stride, dilation, ceil, bool(count_include_pad)
    )


@converter("AveragePool")
def average_pool(node: Node, x: Tensor, **window: Any) -> Tensor:
    op = _pooling(x, "average", **window)
    overhangs = (axis.dilation > 1 and axis.reach > axis.after for axis in op.window(x.shape))
    supported(
        not (op.ceil_mode and op.count_include_pad and any(overhangs)),
        "ONNX's tests and its runtimes disagree on the divisor of a dilated window that overhangs "
        "in ceil_mode with count_include_pad",
    )
    return node(op, x)


@converter("LpPool", since=2, widen=True)
def lp_pool(node: Node, x: Tensor, *, p: int = 2, **window: Any) -> Tensor:
    op = _pooling(x, "average", count_include_pad=1, **window)
    means = node(op, node.elementwise("pow", node("abs", x), p))
    are_whole = x.shape.is_open and not op.ceil_mode
    divisors = math.prod(op.lengths) if are_whole else op.divisors(x.shape)
    sums = node.mul(means, node.constant(divisors, x.shape.dtype))
    return node.elementwise("pow", sums, 1 / p)


@converter("MaxPool")
def max_pool(node: Node, x: Tensor, *, storage_order: int = 0, **window: Any) -> tuple[Tensor, ...]:
    op = _pooling(x, "max", **window)
    pooled = node(op, x)
    if not node.wants(1):
        return (pooled,)
    lens, axes = x.shape.lens[2:], op.window(x.shape)
    coordinates = []
    for axis, places in zip(axes, window_coordinates(node, axes), strict=True):
        # A tap in the padding repeats the window's first real one, so that it never comes first.
        start = node.slice(places, 1, 0, 1)
        first = node.where(
            node.less(start, 0), node.elementwise("mod", start, axis.dilation), start
        )
        real = node.where(_is_inside(node, places, axis.length), places, first)
        coordinates.append(node.clip(real, 0, axis.length - 1))
    order = -1 if storage_order else 1
    read, reported = (
        node.folded(flat_index(node, coordinates[::step], lens[::step])) for step in (1, order)
    )
    windows, count = read.shape.lens
    taps = node.take(node.regroup(x, 2, len(lens)), 2, read)
    best = node.add(node("argmax", taps, axis=3), node.mul(node.iota(windows, 1), count))
    indices = node.take(node.folded(node.convert(node.regroup(reported, 0, 2), DType.I64)), 0, best)
    planes = node.mul(node.iota(math.prod(x.shape.lens[:2])), math.prod(lens))
    indices = node.add(indices, node.folded(node.reshape(planes, [*x.shape.lens[:2], 1, 1])))
    return pooled, node.reshape(indices, pooled.shape.lens)


def window_coordinates(node: Node, axes: Sequence[WindowAxis]) -> list[Tensor]:
    """For each axis, the coordinate by window and tap, which may lie outside the input."""
    rank, lens = len(axes), [*(axis.outputs for axis in axes), *(axis.taps for axis in axes)]
    coordinates = []
    for i, axis in enumerate(axes):
        starts = node.mul(node.iota(axis.outputs, 2 * rank - 1 - i), axis.stride)
        places = node.add(starts, node.mul(node.iota(axis.taps, rank - 1 - i), axis.dilation))
        places = node.broadcast(node.sub(places, axis.before), lens)
        coordinates.append(node.reshape(places, [math.prod(lens[:rank]), math.prod(lens[rank:])]))
    return coordinates


def _is_inside(node: Node, places: Tensor, length: int) -> Tensor:
    return node.both(node.less(-1, places), node.less(places, length))


@converter("MaxUnpool")
def max_unpool(
    node: Node,
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    pads, strides, _ = window_geometry(x, kernel_shape, "NOTSET", pads, strides, ())
    spatial = zip(x.shape.lens[2:], strides, kernel_shape, pads, pads[len(strides) :], strict=False)
    lens = [*x.shape.lens[:2], *((n - 1) * s + k - a - b for n, s, k, a, b in spatial)]
    lens = sizes(node, output_shape, "output shape") or lens
    zeros = node.full([math.prod(lens)], 0, x.shape.dtype)
    places, values = (node.reshape(operand, [x.shape.elements]) for operand in (indices, x))
    flat = node("scatter", zeros, places, values)
    return node.reshape(flat, lens)


@converter("Col2Im", widen=True)
def columns_to_image(
    node: Node,
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    lens, taps = sizes(node, image_shape, "image shape"), node.ints(block_shape, "block shape")
    coordinates = window_coordinates(node, window_axes(lens, taps, pads, strides, dilations))
    inside = node.both(*(_is_inside(node, *pair) for pair in zip(coordinates, lens, strict=True)))
    pixels, batch = math.prod(lens), x.shape.lens[0]
    targets = node.where(inside, flat_index(node, coordinates, lens), pixels)
    targets = node.folded(node.regroup(node.transpose(targets, [1, 0]), 0, 2))
    updates = node.transpose(node.reshape(x, [-1, targets.shape.elements]), [1, 0])
    zeros = node.full([pixels + 1, updates.shape.lens[1]], 0, x.shape.dtype)
    image = node("scatter", zeros, targets, updates, reduction="add")
    return node.reshape(node.transpose(node.slice(image, 0, 0, pixels), [1, 0]), [batch, -1, *lens])


@converter("GlobalAveragePool")
def global_average_pool(node: Node, x: Tensor) -> Tensor:
    return node.reduce("mean", x, range(2, x.shape.rank))


@converter("GlobalMaxPool")
def global_max_pool(node: Node, x: Tensor) -> Tensor:
    return node.reduce("max", x, range(2, x.shape.rank))


@converter("GlobalLpPool", since=2, widen=True)
def global_lp_pool(node: Node, x: Tensor, *, p: int = 2) -> Tensor:
    total = node.reduce("sum", node.elementwise("pow", node("abs", x), p), range(2, x.shape.rank))
    return node.elementwise("pow", total, 1 / p)
