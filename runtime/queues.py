"""An open device, whose work runs in the order that it was queued."""

from __future__ import annotations

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import finalize

import numpy as np

from dotfuse.dialects.errors import DeviceError, InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime.failures import FAILURES, device_error
from dotfuse.runtime.found import Found, Kind
from dotfuse.runtime.memory import Block, Pool, Region
from dotfuse.runtime.parallel import CORES, run_all

MAX_IN_FLIGHT = 16
"""Submissions. A caller that gets further ahead of the device waits."""

_COPIERS = min(6, CORES)
_BYTES_PER_COPIER = 2 << 20
_POLL_SECONDS = 0.02
_SLEEP_NANOSECONDS = 100_000_000


class Queue(ABC):
    """Use it inside `with queue:`, which keeps other threads out and gives failures a message.

    The arrays that its methods take are flat bytes.
    """

    def __init__(self, found: Found) -> None:
        self.found = found
        self.is_inherited = False
        """Whether this is a forked process, which has none of the threads that drive the device."""
        self.pool = Pool(self._allocate, self._clean_up)
        self._lock = threading.RLock()
        self._depth = 0
        self._cleanups: list[Callable[[], object]] = []

    def __enter__(self) -> None:
        if self.is_inherited:
            raise DeviceError(
                f"{self.found.device.name} was opened before this process was forked; "
                "open it afterwards, or start processes with `spawn`"
            )
        self._attach()
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._depth == 1:
                self._flush()
            if self._cleanups and self._depth == 1:
                self._clean_up()
        except FAILURES as failure:
            error = error or failure
        finally:
            self._depth -= 1
            self._lock.release()
            self._detach()
        if isinstance(error, FAILURES):
            reported = device_error(self.found.device.name, error)
            raise reported from (None if reported is error else error)

    @abstractmethod
    def upload(self, arrays: Sequence[Array], targets: Sequence[Region]) -> None:
        """Queues copies to the device. The arrays may be changed as soon as it returns."""

    @abstractmethod
    def download(self, sources: Sequence[Region], arrays: Sequence[Array]) -> None:
        """Fills the arrays, once the work queued so far is done."""

    @abstractmethod
    def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Returns when the work queued so far is done."""

    def write(self, words: Array, target: Region) -> None:
        """As `upload`, for a few whole words. It need not wait for any earlier work."""
        self.upload([words], [target])

    @abstractmethod
    def fetch(self, source: Region) -> Callable[[], Array]:
        """Queues a copy to the host. The function gives it, and waits for no later work."""

    def holds(self, flag: Region) -> bool:
        """Whether a byte is not zero, once the work queued so far is done."""
        byte = np.empty(1, np.uint8)
        self.download([flag], [byte])
        return bool(byte[0])

    def borrow(self, tensor: Any) -> tuple[Region, Shape] | None:
        """Another library's tensor where it lies, if that is in this device's memory."""
        return None

    def at(self, address: int, size: int, owner: object) -> Region:
        """Memory that `owner` keeps alive, on a device whose kernels take plain addresses."""
        raise InputError(f"{self.found.device.api} cannot use memory by its address; copy the data")

    def aligned(self, borrowed: Region) -> Region:
        """The region, or a copy of it if kernels could not take it where it is."""
        return borrowed

    def dlpack_device(self) -> tuple[int, int]:
        raise self._no_dlpack()

    def lend(self, region: Region, shape: Shape, stream: int | None, owner: object) -> Any:
        """A DLPack capsule for use on `stream`, which keeps `owner` alive."""
        raise self._no_dlpack()

    def _no_dlpack(self) -> BufferError:
        return BufferError(f"DLPack is for CUDA; call .numpy() on a {self.found.device.api} array")

    def copies_of(self, sources: Sequence[Region]) -> list[Region]:
        targets = [self.pool.take(source.size) for source in sources]
        self.copy(sources, targets)
        return targets

    def free_with(
        self, owner: object, cleanup: Callable[[], object], at_exit: bool = False
    ) -> None:
        """Calls `cleanup` once `owner` is gone, and the work that might use it is done."""
        finalize(owner, self._discard, cleanup).atexit = at_exit

    def _discard(self, cleanup: Callable[[], object]) -> None:
        """The collector calls this on any thread, even one that is half way through our methods."""
        self._cleanups.append(cleanup)
        if self._lock.acquire(blocking=False):
            try:
                with suppress(DeviceError):  # A failed device says so at its next call.
                    if not self._depth:
                        with self:
                            pass
            finally:
                self._lock.release()

    def _clean_up(self) -> None:
        if self._cleanups:
            self.finish()
        while self._cleanups:
            self._cleanups.pop(0)()

    @abstractmethod
    def _allocate(self, size: int) -> Block: ...

    def _attach(self) -> None:  # noqa: B027
        """Makes the device usable on the calling thread."""

    def _detach(self) -> None:  # noqa: B027
        """Leaves the thread as `_attach` found it."""

    def _flush(self) -> None:  # noqa: B027
        """Hands the device whatever was held back to be submitted together."""


class StagedQueue(Queue):
    """A device that copies to and from host memory of its own, and numbers its submissions."""

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self._staging = Pool(self._allocate_staging, self._clean_up, reach=math.inf)
        """Pinning memory is slow, and no lease on this outlasts a copy."""
        self._fetched = Pool(self._allocate_staging, self._clean_up)
        """The host only reads these, so a block is free to take at once."""
        self._last = 0
        self._poll_seconds = _POLL_SECONDS if found.kind < Kind.CPU else 0

    def upload(self, arrays: Sequence[Array], targets: Sequence[Region]) -> None:
        staged = [self._staging.take(array.size) for array in arrays]
        for array, region in zip(arrays, staged, strict=True):
            self._wait(region.lease.block.busy_until)
            _copy_on_host(array, region.host_bytes())
        self.copy(staged, targets)
        for region in staged:
            region.lease.block.busy_until = self._last

    def download(self, sources: Sequence[Region], arrays: Sequence[Array]) -> None:
        staged = [self._staging.take(array.size) for array in arrays]
        try:
            self.copy(sources, staged)
        finally:
            for region in staged:
                region.lease.block.busy_until = self._last
        self.finish()
        for array, region in zip(arrays, staged, strict=True):
            _copy_on_host(region.host_bytes(), array)

    def fetch(self, source: Region) -> Callable[[], Array]:
        staged = self._fetched.take(source.size)
        self.copy([source], [staged])
        wait = self._marker()

        def fetched() -> Array:
            wait()
            return staged.host_bytes().copy()

        return fetched

    def finish(self) -> None:
        self._wait(self._last)

    def _marker(self) -> Callable[[], None]:
        """A function that returns when the work queued so far is done."""
        return partial(self._wait, self._last)

    def _wait(self, submission: int) -> None:
        """Polls at first, since a thread that sleeps in the driver wakes up late."""
        if self._is_done(submission, 0):
            return
        deadline = time.perf_counter() + self._poll_seconds
        timeout = 0
        while not self._is_done(submission, timeout):
            if time.perf_counter() > deadline:
                timeout = _SLEEP_NANOSECONDS

    @abstractmethod
    def _is_done(self, submission: int, timeout: int) -> bool:
        """Waits for it no longer than `timeout` nanoseconds."""

    @abstractmethod
    def _allocate_staging(self, size: int) -> Block: ...


def _copy_on_host(source: Array, target: Array) -> None:
    """One core is slower than the bus, so several share a large array."""
    parts = min(_COPIERS, source.size // _BYTES_PER_COPIER)
    if parts < 2:
        target[:] = source
    else:
        pieces = zip(np.array_split(target, parts), np.array_split(source, parts), strict=True)
        run_all(partial(np.copyto, *pair) for pair in pieces)
