"""Folding a convolution's neighbours into it, and shaping thin ones for matrix cores."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import is_open, maximum, surely, typical
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.movement import Iota, Pad
from dotfuse.dialects.ops.windows import Pooling, WindowAxis, spatial_lens
from dotfuse.lowering.kernels.limits import is_patch_convolution, multiplies_patches
from dotfuse.pipelines.passes.matching import constant_along, either_order
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rebuild, rule
from dotfuse.pipelines.passes.simplify import SIMPLIFYING_RULES

_WORD, _LINE = 16, 128
"""The bytes that a GPU's thread loads at once, and those that a step of its tiles prefers."""
_LARGE_WORK = 1 << 28
_MOST_GROWTH = 2**12
"""How much folding may enlarge a weight. A batch norm's factor is at most some hundreds."""


def channel_axis(window: Instruction) -> int:
    assert isinstance(window.op, Convolution | Pooling)
    return window.shape.rank - 1 if window.op.channels_last else 1


def _with_bias(value: Instruction) -> tuple[Instruction, Array | None] | None:
    """A convolution by constant weights, and the constant that is added to it to give a value."""
    if value.user_count != 1:
        return None
    if value.name == "convolution":
        return (value, None) if value.inputs[1].literal is not None else None
    for x, other in either_order(value) if value.name == "add" else ():
        bare = x.name == "convolution" and _with_bias(x) is not None
        if bare and (bias := constant_along(other, channel_axis(x))) is not None:
            return x, bias
    return None


def _scales_safely(weights: Array, factors: Array, scaled: Array) -> bool:
    """Whether no weight underflows, which could make NaN of an infinity, or grows too much."""
    before, after = np.abs(weights), np.abs(scaled)
    grew = ~np.isfinite(after) | (after > _MOST_GROWTH * before)
    vanished = (after < np.minimum(before, np.finfo(after.dtype).tiny)) & (factors != 0)
    return not (grew | vanished).any()


@rule("add", "sub", "mul", "div")
def fold_channel_arithmetic(root: Instruction, build: Builder) -> Replacement:
    """(convolution(x, w) + b) * c -> convolution(x, w * c) + b * c, and so for +, - and /

    A batch norm folds by these steps. Narrow weights would lose too much by a second rounding.
    """
    dtype = root.shape.dtype
    if not dtype.is_float or dtype.is_narrow_float:
        return None
    for value, other in either_order(root):
        if (found := _with_bias(value)) is None:
            continue
        (convolution, bias), axis = found, channel_axis(found[0])
        vector = constant_along(other, axis)
        if vector is None or (root.name == "add" and bias is None):
            return None
        x, weights = convolution.inputs
        with np.errstate(all="ignore"):
            if root.name in ("add", "sub"):
                bias = root.op.compute(np.zeros_like(vector) if bias is None else bias, vector)
            else:
                by_filter = vector.reshape(-1, *[1] * (weights.shape.rank - 1))
                scaled = root.op.compute(weights.literal, by_filter)
                if not _scales_safely(weights.op.compute(), by_filter, scaled):
                    return None
                convolution = rebuild(build, convolution, x, build.literal(scaled))
                bias = None if bias is None else root.op.compute(bias, vector)
        if bias is None:
            return convolution
        if not np.isfinite(bias).all():
            return None
        spread = build.broadcast_at(build.literal(bias), axis, root.shape.lens)
        return build("add", convolution, spread)
    return None


@rule(Convolution)
def fold_pad(root: Instruction, build: Builder) -> Replacement:
    """convolution(pad(x)) -> convolution[more padding](x), for zeros on the spatial axes"""
    match root:
        case Instruction(Convolution() as op, [Instruction(Pad(value=0) as pad, [x]) as padded, w]):
            widths = pad.widths()
            if widths.pop(channel_axis(root)) != (0, 0) or widths.pop(0) != (0, 0):
                return None
            pairs = list(zip(op.window(padded.shape, w.shape), widths, strict=True))
            before = [axis.before + width[0] for axis, width in pairs]
            after = [axis.after + width[1] for axis, width in pairs]
            return build(replace(op, padding=(*before, *after)), x, w)
    return None


@rule(Pooling)
def global_pooling_as_reduction(root: Instruction, build: Builder) -> Replacement:
    """A pooling whose one window is the whole image -> reduce_mean or reduce_max"""
    assert isinstance(root.op, Pooling)
    (x,) = root.inputs
    if root.op.lengths != spatial_lens(x.shape, root.op.channels_last):
        return None
    if any(
        (a.before, a.after, a.outputs, a.dilation) != (0, 0, 1, 1) for a in root.op.window(x.shape)
    ):
        return None
    axes = [axis for axis in range(1, x.shape.rank) if axis != channel_axis(root)]
    return build("reduce_max" if root.op.mode == "max" else "reduce_mean", x, axes=axes)


def _pad_axis(build: Builder, x: Instruction, axis: int, before: int, length: int) -> Instruction:
    """Adds zeros before an axis, then pads or cuts its end to the length."""
    pads, rank = [0] * (2 * x.shape.rank), x.shape.rank
    pads[axis % rank], pads[rank + axis % rank] = (
        before,
        maximum(0, length - before - x.shape.lens[axis]),
    )
    x = build("pad", x, pads=pads) if set(pads) != {0} else x
    if x.shape.lens[axis] != length:
        return build("slice", x, axes=[axis], starts=[0], ends=[length])
    return x


def _joined_pixels(build: Builder, x: Instruction, axis: WindowAxis) -> Instruction:
    """Joins pixels into channels: a stride's if a window is whole strides, else a window's.

    No window may take in a pixel more, even with a weight of 0, since that pixel could be NaN.
    """
    x = _pad_axis(build, x, -2, axis.before, (axis.outputs - 1) * axis.stride + axis.taps)
    *outer, length, channels = x.shape.lens
    if axis.taps % axis.stride == 0:
        return build.reshape(x, (*outer, length // axis.stride, axis.stride * channels))
    outputs, taps = (build(Iota(n, 0, DType.I32)) for n in (axis.outputs, axis.taps))
    firsts = build.reshape(build.elementwise("mul", outputs, axis.stride), (axis.outputs, 1))
    windows = build("gather", x, build.elementwise("add", firsts, taps), axis=-2)
    return build.reshape(windows, (*outer, axis.outputs, axis.taps * channels))


def _padded_to_words(root: Instruction, build: Builder) -> Replacement:
    """Worth a launch if the work is large, and pixels would be loaded often or bytes at a time."""
    x, weights = root.inputs
    (_, *taps, channels), size = weights.shape.lens, x.shape.dtype.size
    depth = math.prod(taps) * channels
    is_slow = channels * size % (_WORD if depth > channels else 4) != 0
    if not is_slow or typical(root.shape.elements) * depth < _LARGE_WORK:
        return None
    line, word = (-channels % (n // size) for n in (_LINE, _WORD))
    channels += line if 8 * line <= channels else word
    return build(root.op, *(_pad_axis(build, v, -1, 0, channels) for v in (x, weights)))


def _widened(root: Instruction, build: Builder) -> Replacement:
    """Neighbouring pixels along a strided last axis become one, and zeros fill up the channels.

    So 7x7 with stride 2 on 3 channels becomes 7x1 with stride (2, 1) on 24.
    """
    op, (x, weights) = root.op, root.inputs
    assert isinstance(op, Convolution)
    if weights.shape.is_open or is_open(x.shape.lens[-1], *op.stride):
        return None
    multiple, channels = 16 if x.shape.dtype.size == 1 else 8, x.shape.lens[-1]
    if not op.channels_last or op.group > 1 or channels % multiple == 0:
        return None
    if channels > 2 * multiple:
        return _padded_to_words(root, build)
    *outer, last = op.window(x.shape, weights.shape)
    if last.dilation == 1 and 1 < last.stride <= last.taps and surely(last.outputs > 0):
        x = _joined_pixels(build, x, last)
        channels = x.shape.lens[-1]
        weights = build.reshape(weights, (*weights.shape.lens[:-2], -1, channels))
        padding = (*(axis.before for axis in outer), 0, *(axis.after for axis in outer), 0)
        op = replace(op, padding=padding, stride=(*(axis.stride for axis in outer), 1))
    channels += -channels % multiple
    return build(op, *(_pad_axis(build, v, -1, 0, channels) for v in (x, weights)))


@rule("convolution")
def one_pixel_as_dot(root: Instruction, build: Builder) -> Replacement:
    """A convolution whose one window is the whole image -> dot, as after a global pooling"""
    op, (x, weights) = root.op, root.inputs
    assert isinstance(op, Convolution)
    (batch, *window), filters = x.shape.lens, weights.shape.lens[0]
    if not op.channels_last or op.group > 1 or weights.literal is None:
        return None
    if tuple(window) != weights.shape.lens[1:] or not set(op.padding) <= {0}:
        return None
    matrix = build.literal(weights.literal.reshape(filters, math.prod(window)).T)
    rows = build.reshape(x, (batch, math.prod(window)))
    return build.reshape(build("dot", rows, matrix), root.shape.lens)


def fold_into_convolutions() -> Rewrite:
    rules = (fold_channel_arithmetic, fold_pad, global_pooling_as_reduction)
    return Rewrite("fold_into_convolutions", (*SIMPLIFYING_RULES, *rules))


def widen_thin_convolutions(device: Device | None = None) -> Rewrite:
    @rule(Convolution)
    def widen_thin_convolution(root: Instruction, build: Builder) -> Replacement:
        """A convolution of a few channels -> one whose channels fill whole vector loads"""
        is_served = device is not None and multiplies_patches(device, root.shape.dtype)
        if is_served and is_patch_convolution(root) and root.inputs[1].literal is not None:
            return None
        return _widened(root, build)

    return Rewrite("widen_thin_convolutions", (one_pixel_as_dot, widen_thin_convolution))
