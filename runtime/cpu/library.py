"""Loading the kernels of a `.vmfb` into this process, on Linux."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from typing import NamedTuple

from dotfuse.dialects.errors import DeviceError

LIBC = ctypes.CDLL(None, use_errno=True) if os.name == "posix" else None

_LOAD, _DYNAMIC, _EXECUTABLE = 1, 2, 1
_SYMBOLS, _RELOCATIONS, _RELOCATION_BYTES = 6, 7, 8
_SYMBOL = struct.Struct("<IBBHQQ")
_LIBRARY_VERSION = 6


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    physical_address: int
    stored_size: int
    size: int
    alignment: int


class _Exports(ctypes.Structure):
    """The start of IREE's `iree_hal_executable_library_v0_t`."""

    _fields_ = (
        ("header_and_imports", c_void_p * 3),
        ("count", c_uint32),
        ("functions", POINTER(c_void_p)),
        ("descriptions", c_void_p * 3),
        ("names", POINTER(c_char_p)),
    )


class Library:
    """One of IREE's embedded ELF files. It imports nothing, and has one symbol, which lists all."""

    def __init__(self, elf: bytes) -> None:
        segments = list(_segments_of(elf))
        loaded = [segment for segment in segments if segment.kind == _LOAD]
        size = max(segment.address + segment.size for segment in loaded)
        self._memory = memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for segment in loaded:
            memory.seek(segment.address)
            memory.write(elf[segment.offset :][: segment.stored_size])
        (dynamic,) = (x for x in segments if x.kind == _DYNAMIC)
        tags = dict(struct.iter_unpack("<QQ", elf[dynamic.offset :][: dynamic.stored_size]))
        relocations = memory[tags[_RELOCATIONS] : tags[_RELOCATIONS] + tags[_RELOCATION_BYTES]]
        for place, _, target in struct.iter_unpack("<QQq", relocations):
            struct.pack_into("<Q", memory, place, base + target)
        for segment in loaded:
            if segment.flags & _EXECUTABLE:
                _make_executable(base + segment.address, segment.size)
        *_, query, _ = _SYMBOL.unpack_from(memory, tags[_SYMBOLS] + _SYMBOL.size)
        ask = ctypes.CFUNCTYPE(POINTER(_Exports), c_uint32, c_void_p)(base + query)
        exports = ask(_LIBRARY_VERSION, None).contents
        self.kernels: dict[str, int] = {
            exports.names[i].decode(): exports.functions[i] for i in range(exports.count)
        }
        """The address of each. They last as long as this does."""


def _segments_of(elf: bytes) -> Iterator[_Segment]:
    first, step, count = struct.unpack_from("<Q14xHH", elf, 32)
    for start in range(first, first + count * step, step):
        yield _Segment(*struct.unpack_from("<II6Q", elf, start))


def _make_executable(address: int, size: int) -> None:
    assert LIBC is not None
    before, allowed = address % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC
    if LIBC.mprotect(c_void_p(address - before), c_size_t(before + size), c_int(allowed)):
        raise DeviceError(
            f"the kernels cannot be made executable: {os.strerror(ctypes.get_errno())}"
        )
