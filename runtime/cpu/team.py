"""The threads that run a plan's kernels on Linux.

IREE's own threads fall asleep between two kernels, and waking them takes longer than most kernels
do at batch 1. These spin instead. Their loop is one more kernel in each file, which
`pipelines/backends/cpu/team.py` writes. This module lays out the memory that it works on.
"""

from __future__ import annotations

import ctypes
import platform
import warnings
from collections.abc import Callable
from ctypes import c_void_p
from enum import IntEnum
from functools import partial

import numpy as np

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.cpu.library import LIBC, Library
from dotfuse.runtime.cpu.threads import Thread, with_enough_stack

TEAM_KERNEL = "team_v1"
"""Any change of layout needs a new name. A file without this kernel runs on IREE's threads."""
LINE = 16
"""Words that no two writers should share. Processors fetch cache lines in pairs."""

_SPINS = 2048
_YIELDS = 1024
_FUTEX = {"x86_64": 202, "aarch64": 98}
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_void_p, c_void_p)


class Word(IntEnum):
    """Positions in a team's memory, which is made of 64-bit words. The first line is all zeros."""

    MEMBERS = LINE
    SPINS = LINE + 1
    """How often a waiting thread looks before it starts to offer its core to others."""
    YIELDS = LINE + 2
    """How often an idle thread does that before it sleeps."""
    YIELD = LINE + 3
    """The address of `sched_yield`."""
    SYSCALL = LINE + 4
    FUTEX = LINE + 5
    """The address of `syscall`, and that call's number."""
    FIRST = 2 * LINE
    STOP = 2 * LINE + 1
    """The addresses of the launches to run."""
    STAGE = 3 * LINE
    """The address of the first launch of the stage that is running."""
    UNFINISHED = 4 * LINE
    """How many of its workgroups are not known to be done."""
    IS_ASLEEP = 5 * LINE
    """Whether any thread may be."""
    RANGES = 6 * LINE
    """A line for each member: the first of its unclaimed workgroups, and 32 bits up, the end."""


class Field(IntEnum):
    """The words of a launch. Those from `STATE` on are IREE's dispatch state."""

    FUNCTION = 0
    ENDS_STAGE = 1
    STATE = 2
    WORKGROUPS = 3
    """In the upper 32 bits."""
    CONSTANTS = 5
    BINDINGS = 6
    END = 8


def aligned_words(count: int) -> Array:
    """Zeros that start a line."""
    words = np.zeros(count + LINE, np.uint64)
    return words[-words.ctypes.data // words.itemsize % LINE :][:count]


class Team:
    """The caller is its first member. The others never end, and so it is never freed."""

    def __init__(self, members: int, library: Library) -> None:
        assert LIBC is not None
        self._library, self._kernel = library, _Kernel(library.kernels[TEAM_KERNEL])
        self._words = words = aligned_words(Word.RANGES + members * LINE)
        words[[Word.MEMBERS, Word.SPINS, Word.YIELDS]] = members, _SPINS, _YIELDS
        words[Word.FUTEX] = _FUTEX[platform.machine()]
        for word, function in ((Word.YIELD, LIBC.sched_yield), (Word.SYSCALL, LIBC.syscall)):
            words[word] = ctypes.cast(function, c_void_p).value
        self._bindings = c_void_p(words.ctypes.data)
        self._launch = aligned_words(Field.END)
        self._launch[Field.BINDINGS] = ctypes.addressof(self._bindings)
        self._workgroups = aligned_words(members * LINE).reshape(members, LINE)
        self._workgroups[:, 0] = range(members)
        self._program = words[Word.FIRST : Word.STOP + 1].data
        self._lead = self._member(0)
        for number in range(1, members):
            try:
                Thread(partial(self._serve, number))
            except OSError as error:  # The others take the work that is dealt to absent members.
                warnings.warn(
                    f"only {number} of {members} threads could start ({error.strerror}), so models "
                    "on the CPU run more slowly; raise the limit on threads, or ask for fewer",
                    stacklevel=2,
                )
                break

    def run(self, first: int, stop: int) -> None:
        """Runs the launches between two addresses, and returns when they are done."""
        self._program[0], self._program[1] = first, stop
        with_enough_stack(self._lead)

    def _serve(self, number: int) -> None:
        self._member(number)()

    def _member(self, number: int) -> Callable[[], object]:
        arguments = self._words, self._launch[Field.STATE :], self._workgroups[number]
        return partial(self._kernel, *(c_void_p(x.ctypes.data) for x in arguments))
