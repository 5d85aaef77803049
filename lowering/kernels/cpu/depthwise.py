"""Depthwise convolution on a CPU: channels in the lanes, and a run of pixels in registers.

Neighbouring pixels share their loads. The runs at the ends of a line have code of their own, which
leaves out the taps that fall in the padding, so no element is ever tested. A line of open length
has no such code: the pixels at its ends go one by one, and test their taps.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from dotfuse.dialects.dims import ceil_div, indicator, is_open, maximum, minimum, possibly
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.windows import WindowAxis
from dotfuse.lowering.kernels import serial, vectors, views
from dotfuse.lowering.kernels.cpu.registers import Multiplier
from dotfuse.lowering.kernels.cpu.scratch import assume_within, each_in_block, each_vector, repeat
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel, Values
from dotfuse.lowering.kernels.index import Coordinates, Index, unflatten

_LONGEST_RUN = 8
_OPEN_RUN = 4
_MOST_UNROLLED = 1024
"""Multiplications in the kernel's code."""
_TASK = 1 << 15


def is_depthwise(root: Instruction) -> bool:
    return (
        isinstance(root.op, Convolution)
        and 1 < root.op.group == root.shape.lens[-1]
        and (root.inputs[1].shape.lens[-1] == 1)
    )


def fits_registers(root: Instruction) -> bool:
    """Whether the code for the ends of a line is short, as it is unless the window is huge."""
    axis = _axes(root)[-1]
    if is_open(axis.length, axis.outputs, axis.before, axis.taps):
        return not is_open(axis.taps) and _OPEN_RUN * axis.taps <= _MOST_UNROLLED
    pixels, _, ends = _runs(axis)
    return (len(ends) + 1) * pixels * axis.taps <= _MOST_UNROLLED and len(ends) <= 6


def _axes(root: Instruction) -> list[WindowAxis]:
    assert isinstance(root.op, Convolution)
    return root.op.window(*(value.shape for value in root.inputs))


def _inner_stop(axis: WindowAxis) -> int:
    """The first pixel that reads past the end of the line, or that is past it."""
    last = (axis.length - 1 + axis.before - (axis.taps - 1) * axis.dilation) // axis.stride
    return minimum(last + 1, axis.outputs)


def _each_run(kernel: Kernel, axis: WindowAxis, body: Callable[[Index, int, bool], None]) -> None:
    """`body(first pixel, pixels, whether it surely reads no padding)`, to cover a line."""
    if not is_open(axis.length, axis.outputs, axis.before):
        pixels, inner, ends = _runs(axis)
        for end in ends:
            body(Index(end.start), len(end), False)
        repeat(kernel, len(inner), lambda i: body(i * pixels + inner.start, pixels, True))
        return
    first = ceil_div(axis.before, axis.stride)
    room = _inner_stop(axis) - first
    inside = maximum(room, 0) * indicator(room >= _OPEN_RUN)

    def one_run(number: Index) -> None:  # The last overlaps the one before it.
        start = (number * _OPEN_RUN).confined(inside - _OPEN_RUN + 1) + first
        body(assume_within(kernel, start, axis.outputs - _OPEN_RUN + 1), _OPEN_RUN, True)

    def one_end(number: Index) -> None:
        pixel = kernel.numeric(number)
        pixel = pixel.where(pixel >= kernel.numeric(first), kernel.numeric(number + inside))
        body(kernel.index_of(pixel, axis.outputs), 1, False)

    repeat(kernel, ceil_div(inside, _OPEN_RUN), one_run)
    repeat(kernel, axis.outputs - inside, one_end)


def _runs(axis: WindowAxis) -> tuple[int, range, list[range]]:
    """The length of a run, the first pixels of whole runs that read no padding, and the others."""
    pixels = -(-axis.outputs // -(-axis.outputs // _LONGEST_RUN))
    first = -(-axis.before // (axis.stride * pixels)) * pixels
    inner = range(first, _inner_stop(axis) - pixels + 1, pixels)
    starts = [start for start in range(0, axis.outputs, pixels) if start not in inner]
    return pixels, inner, [range(start, min(start + pixels, axis.outputs)) for start in starts]


def emit_depthwise(elements: Elements, root: Instruction) -> None:
    kernel, (x, weights), (*outer, axis) = elements.kernel, root.inputs, _axes(root)
    *grid, _, channels = root.shape.lens
    multiplier = Multiplier.of(kernel.device, x.shape.dtype, root.shape.dtype).lanewise
    dtype = multiplier.factor
    lines, share = math.prod(grid), maximum(1, _TASK // (axis.outputs * weights.shape.elements))

    def one_run(line: Coordinates, columns: list[Index], is_inner: bool, channel: Index) -> None:
        def add_row(taps: Coordinates, row: Coordinates, totals: Values) -> Values:
            row = tuple(assume_within(kernel, i, a.length) for i, a in zip(row, outer, strict=True))
            for tap in map(Index, range(axis.taps)):
                weight = serial.weight(elements, weights, channel, (*taps, tap, Index()))
                for i, column in enumerate(columns):
                    (read,) = serial.window_position([axis], [column], [tap])
                    if possibly(read.high >= 0) and possibly(read.low < axis.length):
                        at = (line[0], *row, read, channel)
                        value = elements.value(x, at) if is_inner else elements.value_or(x, at, 0)
                        a, b = (
                            vectors.spread(elements.convert(v, y.shape.dtype, dtype), channel.lanes)
                            for v, y in ((value, x), (weight, weights))
                        )
                        totals[i] = multiplier.accumulate(a, b, totals[i])
            return totals

        def one_row(taps: Coordinates, totals: Values) -> Values:
            row = serial.window_position(outer, line[1:], taps)
            return kernel.choose(
                views.within(row, x.shape.lens[1:-2]),
                [total.type for total in totals],
                partial(add_row, taps, row, list(totals)),
                lambda: totals,
            )

        zeros = [multiplier.zeros(channel.lanes)] * len(columns)
        sums = kernel.nest([a.taps for a in outer], one_row, zeros)
        for column, total in zip(columns, sums, strict=True):
            elements.write(elements.finish(root, (*line, column, channel), total))

    def one_line(_: Index, number: Index) -> None:
        def across(first: Index, count: int, is_inner: bool) -> None:
            columns = [first + i for i in range(count)]
            run = partial(one_run, unflatten(number, grid), columns, is_inner)
            each_vector(kernel, channels, multiplier.lanes, run)

        _each_run(kernel, axis, across)

    with each_task(kernel, -(-lines // share)) as task:
        each_in_block(kernel, task, share, lines, one_line)
