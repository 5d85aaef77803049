"""NVIDIA cards, asked through the CUDA driver."""

from __future__ import annotations

import ctypes
import re

from dotfuse.dialects.device import ALL_TYPES, Device, MatrixShape
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.runtime.cuda.api import library
from dotfuse.runtime.found import Found, Kind

_MAX_THREADS, _MULTIPROCESSORS, _MAJOR, _MINOR, _MAX_SHARED_MEMORY = 1, 16, 75, 76, 97
_WMMA = {
    70: MatrixShape(16, 16, 16, DType.F16, DType.F32),
    75: MatrixShape(16, 16, 16, DType.I8, DType.I32),
    80: MatrixShape(16, 16, 16, DType.BF16, DType.F32),
}


def find() -> list[Found]:
    count = library().integer("cuDeviceGetCount")
    driver = f"CUDA {library().integer('cuDriverGetVersion')}"
    return [Found(_describe(number), Kind.DISCRETE_GPU, number, driver) for number in range(count)]


def compute_capability(arch: str) -> int:
    """90 for `sm_90`."""
    digits = re.search(r"[0-9]{1,4}", arch)
    return int(digits[0]) if digits else 0


def _describe(ordinal: int) -> Device:
    cuda = library()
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
        types=ALL_TYPES,
        compute_units=attribute(_MULTIPROCESSORS),
        subgroup_size=32,
        matrix_shapes=tuple(shape for since, shape in _WMMA.items() if capability >= since),
        workgroup_memory=attribute(_MAX_SHARED_MEMORY),
        max_workgroup_threads=attribute(_MAX_THREADS),
        features=frozenset({"subgroup_shuffle", "subgroup_arithmetic"}),
    )
