"""Calling the CUDA driver."""

from __future__ import annotations

from ctypes import byref, c_char_p
from functools import cache

from dotfuse.runtime.libraries import CheckedLibrary, open_library

_NAMES = ("libcuda.so.1", "nvcuda.dll")
_OUT_OF_MEMORY = 2


class Library(CheckedLibrary):
    def __init__(self) -> None:
        super().__init__(open_library(_NAMES, "install NVIDIA's driver"), _OUT_OF_MEMORY)
        self.cuInit(0)

    def _explain(self, status: int) -> bytes | None:
        text = c_char_p()
        self._library.cuGetErrorString(status, byref(text))
        return text.value


@cache
def library() -> Library:
    return Library()
