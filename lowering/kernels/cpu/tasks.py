"""Sharing a kernel's tasks among the cores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from iree.compiler.dialects import arith, hal

from dotfuse.dialects.dims import minimum
from dotfuse.lowering.kernels.emitter import Kernel
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.number import Number

_WORKGROUPS_PER_CORE = 7
"""Enough for a quick core to relieve a slow one. From 8 up, IREE's threads take eight at a time."""


@contextmanager
def each_task(kernel: Kernel, count: int) -> Iterator[Index]:
    """Launches the kernel, and runs what is emitted inside once for each task.

    A workgroup has consecutive tasks, so each finds in the cache what the one before prefetched.
    """
    workgroup, _ = kernel.launch(_workgroups(kernel, count))
    first, stop = (_first_task(kernel, count, workgroup + i) for i in (0, 1))
    with kernel.counting(first.value, stop.value, count) as task:
        yield task


def has_next_task(kernel: Kernel, count: int, task: Index) -> Number:
    """Whether the thread that runs a task expects to run the following one too.

    A team gives the last workgroup of each thread's range a second coordinate of 1.
    """
    workgroup, ends_range = (
        Number(arith.index_cast(kernel.integer, hal.InterfaceWorkgroupIDOp(axis).result))
        for axis in (0, 1)
    )
    following = kernel.index_of(workgroup, _workgroups(kernel, count)) + 1
    return ends_range.equals(0) | (kernel.numeric(task + 1) < _first_task(kernel, count, following))


def _workgroups(kernel: Kernel, count: int) -> int:
    return minimum(count, _WORKGROUPS_PER_CORE * kernel.device.compute_units)


def _first_task(kernel: Kernel, count: int, workgroup: Index) -> Number:
    before = kernel.numeric(workgroup).unsigned * kernel.numeric(count)
    return before / kernel.numeric(_workgroups(kernel, count))
