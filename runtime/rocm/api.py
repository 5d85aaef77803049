"""Calling HIP. No card has run these calls, so they are kept to the oldest and plainest ones."""

from __future__ import annotations

from ctypes import c_char_p
from functools import cache

from dotfuse.runtime.libraries import CheckedLibrary, open_library

STREAM = None
"""The null stream, which all of our work goes on."""
ANY_DIRECTION = 4
"""Of a copy. HIP finds it from the addresses."""
_OUT_OF_MEMORY = 2
_NAMES = (
    *("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"),
    *("amdhip64_7.dll", "amdhip64_6.dll"),
)


class Library(CheckedLibrary):
    def __init__(self) -> None:
        advice = "install ROCm, or use the vulkan target"
        super().__init__(open_library(_NAMES, advice), _OUT_OF_MEMORY)
        self.name = self._library._name

    def _explain(self, status: int) -> bytes | None:
        explain = self._library.hipGetErrorString
        explain.restype = c_char_p
        text: bytes | None = explain(status)
        return text


@cache
def library() -> Library:
    return Library()
