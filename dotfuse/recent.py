"""What was compiled lately, for threads that must not wait for each other's compiles."""

from __future__ import annotations

import functools
import gc
import os
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")

_LONGEST_FORK_DELAY = 30.0
"""Seconds. It ends the wait if the maker needs a module that the forking thread is importing."""


class Recent(Generic[T]):
    """The few items that were used last. Items are made one at a time, and each only once."""

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self.items: list[T] = []
        self._changed = threading.Condition()
        self._maker: int | None = None
        """The thread that is making an item."""
        _instances.add(self)

    def get(self, fits: Callable[[T], bool], make: Callable[[], T]) -> T:
        """An item that fits, else a new one. Only a caller that finds none waits for a maker."""
        with self._changed:
            while (found := next(filter(fits, self.items), None)) is None and self._maker:
                self._changed.wait()
            if found is not None:
                return self._put_first(found)
            self._maker = threading.get_ident()
        try:
            return self.add(make())
        finally:
            with self._changed:
                self._maker = None
                self._changed.notify_all()

    def add(self, item: T) -> T:
        with self._changed:
            return self._put_first(item)

    def _put_first(self, item: T) -> T:
        self.items = [item, *(other for other in self.items if other is not item)][: self._keep]
        return item


def _other_makers() -> set[int]:
    return {x._maker for x in _instances if x._maker} - {threading.get_ident()}


def _cannot_be_forked(thread: int) -> bool:
    """A child would wait for ever on a half-done import, and hold a new process's pipes open."""
    top = sys._current_frames().get(thread)
    return top is not None and any(
        frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        or frame.f_code is subprocess.Popen.__init__.__code__
        for frame, _ in traceback.walk_stack(top)
    )


def _before_fork() -> None:
    deadline = time.monotonic() + _LONGEST_FORK_DELAY
    while any(map(_cannot_be_forked, _other_makers())) and time.monotonic() < deadline:
        time.sleep(0.001)


def _after_fork() -> None:
    """Frees the locks of the makers, whose threads do not exist in the child."""
    gone = _other_makers()
    for recent in _instances:
        recent._changed = threading.Condition()
        if recent._maker in gone:
            recent._maker = None
    if gone and sys.version_info < (3, 12):  # Until then, a cached property had a lock.
        for found in gc.get_objects():
            if type(found) is functools.cached_property:
                vars(found)["lock"] = threading.RLock()


_instances: WeakSet[Recent[Any]] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
