"""A CUDA device. Its work goes on the default stream, which is also torch's."""

from __future__ import annotations

from ctypes import c_size_t, c_void_p
from functools import partial
from typing import Any

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime.cuda import dlpack
from dotfuse.runtime.cuda.api import library
from dotfuse.runtime.found import Found
from dotfuse.runtime.memory import ALIGNMENT, Block, Lease, Region, bytes_at
from dotfuse.runtime.streams import StreamApi, StreamQueue, address, pointer

DEFAULT_STREAM = 1
"""The legacy default stream, to the driver and to DLPack alike."""
STREAM = c_void_p(DEFAULT_STREAM)
_NON_BLOCKING = 1
_WITHOUT_TIMING = 2
_ONE_BYTE = c_size_t(1)


class _Borrowed(Lease):
    """Another library's memory."""

    __slots__ = ("owner",)

    def __init__(self, address: int, owner: object) -> None:
        super().__init__(Block(address))
        self.owner = owner


class CudaQueue(StreamQueue):
    def __init__(self, found: Found) -> None:
        self.cuda = cuda = library()
        api = StreamApi(
            new_stream=partial(cuda.handle, "cuStreamCreate", _NON_BLOCKING),
            is_idle=partial(cuda.succeeds, "cuStreamQuery"),
            wait_for_stream=cuda.cuStreamSynchronize,
            new_event=partial(cuda.handle, "cuEventCreate", _WITHOUT_TIMING),
            record_event=cuda.cuEventRecord,
            wait_for_event=cuda.cuEventSynchronize,
            make_stream_wait=cuda.cuStreamWaitEvent,
            allocate=partial(cuda.handle, "cuMemAlloc_v2"),
            free=cuda.cuMemFree_v2,
            allocate_pinned=partial(cuda.handle, "cuMemHostAlloc"),
            free_pinned=cuda.cuMemFreeHost,
        )
        super().__init__(found, api, STREAM)
        device = cuda.integer("cuDeviceGet", found.ordinal)
        self.context = cuda.handle("cuDevicePrimaryCtxRetain", device)
        with self:
            self._flag = api.allocate_pinned(_ONE_BYTE, 0)
        self._flag_byte = bytes_at(self._flag, 1)

    def write(self, words: Array, target: Region) -> None:
        """The driver takes so little pageable memory into the command itself."""
        self.cuda.cuMemcpyHtoDAsync_v2(
            pointer(target), words.tobytes(), c_size_t(words.size), STREAM
        )

    def holds(self, flag: Region) -> bool:
        self.cuda.cuMemcpyDtoH_v2(self._flag, pointer(flag), _ONE_BYTE)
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
                self._order(STREAM, c_void_p(stream))
            region.lease.keep_from_pool()  # We cannot tell when that stream is done with it.
        return dlpack.make(address(region), shape, self.found.ordinal, owner)

    def _copy(self, source: Region, target: Region, stream: c_void_p) -> None:
        self.cuda.cuMemcpyAsync(pointer(target), pointer(source), c_size_t(source.size), stream)

    def _attach(self) -> None:
        self.cuda.cuCtxPushCurrent_v2(self.context)

    def _detach(self) -> None:
        """The current context is also torch's current device."""
        self.cuda.cuCtxPopCurrent_v2(None)
