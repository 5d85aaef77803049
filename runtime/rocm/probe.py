"""AMD cards, asked through HIP."""

from __future__ import annotations

import ctypes
import re
from ctypes import byref, c_int

from dotfuse.dialects.device import ALL_TYPES, Device
from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime.found import Found, Kind
from dotfuse.runtime.libraries import open_library

_MAX_THREADS, _MULTIPROCESSORS, _MAX_SHARED_MEMORY, _WARP_SIZE = 56, 63, 74, 87
_PROPERTIES_BYTES = 4096


def find() -> list[Found]:
    hip = open_library(
        ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "amdhip64_6.dll"),
        "install ROCm, or use the vulkan target",
    )
    count = c_int()
    if status := hip.hipGetDeviceCount(byref(count)):
        raise DeviceError(f"HIP found no card (error {status}); check ROCm with rocminfo")
    return [Found(_describe(hip, index), Kind.DISCRETE_GPU, index) for index in range(count.value)]


def _describe(hip: ctypes.CDLL, ordinal: int) -> Device:
    def attribute(code: int) -> int:
        value = c_int()
        hip.hipDeviceGetAttribute(byref(value), code, ordinal)
        return value.value

    # The layout of the properties moves between releases, but they start with the card's name,
    # and the only other text in them is the architecture.
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    hip.hipGetDeviceProperties(properties, ordinal)
    arch = re.search(rb"gfx[0-9a-f]+", properties.raw[256:])
    return Device(
        api="rocm",
        name=properties.value.decode(errors="replace"),
        arch=arch[0].decode() if arch else "",
        types=ALL_TYPES,
        compute_units=attribute(_MULTIPROCESSORS),
        subgroup_size=attribute(_WARP_SIZE),
        workgroup_memory=attribute(_MAX_SHARED_MEMORY),
        max_workgroup_threads=attribute(_MAX_THREADS),
        features=frozenset({"subgroup_shuffle", "subgroup_arithmetic"}),
    )
