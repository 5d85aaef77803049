"""All that differs by API. Each API has a module of its name here, which defines `BACKEND`."""

from __future__ import annotations

from importlib import import_module

from dotfuse.dialects.device import APIS, Device
from dotfuse.pipelines.backends.base import Backend

BACKENDS: dict[str, Backend] = {api: import_module(f"{__name__}.{api}").BACKEND for api in APIS}

ARCHITECTURES: dict[str, Device] = {
    device.name: backend.completed(device)
    for backend in BACKENDS.values()
    for device in backend.architectures
}
"""By the name that `--arch` takes."""
