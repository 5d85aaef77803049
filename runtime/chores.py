"""Threads that stand by for jobs of less than a millisecond, too short to start a thread for."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import cycle, islice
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

    @property
    def is_done(self) -> bool:
        return self._job is None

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

    def offer(self, job: Callable[[], object]) -> Chore:
        """Wakes a thread for the job, and returns at once. The caller must `finish` the chore."""
        chore = Chore(job)
        self._wake(1, iter([chore]))
        return chore

    def progress(self, jobs: Iterable[Callable[[], object]]) -> Generator[int]:
        """Works through the jobs beside the other threads, and yields how many of the first ones
        are done whenever that has grown. Once it is closed, no job is running."""
        chores, done = list(map(Chore, jobs)), 0
        unclaimed = iter(chores)
        try:
            self._wake(min(len(chores), self.size) - 1, unclaimed)
            while (before := done) < len(chores):
                next(unclaimed, chores[done]).finish()
                while done < len(chores) and chores[done].is_done:
                    done += 1
                if done > before:
                    yield done
        finally:
            for chore in chores[done:]:
                chore.finish()

    def _wake(self, threads: int, chores: Iterator[Chore]) -> None:
        here = self._core()
        for inbox in islice((box for part, box in self._members if here not in part), threads):
            inbox.put(chores)


def _start(cores: set[int]) -> SimpleQueue[Iterator[Chore]]:
    inbox: SimpleQueue[Iterator[Chore]] = SimpleQueue()
    thread = threading.Thread(target=_work, args=(inbox, cores), name="dotfuse-copy", daemon=True)
    with suppress(RuntimeError):  # None starts once the main thread has ended.
        thread.start()
    return inbox


def _work(inbox: SimpleQueue[Iterator[Chore]], cores: set[int]) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # A sandbox may forbid it, which only costs time.
            os.sched_setaffinity(0, cores)
    while True:
        for chore in inbox.get():
            chore.attempt()


crew = cache(Crew)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=crew.cache_clear)
