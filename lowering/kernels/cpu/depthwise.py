"""Depthwise convolution on a CPU: channels in the lanes, and a run of pixels in registers.

Neighbouring pixels share their loads. The runs at the ends of a line have code of their own, which
leaves out the taps that fall in the padding, so no element is ever tested.
"""

from __future__ import annotations

import math
from functools import partial

from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.windows import WindowAxis
from dotfuse.lowering.kernels import serial, vectors, views
from dotfuse.lowering.kernels.cpu.registers import Multiplier
from dotfuse.lowering.kernels.cpu.scratch import assume_within, each_in_block, each_vector, repeat
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.index import Coordinates, Index, unflatten

_LONGEST_RUN = 8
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
    pixels, _, ends = _runs(axis)
    return (len(ends) + 1) * pixels * axis.taps <= _MOST_UNROLLED and len(ends) <= 6


def _axes(root: Instruction) -> list[WindowAxis]:
    assert isinstance(root.op, Convolution)
    return root.op.window(*(value.shape for value in root.inputs))


def _runs(axis: WindowAxis) -> tuple[int, range, list[range]]:
    """The length of a run, the first pixels of whole runs that read no padding, and the others."""
    pixels = -(-axis.outputs // -(-axis.outputs // _LONGEST_RUN))
    last = (axis.length - 1 + axis.before - (axis.taps - 1) * axis.dilation) // axis.stride
    first = -(-axis.before // (axis.stride * pixels)) * pixels
    inner = range(first, min(last + 1, axis.outputs) - pixels + 1, pixels)
    starts = [start for start in range(0, axis.outputs, pixels) if start not in inner]
    return pixels, inner, [range(start, min(start + pixels, axis.outputs)) for start in starts]


def emit_depthwise(elements: Elements, root: Instruction) -> None:
    kernel, (x, weights), (*outer, axis) = elements.kernel, root.inputs, _axes(root)
    *grid, _, channels = root.shape.lens
    multiplier = Multiplier.of(kernel.device, x.shape.dtype, root.shape.dtype).lanewise
    dtype = multiplier.factor
    lines, (pixels, inner, ends) = math.prod(grid), _runs(axis)
    share = max(1, _TASK // (axis.outputs * weights.shape.elements))

    def one_run(line: Coordinates, columns: list[Index], channel: Index) -> None:
        def add_row(taps: Coordinates, row: Coordinates, totals: Values) -> Values:
            row = tuple(assume_within(kernel, i, a.length) for i, a in zip(row, outer, strict=True))
            for tap in map(Index, range(axis.taps)):
                weight = serial.weight(elements, weights, channel, (*taps, tap, Index()))
                for i, column in enumerate(columns):
                    (read,) = serial.window_position([axis], [column], [tap])
                    if read.is_within(axis.length):
                        value = elements.value(x, (line[0], *row, read, channel))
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
        def across(first: Index, count: int) -> None:
            run = partial(one_run, unflatten(number, grid), [first + i for i in range(count)])
            each_vector(kernel, channels, multiplier.lanes, run)

        for end in ends:
            across(Index(end.start), len(end))
        repeat(kernel, len(inner), lambda i: across(i * pixels + inner.start, pixels))

    with each_task(kernel, -(-lines // share)) as task:
        each_in_block(kernel, task, share, lines, one_line)
