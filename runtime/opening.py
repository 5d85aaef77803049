"""Opening devices. Each is opened once in a process, so that executables can share arrays."""

from __future__ import annotations

import os
import threading
import weakref

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import InputError
from dotfuse.runtime.devices import driver_of, locate
from dotfuse.runtime.failures import FAILURES, device_error
from dotfuse.runtime.found import Found
from dotfuse.runtime.queues import Queue

MAX_THREADS = 64

_opening = threading.Lock()
_shared: dict[tuple[Found, int], Queue] = {}
_single_threaded: list[Queue] = []
_unused: list[Queue] = []


def open_queue(device: Device, threads: int | None = None, owner: object = None) -> Queue:
    """`threads` is for the CPU, where the default is one for each core.

    An `owner` that asks for one thread gets a queue of its own, and so runs beside others.
    """
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be between 1 and {MAX_THREADS}, not {threads}")
    found, driver = locate(device), driver_of(device.api)
    count = (threads or min(device.compute_units, MAX_THREADS)) if driver.is_host else 0
    try:
        with _opening:
            if count == 1 and owner is not None:
                return _lend(found, owner)
            if (found, count) not in _shared:
                _shared[found, count] = driver.open(found, count)
            return _shared[found, count]
    except FAILURES as error:
        raise device_error(device.name, error) from error


def _lend(found: Found, owner: object) -> Queue:
    if not _unused:
        _single_threaded.append(driver_of(found.device.api).open(found, 1))
        _unused.append(_single_threaded[-1])
    queue = _unused.pop()
    weakref.finalize(owner, _take_back, queue).atexit = False
    return queue


def _take_back(queue: Queue) -> None:
    if not queue.is_inherited:
        queue.pool.free_idle()
        _unused.append(queue)


def _after_fork() -> None:
    """The CPU can be opened afresh. A GPU's driver cannot, so its queue stays, and refuses work."""
    global _opening
    _opening = threading.Lock()
    for queue in (*_shared.values(), *_single_threaded):
        queue.is_inherited = True
    for found, threads in list(_shared):
        if threads:
            del _shared[found, threads]
    _unused.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
