"""Checking a call's arguments against a specialization, and putting them on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.arguments import as_argument, check_names, mismatch
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.lengths import length_name
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime.arrays import DeviceArray, upload
from dotfuse.runtime.cuda import dlpack
from dotfuse.runtime.memory import Region
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.signature import Input, Specialization


class Entry:
    """A specialization, with what each call needs of it worked out once."""

    def __init__(self, specialization: Specialization) -> None:
        self.specialization = specialization
        self.input_shapes = specialization.input_shapes
        self.input_lens = {name: shape.lens for name, shape in self.input_shapes.items()}
        self.output_names = [output.name for output in specialization.outputs]
        self.output_shapes = [output.shape for output in specialization.outputs]
        self.output_layouts = [(shape.lens, shape.dtype.numpy) for shape in self.output_shapes]
        self.is_trimmed = any(
            length_name(output.name, axis) in self.output_names
            for output in specialization.outputs
            for axis in range(output.shape.rank)
        )


def bind_inputs(entry: Entry, given: Mapping[str, Any], queue: Queue) -> list[Region]:
    check_names(entry.input_shapes, given)
    regions: list[Any] = []
    on_host: dict[int, Array] = {}
    for position, tensor in enumerate(entry.specialization.inputs):
        value = given[tensor.name]
        region = _on_device("parameter", tensor.name, tensor.shape, value, queue)
        if region is None:
            on_host[position] = _host_input(tensor, value)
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
    for output, value in zip(entry.specialization.outputs, given, strict=True):
        if (region := _on_device("output", output.name, output.shape, value, queue)) is None:
            raise InputError(f"output {output.name} is not on the device; `run` fills host arrays")
        regions.append(region)
    return regions


def check_host_outputs(entry: Entry, given: Sequence[Array]) -> None:
    _check_count(entry, given)
    for output, array in zip(entry.specialization.outputs, given, strict=True):
        wanted = (output.shape.lens, output.shape.dtype.numpy, True)
        if not isinstance(array, np.ndarray):
            raise InputError(f"output {output.name} is not a numpy array; `submit` takes others")
        if (array.shape, array.dtype, array.flags.writeable) != wanted:
            raise InputError(f"output {output.name} needs a writable array of {output.shape}")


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


def _host_input(tensor: Input, value: Any) -> Array:
    shape, limit = tensor.shape, tensor.index_limit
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
