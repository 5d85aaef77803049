"""Memory that another library owns, as the input of a call or the place for its result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime.arrays import DeviceArray, download, upload
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.memory import Region
from dotfuse.runtime.queues import Queue

AnyArray: TypeAlias = Array | DeviceArray


class Repeat:
    """A call that has succeeded, for other memory of the same shapes. It checks nothing.

    The function must have no state, and measure no length.
    """

    def __init__(self, executable: Executable, inputs: Mapping[str, DeviceArray]) -> None:
        self.executable, self._entry = executable, executable._entries.select(inputs)
        self.input_shapes, self.output_shapes = self._entry.input_shapes, self._entry.output_shapes

    def __call__(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> None:
        """Queues the work. Both are in the order of their shapes, and no output overlaps any."""
        entry, loaded = self._entry, self.executable._open()
        with loaded.queue:
            loaded.call_of(entry.specialization).run_into(inputs, entry.sizes, outputs)


def array_at(queue: Queue, address: int, shape: Shape, owner: object) -> DeviceArray:
    """A view of contiguous memory on the queue's device, which keeps `owner` alive."""
    return DeviceArray(shape, queue, queue.at(address, shape.bytes, owner))


def aligned(array: DeviceArray) -> DeviceArray:
    """The array, or a copy of it if kernels could not take it where it is."""
    with array._queue:
        return DeviceArray(array.shape, array._queue, array._queue.aligned(array._region))


def copy_arrays(sources: Sequence[AnyArray], targets: Sequence[AnyArray]) -> None:
    """Each pair has one shape and type, and the sources that are on a device share their queue.

    A copy within a device is only queued. One between two devices passes through the host.
    """
    queue, within, out = None, [], []
    for source, target in zip(sources, targets, strict=True):
        if not isinstance(target, DeviceArray):
            if isinstance(source, DeviceArray):
                queue = source._queue
                out.append((source._region, target))
            else:
                target[...] = source
        elif not isinstance(source, DeviceArray) or source._queue.found is not target._queue.found:
            _fill(target, np.asarray(source))
        elif source._region.size:
            queue = source._queue
            within.append((source._region, target._region))
    if queue is not None:
        with queue:
            if within:
                queue.copy(*zip(*within, strict=True))
            if out:
                download(queue, *zip(*out, strict=True))


def _fill(target: DeviceArray, source: Array) -> None:
    if source.size:
        with target._queue:
            target._queue.copy(upload(target._queue, [source]), [target._region])
