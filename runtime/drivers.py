"""Opening devices. Each is opened once in a process, so executables can pass arrays to each other."""

from __future__ import annotations

import threading
from functools import cache
from typing import Any

import iree.runtime as ireert
from iree.runtime._binding import create_hal_driver, disable_leak_checker, parse_flags

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import InputError
from dotfuse.runtime.cuda.queue import CudaQueue
from dotfuse.runtime.devices import locate
from dotfuse.runtime.devices.found import Found
from dotfuse.runtime.failures import IREE_ERRORS, device_error
from dotfuse.runtime.queues import HostQueue, Queue

MAX_THREADS = 64

_opening = threading.Lock()


@cache
def vm_instance() -> Any:
    disable_leak_checker()  # Open devices last as long as the process, which it would report.
    return ireert.VmInstance()


def open_queue(device: Device, threads: int | None = None) -> Queue:
    """`threads` is for the CPU, where the default is one for each core."""
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be between 1 and {MAX_THREADS}, not {threads}")
    found = locate(device)
    threads = (threads or min(device.compute_units, MAX_THREADS)) if device.api == "cpu" else 0
    vm_instance()
    try:
        with _opening:
            return _open(found, threads)
    except IREE_ERRORS as error:
        raise device_error(device.name, error) from error


@cache
def _open(found: Found, threads: int) -> Queue:
    match found.device.api:
        case "cpu":
            parse_flags(f"--task_topology_group_count={threads}")
            driver = create_hal_driver("local-task" if threads > 1 else "local-sync")
            return HostQueue(found, driver.create_default_device())
        case "vulkan":
            return Queue(found, create_hal_driver("vulkan").create_device(found.ordinal + 1))
        case "rocm":
            uri = f"hip://{found.ordinal}"
            return Queue(found, create_hal_driver(uri).create_device_by_uri(uri))
        case "cuda":
            uri = f"cuda://{found.ordinal}"
            return CudaQueue(found, create_hal_driver(uri).create_device_by_uri(uri))
