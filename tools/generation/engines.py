"""The few things that generation does with arrays, on a device or with the reference."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import is_open
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.state import State
from dotfuse.pipelines.evaluated import Evaluated
from dotfuse.pipelines.targets import DeviceTarget, get_target
from dotfuse.runtime.arrays import DeviceArray, upload
from dotfuse.runtime.devices import driver_of
from dotfuse.runtime.executable import Executable
from dotfuse.tools.generation.sampler import Sampler

Sample = Callable[[Mapping[str, Any], list[Any]], object]
"""Runs a sampler on some inputs, and writes its results into the given arrays."""


class Engine(ABC):
    """A model, and the place where its arrays are. Those are typed as `Any`."""

    is_asynchronous = False

    def __init__(self, model: Executable | Evaluated) -> None:
        self.new_state = model.new_state
        self.inputs = self.first_inputs = model.get_parameter_shapes()
        """A call on an empty state may take other lengths than later ones do."""
        self.outputs = dict(zip(model.get_output_names(), model.get_output_shapes(), strict=True))
        self.index_limits: dict[str, int] = {}
        """The limit of each input that indexes a table. Calls check none on a device."""

    def together(self) -> AbstractContextManager[None]:
        """What is queued inside it goes to the device at once."""
        return nullcontext()

    @abstractmethod
    def call(self, inputs: Mapping[str, Any], state: State) -> list[Any]: ...

    @abstractmethod
    def prepare(self, sampler: Sampler) -> Sample: ...

    @abstractmethod
    def upload(self, array: Array) -> Any: ...

    @abstractmethod
    def view(self, array: Any, offset: int, shape: Shape) -> Any:
        """Some of its bytes, which follow later changes to it."""

    @abstractmethod
    def last_position(self, logits: Any, shape: Shape) -> Any: ...

    @abstractmethod
    def fetch(self, array: Any) -> Callable[[], Array]:
        """A function that gives the array's present values, and waits for no later work."""


def engine_of(model: Executable | Evaluated, cache: bool = True) -> Engine:
    if isinstance(model, Executable):
        return _OnDevice(model, cache)
    if isinstance(model, Evaluated):
        return _OnHost(model)
    raise InputError("generate takes a compiled model; call keep_state, and then compile")


class _OnHost(Engine):
    def __init__(self, model: Evaluated) -> None:
        super().__init__(model)
        self._model = model

    def call(self, inputs: Mapping[str, Any], state: State) -> list[Any]:
        return self._model.run(inputs, state=state)

    def prepare(self, sampler: Sampler) -> Sample:
        program = sampler.program()
        return lambda inputs, targets: list(map(np.copyto, targets, program.eval(inputs)))

    def upload(self, array: Array) -> Array:
        return np.array(array, order="C")

    def view(self, array: Array, offset: int, shape: Shape) -> Array:
        return np.ndarray(shape.lens, shape.dtype.numpy, array, offset)

    def last_position(self, logits: Array, shape: Shape) -> Array:
        return logits[:, -1:] if logits.ndim == 3 else logits

    def fetch(self, array: Array) -> Callable[[], Array]:
        return array.copy().copy


class _OnDevice(Engine):
    def __init__(self, model: Executable, cache: bool) -> None:
        super().__init__(model)
        self._model, self._cache, self._queue = model, cache, model._open().queue
        functions = model.signature.specializations
        if functions[-1].is_for_empty_state:
            self.first_inputs = functions[-1].input_shapes
        self.index_limits = {
            x.name: x.index_limit
            for function in functions
            for x in function.inputs
            if x.index_limit is not None and not is_open(x.index_limit)
        }
        self.is_asynchronous = not driver_of(model.device.api).is_host

    def together(self) -> AbstractContextManager[None]:
        return self._queue

    def call(self, inputs: Mapping[str, Any], state: State) -> list[Any]:
        return self._model.submit(inputs, state=state)

    def prepare(self, sampler: Sampler) -> Sample:
        return _compiled(sampler, self._model.device, self._model._threads, self._cache).submit

    def upload(self, array: Array) -> DeviceArray:
        with self._queue:
            return DeviceArray(Shape.of(array), self._queue, *upload(self._queue, [array]))

    def view(self, array: DeviceArray, offset: int, shape: Shape) -> DeviceArray:
        return DeviceArray(shape, self._queue, array._region.part(offset, shape.bytes))

    def last_position(self, logits: DeviceArray, shape: Shape) -> DeviceArray:
        if logits.shape.lens == shape.lens:
            return logits
        rows = shape.lens[0]
        size, stride = shape.bytes // rows, logits.shape.bytes // rows
        with self._queue:
            last = self._queue.pool.take(shape.bytes)
            self._queue.copy(
                [logits._region.part((row + 1) * stride - size, size) for row in range(rows)],
                [last.part(row * size, size) for row in range(rows)],
            )
        return DeviceArray(shape, self._queue, last)

    def fetch(self, array: DeviceArray) -> Callable[[], Array]:
        return array._fetch()


@lru_cache(maxsize=16)
def _compiled(sampler: Sampler, device: Device, threads: int | None, cache: bool) -> Executable:
    """The sampler, compiled for the model's device. On a CPU it shares the model's threads."""
    target = get_target(device=device)
    assert isinstance(target, DeviceTarget)
    executable = target.compile([sampler.program()], cache=cache)
    executable._threads = threads
    return executable
