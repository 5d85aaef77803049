"""The MLIR context in which dotfuse builds and edits modules."""

from __future__ import annotations

from iree.compiler import ir


def new_context() -> ir.Context:
    """It uses no threads: contexts share one pool, on which a forked child would wait for ever."""
    context = ir.Context()
    context.enable_multithreading(False)
    return context
