"""Copying a download out of pinned memory, with a thread for each share.

While the device still works, each thread has the system map its target's pages, and then sleeps.
Waking the threads in turn would take as long as their copies, so each also sets an alarm for just
before the data is expected.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.chores import Chore, crew

_LEAD_SECONDS = 600e-6
_MADV_POPULATE_WRITE = 23
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


class Share(NamedTuple):
    arrival: Callable[[], None]
    """Returns, on any thread, when the device has filled the sources."""
    copies: Sequence[tuple[Array, Array]]
    """Each source, and its target."""

    def map_pages(self) -> None:
        """A new array has none yet. Its content stays, and a refusal only costs time."""
        if _LIBC is None:
            return
        for _, target in self.copies:
            skipped = target.ctypes.data % mmap.PAGESIZE
            start = ctypes.c_void_p(target.ctypes.data - skipped)
            _LIBC.madvise(start, ctypes.c_size_t(skipped + target.size), _MADV_POPULATE_WRITE)

    def finish(self) -> None:
        self.arrival()
        for source, target in self.copies:
            target[:] = source


def receive(shares: Sequence[Share], expected: float) -> float:
    """Given the seconds that the first share may take to arrive, it returns those that it took.

    Once it has ended, even by Ctrl-C, nothing writes to the targets.
    """
    start, has_begun, is_wanted = perf_counter(), threading.Event(), True

    def stand_by(share: Share) -> None:
        share.map_pages()
        has_begun.wait(start + expected - _LEAD_SECONDS - perf_counter())
        if is_wanted:
            share.finish()

    *early, last = shares
    chores: list[Chore] = []
    try:
        chores.extend(crew().offer(partial(stand_by, share)) for share in early)
        last.map_pages()
        shares[0].arrival()
        waited = perf_counter() - start
        has_begun.set()
        last.finish()
    except BaseException:
        is_wanted = False
        has_begun.set()
        raise
    finally:
        for chore in chores:
            chore.finish()
    return waited
