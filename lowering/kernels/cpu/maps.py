"""Results whose elements are independent, on a CPU: vectors along the last axis."""

from __future__ import annotations

from dotfuse.lowering.kernels.cpu.scratch import each_in_block, sweep
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index

_VECTORS_PER_TASK = 2048


def emit_lines(elements: Elements, count: int, lanes: int) -> None:
    """A short last axis is joined with those before it, so that vectors are full."""
    kernel, length = elements.kernel, 1
    for extent in reversed(elements.module.results[0].shape.lens):
        length *= extent if length < lanes else 1
    span, lines = _VECTORS_PER_TASK * lanes, count // length
    share, across = max(1, span // length), -(-length // span)
    block, part = divmod(kernel.launch(-(-lines // share) * across)[0], across)

    def one_line(_: Index, line: Index) -> None:
        def write(_: Index, column: Index) -> None:
            elements.write(elements.stores(line * length + column, count, {}))

        sweep(kernel, part, span, length, lanes, write)

    each_in_block(kernel, block, share, lines, one_line)
