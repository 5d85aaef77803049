"""Files that are mapped into memory, and that someone may write over while they are in use.

A write to a mapped file changes the memory, and a read past its new end kills the process. So on
Linux the writer is made to wait until the mapping has moved to a private copy. Where that cannot
be done, `check` raises. Deleting the file, or renaming another over it, changes nothing.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import sys
import tempfile
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Self

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.module import Module

if sys.platform == "linux":
    from dotfuse.dialects.leases import take_lease

LARGEST_READ = sys.maxsize if sys.platform == "win32" else 256 << 10
"""Bytes. A file up to this size is read instead, and so needs no watching. On Windows that is
every file, since a mapped one could be neither deleted nor replaced."""

_PIECE_BYTES = 16 << 20
_MAP_FIXED, _MFD_CLOEXEC = 0x10, 0x1
_unprotected: weakref.WeakSet[MappedFile] = weakref.WeakSet()


class MappedFile(mmap.mmap):
    """A file's content as it was when opened. Raises OSError, or EOFError if it is empty."""

    _is_safe: bool
    """Whether no write can reach the memory, because it is leased or is a copy."""
    _may_lease: bool
    _descriptor = -1
    """The file's, unless this is a copy in memory."""

    def __new__(cls, path: PathLike) -> Self:
        with Path(path).open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size > LARGEST_READ:
                self = super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)
                self._watch(path, file.fileno(), status)
                return self
            content = file.read(status.st_size)
        if not content:
            raise EOFError("the file is empty")
        return cls.holding(content)

    @classmethod
    def holding(cls, content: bytes) -> Self:
        """A copy in memory, which belongs to no file."""
        self = super().__new__(cls, -1, len(content))
        self[:], self._is_safe = content, True
        return self

    def __reduce__(self) -> tuple[object, ...]:
        """The content travels, since the file may not exist where it arrives."""
        self.check()
        content = self[:]
        self.check()
        return MappedFile.holding, (content,)

    def array(self) -> Array:
        """The bytes, read-only."""
        return np.frombuffer(memoryview(self).toreadonly(), np.uint8)

    def pieces(self, start: int = 0, size: int | None = None) -> Iterator[memoryview]:
        """A range of bytes in order, so that little of it is in this process's memory at once."""
        end = len(self) if size is None else min(start + size, len(self))
        for offset in range(start, end, _PIECE_BYTES):
            yield (piece := memoryview(self)[offset : min(offset + _PIECE_BYTES, end)])
            self.release_pages(offset, len(piece))

    def release_pages(self, start: int = 0, size: int | None = None) -> None:
        """They come back from the file when they are next read."""
        if hasattr(mmap, "MADV_DONTNEED") and start < len(self):
            lead = start % mmap.PAGESIZE
            self.madvise(mmap.MADV_DONTNEED, start - lead, lead + (size or len(self)))

    def check(self) -> None:
        """Raises if the memory no longer holds what the file held."""
        if self._is_safe:
            return
        leased = self._may_lease and sys.platform == "linux" and take_lease(self._descriptor, self)
        self._may_lease = False
        status = os.fstat(self._descriptor)
        if (status.st_size, status.st_mtime_ns) != self._stamp:
            raise InputError(
                f"{self._name} was written over while in use; load it again, and next time write "
                "the new file under another name and rename it"
            )
        if leased:
            self._is_safe = True
            _unprotected.discard(self)

    def keep_start(self, size: int) -> None:
        """Makes the first bytes private now, for a reader that cannot call `check` first."""
        if sys.platform == "linux" and self._descriptor >= 0:
            # conda's Python lacks `os.memfd_create`.
            libc = ctypes.CDLL(None, use_errno=True)
            if (descriptor := libc.memfd_create(b"dotfuse", _MFD_CLOEXEC)) < 0:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            with os.fdopen(descriptor, "wb") as copy:
                self._move_to(copy, min(size + -size % mmap.PAGESIZE, len(self)))

    def before_write(self) -> None:
        with tempfile.TemporaryFile() as copy:
            self._move_to(copy, len(self))

    def lose_lease(self) -> None:
        self._is_safe, self._may_lease = False, True
        _unprotected.add(self)

    def _watch(self, path: PathLike, descriptor: int, status: os.stat_result) -> None:
        self._name, self._stamp = os.fspath(path), (status.st_size, status.st_mtime_ns)
        self._descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.lose_lease()
        self.check()

    def _move_to(self, copy: IO[bytes], size: int) -> None:
        """Copies the first bytes, and maps the copy at their address. Readers notice nothing."""
        done = 0
        while done < size:
            if not (sent := os.sendfile(copy.fileno(), self._descriptor, done, size - done)):
                raise OSError(errno.EIO, "it is being written")
            done += sent
        address, libc = self.array().ctypes.data, ctypes.CDLL(None, use_errno=True)
        libc.mmap.restype = ctypes.c_void_p
        libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if libc.mmap(address, size, mmap.PROT_READ, flags, copy.fileno(), 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def files_of(main: Module) -> set[MappedFile]:
    """The files that hold a program's weights, if any file in the process needs checking."""
    if not _unprotected:
        return set()
    literals = (found.literal for module in main.walk() for found in module)
    return {owner for owner in map(_owner, literals) if isinstance(owner, MappedFile)}


def check_files(files: Iterable[MappedFile]) -> None:
    for file in files:
        file.check()


def crc32(pieces: Iterable[bytes | memoryview], checksum: int = 0) -> int:
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return checksum


def _owner(memory: object) -> object:
    while isinstance(memory, np.ndarray | memoryview):
        memory = memory.base if isinstance(memory, np.ndarray) else memory.obj
    return memory
