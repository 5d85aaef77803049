"""Sharing a kernel's tasks among the cores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from dotfuse.dialects.dims import is_open, maximum, minimum
from dotfuse.lowering.kernels.emitter import Kernel
from dotfuse.lowering.kernels.index import Index, guards

_RESERVED = 8
"""IREE's threads take this many workgroups at a time, so only the first of each eight has work."""
_RUNS_PER_CORE = 8


@contextmanager
def each_task(kernel: Kernel, count: int) -> Iterator[Index]:
    """Launches the kernel, and runs what is emitted inside once for each task."""
    with (_runs_of_any if is_open(count) else _runs_of_fixed)(kernel, count) as task:
        yield task


@contextmanager
def _runs_of_any(kernel: Kernel, count: int) -> Iterator[Index]:
    """Runs of nearly equal length, a few for each core."""
    runs = minimum(count, _RUNS_PER_CORE * kernel.device.compute_units)
    workgroup, _ = kernel.launch(maximum(runs * _RESERVED - _RESERVED + 1, 0))
    run, spare = divmod(workgroup, _RESERVED)
    with kernel.when(guards(spare, 1)):
        first, stop = (
            kernel.numeric(i) * kernel.numeric(count) / kernel.numeric(runs) for i in (run, run + 1)
        )
        with kernel.counting(first.value, stop.value, count) as task:
            yield task


@contextmanager
def _runs_of_fixed(kernel: Kernel, count: int) -> Iterator[Index]:
    starts = run_starts(count, kernel.device.compute_units)
    workgroup, _ = kernel.launch((len(starts) - 2) * _RESERVED + 1)
    run, spare = divmod(workgroup, _RESERVED)
    kind = ir.VectorType.get([len(starts)], kernel.integer)
    table = arith.constant(kind, ir.DenseElementsAttr.get(np.array(starts, np.int64), type=kind))
    with kernel.when(guards(spare, 1)):
        first, stop = (
            vector.extract(table, [kernel.subscript(i)], [ir.ShapedType.get_dynamic_size()])
            for i in (run, run + 1)
        )
        with kernel.counting(first, stop, count) as task:
            yield task


def run_starts(count: int, cores: int) -> list[int]:
    """Where each run of tasks starts, and the last ends. Each round hands out half of what is left.

    In a long run a task finds in the cache what the one before it prefetched, and the short runs
    at the end let the cores finish together.
    """
    starts, shortest = [0], -(-count // (32 * cores))
    while starts[-1] < count:
        length = max(shortest, (count - starts[-1]) // (2 * cores))
        starts += range(starts[-1] + length, count, length)[:cores] or [count]
    return starts
