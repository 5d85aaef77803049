"""An open device, whose work runs in the order that it was queued."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from weakref import finalize

import numpy as np

from dotfuse.dialects.errors import DeviceError, InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime.failures import FAILURES, device_error
from dotfuse.runtime.found import Found
from dotfuse.runtime.memory import Block, Pool, Region


class Queue(ABC):
    """Use it inside `with queue:`, which keeps other threads out and gives failures a message.

    The arrays that its methods take are flat bytes.
    """

    def __init__(self, found: Found) -> None:
        self.found = found
        self.is_inherited = False
        """Whether this is a forked process, which has none of the threads that drive the device."""
        self.pool = Pool(self._allocate, self._clean_up, self._allocate_for_good)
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
        try:
            self._lock.acquire()
        except BaseException:  # Ctrl-C may come while it waits, or once it has the lock.
            with suppress(RuntimeError):
                self._lock.release()
            self._detach()
            raise
        self._depth += 1

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._depth == 1:
                self._leave()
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
        """Queues copies to the device. The arrays may be changed as soon as it returns, and pinned
        ones once `with queue:` has ended."""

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

    @abstractmethod
    def pinned(self, size: int) -> Array:
        """New host memory that `upload` and `download` copy directly, as they do its views."""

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

    def _allocate_for_good(self, size: int) -> Block:
        return self._allocate(size)

    def _attach(self) -> None:  # noqa: B027
        """Makes the device usable on the calling thread."""

    def _detach(self) -> None:  # noqa: B027
        """Leaves the thread as `_attach` found it."""

    def _leave(self) -> None:  # noqa: B027
        """Ends the outermost `with`: all work is with the device, and no array is still in use."""
