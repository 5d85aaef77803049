"""OrtValue: a tensor on the host or on a device."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np

from dotfuse.dialects.device import Api, Device
from dotfuse.dialects.errors import InputError, UnsupportedError
from dotfuse.dialects.ir.arguments import mismatch
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.onnx.tensors import element_type, type_code
from dotfuse.onnxruntime.metadata import tensor_type
from dotfuse.onnxruntime.providers import numbered
from dotfuse.runtime.arrays import DeviceArray
from dotfuse.runtime.foreign import AnyArray, array_at, copy_arrays
from dotfuse.runtime.memory import bytes_at
from dotfuse.runtime.opening import open_queue
from dotfuse.runtime.streams import address

_APIS: dict[str, Api] = {"cuda": "cuda", "rocm": "rocm", "webgpu": "vulkan", "dml": "vulkan"}


class OrtValue:
    """One on the CPU shares the memory of the array that it was made from."""

    def __init__(self, array: AnyArray) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        array, device = np.asarray(numpy_obj, order="C"), device_named(device_type, device_id)
        return cls(array if device is None else DeviceArray.from_host(array, device))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        return cls(np.asarray(data, order="C").view(element_type(onnx_element_type).numpy))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls(allocate(shape_from(element_type, shape), device_named(device_type, device_id)))

    def numpy(self) -> Array:
        return np.asarray(self._array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def shape(self) -> list[int]:
        return list(shape_of(self._array).lens)

    def element_type(self) -> int:
        return type_code(shape_of(self._array).dtype)

    def data_type(self) -> str:
        return tensor_type(self.element_type())

    def tensor_size_in_bytes(self) -> int:
        return shape_of(self._array).bytes

    def device_name(self) -> str:
        api = self._array.device.api if isinstance(self._array, DeviceArray) else "cpu"
        return next((name for name, found in _APIS.items() if found == api), "cpu")

    def data_ptr(self) -> int:
        if not isinstance(self._array, DeviceArray):
            return self._array.ctypes.data
        if self._array.device.api != "cuda":
            raise UnsupportedError(f"memory on {self.device_name()} has no address; use numpy()")
        return address(self._array._region)

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def update_inplace(self, data: Array | OrtValue) -> None:
        source = array_of(data)
        if shape_of(source) != shape_of(self._array):
            raise mismatch("argument", "data", shape_of(source), shape_of(self._array))
        copy_arrays([source], [self._array])


def array_of(value: Any) -> Any:
    return value._array if isinstance(value, OrtValue) else value


def shape_of(array: AnyArray) -> Shape:
    return array.shape if isinstance(array, DeviceArray) else Shape.of(array)


def shape_from(element: Any, lens: Sequence[int]) -> Shape:
    """The element type is numpy's, or a number of `TensorProto.DataType`."""
    dtype = element_type(element) if isinstance(element, int) else DType.of(np.dtype(element))
    return Shape(dtype, lens)


def device_named(device_type: str, number: int) -> Device | None:
    """None stands for the host."""
    if device_type == "cpu":
        return None
    if device_type not in _APIS:
        raise InputError(f"unknown device type {device_type!r}; use cpu, {', '.join(_APIS)}")
    return numbered(_APIS[device_type], number)


def allocate(shape: Shape, device: Device | None) -> AnyArray:
    if device is None:
        return np.empty(shape.lens, shape.dtype.numpy)
    return DeviceArray.empty(shape, device)


def view_at(pointer: int, shape: Shape, device: Device | None) -> AnyArray:
    """The caller's memory, which the caller keeps alive."""
    if not shape.elements:
        return allocate(shape, device)
    if not pointer:
        raise InputError("buffer_ptr is null; give the address of the tensor's memory")
    if device is None:
        return bytes_at(c_void_p(pointer), shape.bytes).view(shape.dtype.numpy).reshape(shape.lens)
    return array_at(open_queue(device), pointer, shape, None)
