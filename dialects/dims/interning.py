"""One object for each distinct length, so that hashing and comparing run no Python code."""

from __future__ import annotations

import os
import threading
from typing import Any, TypeVar, cast
from weakref import WeakValueDictionary

T = TypeVar("T")

_alive: WeakValueDictionary[str, Any] = WeakValueDictionary()
_lock = threading.RLock()


def interned(key: str, made: T) -> T:
    """The object that has this key already, or else the one just made."""
    with _lock:
        return cast(T, _alive.setdefault(key, made))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
