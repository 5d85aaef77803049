"""Loading a driver's shared library, and calling it."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable

from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime.failures import OutOfMemoryError


def open_library(names: tuple[str, ...], advice: str) -> ctypes.CDLL:
    """The first of these that loads."""
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise DeviceError(f"{names[0]} was not found; {advice}")


class CheckedLibrary(ABC):
    """Each of its functions is an attribute, which raises DeviceError unless its status is 0."""

    def __init__(self, library: ctypes.CDLL, out_of_memory: int) -> None:
        """`out_of_memory` is the status that says so."""
        self._library, self._out_of_memory = library, out_of_memory

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = self._library[name]

        def checked(*arguments: object) -> None:
            if status := function(*arguments):
                text = (self._explain(status) or b"unknown error").decode()
                kind = OutOfMemoryError if status == self._out_of_memory else DeviceError
                raise kind(f"{name} failed: {text} ({status})")

        setattr(self, name, checked)
        return checked

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def succeeds(self, name: str, *arguments: object) -> bool:
        """Calls a function whose status is its answer."""
        return not getattr(self._library, name)(*arguments)

    def integer(self, name: str, *arguments: object) -> int:
        """Calls a function whose first argument receives an int."""
        result = ctypes.c_int()
        getattr(self, name)(ctypes.byref(result), *arguments)
        return result.value

    def handle(self, name: str, *arguments: object) -> ctypes.c_void_p:
        """Calls a function whose first argument receives a handle."""
        result = ctypes.c_void_p()
        getattr(self, name)(ctypes.byref(result), *arguments)
        return result

    @abstractmethod
    def _explain(self, status: int) -> bytes | None: ...
