"""Threads that stand by for jobs of less than a millisecond, too short to start a thread for."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from itertools import cycle
from queue import SimpleQueue

from dotfuse.runtime.parallel import CORES

_MOST_THREADS = 6
"""More lose as much in waking as they gain."""


class Chore:
    """A job that is done by the first thread that comes to it."""

    __slots__ = ("_job", "_lock")

    def __init__(self, job: Callable[[], object]) -> None:
        self._job: Callable[[], object] | None = job
        self._lock = threading.Lock()

    def finish(self) -> None:
        """Does it, or waits for the thread that is doing it."""
        with self._lock:
            job, self._job = self._job, None
            if job is not None:
                job()

    def attempt(self) -> None:
        """A job that fails here is left to `finish`, so that its error reaches the caller."""
        with self._lock, suppress(Exception):
            if self._job is not None:
                self._job()
                self._job = None


class Crew:
    """Each thread keeps to its own part of the process's cores, and the caller's part gets no job.

    Linux would otherwise wake them all on the caller's core, most of all in a virtual machine.
    """

    def __init__(self) -> None:
        cores = sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(CORES))
        self.size = size = min(_MOST_THREADS, len(cores))
        """How many jobs run at once, with one that the caller does."""
        self._core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else lambda: 0
        parts = [
            set(cores[len(cores) * i // size : len(cores) * (i + 1) // size]) for i in range(size)
        ]
        self._members = cycle([(part, _start(part)) for part in parts if size > 1])

    def offer(self, jobs: Iterable[Callable[[], object]]) -> list[Chore]:
        """Wakes a thread for each job, and returns at once. The caller must `finish` each chore."""
        chores, here = list(map(Chore, jobs)), self._core()
        inboxes = (inbox for part, inbox in self._members if here not in part)
        for chore, inbox in zip(chores, inboxes, strict=False):
            inbox.put(chore)
        return chores


def _start(cores: set[int]) -> SimpleQueue[Chore]:
    inbox: SimpleQueue[Chore] = SimpleQueue()
    thread = threading.Thread(target=_work, args=(inbox, cores), name="dotfuse-copy", daemon=True)
    with suppress(RuntimeError):  # None starts once the main thread has ended.
        thread.start()
    return inbox


def _work(inbox: SimpleQueue[Chore], cores: set[int]) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # A sandbox may forbid it, which only costs time.
            os.sched_setaffinity(0, cores)
    while True:
        inbox.get().attempt()


crew = cache(Crew)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=crew.cache_clear)
