"""Threads that are fit to run kernels, on Linux.

Those of `threading` may not be. An application can give them less stack than a kernel needs, and
gevent turns them into coroutines, of which one that spins would hang the process.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from ctypes import byref, c_size_t, c_uint, c_void_p
from functools import cache

from dotfuse.runtime.cpu.library import LIBC

_STACK = 2 << 20
_LEAST_STACK = 256 << 10
"""For a kernel and for the interpreter that calls it."""
_Attributes = c_void_p * 16
_Body = ctypes.CFUNCTYPE(None, c_void_p)
_running: set[Thread] = set()
"""It keeps the code of their bodies from being freed."""


class Thread:
    """It starts at once, or raises OSError."""

    def __init__(self, work: Callable[[], object]) -> None:
        assert LIBC is not None
        has_begun = False

        def body(_: object) -> None:
            nonlocal has_begun
            has_begun = True
            work()

        self._body, self._handle, attributes = _Body(body), c_void_p(), _Attributes()
        _running.add(self)
        LIBC.pthread_attr_init(attributes)
        LIBC.pthread_attr_setstacksize(attributes, c_size_t(_STACK))
        failure = LIBC.pthread_create(byref(self._handle), attributes, self._body, None)
        LIBC.pthread_attr_destroy(attributes)
        if failure:
            _running.remove(self)
            raise OSError(failure, os.strerror(failure))
        while not has_begun:  # Later, the interpreter might be gone.
            LIBC.sched_yield()

    def join(self) -> None:
        assert LIBC is not None
        LIBC.pthread_join(self._handle, None)
        _running.remove(self)


def has_stack_for_kernels() -> bool:
    """Whether the calling thread does. Finding out can be slow, so a thread that has is marked."""
    assert LIBC is not None
    if LIBC.pthread_getspecific(_mark()):
        return True
    attributes, size = _Attributes(), c_size_t(_LEAST_STACK)
    LIBC.pthread_self.restype = ctypes.c_ulong
    if not LIBC.pthread_getattr_np(c_void_p(LIBC.pthread_self()), attributes):
        LIBC.pthread_attr_getstacksize(attributes, byref(size))
        LIBC.pthread_attr_destroy(attributes)
    LIBC.pthread_setspecific(_mark(), c_void_p(has_enough := size.value >= _LEAST_STACK))
    return has_enough


@cache
def _mark() -> int:
    assert LIBC is not None
    key = c_uint()
    if failure := LIBC.pthread_key_create(byref(key), None):
        raise OSError(failure, os.strerror(failure))
    return key.value
