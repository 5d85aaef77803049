"""Hearing of a write to a file before it happens, by Linux's leases: see fcntl(2).

While a lease is held, the kernel makes any process that opens the file for writing wait, by default
for up to 45 s, and signals the holder. One sleeping thread answers those signals.
"""

from __future__ import annotations

import fcntl
import os
import signal
import struct
import threading
from contextlib import suppress
from typing import Protocol
from weakref import WeakValueDictionary

_F_SETOWN_EX, _F_OWNER_TID = 15, 0
_SIGNAL = signal.SIGURG
"""Sent to the answering thread alone. It is ignored by default, so it can kill nothing."""


class Holder(Protocol):
    def before_write(self) -> None:
        """Called on another thread, while the writer waits. It may raise OSError."""

    def lose_lease(self) -> None:
        """Called if `before_write` failed or took too long, and in a forked child."""


def take_lease(descriptor: int, holder: Holder) -> bool:
    """Whether a lease was granted. It lasts until a writer comes, or the descriptor is closed.

    None is granted on another user's file, on one that is open for writing, or by most network
    file systems. The descriptor must be read-only.
    """
    try:
        _watcher.add(descriptor, holder)
    except (OSError, RuntimeError):  # The second if no thread can be started.
        return False
    return True


class _Watcher:
    def __init__(self) -> None:
        self.holders: WeakValueDictionary[int, Holder] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._answer, name="dotfuse-leases", daemon=True)

    def add(self, descriptor: int, holder: Holder) -> None:
        with self._lock:
            if self._thread.native_id is None:
                self._thread.start()
            _reopen(descriptor)
            owner = struct.pack("ii", _F_OWNER_TID, self._thread.native_id)
            fcntl.fcntl(descriptor, _F_SETOWN_EX, owner)
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, _SIGNAL)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self.holders[descriptor] = holder

    def _answer(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while True:
            self._yield_to_writers()
            signal.sigwait([_SIGNAL])

    def _yield_to_writers(self) -> None:
        with self._lock:
            for descriptor, holder in list(self.holders.items()):
                if fcntl.fcntl(descriptor, fcntl.F_GETLEASE) == fcntl.F_UNLCK:
                    try:
                        holder.before_write()
                        _release(descriptor)  # Fails if the kernel has stopped waiting.
                    except OSError:
                        holder.lose_lease()
                        with suppress(OSError):
                            _release(descriptor)
                    del self.holders[descriptor]


def _release(descriptor: int) -> None:
    fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


def _reopen(descriptor: int) -> None:
    """Parts a descriptor from its copies and mappings, with which it would share a lease."""
    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK)
    os.dup2(own, descriptor, inheritable=False)
    os.close(own)


def _after_fork() -> None:
    """The child has no thread to answer with, and its descriptors would keep the leases alive."""
    global _watcher
    inherited, _watcher = list(_watcher.holders.items()), _Watcher()
    for descriptor, holder in inherited:
        holder.lose_lease()
        with suppress(OSError):
            _reopen(descriptor)


_watcher = _Watcher()
os.register_at_fork(after_in_child=_after_fork)
