"""Turning what IREE and the drivers raise into messages for the user."""

from __future__ import annotations

import re

from dotfuse.dialects.errors import DeviceError, DotfuseError

FAILURES = (RuntimeError, ValueError, IndexError, MemoryError, DeviceError)
"""What a status of IREE, or of a driver, can be raised as."""

_SOURCE_LOCATION = re.compile(r"\S+\.(?:c|cc|h):\d+: ")


class OutOfMemoryError(DeviceError, MemoryError):
    """A driver has no memory left."""


def summary(error: BaseException) -> str:
    """The first line of a status, without IREE's own file names."""
    return _SOURCE_LOCATION.sub("", str(error).partition("\n")[0]).strip("; ")


def device_error(device_name: str, error: Exception) -> DotfuseError:
    # IREE's bindings give a status only as text.
    is_exhausted = not isinstance(error, DotfuseError) and "RESOURCE_EXHAUSTED" in str(error)
    if isinstance(error, MemoryError) or is_exhausted:
        return DeviceError(
            f"{device_name} is out of memory; use a smaller batch, --fp16, or another device"
        )
    if isinstance(error, DotfuseError):
        return error
    return DeviceError(f"{device_name} failed: {summary(error)}")
