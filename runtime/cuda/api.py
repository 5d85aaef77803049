"""Calling the CUDA driver."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int
from functools import cache

from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime.libraries import open_library


class Library:
    """libcuda. Each of its functions is an attribute, which raises DeviceError if it fails."""

    def __init__(self) -> None:
        self._library = open_library(("libcuda.so.1", "nvcuda.dll"), "install NVIDIA's driver")
        self.cuInit(0)

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = self._library[name]

        def checked(*arguments: object) -> None:
            if status := function(*arguments):
                text = c_char_p(b"unknown error")
                self._library.cuGetErrorString(status, byref(text))
                raise DeviceError(f"{name} failed: {(text.value or b'').decode()} ({status})")

        setattr(self, name, checked)
        return checked

    def has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def integer(self, name: str, *arguments: object) -> int:
        """Calls a function whose first argument receives an int."""
        result = c_int()
        getattr(self, name)(byref(result), *arguments)
        return result.value

    def handle(self, name: str, *arguments: object) -> ctypes.c_void_p:
        """Calls a function whose first argument receives a handle."""
        result = ctypes.c_void_p()
        getattr(self, name)(byref(result), *arguments)
        return result


@cache
def library() -> Library:
    return Library()
