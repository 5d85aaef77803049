"""Convolving an image before its pixels are repeated, which takes fewer multiplications.

After an upsampling by 2, a 3x3 window holds only 2x2 different pixels. Which of its taps share a
pixel depends on the *phase* of the output: its position modulo 2.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import ceil_div, is_open, typical
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.views import Reshape
from dotfuse.dialects.ops.windows import WindowAxis
from dotfuse.pipelines.passes.matching import (
    is_broadcast,
    reshape_groups,
    unbroadcast,
    varying_lens,
)
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

_TYPES = (DType.F16, DType.F32, DType.F64)
"""The added weights are rounded, which would lose too much in a type with fewer digits."""
_FEWEST_PIXELS = 256
"""The weights grow, so with fewer pixels, reading them would cost more than is saved."""


def _before_repeats(value: Instruction) -> tuple[Instruction, list[int]]:
    """A tensor whose elements the value repeats in place, and how many times along each axis."""
    times = [1] * value.shape.rank
    lens = list(value.shape.lens)
    while isinstance(value.op, Reshape) and is_broadcast(wide := value.inputs[0]):
        varying, smaller, more = varying_lens(wide), list(lens), list(times)
        for taken, given in reshape_groups(wide.shape.lens, lens):
            spread = [axis for axis in taken if varying[axis] != wide.shape.lens[axis]]
            if not spread:
                continue
            count = math.prod(wide.shape.lens[axis] for axis in spread)
            if len(given) != 1 or set(varying[spread[0] : taken.stop]) != {1} or is_open(count):
                return value, times
            smaller[given[0]] = math.prod(varying[axis] for axis in taken)
            more[given[0]] *= count
        value, lens, times = unbroadcast(wide), smaller, more
    return value, times


def _is_even(axis: WindowAxis, times: int) -> bool:
    """Whether all phases read equally many pixels. Else a weight of 0 would spread a NaN."""
    is_plain = (axis.stride, axis.dilation) == (1, 1) and not is_open(axis.before, axis.after)
    return times == 1 or (is_plain and axis.taps > 1 and (axis.taps - 1) % times == 0)


def _by_phase(weights: Array, times: list[int]) -> Array:
    """The filters of each phase in turn, with the taps that share a pixel added up."""
    phases = [weights.astype(np.promote_types(weights.dtype, np.float32))]
    for axis, count in enumerate(times, start=2):
        taps = np.arange(weights.shape[axis])
        starts = [
            np.unique((taps + phase) // count, return_index=True)[1] for phase in range(count)
        ]
        phases = [np.add.reduceat(w, first, axis) for w in phases for first in starts]
    return np.concatenate(phases).astype(weights.dtype)


@rule("convolution")
def convolve_phases(root: Instruction, build: Builder) -> Replacement:
    """convolution(repeat(x), w) -> slice(interleave(convolution(x, w for each phase)))"""
    op, (image, weights) = root.op, root.inputs
    assert isinstance(op, Convolution)
    if (
        op.channels_last
        or op.group > 1
        or weights.literal is None
        or root.shape.dtype not in _TYPES
    ):
        return None
    x, whole = _before_repeats(image)
    times, axes = whole[2:], op.window(image.shape, weights.shape)
    if whole[:2] != [1, 1] or math.prod(times) == 1 or not all(map(_is_even, axes, times)):
        return None
    batch, channels = image.shape.lens[:2]
    sides = [axis.length // count for axis, count in zip(axes, times, strict=True)]
    if typical(batch * math.prod(sides)) < _FEWEST_PIXELS:
        return None
    with np.errstate(all="ignore"):
        summed = _by_phase(weights.literal, times)
    if not np.isfinite(summed).all():
        return None
    pairs = list(zip(axes, times, strict=True))
    padding = [ceil_div(getattr(a, end), n) for end in ("before", "after") for a, n in pairs]
    small = build.reshape(x, (batch, channels, *sides))
    phases = build(replace(op, padding=tuple(padding)), small, build.literal(summed))
    starts = [-axis.before % count for axis, count in pairs]
    ends = [start + axis.outputs for start, axis in zip(starts, axes, strict=True)]
    spatial = list(range(2, root.shape.rank))
    cropped = build(
        "slice", _interleaved(build, phases, times), axes=spatial, starts=starts, ends=ends
    )
    return cropped if cropped.shape.lens == root.shape.lens else None


def _interleaved(build: Builder, phases: Instruction, times: list[int]) -> Instruction:
    (batch, channels, *sides), rank = phases.shape.lens, len(times)
    filters = channels // math.prod(times)
    apart = build.reshape(phases, (batch, *times, filters, *sides))
    order = [axis for i in range(rank) for axis in (2 + rank + i, 1 + i)]
    lens = (side * count for side, count in zip(sides, times, strict=True))
    return build.reshape(build.transpose(apart, [0, 1 + rank, *order]), (batch, filters, *lens))


def convolve_before_upsampling() -> Rewrite:
    return Rewrite("convolve_before_upsampling", (convolve_phases,), revisit=False)
