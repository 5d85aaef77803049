"""IOBinding: the inputs of a call and the places for its outputs, on any device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.arguments import mismatch
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.onnxruntime.values import (
    OrtValue,
    allocate,
    array_of,
    device_named,
    shape_from,
    shape_of,
    view_at,
)
from dotfuse.runtime.arrays import DeviceArray
from dotfuse.runtime.foreign import AnyArray, aligned, copy_arrays


class IOBinding:
    """Bound memory is read and written at each call. Outputs come in the order of binding."""

    def __init__(self, session: object = None) -> None:
        self._inputs: dict[str, AnyArray] = {}
        self._places: dict[str, AnyArray | Device | None] = {}
        """For each output, its memory, or else the device to allocate on. None is the host."""
        self._outputs: dict[str, AnyArray] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = array_of(ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = device_named(device_type, device_id)
        self._inputs[name] = view_at(buffer_ptr, shape_from(element_type, shape), device)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._places[name] = self._outputs[name] = array_of(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = device_named(device_type, device_id)
        if buffer_ptr is None:
            self._places[name] = device
            self._outputs.pop(name, None)
        elif element_type is None or shape is None:
            raise InputError(f"output {name} has a buffer_ptr; give its element_type and shape")
        else:
            memory = view_at(buffer_ptr, shape_from(element_type, shape), device)
            self._places[name] = self._outputs[name] = memory

    def get_outputs(self) -> list[OrtValue]:
        if missing := [name for name in self._places if name not in self._outputs]:
            raise InputError(f"output {missing[0]} has no value yet; call run_with_iobinding")
        return [OrtValue(self._outputs[name]) for name in self._places]

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [np.array(value.numpy()) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._places.clear()
        self._outputs.clear()

    def synchronize_inputs(self) -> None:
        _wait_for(list(self._inputs.values()))

    def synchronize_outputs(self) -> None:
        _wait_for(list(self._outputs.values()))

    def _run(self, call: Callable[[list[str], Mapping[str, AnyArray]], list[AnyArray]]) -> None:
        if not self._places:
            raise InputError("no output is bound; call bind_output for each that you need")
        inputs = {
            name: aligned(x) if isinstance(x, DeviceArray) else x
            for name, x in self._inputs.items()
        }
        results = call(list(self._places), inputs)
        outputs = [self._place(*pair) for pair in zip(self._places, results, strict=True)]
        moved = [pair for pair in zip(results, outputs, strict=True) if pair[0] is not pair[1]]
        copy_arrays([source for source, _ in moved], [target for _, target in moved])
        self._outputs = dict(zip(self._places, outputs, strict=True))
        self.synchronize_outputs()

    def _place(self, name: str, result: AnyArray) -> AnyArray:
        """Where a result must end up, which may be where it is."""
        place, shape = self._places[name], shape_of(result)
        if place is None or isinstance(place, Device):
            here = result.device if isinstance(result, DeviceArray) else None
            return result if here is place else allocate(shape, place)
        if shape_of(place) != shape:
            raise mismatch("output", name, shape_of(place), shape)
        return place


def _wait_for(arrays: Sequence[AnyArray]) -> None:
    for queue in {x._queue for x in arrays if isinstance(x, DeviceArray)}:
        with queue:
            queue.finish()
