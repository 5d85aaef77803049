"""Torch's tensors on their way into a call and out of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import torch

from dotfuse.builds import Builds
from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime import devices
from dotfuse.runtime.arrays import DeviceArray
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.foreign import AnyArray, Repeat, array_at, copy_arrays
from dotfuse.runtime.memory import ALIGNMENT
from dotfuse.runtime.opening import open_queue
from dotfuse.runtime.queues import Queue

HOST = torch.device("cpu")
_SMALLEST_SHARED = 64 << 10
"""Bytes. On the CPU a smaller tensor is copied sooner than it is shared."""
_KEPT_SHAPES = 4096
_KEPT_REPEATS = 256


class Exchange:
    """Calls one model's builds. Tensors that are on their device are read where they lie.

    Results are tensors that torch allocates, and so behave as its own do. The first call at some
    lengths copies into them, and later ones write them in place.
    """

    def __init__(self, builds: Builds, names: Sequence[str], places: Sequence[Any]) -> None:
        """`names` are the inputs', and `places` has a torch device for each result."""
        self._builds, self._names, self._places = builds, names, places
        device = builds.device
        self.place = HOST
        """Where tensors are best kept."""
        if device is not None and device.api == "cuda" and torch.cuda.is_initialized():
            self.place = torch.device("cuda", devices.locate(device).ordinal)
        self._is_cuda = self.place != HOST
        self._is_cpu = device is not None and device.api == "cpu"
        self._repeats: dict[tuple[Any, ...], _InPlace] = {}
        self._repeated: Executable | None = None

    def call(self, tensors: Sequence[Any]) -> list[Any]:
        """Each input must have the same type and device in every call."""
        if self._is_cuda and torch._C._cuda_getCurrentRawStream(self.place.index):
            return self._call_from_another_stream(self._arrays(tensors))
        lens = tuple([x.shape for x in tensors])
        if repeat := self._repeats.get(lens):
            return repeat(tensors)
        results = self._submit(arrays := self._arrays(tensors))
        self._remember(lens, arrays)
        return self._fill(results, self._allocate(results))

    def _call_from_another_stream(self, arrays: Mapping[str, AnyArray]) -> list[Any]:
        """Our work is on the default stream. Events put it in its place on the caller's."""
        if torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                "a call cannot be captured in a CUDA graph; call it directly, as it replays its own"
            )
        theirs, ours = torch.cuda.current_stream(self.place), torch.cuda.default_stream(self.place)
        ours.wait_stream(theirs)
        try:
            results = self._submit(arrays)
            tensors = self._allocate(results)
            ours.wait_stream(theirs)  # Another thread's work may just have freed that memory.
            return self._fill(results, tensors)
        finally:
            theirs.wait_stream(ours)

    def _submit(self, arrays: Mapping[str, AnyArray]) -> Sequence[AnyArray]:
        return self._builds.call(arrays, submits=True)[: len(self._places)]

    def _remember(self, lens: tuple[Any, ...], arrays: Mapping[str, AnyArray]) -> None:
        """Keeps the call that was just made, if all its tensors can be used where they lie."""
        shared = {name: x for name, x in arrays.items() if isinstance(x, DeviceArray)}
        if not shared or len(shared) < len(arrays) or set(self._places) != {self.place}:
            return
        repeat = self._builds.repeat(shared)
        if repeat is None or not all(shape.bytes for shape in repeat.output_shapes):
            return
        # They are all of one build, so that those which the session drops are freed.
        if len(self._repeats) >= _KEPT_REPEATS or self._repeated is not repeat.executable:
            self._repeats, self._repeated = {}, repeat.executable
        self._repeats[lens] = _InPlace(repeat, self._names, self._queue, self.place)

    def _arrays(self, tensors: Sequence[Any]) -> dict[str, AnyArray]:
        return dict(zip(self._names, map(self._array, tensors), strict=True))

    def _array(self, tensor: Any) -> AnyArray:
        if self._is_cuda:
            is_shared = tensor.device == self.place
        else:  # Integers are copied, which is when an index out of range is refused.
            is_large = self._is_cpu and tensor.nbytes >= _SMALLEST_SHARED
            is_shared = is_large and tensor.is_cpu and tensor.is_floating_point()
        return self._shared(_readable(tensor)) if is_shared else to_numpy(tensor)

    def _allocate(self, results: Sequence[AnyArray]) -> list[Any]:
        tensors = []
        for result, place in zip(results, self._places, strict=True):
            shape = result.shape if isinstance(result, DeviceArray) else Shape.of(result)
            device = place if place == self.place else HOST
            tensors.append(torch.empty(shape.lens, dtype=_torch_type(shape.dtype), device=device))
        return tensors

    def _fill(self, results: Sequence[AnyArray], tensors: Sequence[Any]) -> list[Any]:
        copy_arrays(results, [to_numpy(x) if x.is_cpu else self._shared(x) for x in tensors])
        pairs = zip(tensors, self._places, strict=True)
        return [tensor if place == self.place else tensor.to(place) for tensor, place in pairs]

    def _shared(self, tensor: Any) -> DeviceArray:
        return array_at(self._queue, tensor.data_ptr(), _shape(tensor.dtype, tensor.shape), tensor)

    @cached_property
    def _queue(self) -> Queue:
        assert self._builds.device is not None
        return open_queue(self._builds.device)


class _InPlace:
    """A repeated call that reads torch's tensors, and writes into new ones."""

    def __init__(self, repeat: Repeat, names: Sequence[str], queue: Queue, place: Any) -> None:
        self._repeat, self._at, self._place = repeat, queue.at, place
        self._order = [names.index(name) for name in repeat.input_shapes]
        self._layouts = [(x.lens, _torch_type(x.dtype)) for x in repeat.output_shapes]

    def __call__(self, tensors: Sequence[Any]) -> list[Any]:
        at, place = self._at, self._place
        inputs = [_readable(tensors[position]) for position in self._order]
        results = [torch.empty(lens, dtype=dtype, device=place) for lens, dtype in self._layouts]
        self._repeat(
            [at(x.data_ptr(), x.nbytes, x) for x in inputs],
            [at(x.data_ptr(), x.nbytes, x) for x in results],
        )
        return results


def _readable(tensor: Any) -> Any:
    """The tensor, or a copy of it if kernels could not take it where it is."""
    if tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT:
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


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
