"""Checking a call's arguments against a specialization, and putting them on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.dims.binding import SizeError
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.arguments import as_argument, check_names, lens_of, mismatch
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.lengths import length_name
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime.arrays import DeviceArray, upload
from dotfuse.runtime.cuda import dlpack
from dotfuse.runtime.memory import Region
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.signature import Input, Specialization

_KEPT_SHAPES = 256


class Entry:
    """A specialization at one size of each dimension, with what a call needs worked out once."""

    def __init__(self, specialization: Specialization, sizes: Sizes) -> None:
        def fixed(shape: Shape) -> Shape:
            return shape.with_lens(sizes.of(shape.lens)) if shape.is_open else shape

        self.specialization, self.sizes = specialization, sizes
        self.input_shapes = {x.name: fixed(x.shape) for x in specialization.inputs}
        self.output_names = [output.name for output in specialization.outputs]
        self.output_shapes = [fixed(output.shape) for output in specialization.outputs]
        self.output_layouts = [(shape.lens, shape.dtype.numpy) for shape in self.output_shapes]
        self.is_trimmed = any(
            length_name(output.name, axis) in self.output_names
            for output in specialization.outputs
            for axis in range(output.shape.rank)
        )


class Entries:
    """Chooses among a file's specializations by the lengths of a call's inputs."""

    def __init__(self, specializations: Sequence[Specialization]) -> None:
        first, *others = self._specializations = specializations
        self._shapes = first.input_shapes
        self._only = None if others or first.dims else Entry(first, Sizes())
        self._binders = [specialization.binder() for specialization in specializations]
        self._recent: dict[object, Entry] = {}

    def select(self, inputs: Mapping[str, Any]) -> Entry:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(f"give the inputs as a dict by name: {self}")
        if self._only is not None:
            return self._only
        check_names(self._shapes, inputs)
        lens = tuple([lens_of(name, inputs[name]) for name in self._shapes])
        if (entry := self._recent.get(lens)) is None:
            if len(self._recent) >= _KEPT_SHAPES:
                self._recent.clear()
            entry = self._recent[lens] = self._fitting(dict(zip(self._shapes, lens, strict=True)))
        return entry

    def _fitting(self, given: Mapping[str, Sequence[int]]) -> Entry:
        for specialization, binder in zip(self._specializations, self._binders, strict=True):
            try:
                return Entry(specialization, binder.bind(given))
            except SizeError:
                if len(self._binders) == 1:
                    raise
        asked = ", ".join(f"{name} {list(lens)}" for name, lens in given.items())
        raise SizeError(
            f"the model was not compiled for {asked}. It takes {self}. "
            "Pad the inputs to one of those, or add the size to --dim"
        )

    def __str__(self) -> str:
        return "; or ".join(
            ", ".join(f"{x.name} {x.shape}" for x in specialization.inputs) or "nothing"
            for specialization in self._specializations
        )


def bind_inputs(entry: Entry, given: Mapping[str, Any], queue: Queue) -> list[Region]:
    check_names(entry.input_shapes, given)
    regions: list[Any] = []
    on_host: dict[int, Array] = {}
    for position, tensor in enumerate(entry.specialization.inputs):
        value, shape = given[tensor.name], entry.input_shapes[tensor.name]
        region = _on_device("parameter", tensor.name, shape, value, queue)
        if region is None:
            on_host[position] = _host_input(tensor, shape, entry.sizes, value)
        elif type(value) is not DeviceArray:
            region = queue.aligned(region)
        regions.append(region)
    if on_host:
        for position, region in zip(on_host, upload(queue, list(on_host.values())), strict=True):
            regions[position] = region
    return regions


def bind_outputs(entry: Entry, given: Sequence[Any], queue: Queue) -> list[Region]:
    _check_count(entry, given)
    regions = []
    for name, shape, value in zip(entry.output_names, entry.output_shapes, given, strict=True):
        if (region := _on_device("output", name, shape, value, queue)) is None:
            raise InputError(f"output {name} is not on the device; `run` fills host arrays")
        regions.append(region)
    return regions


def check_host_outputs(entry: Entry, given: Sequence[Array]) -> None:
    _check_count(entry, given)
    for name, shape, array in zip(entry.output_names, entry.output_shapes, given, strict=True):
        if not isinstance(array, np.ndarray):
            raise InputError(f"output {name} is not a numpy array; `submit` takes others")
        if (array.shape, array.dtype, array.flags.writeable) != (
            shape.lens,
            shape.dtype.numpy,
            True,
        ):
            raise InputError(f"output {name} needs a writable array of {shape}")


def _check_count(entry: Entry, given: Sequence[Any]) -> None:
    if len(given) != len(entry.output_names):
        raise InputError(f"there are {len(entry.output_names)} outputs, not {len(given)}")


def _on_device(role: str, name: str, shape: Shape, value: Any, queue: Queue) -> Region | None:
    """Where the value is, or None if it is on the host."""
    if type(value) is DeviceArray:
        if value._queue.found is not queue.found:
            here = queue.found.device
            raise InputError(
                f"{role} {name} is on {value.device.name} ({value.device.api}), not {here.name} "
                f"({here.api}); move it with .numpy()"
            )
        region, given = value._region, value.shape
    elif type(value) is np.ndarray or not _is_cuda_tensor(value):
        return None
    elif borrowed := queue.borrow(value):
        region, given = borrowed
    else:
        raise InputError(f"{role} {name} is a CUDA tensor; copy it to the host, or use target cuda")
    if given.lens != shape.lens or given.dtype is not shape.dtype:
        raise mismatch(role, name, given, shape)
    return region


def _is_cuda_tensor(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == dlpack.CUDA


def _host_input(tensor: Input, shape: Shape, sizes: Sizes, value: Any) -> Array:
    limit = None if tensor.index_limit is None else sizes[tensor.index_limit]
    is_ready = type(value) is np.ndarray and value.dtype == shape.dtype.numpy
    array = (
        value if is_ready and value.shape == shape.lens else as_argument(tensor.name, shape, value)
    )
    if limit is not None and array.size:
        for extreme in (int(array.min()), int(array.max())):
            if not -limit <= extreme < limit:
                raise InputError(
                    f"parameter {tensor.name} holds {extreme}, but it indexes an axis of "
                    f"{limit} entries"
                )
    if tensor.index_ranges is not None:
        tensor.index_ranges.check(tensor.name, array)
    return array
