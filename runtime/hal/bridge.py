"""Calling through IREE on a GPU that we otherwise drive ourselves."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from dotfuse.runtime.archive import Archive
from dotfuse.runtime.hal.context import Context
from dotfuse.runtime.hal.queue import HalQueue
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan import Invoke
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import located


class Bridge:
    """Neither side can see the other's buffers, so data crosses through the host.

    IREE's device is open no longer than it is needed, since its threads never sleep on Mesa, and
    crash NVIDIA's driver if they are still there at exit.
    """

    def __init__(self, archive: Archive, queue: Queue, hal: Any) -> None:
        self._queue, self._theirs = queue, HalQueue(queue.found, hal)
        self._contexts: list[Context] = []
        queue.free_with(self, partial(_close, self._contexts, self._theirs), at_exit=True)
        self._contexts.append(Context(archive, self._theirs))

    def invoke(self, call: Invoke, slots: Sequence[Region]) -> None:
        ours, shapes = located(call.inputs, slots)
        theirs = [self._theirs.pool.take(region.size) for region in ours]
        _move(self._queue, ours, self._theirs, theirs)
        results = self._contexts[0].call(call.function, theirs, shapes)
        _move(self._theirs, results, self._queue, located(call.outputs, slots)[0])


def _move(
    source: Queue, sources: Sequence[Region], target: Queue, targets: Sequence[Region]
) -> None:
    arrays = [np.empty(region.size, np.uint8) for region in sources]
    source.download(sources, arrays)
    target.upload(arrays, targets)


def _close(contexts: list[Context], queue: HalQueue) -> None:
    contexts.clear()
    queue.close()
