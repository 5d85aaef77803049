"""A device that is present, and the shared library through which it was found."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from enum import IntEnum

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import DeviceError


class Kind(IntEnum):
    """In order of preference."""

    DISCRETE_GPU = 0
    OTHER_GPU = 1
    CPU = 2
    SOFTWARE = 3


@dataclass(frozen=True, eq=False)
class Found:
    device: Device
    kind: Kind
    ordinal: int = 0
    """Its position in the driver's own list, which is how IREE is asked for it."""


def open_library(names: tuple[str, ...], advice: str) -> ctypes.CDLL:
    """The first of these libraries that loads."""
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise DeviceError(f"{names[0]} was not found; {advice}")
