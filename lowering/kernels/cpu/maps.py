"""Results whose elements are independent, on a CPU: vectors along the last axis."""

from __future__ import annotations

from functools import partial

from dotfuse.dialects.dims import maximum, typical
from dotfuse.lowering.kernels.cpu.scratch import each_in_block, sweep
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index

_VECTORS_PER_TASK = 1024


def emit_lines(elements: Elements, count: int, lanes: int) -> None:
    """A short last axis is joined with those before it, so that vectors are full."""
    kernel, length = elements.kernel, 1
    for extent in reversed(elements.module.results[0].shape.lens):
        length *= extent if typical(length) < lanes else 1
    span, lines = _VECTORS_PER_TASK * lanes, count // length
    share, across = maximum(1, span // length), -(-length // span)

    def one_line(part: Index, _: Index, line: Index) -> None:
        def write(_: Index, column: Index) -> None:
            elements.write(elements.stores(line * length + column, count, {}))

        sweep(kernel, part, span, length, lanes, write)

    with each_task(kernel, -(-lines // share) * across) as task:
        each_in_block(kernel, task // across, share, lines, partial(one_line, task % across))
