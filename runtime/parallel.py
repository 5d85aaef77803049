"""Running native work, which releases the interpreter's lock, on several cores."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable

CORES = os.cpu_count() or 1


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
