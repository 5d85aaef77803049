"""Threads that are fit to run kernels, on Linux.

Those of `threading` may not be. An application can give them less stack than a kernel needs, and
gevent turns them into coroutines, of which one that spins would hang the process.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import byref, c_size_t, c_uint, c_void_p
from functools import cache
from typing import TypeVar

from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime.cpu.library import LIBC

_Result = TypeVar("_Result")
_STACK = 2 << 20
_LEAST_STACK = 256 << 10
"""A kernel takes about 100 KiB, and so does IREE as it starts its threads."""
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


def with_enough_stack(work: Callable[[], _Result]) -> _Result:
    """Calls it here, or else on a new thread. An overflow can jump over the stack's guard page."""
    if sys.platform != "linux" or _has_enough_stack():
        return work()
    outcome: Future[_Result] = Future()

    def settle() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        stand_in = Thread(settle)
    except OSError as error:
        raise DeviceError(
            "this thread has too little stack to run a model, and no other could start "
            f"({error.strerror}); give it more with `threading.stack_size`"
        ) from error
    stand_in.join()
    return outcome.result()


def _has_enough_stack() -> bool:
    """Whether the calling thread does. Finding out can be slow, so a thread that has is marked."""
    libc, mark = _marking()
    if libc.pthread_getspecific(mark):
        return True
    attributes, size = _Attributes(), c_size_t(_LEAST_STACK)
    if not libc.pthread_getattr_np(c_void_p(libc.pthread_self()), attributes):
        libc.pthread_attr_getstacksize(attributes, byref(size))
        libc.pthread_attr_destroy(attributes)
    libc.pthread_setspecific(mark, c_void_p(has_enough := size.value >= _LEAST_STACK))
    return has_enough


@cache
def _marking() -> tuple[ctypes.PyDLL, c_uint]:
    """The C library, called without giving up the interpreter's lock, and the key of the mark."""
    libc, key = ctypes.PyDLL(None), c_uint()
    libc.pthread_self.restype = c_void_p
    if failure := libc.pthread_key_create(byref(key), None):
        raise OSError(failure, os.strerror(failure))
    return libc, key
