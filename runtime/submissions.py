"""A device that takes its work in numbered submissions."""

from __future__ import annotations

import time
from abc import abstractmethod
from functools import partial

from dotfuse.runtime.found import Found, Kind
from dotfuse.runtime.staging import Marker, StagedQueue

MAX_IN_FLIGHT = 16
"""Submissions. A caller that gets further ahead of the device waits."""

_POLL_SECONDS = 0.02
_SLEEP_NANOSECONDS = 100_000_000


class NumberedQueue(StagedQueue):
    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self._last = 0
        self._poll_seconds = _POLL_SECONDS if found.kind < Kind.CPU else 0

    def finish(self) -> None:
        self._wait(self._last)

    def _marker(self) -> Marker:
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
