"""Checking a call's arguments against a specialization, and putting them on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.dims.binding import Binder, SizeError
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.arguments import as_argument, check_names, lens_of, mismatch
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.lengths import length_name
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.ties import Carried, Lens
from dotfuse.dialects.state import check_given
from dotfuse.runtime.arrays import DeviceArray, upload
from dotfuse.runtime.cuda import dlpack
from dotfuse.runtime.memory import Region
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.signature import Input, Specialization
from dotfuse.runtime.state import DeviceState, Kinds

_KEPT_SHAPES = 256


class Entry:
    """A specialization at one size of each dimension, with what a call needs worked out once."""

    def __init__(
        self, specialization: Specialization, sizes: Sizes, carried: Sequence[Carried] = ()
    ) -> None:
        self.specialization, self.sizes = specialization, sizes
        self.input_shapes = {x.name: self._fixed(x.shape) for x in specialization.inputs}
        self.output_names = [output.name for output in specialization.outputs]
        self.state_before = tuple([sizes.of(x.before.lens) for x in carried])
        self.state_after = tuple([sizes.of(x.after.lens) for x in carried])

    @cached_property
    def output_shapes(self) -> list[Shape]:
        return [self._fixed(output.shape) for output in self.specialization.outputs]

    @cached_property
    def output_layouts(self) -> list[tuple[Lens, Any]]:
        return [(shape.lens, shape.dtype.numpy) for shape in self.output_shapes]

    @cached_property
    def is_trimmed(self) -> bool:
        return any(
            length_name(output.name, axis) in self.output_names
            for output in self.specialization.outputs
            for axis in range(output.shape.rank)
        )

    def _fixed(self, shape: Shape) -> Shape:
        return Shape.unchecked(shape.dtype, self.sizes.of(shape.lens))


class Entries:
    """Chooses among a file's specializations by the lengths of a call's inputs and its state."""

    def __init__(self, specializations: Sequence[Specialization]) -> None:
        first, *others = self._specializations = specializations
        self._shapes, self.kinds = first.input_shapes, Kinds(specializations)
        self._only = None if others or first.dims or first.state else Entry(first, Sizes())
        self._binders = [(x, self._binder_of(x)) for x in specializations]
        if first.state:  # The functions for special calls come after the general one.
            self._binders.reverse()
        self._recent: dict[object, Entry] = {}

    def select(self, inputs: Mapping[str, Any], state: DeviceState | None = None) -> Entry:
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError(f"give the inputs as a dict by name: {self}")
        if self._only is not None and state is None:
            return self._only
        check_given(state, DeviceState if self._specializations[0].state else None)
        if state is not None and state.kinds is not self.kinds:
            raise InputError("the state is another executable's; make one with this new_state()")
        check_names(self._shapes, inputs)
        lens = tuple([lens_of(name, inputs[name]) for name in self._shapes])
        key = lens, state and (state.lens or state.capacity)
        if (entry := self._recent.get(key)) is None:
            if len(self._recent) >= _KEPT_SHAPES:
                self._recent.clear()
            given = dict(zip(self._shapes, lens, strict=True))
            entry = self._recent[key] = self._fitting(given, state)
        return entry

    def _binder_of(self, function: Specialization) -> Binder:
        lens = {x.name: x.shape.lens for x in function.inputs}
        lens |= {x.name: x.before.lens for x in self.kinds.leaders(function)}
        return Binder(lens, function.dims, function.requirements)

    def _fitting(self, given: Mapping[str, Lens], state: DeviceState | None) -> Entry:
        errors = []
        for function, binder in self._binders:
            carried = self.kinds.leaders(function)
            try:
                lens = state.lens_for(function, given) if state else ()
                held = {x.name: own for x, own in zip(carried, lens, strict=True)}
                return Entry(function, binder.bind({**given, **held}), carried)
            except SizeError as error:
                if len(self._binders) == 1:
                    raise
                errors.append(error)
        if state is not None:  # It is the general function's, unless one is for an empty state.
            is_for_empty = self._specializations[-1].is_for_empty_state
            raise errors[0 if is_for_empty and not state.lens else -1]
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
