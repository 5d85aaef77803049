"""AMD cards, asked through HIP."""

from __future__ import annotations

import ctypes
import re

from dotfuse.dialects.device import ALL_TYPES, Device
from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime.found import Found, Kind
from dotfuse.runtime.rocm.api import library

_MAX_THREADS, _MULTIPROCESSORS, _MAX_SHARED_MEMORY, _WARP_SIZE = 56, 63, 74, 87
_INTEGRATED = 16
_PROPERTIES_BYTES = 4096


def find() -> list[Found]:
    hip = library()
    try:
        count = hip.integer("hipGetDeviceCount")
    except DeviceError as error:
        raise DeviceError(f"{error}; check ROCm with rocminfo") from error
    return list(map(_describe, range(count)))


def _describe(ordinal: int) -> Found:
    hip = library()

    def attribute(code: int) -> int:
        return hip.integer("hipDeviceGetAttribute", code, ordinal)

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
