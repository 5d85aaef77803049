"""Poolings and depthwise convolutions on a GPU: a thread takes a run of pixels along a line.

The pixels of a run share their weights, and the inputs where their windows overlap.
"""

from __future__ import annotations

import math

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import ceil_div, common_factor, is_open, typical
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.windows import Pooling, WindowAxis
from dotfuse.lowering.kernels import serial
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import guards, lane_index, unflatten
from dotfuse.lowering.kernels.maps import native_lanes, workgroup_threads

_THREADS = 128
_MOST_UNROLLED_TAPS = 64
_LONGEST_RUN = 4
_BUSY = 512
"""The threads that a compute unit must keep, before any takes more pixels."""


def lone_window(module: Module) -> Instruction | None:
    """The module's only root, if that slides a fixed window over an image with channels last."""
    match [found for found in module if found.op.has(Trait.ROOT)]:
        case [Instruction(Convolution(channels_last=True) | Pooling(channels_last=True)) as root]:
            axis = _last_axis(root)
            return None if is_open(axis.taps, axis.stride, axis.dilation) else root
    return None


def emit_windows(elements: Elements, root: Instruction) -> None:
    kernel, axis = elements.kernel, _last_axis(root)
    *lines, _, channels = root.shape.lens
    threads = min(_THREADS, workgroup_threads(kernel.device))
    lanes = common_factor(channels, native_lanes(kernel.device))
    run = _run_length(kernel.device, typical(root.shape.elements) // lanes, axis)
    apart = axis.dilation if axis.stride == 1 and run > 1 else 1
    items = (*lines, ceil_div(axis.outputs, run * apart), apart, channels // lanes)
    count = math.prod(items)
    workgroup, thread = kernel.launch(ceil_div(count, threads), threads)
    item = (workgroup * threads + thread).confined(count)
    *line, block, phase, vector = unflatten(item, items)
    pixels = [(block * run + number) * apart + phase for number in range(run)]
    channel = vector * lanes + lane_index(lanes)
    places = [(*line, pixel.confined(axis.outputs), channel) for pixel in pixels]
    values = serial.windows(
        elements, root, [(*line, x, channel) for x in pixels], _MOST_UNROLLED_TAPS
    )
    stores = [elements.finish(root, *pair) for pair in zip(places, values, strict=True)]
    for pixel, own in zip(pixels, stores, strict=True):
        with kernel.when(guards(pixel, axis.outputs)):
            elements.write(own)


def _run_length(device: Device, vectors: int, axis: WindowAxis) -> int:
    run = 1
    while (
        run < min(_LONGEST_RUN, typical(axis.outputs) // 2)
        and vectors >= 2 * run * _BUSY * device.compute_units
    ):
        run *= 2
    return run


def _last_axis(root: Instruction) -> WindowAxis:
    assert isinstance(root.op, Convolution | Pooling)
    return root.op.window(*(x.shape for x in root.inputs))[-1]
