"""Sharing a kernel's tasks among the cores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from dotfuse.dialects.dims import minimum
from dotfuse.lowering.kernels.emitter import Kernel
from dotfuse.lowering.kernels.index import Index

_WORKGROUPS_PER_CORE = 7
"""Enough for a quick core to relieve a slow one. From 8 up, IREE's threads take eight at a time."""


@contextmanager
def each_task(kernel: Kernel, count: int) -> Iterator[Index]:
    """Launches the kernel, and runs what is emitted inside once for each task.

    A workgroup has consecutive tasks, so each finds in the cache what the one before prefetched.
    """
    workgroups = minimum(count, _WORKGROUPS_PER_CORE * kernel.device.compute_units)
    workgroup, _ = kernel.launch(workgroups)
    total, shares = kernel.numeric(count).unsigned, kernel.numeric(workgroups)
    first, stop = (total * kernel.numeric(workgroup + i) / shares for i in (0, 1))
    with kernel.counting(first.value, stop.value, count) as task:
        yield task
