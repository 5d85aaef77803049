"""Arrays that stay on a device between calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import is_open
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime.memory import Region
from dotfuse.runtime.opening import open_queue
from dotfuse.runtime.queues import Queue

_BYTE = np.dtype(np.uint8)
_HELD_AS = {
    **dict.fromkeys((DType.I2.numpy, DType.I4.numpy), np.dtype(np.int8)),
    **dict.fromkeys((DType.U2.numpy, DType.U4.numpy), _BYTE),
}


class DeviceArray:
    """An array in a device's memory, which `Executable.submit` and `to_device` return.

    It can be the input of another call at once, even while the work that fills it is running. On
    CUDA, `torch.from_dlpack` takes it without a copy.
    """

    __slots__ = ("_queue", "_region", "shape")

    def __init__(self, shape: Shape, queue: Queue, region: Region) -> None:
        self.shape = shape
        """Its `Shape`."""
        self._queue, self._region = queue, region

    @staticmethod
    def empty(shape: Shape, device: Device) -> DeviceArray:
        """Returns a new array of a `Shape` on a `Device`. Its values are not set."""
        queue = open_queue(device)
        with queue:
            return DeviceArray(shape.standard(), queue, queue.pool.take(shape.bytes))

    @staticmethod
    def from_host(array: Any, device: Device) -> DeviceArray:
        array = np.asarray(array)
        shape, queue = Shape.of(array), open_queue(device)
        with queue:
            (region,) = upload(queue, [array.astype(shape.dtype.numpy, copy=False)])
        return DeviceArray(shape, queue, region)

    @property
    def device(self) -> Device:
        """The `Device` that holds it."""
        return self._queue.found.device

    def numpy(self) -> Array:
        """Waits for the work that is queued on its device, and returns a copy as a numpy array."""
        array = np.empty(self.shape.lens, self.shape.dtype.numpy)
        with self._queue:
            download(self._queue, [self._region], [array])
        return array

    def _fetch(self) -> Callable[[], Array]:
        """Queues a copy to the host. The function gives it, and waits for no later work."""
        queue, (dtype, lens) = self._queue, (self.shape.dtype.numpy, self.shape.lens)
        with queue:
            fetched = queue.fetch(self._region)

        def array() -> Array:
            with queue:
                return fetched().view(_HELD_AS.get(dtype, dtype)).reshape(lens).astype(dtype)

        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a DeviceArray cannot reach the host without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._queue.dlpack_device()

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: object = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is shared only in place; .numpy() makes a copy")
        return self._queue.lend(self._region, self.shape, stream, self)

    def __repr__(self) -> str:
        return f"DeviceArray({self.shape} on {self.device.name})"


def pinned_array(queue: Queue, shape: Shape) -> Array:
    if not isinstance(shape, Shape) or is_open(*shape.lens):
        raise InputError(
            f'a pinned array needs a Shape of fixed lengths, such as Shape("f32", [8, 3]), '
            f"not {shape}"
        )
    dtype = shape.dtype.numpy
    with queue:
        return queue.pinned(shape.elements * dtype.itemsize).view(dtype).reshape(shape.lens)


def upload(queue: Queue, arrays: Sequence[Array]) -> list[Region]:
    """The arrays may have any strides."""
    held = [np.ascontiguousarray(array, _HELD_AS.get(array.dtype)) for array in arrays]
    regions = [queue.pool.take(array.nbytes) for array in held]
    queue.upload([_bytes(array) for array in held], regions)
    return regions


def download(queue: Queue, regions: Sequence[Region], arrays: Sequence[Array]) -> None:
    """The arrays may have any strides."""
    held = [
        array
        if array.flags.c_contiguous and array.dtype not in _HELD_AS
        else np.empty(array.shape, _HELD_AS.get(array.dtype, array.dtype))
        for array in arrays
    ]
    queue.download(regions, [_bytes(array) for array in held])
    for array, filled in zip(arrays, held, strict=True):
        if filled is not array:
            array[...] = filled.astype(array.dtype, copy=False)


def _bytes(array: Array) -> Array:
    """A subclass, such as `np.matrix`, may not be flat after its own `ravel`."""
    return np.asarray(array).ravel().view(_BYTE)
