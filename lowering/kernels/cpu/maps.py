"""Results whose elements are independent, on a CPU: vectors along the last axis."""

from __future__ import annotations

from functools import partial

from dotfuse.dialects.dims import is_open, maximum, typical
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape
from dotfuse.lowering.kernels.cpu.scratch import each_in_block, sweep
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index

_VECTORS_PER_TASK = 1024


def emit_lines(elements: Elements, count: int, lanes: int) -> None:
    """A short last axis is joined with those before it, so that vectors are full.

    An open one may be short, and is joined too if that costs nothing.
    """
    kernel, length = elements.kernel, 1
    for extent in reversed(elements.module.results[0].shape.lens):
        length *= extent if typical(length) < lanes else 1
    if is_open(length) and all(map(_ignores_axes, elements.module)):
        length = count
    span, lines = _VECTORS_PER_TASK * lanes, count // length
    share, across = maximum(1, span // length), -(-length // span)

    def one_line(part: Index, _: Index, line: Index) -> None:
        def write(_: Index, column: Index) -> None:
            elements.write(elements.stores(line * length + column, count, {}))

        sweep(kernel, part, span, length, lanes, write)

    with each_task(kernel, -(-lines // share) * across) as task:
        each_in_block(kernel, task // across, share, lines, partial(one_line, task % across))


def _ignores_axes(value: Instruction) -> bool:
    if isinstance(value.op, MultiBroadcast):
        return value.inputs[0].shape.elements in (1, value.shape.elements)
    return isinstance(value.op, Parameter | Literal | Return | Elementwise | Reshape)
