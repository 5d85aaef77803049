"""Torch's tensors on their way into a call and out of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime import devices
from dotfuse.runtime.arrays import DeviceArray
from dotfuse.runtime.foreign import AnyArray, array_at, copy_arrays
from dotfuse.runtime.memory import ALIGNMENT
from dotfuse.runtime.opening import open_queue
from dotfuse.runtime.queues import Queue

Submit: TypeAlias = Callable[[Mapping[str, AnyArray]], Sequence[AnyArray]]

HOST = torch.device("cpu")
_SMALLEST_SHARED = 64 << 10
"""Bytes. On the CPU a smaller tensor is copied sooner than it is shared."""
_KEPT_SHAPES = 4096


class Exchange:
    """Calls compiled code on one device. Tensors that are there already are read where they lie.

    Results are copied into tensors that torch allocates, and so behave as its own do.
    """

    def __init__(self, device: Device | None) -> None:
        self._device = device
        self.place = HOST
        """Where tensors are best kept."""
        if device is not None and device.api == "cuda" and torch.cuda.is_initialized():
            self.place = torch.device("cuda", devices.locate(device).ordinal)
        self._is_cuda = self.place != HOST
        self._is_cpu = device is not None and device.api == "cpu"

    def call(self, submit: Submit, inputs: Mapping[str, Any], places: Sequence[Any]) -> list[Any]:
        """The results as tensors, each on the torch device that `places` gives for it."""
        arrays = {name: self._array(tensor) for name, tensor in inputs.items()}
        if self._is_cuda and torch._C._cuda_getCurrentRawStream(self.place.index):
            return self._call_from_another_stream(submit, arrays, places)
        results = submit(arrays)[: len(places)]
        return self._fill(results, self._allocate(results, places), places)

    def _call_from_another_stream(
        self, submit: Submit, arrays: Mapping[str, AnyArray], places: Sequence[Any]
    ) -> list[Any]:
        """Our work is on the default stream. Events put it in its place on the caller's."""
        if torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "a call cannot be captured in a CUDA graph; call it directly, as it replays its own"
            )
        theirs, ours = torch.cuda.current_stream(self.place), torch.cuda.default_stream(self.place)
        ours.wait_stream(theirs)
        try:
            results = submit(arrays)[: len(places)]
            tensors = self._allocate(results, places)
            ours.wait_stream(theirs)  # Another thread's work may just have freed that memory.
            return self._fill(results, tensors, places)
        finally:
            theirs.wait_stream(ours)

    def _array(self, tensor: Any) -> AnyArray:
        if self._is_cuda:
            is_shared = tensor.device == self.place
        else:  # Integers are copied, which is when an index out of range is refused.
            is_large = self._is_cpu and tensor.nbytes >= _SMALLEST_SHARED
            is_shared = is_large and tensor.is_cpu and tensor.is_floating_point()
        if not is_shared:
            return to_numpy(tensor)
        if not tensor.is_contiguous() or tensor.data_ptr() % ALIGNMENT:
            tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
        return self._shared(tensor)

    def _allocate(self, results: Sequence[AnyArray], places: Sequence[Any]) -> list[Any]:
        tensors = []
        for result, place in zip(results, places, strict=True):
            shape = result.shape if isinstance(result, DeviceArray) else Shape.of(result)
            device = place if place == self.place else HOST
            tensors.append(torch.empty(shape.lens, dtype=_torch_type(shape.dtype), device=device))
        return tensors

    def _fill(
        self, results: Sequence[AnyArray], tensors: Sequence[Any], places: Sequence[Any]
    ) -> list[Any]:
        copy_arrays(results, [to_numpy(x) if x.is_cpu else self._shared(x) for x in tensors])
        pairs = zip(tensors, places, strict=True)
        return [tensor if place == self.place else tensor.to(place) for tensor, place in pairs]

    def _shared(self, tensor: Any) -> DeviceArray:
        return array_at(self._queue, tensor.data_ptr(), _shape(tensor.dtype, tensor.shape), tensor)

    @cached_property
    def _queue(self) -> Queue:
        assert self._device is not None
        return open_queue(self._device)


def card_of(tensors: Sequence[Any]) -> Device | None:
    """The NVIDIA card of the first tensor that is on one. torch and we number them alike."""
    index = next((x.device.index for x in tensors if x.is_cuda and torch.version.cuda), None)
    if index is None:
        return None
    devices.best("cuda")
    return devices.probe("cuda")[int(index)]


def to_numpy(tensor: Any) -> Array:
    """It shares the memory of a tensor on the host. torch itself gives numpy no bf16 or fp8."""
    dtype = dtype_of(tensor.dtype).numpy
    if dtype.isbuiltin == 1:
        return np.asarray(tensor.numpy(force=True))
    bits = torch.int16 if dtype.itemsize == 2 else torch.uint8
    return np.asarray(tensor.detach().view(bits).numpy(force=True)).view(dtype)


@cache
def dtype_of(torch_type: Any) -> DType:
    return DType.of(str(torch_type).removeprefix("torch."))


@cache
def _torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy.name)


@lru_cache(_KEPT_SHAPES)
def _shape(torch_type: Any, lens: tuple[int, ...]) -> Shape:
    return Shape(dtype_of(torch_type), lens)
