"""What was compiled lately, for threads that must not wait for each other's compiles."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")


class Recent(Generic[T]):
    """The few items that were used last. Items are made one at a time, and each only once."""

    _is_making: bool

    def __init__(self, keep: int) -> None:
        self._keep = keep
        self._items: list[T] = []
        self._unlock()
        _instances.add(self)

    def get(self, fits: Callable[[T], bool], make: Callable[[], T]) -> T:
        """An item that fits, else a new one. Only a caller that finds none waits for a maker."""
        with self._changed:
            while (found := next(filter(fits, self._items), None)) is None and self._is_making:
                self._changed.wait()
            if found is not None:
                return self._put_first(found)
            self._is_making = True
        try:
            made = make()
            with self._changed:
                return self._put_first(made)
        finally:
            with self._changed:
                self._is_making = False
                self._changed.notify_all()

    def _put_first(self, item: T) -> T:
        self._items = [item, *(other for other in self._items if other is not item)][: self._keep]
        return item

    def _unlock(self) -> None:
        self._changed = threading.Condition()
        self._is_making = False


def _after_fork() -> None:
    """The thread that was making an item does not exist in the child."""
    for recent in _instances:
        recent._unlock()


_instances: WeakSet[Recent[Any]] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
