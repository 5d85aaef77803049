"""AMD cards, asked through HIP."""

from __future__ import annotations

import ctypes
import re
from ctypes import byref, c_int
from functools import cache

from iree.runtime.flags import parse_flags

from dotfuse.dialects.device import ALL_TYPES, Device
from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime.found import Found, Kind
from dotfuse.runtime.libraries import open_library

_MAX_THREADS, _MULTIPROCESSORS, _MAX_SHARED_MEMORY, _WARP_SIZE = 56, 63, 74, 87
_INTEGRATED = 16
_PROPERTIES_BYTES = 4096
_NAMES = (
    *("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"),
    *("amdhip64_7.dll", "amdhip64_6.dll"),
)


@cache
def library() -> ctypes.CDLL:
    """IREE is told which one it is: by itself it tries only the name that has no version."""
    hip = open_library(_NAMES, "install ROCm, or use the vulkan target")
    parse_flags(f"--hip_dylib_path=file:{hip._name}")
    return hip


def find() -> list[Found]:
    hip, count = library(), c_int()
    if status := hip.hipGetDeviceCount(byref(count)):
        raise DeviceError(f"HIP found no card (error {status}); check ROCm with rocminfo")
    return [_describe(hip, index) for index in range(count.value)]


def _describe(hip: ctypes.CDLL, ordinal: int) -> Found:
    def attribute(code: int) -> int:
        value = c_int()
        hip.hipDeviceGetAttribute(byref(value), code, ordinal)
        return value.value

    # The layout of the properties moves between releases, but they start with the card's name,
    # and the only other text in them is the architecture.
    properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
    hip.hipGetDeviceProperties(properties, ordinal)
    arch = re.search(rb"gfx[0-9a-f]+", properties.raw[256:])
    device = Device(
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
    return Found(device, Kind.OTHER_GPU if attribute(_INTEGRATED) else Kind.DISCRETE_GPU, ordinal)
