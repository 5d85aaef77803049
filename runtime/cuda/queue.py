"""A CUDA device. Its work goes on the default stream, which is also torch's."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Any

from dotfuse.dialects.dtypes import Array
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.shape import Shape
from dotfuse.runtime.cuda import dlpack
from dotfuse.runtime.devices.cuda import driver
from dotfuse.runtime.devices.found import Found
from dotfuse.runtime.memory import ALIGNMENT, Block, Lease, Region
from dotfuse.runtime.queues import Queue

DEFAULT_STREAM = 1
"""The legacy default stream, to the driver and to DLPack alike."""
STREAM = c_void_p(DEFAULT_STREAM)


class _Borrowed(Lease):
    """Another library's memory."""

    __slots__ = ("capsule",)

    def __init__(self, address: int, capsule: Any) -> None:
        super().__init__(Block(address))
        self.capsule = capsule


class CudaQueue(Queue):
    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.cuda = driver()
        device = self.cuda.integer("cuDeviceGet", found.ordinal)
        self.context = self.cuda.handle("cuDevicePrimaryCtxRetain", device)

    def upload(self, arrays: Sequence[Array], targets: Sequence[Region]) -> None:
        for array, target in zip(arrays, targets, strict=True):
            host = c_void_p(array.ctypes.data)
            self.cuda.cuMemcpyHtoD_v2(_pointer(target), host, c_size_t(array.size))

    def download(self, sources: Sequence[Region], arrays: Sequence[Array]) -> None:
        for source, array in zip(sources, arrays, strict=True):
            host = c_void_p(array.ctypes.data)
            self.cuda.cuMemcpyDtoH_v2(host, _pointer(source), c_size_t(array.size))

    def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        for source, target in zip(sources, targets, strict=True):
            size = c_size_t(source.size)
            self.cuda.cuMemcpyDtoDAsync_v2(_pointer(target), _pointer(source), size, STREAM)

    def finish(self) -> None:
        self.cuda.cuStreamSynchronize(STREAM)

    def borrow(self, tensor: Any) -> tuple[Region, Shape]:
        """Another library's tensor, in place. Work on its current stream comes before ours."""
        if (ordinal := tensor.__dlpack_device__()[1]) != self.found.ordinal:
            raise InputError(f"a tensor is on CUDA device {ordinal}, not {self.found.ordinal}")
        try:
            capsule = tensor.__dlpack__(stream=DEFAULT_STREAM)
        except BufferError as error:
            raise InputError(f"a tensor cannot be shared through DLPack: {error}") from error
        address, shape = dlpack.read(capsule)
        return Region(_Borrowed(address, capsule), 0, shape.bytes), shape

    def aligned(self, region: Region) -> Region:
        """The region, or a copy of it if kernels could not take it where it is."""
        return region if address(region) % ALIGNMENT == 0 else self.copies_of([region])[0]

    def make_stream_wait(self, stream: int) -> None:
        """Holds back another stream until the work queued here is done."""
        event = self.cuda.handle("cuEventCreate", 2)  # Without timing.
        self.cuda.cuEventRecord(event, STREAM)
        self.cuda.cuStreamWaitEvent(c_void_p(stream), event, 0)
        self.cuda.cuEventDestroy_v2(event)

    def _attach(self) -> None:
        self.cuda.cuCtxSetCurrent(self.context)

    def _allocate(self, size: int) -> Block:
        pointer = self.cuda.handle("cuMemAlloc_v2", c_size_t(size))
        block = Block(pointer.value)
        self.free_with(block, partial(self.cuda.cuMemFree_v2, pointer))
        return block


def address(region: Region) -> int:
    return int(region.buffer + region.offset)


def _pointer(region: Region) -> c_uint64:
    return c_uint64(address(region))
