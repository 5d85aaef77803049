"""Asking for constants as a kernel starts, so that they arrive while it waits for other things."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.lowering.kernels.bindings import Bindings


@contextmanager
def constants_first(bindings: Bindings) -> Iterator[None]:
    """Moves the loads of constants that are emitted inside, in no branch or loop, to its start.

    The arithmetic of their indices goes along. A load stays if its index comes from data.
    """
    kernel = bindings.kernel
    start = arith.constant(kernel.integer, 0).owner
    yield
    buffers = bindings.constant_buffers()
    views = {view.result: buffer for buffer in buffers for view in buffer.subspans.values()}
    loads = [use.owner for view in views for use in view.uses if use.owner.name == "memref.load"]
    early = [load for load in loads if load.operation.block == kernel.entry]
    moved = [load for load in reversed(early) if _move(load, start)]
    if kernel.starts_early:  # Or LLVM would be free to move them back.
        for buffer in dict.fromkeys(views[load.operands[0]] for load in moved):
            buffer.keep_coherent()


def _move(op: ir.OpView, start: ir.OpView) -> bool:
    """Whether it now stands before `start`."""
    if op.is_before_in_block(start):
        return True
    for operand in op.operands:
        source = operand.owner
        if not (source.is_before_in_block(start) or (_is_pure(source) and _move(source, start))):
            return False
    op.move_before(start)
    return True


def _is_pure(op: ir.OpView) -> bool:
    return str(op.name).startswith("arith.")
