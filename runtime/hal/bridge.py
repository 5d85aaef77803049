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
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.signature import Specialization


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

    def call(self, specialization: Specialization, inputs: Sequence[Region]) -> list[Region]:
        results = self._contexts[0].call(specialization, _move(inputs, self._queue, self._theirs))
        return _move(results, self._theirs, self._queue)


def _move(regions: Sequence[Region], source: Queue, target: Queue) -> list[Region]:
    arrays = [np.empty(region.size, np.uint8) for region in regions]
    source.download(regions, arrays)
    moved = [target.pool.take(region.size) for region in regions]
    target.upload(arrays, moved)
    return moved


def _close(contexts: list[Context], queue: HalQueue) -> None:
    contexts.clear()
    queue.close()
