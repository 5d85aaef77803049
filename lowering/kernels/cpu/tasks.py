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
from dotfuse.lowering.number import Number

_RESERVED = 8
"""IREE's threads take this many workgroups at a time, so only the first of each eight has work."""
_SHARES_PER_CORE = 32
"""The tasks are divided into this many shares for each core, and no run is shorter than one."""


@contextmanager
def each_task(kernel: Kernel, count: int) -> Iterator[Index]:
    """Launches the kernel, and runs what is emitted inside once for each task."""
    cores = kernel.device.compute_units
    starts = run_starts(_SHARES_PER_CORE * cores if is_open(count) else count, cores)
    runs = minimum(len(starts) - 1, count)
    workgroup, _ = kernel.launch(maximum((runs - 1) * _RESERVED + 1, 0))
    run, spare = divmod(workgroup, _RESERVED)
    kind = ir.VectorType.get([len(starts)], kernel.integer)
    table = arith.constant(kind, ir.DenseElementsAttr.get(np.array(starts, np.int64), type=kind))

    def start_of(run: Index) -> ir.Value:
        start = vector.extract(table, [kernel.subscript(run)], [ir.ShapedType.get_dynamic_size()])
        if not is_open(count):
            return start
        # The table counts shares. With few tasks only `count` runs start, and must cover them.
        scaled = Number(start) * kernel.numeric(count) / starts[-1]
        return scaled.maximum(kernel.numeric(run)).value

    with (
        kernel.when(guards(spare, 1)),
        kernel.counting(start_of(run), start_of(run + 1), count) as task,
    ):
        yield task


def run_starts(count: int, cores: int) -> list[int]:
    """Where each run of tasks starts, and the last ends. Each round hands out half of what is left.

    In a long run a task finds in the cache what the one before it prefetched, and the short runs
    at the end let the cores finish together.
    """
    starts, shortest = [0], -(-count // (_SHARES_PER_CORE * cores))
    while starts[-1] < count:
        length = max(shortest, (count - starts[-1]) // (2 * cores))
        starts += range(starts[-1] + length, count, length)[:cores] or [count]
    return starts
