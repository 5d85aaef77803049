"""NVIDIA cards, asked through the CUDA driver."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int
from functools import cache

from dotfuse.dialects.device import Device, MatrixShape
from dotfuse.dialects.errors import DeviceError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.runtime.devices.found import Found, Kind
from dotfuse.runtime.libraries import open_library

_MAX_THREADS, _MULTIPROCESSORS, _MAJOR, _MINOR, _MAX_SHARED_MEMORY = 1, 16, 75, 76, 97
_WMMA = {
    70: MatrixShape(16, 16, 16, DType.F16, DType.F32),
    75: MatrixShape(16, 16, 16, DType.I8, DType.I32),
    80: MatrixShape(16, 16, 16, DType.BF16, DType.F32),
}


class Driver:
    """libcuda. Each of its functions is an attribute, which raises DeviceError if it fails."""

    def __init__(self) -> None:
        self._library = open_library(("libcuda.so.1", "nvcuda.dll"), "install NVIDIA's driver")
        self.cuInit(0)

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = self._library[name]

        def checked(*arguments: object) -> None:
            if status := function(*arguments):
                text = c_char_p(b"unknown error")
                self._library.cuGetErrorString(status, byref(text))
                raise DeviceError(f"{name} failed: {(text.value or b'').decode()} ({status})")

        setattr(self, name, checked)
        return checked

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def integer(self, name: str, *arguments: object) -> int:
        """Calls a function whose first argument receives an int."""
        result = c_int()
        getattr(self, name)(byref(result), *arguments)
        return result.value

    def handle(self, name: str, *arguments: object) -> ctypes.c_void_p:
        """Calls a function whose first argument receives a handle."""
        result = ctypes.c_void_p()
        getattr(self, name)(byref(result), *arguments)
        return result


@cache
def driver() -> Driver:
    return Driver()


def find() -> list[Found]:
    count = driver().integer("cuDeviceGetCount")
    return [Found(_describe(ordinal), Kind.DISCRETE_GPU, ordinal) for ordinal in range(count)]


def runs(present: str, built_for: str) -> bool:
    """PTX runs on any later card, except Hopper's and later ones, which use their own features."""
    have, need = _capability(present), _capability(built_for)
    return have == need if need >= 90 else have >= need


def _capability(arch: str) -> int:
    digits = re.search(r"[0-9]{1,4}", arch)
    return int(digits[0]) if digits else 0


def _describe(ordinal: int) -> Device:
    cuda = driver()
    handle = cuda.integer("cuDeviceGet", ordinal)
    name = ctypes.create_string_buffer(256)
    cuda.cuDeviceGetName(name, len(name), handle)

    def attribute(code: int) -> int:
        return cuda.integer("cuDeviceGetAttribute", code, handle)

    capability = attribute(_MAJOR) * 10 + attribute(_MINOR)
    return Device(
        api="cuda",
        name=name.value.decode(),
        arch=f"sm_{capability}",
        types=frozenset(DType) - {DType.TUPLE},
        compute_units=attribute(_MULTIPROCESSORS),
        subgroup_size=32,
        matrix_shapes=tuple(shape for since, shape in _WMMA.items() if capability >= since),
        workgroup_memory=attribute(_MAX_SHARED_MEMORY),
        max_workgroup_threads=attribute(_MAX_THREADS),
        features=frozenset({"subgroup_shuffle", "subgroup_arithmetic"}),
    )
