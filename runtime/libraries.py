"""Loading a driver's shared library."""

from __future__ import annotations

import ctypes

from dotfuse.dialects.errors import DeviceError


def open_library(names: tuple[str, ...], advice: str) -> ctypes.CDLL:
    """The first of these that loads."""
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise DeviceError(f"{names[0]} was not found; {advice}")
