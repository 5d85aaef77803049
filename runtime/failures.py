"""Turning what IREE and the drivers raise into messages for the user."""

from __future__ import annotations

import re

from dotfuse.dialects.errors import DeviceError, DotfuseError

FAILURES = (RuntimeError, ValueError, IndexError, MemoryError, DeviceError)
"""What a status of IREE, or of a driver, can be raised as."""

_SOURCE_LOCATION = re.compile(r"\S+\.(?:c|cc|h):\d+: ")
_OUT_OF_MEMORY = re.compile("RESOURCE_EXHAUSTED|OUT_OF_(DEVICE_|HOST_)?MEMORY|out of memory")


def summary(error: BaseException) -> str:
    """The first line of a status, without IREE's own file names."""
    return _SOURCE_LOCATION.sub("", str(error).partition("\n")[0]).strip("; ")


def device_error(device_name: str, error: Exception) -> DotfuseError:
    if isinstance(error, DeviceError) and str(error).startswith(device_name):
        return error
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        return DeviceError(
            f"{device_name} is out of memory; use a smaller batch, --fp16, or another device"
        )
    if isinstance(error, DotfuseError):
        return error
    return DeviceError(f"{device_name} failed: {summary(error)}")
