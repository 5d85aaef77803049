"""Running native work, which releases the interpreter's lock, on several cores."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from queue import SimpleQueue

CORES = os.cpu_count() or 1
_MOST_HELPERS = 15


def run_all(jobs: Iterable[Callable[[], object]]) -> None:
    """Raises the first failure. Unlike a thread pool, it works after the main thread has ended."""
    waiting = deque(jobs)
    failures: list[BaseException] = []

    def work() -> None:
        while not failures:
            try:
                job = waiting.popleft()
            except IndexError:
                return
            try:
                job()
            except BaseException as error:
                failures.append(error)

    helpers = [threading.Thread(target=work) for _ in range(min(CORES, len(waiting)) - 1)]
    for helper in helpers:
        helper.start()
    work()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]


class Chore:
    """A short job, which is done by the first thread that comes to it."""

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


def offer(jobs: Iterable[Callable[[], object]]) -> list[Chore]:
    """Wakes a thread for each of some jobs that cannot fail, and returns at once.

    The caller must `finish` each chore.
    """
    chores = list(map(Chore, jobs))
    for chore in chores:
        if (helper := _idle_helper()) is not None:
            helper.put(chore)
    return chores


_idle: deque[SimpleQueue[Chore]] = deque()
_helpers: list[threading.Thread] = []


def _idle_helper() -> SimpleQueue[Chore] | None:
    """Each has an inbox of its own, so that none has to wait for another to wake."""
    try:
        return _idle.pop()
    except IndexError:
        if len(_helpers) >= min(CORES - 1, _MOST_HELPERS):
            return None
    inbox: SimpleQueue[Chore] = SimpleQueue()
    helper = threading.Thread(target=_help, args=[inbox], name="dotfuse-helper", daemon=True)
    try:
        helper.start()
    except RuntimeError:  # None starts once the main thread has ended.
        return None
    _helpers.append(helper)
    return inbox


def _help(inbox: SimpleQueue[Chore]) -> None:
    while True:
        inbox.get().finish()
        _idle.append(inbox)


def _after_fork() -> None:
    _idle.clear()
    _helpers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
