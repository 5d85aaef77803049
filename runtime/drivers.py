"""Opening devices. Each is opened once in a process, so that executables can share arrays."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import InputError
from dotfuse.runtime.cuda.queue import CudaQueue
from dotfuse.runtime.devices import locate
from dotfuse.runtime.devices.found import Found
from dotfuse.runtime.failures import FAILURES, device_error
from dotfuse.runtime.hal.queue import HalQueue, HostQueue
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.vulkan.queue import VulkanQueue

MAX_THREADS = 64

_GPU_QUEUES: dict[str, type[Queue]] = {"cuda": CudaQueue, "vulkan": VulkanQueue, "rocm": HalQueue}
_opening = threading.Lock()


def open_queue(device: Device, threads: int | None = None) -> Queue:
    """`threads` is for the CPU, where the default is one for each core."""
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be between 1 and {MAX_THREADS}, not {threads}")
    if device.api == "cpu":
        return _open(HostQueue, locate(device), threads or min(device.compute_units, MAX_THREADS))
    return _open(_GPU_QUEUES[device.api], locate(device))


def _open(kind: type[Queue], found: Found, *options: int) -> Queue:
    try:
        with _opening:
            return _create(kind, found, *options)
    except FAILURES as error:
        raise device_error(found.device.name, error) from error


@cache
def _create(kind: Callable[..., Queue], *arguments: object) -> Queue:
    return kind(*arguments)
