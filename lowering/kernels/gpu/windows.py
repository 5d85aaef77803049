"""Poolings and depthwise convolutions on a GPU: a thread takes a run of pixels along a line.

The pixels of a run share their weights, and the inputs where their windows overlap. A large window
on a small image would keep a few threads waiting for many loads in turn, so there the window is cut
into lines of taps, each of which has a thread.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from iree.compiler.dialects import arith, memref

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import ceil_div, common_factor, is_open, typical
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.windows import Pooling, WindowAxis
from dotfuse.lowering.kernels import serial
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.index import Coordinates, Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.maps import native_lanes, workgroup_threads
from dotfuse.lowering.kernels.shared import allocate_shared

_THREADS = 128
_MOST_UNROLLED_TAPS = 64
_LONGEST_RUN = 4
_BUSY = 512
"""The threads that a compute unit must keep, before any takes more pixels."""
_SHARED_LINES = range(3, 17)
"""The numbers of lines for which a window may be shared out."""
_LONGEST_LINE = 8
"""A window of only one line is cut into lines of up to this many taps, if it is long enough."""
_SMALL_WINDOW = 9
"""The terms of a sum that is shared out only if the device would be nearly idle."""
_LONGEST_SHARED_RUN = 7
_SHARED_RUNS = 32
"""How many runs a workgroup then takes."""


def lone_window(module: Module) -> Instruction | None:
    """The module's only root, if that slides a fixed window over an image with channels last."""
    match [found for found in module if found.op.has(Trait.ROOT)]:
        case [Instruction(Convolution(channels_last=True) | Pooling(channels_last=True)) as root]:
            axis = _last_axis(root)
            return None if is_open(axis.taps, axis.stride, axis.dilation) else root
    return None


@dataclass(frozen=True)
class _Runs:
    """The root's elements, as runs of `length` pixels with `lanes` channels each."""

    root: Instruction
    length: int
    lanes: int

    @property
    def apart(self) -> int:
        """The distance between a run's pixels, at which their windows overlap."""
        axis = _last_axis(self.root)
        return axis.dilation if axis.stride == 1 and self.length > 1 else 1

    @property
    def lens(self) -> tuple[int, ...]:
        *lines, pixels, channels = self.root.shape.lens
        blocks = ceil_div(pixels, self.length * self.apart)
        return (*lines, blocks, self.apart, channels // self.lanes)

    @property
    def count(self) -> int:
        return math.prod(self.lens)

    def place(self, run: Index, number: Index | int) -> Coordinates:
        """Of one pixel of a run. It may lie past the end of its line."""
        *line, block, phase, vector = unflatten(run.confined(self.count), self.lens)
        pixel = (block * self.length + number) * self.apart + phase
        return (*line, pixel, vector * self.lanes + lane_index(self.lanes))


def emit_windows(elements: Elements, root: Instruction) -> None:
    kernel, device = elements.kernel, elements.kernel.device
    lanes = common_factor(root.shape.lens[-1], native_lanes(device))
    load = typical(root.shape.elements) / (lanes * _BUSY * device.compute_units)
    if lines := _lines_to_share(root, device, load):
        _emit_by_lines(elements, _Runs(root, _even_run(root, lines, device), lanes), lines)
        return
    overlaps = isinstance(root.op, Convolution) and _last_axis(root).stride == 1
    most = min(load, typical(root.shape.lens[-2]) / 2) if overlaps else 1
    runs = _Runs(root, next((n for n in (_LONGEST_RUN, 2) if n <= most), 1), lanes)
    threads = min(_THREADS, workgroup_threads(device))
    workgroup, thread = kernel.launch(ceil_div(runs.count, threads), threads)
    places = [runs.place(workgroup * threads + thread, number) for number in range(runs.length)]
    _finish(elements, root, places, serial.windows(elements, root, places, _MOST_UNROLLED_TAPS))


def _lines_to_share(root: Instruction, device: Device, load: float) -> int:
    """Into how many lines its window is cut, or 0 if one thread is better off with all of it."""
    if not isinstance(root.op, Convolution) or root.inputs[1].shape.is_open:
        return 0
    (_, *window), dtype = root.inputs[1].shape.lens, root.shape.dtype
    if load >= (_LONGEST_RUN if math.prod(window) > _SMALL_WINDOW else 1 / 2):
        return 0
    lines = math.prod(window[:-2])
    lines = lines if lines > 1 else ceil_div(window[-2], _LONGEST_LINE)
    fits = lines in _SHARED_LINES and lines * _SHARED_RUNS <= device.max_workgroup_threads
    return lines if fits and dtype.is_float and dtype.size <= 4 else 0


def _even_run(root: Instruction, lines: int, device: Device) -> int:
    """At most a pixel for each line's thread to finish, and little to spare at a line's end."""
    pixels = max(typical(root.shape.lens[-2]), 1)
    room = device.workgroup_memory // (lines * _SHARED_RUNS * WORD)
    most = min(lines, room, _LONGEST_SHARED_RUN if _last_axis(root).stride == 1 else 2)
    return ceil_div(pixels, ceil_div(pixels, most))


def _emit_by_lines(elements: Elements, runs: _Runs, lines: int) -> None:
    kernel, root = elements.kernel, runs.root
    workgroup, thread = kernel.launch(ceil_div(runs.count, _SHARED_RUNS), lines * _SHARED_RUNS)
    line, slot = divmod(thread, _SHARED_RUNS)
    run = workgroup * _SHARED_RUNS + slot
    places = [runs.place(run, number) for number in range(runs.length)]
    _, *outer, width, _ = root.inputs[1].shape.lens
    pieces = lines // math.prod(outer)
    (*first, piece), taps = unflatten(line, (*outer, pieces)), ceil_div(width, pieces)
    parts = serial.window_part(
        elements, root, places, (*first, piece * taps), taps, _MOST_UNROLLED_TAPS
    )
    exchange = allocate_shared(kernel, parts[0].type, kernel.threads * runs.length)
    for number, part in enumerate(parts):
        memref.store(part, exchange, [kernel.subscript(thread + number * kernel.threads)])
    kernel.barrier()
    with kernel.when(guards(line, runs.length)):
        own = line.confined(runs.length)
        offsets = (own * kernel.threads + slot + i * _SHARED_RUNS for i in range(lines))
        total = reduce(arith.addf, (memref.load(exchange, [kernel.subscript(x)]) for x in offsets))
        _finish(elements, root, [runs.place(run, own)], [total])


def _finish(
    elements: Elements, root: Instruction, places: list[Coordinates], values: Values
) -> None:
    pixels, pending = root.shape.lens[-2], []
    for (*line, pixel, channel), value in zip(places, values, strict=True):
        stores = elements.finish(root, (*line, pixel.confined(pixels), channel), value)
        pending.append((guards(pixel, pixels), stores))
    for conditions, stores in pending:
        with elements.kernel.when(conditions):
            elements.write(stores)


def _last_axis(root: Instruction) -> WindowAxis:
    assert isinstance(root.op, Convolution | Pooling)
    return root.op.window(*(x.shape for x in root.inputs))[-1]
