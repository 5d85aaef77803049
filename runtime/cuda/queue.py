"""A CUDA device. Its work goes on the default stream, which is also torch's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Any
from weakref import finalize

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime.cuda import dlpack
from dotfuse.runtime.cuda.api import library
from dotfuse.runtime.found import Found
from dotfuse.runtime.memory import ALIGNMENT, Block, Lease, Region, bytes_at
from dotfuse.runtime.queues import StagedQueue

DEFAULT_STREAM = 1
"""The legacy default stream, to the driver and to DLPack alike."""
STREAM = c_void_p(DEFAULT_STREAM)
_WITHOUT_TIMING = 2
_ONE_BYTE = c_size_t(1)


class _Borrowed(Lease):
    """Another library's memory."""

    __slots__ = ("owner",)

    def __init__(self, address: int, owner: object) -> None:
        super().__init__(Block(address))
        self.owner = owner


class CudaQueue(StagedQueue):
    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.cuda = library()
        device = self.cuda.integer("cuDeviceGet", found.ordinal)
        self.context = self.cuda.handle("cuDevicePrimaryCtxRetain", device)
        with self:
            self._staged = self.cuda.handle("cuEventCreate", _WITHOUT_TIMING)
            self._flag = self.cuda.handle("cuMemHostAlloc", _ONE_BYTE, 0)
        self._flag_byte = bytes_at(self._flag, 1)

    def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        for source, target in zip(sources, targets, strict=True):
            size = c_size_t(source.size)
            self.cuda.cuMemcpyAsync(_pointer(target), _pointer(source), size, STREAM)
            if source.lease.block.host is not None or target.lease.block.host is not None:
                self.cuda.cuEventRecord(self._staged, STREAM)

    def finish(self) -> None:
        self.cuda.cuStreamSynchronize(STREAM)

    def write(self, words: Array, target: Region) -> None:
        """The driver takes so little pageable memory into the command itself."""
        self.cuda.cuMemcpyHtoDAsync_v2(
            _pointer(target), words.tobytes(), c_size_t(words.size), STREAM
        )

    def _marker(self) -> Callable[[], None]:
        event = self.cuda.handle("cuEventCreate", _WITHOUT_TIMING)
        self.cuda.cuEventRecord(event, STREAM)
        wait = partial(self.cuda.cuEventSynchronize, event)
        finalize(wait, self.cuda.cuEventDestroy_v2, event).atexit = False
        return wait

    def holds(self, flag: Region) -> bool:
        self.cuda.cuMemcpyDtoH_v2(self._flag, _pointer(flag), _ONE_BYTE)
        return bool(self._flag_byte[0])

    def borrow(self, tensor: Any) -> tuple[Region, Shape] | None:
        """Work on the tensor's current stream comes before ours."""
        kind, ordinal = tensor.__dlpack_device__()
        if kind != dlpack.CUDA:
            return None
        if ordinal != self.found.ordinal:
            raise InputError(f"a tensor is on CUDA device {ordinal}, not {self.found.ordinal}")
        try:
            capsule = tensor.__dlpack__(stream=DEFAULT_STREAM)
        except BufferError as error:
            raise InputError(f"a tensor cannot be shared through DLPack: {error}") from error
        address, shape = dlpack.read(capsule)
        return self.at(address, shape.bytes, capsule), shape

    def at(self, address: int, size: int, owner: object) -> Region:
        return Region(_Borrowed(address, owner), 0, size)

    def aligned(self, borrowed: Region) -> Region:
        return self.copies_of([borrowed])[0] if address(borrowed) % ALIGNMENT else borrowed

    def dlpack_device(self) -> tuple[int, int]:
        return dlpack.CUDA, self.found.ordinal

    def lend(self, region: Region, shape: Shape, stream: int | None, owner: object) -> Any:
        if stream is not None and stream not in (-1, DEFAULT_STREAM):
            with self:
                self._make_stream_wait(stream)
            region.lease.keep_from_pool()  # We cannot tell when that stream is done with it.
        return dlpack.make(address(region), shape, self.found.ordinal, owner)

    def _make_stream_wait(self, stream: int) -> None:
        """Holds back another stream until the work queued here is done."""
        event = self.cuda.handle("cuEventCreate", _WITHOUT_TIMING)
        self.cuda.cuEventRecord(event, STREAM)
        self.cuda.cuStreamWaitEvent(c_void_p(stream), event, 0)
        self.cuda.cuEventDestroy_v2(event)

    def _attach(self) -> None:
        self.cuda.cuCtxPushCurrent_v2(self.context)

    def _detach(self) -> None:
        """The current context is also torch's current device."""
        self.cuda.handle("cuCtxPopCurrent_v2")

    def _is_done(self, submission: int, timeout: int) -> bool:
        """Only staging memory is waited for by number, and its last use covers the others."""
        self.cuda.cuEventSynchronize(self._staged)
        return True

    def _allocate_staging(self, size: int) -> Block:
        pointer = self.cuda.handle("cuMemHostAlloc", c_size_t(size), 0)
        block = Block(pointer.value, bytes_at(pointer, size))
        self.free_with(block, partial(self.cuda.cuMemFreeHost, pointer))
        return block

    def _allocate(self, size: int) -> Block:
        pointer = self.cuda.handle("cuMemAlloc_v2", c_size_t(size))
        block = Block(pointer.value)
        self.free_with(block, partial(self.cuda.cuMemFree_v2, pointer))
        return block


def address(region: Region) -> int:
    return int(region.buffer + region.offset)


def _pointer(region: Region) -> c_uint64:
    return c_uint64(address(region))
