"""The kernels of a `.vmfb`, loaded through the driver: IREE does not hand out its own handles."""

from __future__ import annotations

import re
import struct
import weakref
from collections.abc import Callable
from ctypes import c_void_p
from dataclasses import dataclass

from dotfuse.runtime.cuda.queue import CudaQueue

_MAX_DYNAMIC_SHARED_MEMORY = 8
_HEADER_BYTES = 64


@dataclass(frozen=True)
class Export:
    """A kernel as the file describes it."""

    ptx: bytes
    block: tuple[int, ...]
    shared_memory: int
    waits_for_itself: bool
    """It runs `griddepcontrol.wait`, so it may start while the kernel before it is running."""


class Kernels:
    def __init__(self, queue: CudaQueue, read_member: Callable[[str], bytes]) -> None:
        self.queue, self._read_member = queue, read_member
        self._exports: dict[str, dict[str, Export]] = {}
        self._modules: dict[bytes, c_void_p] = {}
        weakref.finalize(self, _unload, queue, self._modules).atexit = False

    def load(self, file: str, name: str) -> tuple[c_void_p, Export]:
        """The driver has just compiled this PTX for IREE, and finds it in its cache."""
        cuda = self.queue.cuda
        if file not in self._exports:
            self._exports[file] = read_exports(self._read_member(file))
        export = self._exports[file][name]
        if export.ptx not in self._modules:
            self._modules[export.ptx] = cuda.handle("cuModuleLoadData", export.ptx)
        function = cuda.handle("cuModuleGetFunction", self._modules[export.ptx], name.encode())
        cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_MEMORY, export.shared_memory)
        return function, export


def read_exports(data: bytes) -> dict[str, Export]:
    """Reads IREE's `cuda-nvptx-fb` format: a header, then a FlatBuffer of exports and modules."""
    root = _Table(data, _follow(data, _HEADER_BYTES))
    modules = [module.string(0) for module in root.tables(1)]
    waiting = {name for ptx in modules for name in _entries_that_wait(ptx)}
    return {
        export.string(1).decode(): Export(
            ptx=modules[export.words(0)[0]],
            block=export.words(2, count=3),
            shared_memory=export.words(3)[0],
            waits_for_itself=export.string(1) in waiting,
        )
        for export in root.tables(0)
    }


def _entries_that_wait(ptx: bytes) -> list[bytes]:
    entries = re.split(rb"\.entry\s+", ptx)[1:]
    return [entry.partition(b"(")[0] for entry in entries if b"griddepcontrol.wait" in entry]


def _unload(queue: CudaQueue, modules: dict[bytes, c_void_p]) -> None:
    with queue.cleaning_up():
        for module in modules.values():
            queue.cuda.cuModuleUnload(module)


class _Table:
    """A FlatBuffer table, whose fields are known by their position in the schema."""

    def __init__(self, data: bytes, start: int) -> None:
        self._data, self._start = data, start
        layout = start - struct.unpack_from("<i", data, start)[0]
        (size,) = struct.unpack_from("<H", data, layout)
        self._offsets = dict(enumerate(struct.unpack_from(f"<{size // 2 - 2}H", data, layout + 4)))

    def words(self, field: int, count: int = 1) -> tuple[int, ...]:
        offset = self._offsets.get(field)
        if not offset:
            return (0,) * count
        return struct.unpack_from(f"<{count}I", self._data, self._start + offset)

    def string(self, field: int) -> bytes:
        first, length = self._vector(field)
        return self._data[first : first + length]

    def tables(self, field: int) -> list[_Table]:
        first, length = self._vector(field)
        return [_Table(self._data, _follow(self._data, first + 4 * i)) for i in range(length)]

    def _vector(self, field: int) -> tuple[int, int]:
        start = _follow(self._data, self._start + self._offsets[field])
        return start + 4, struct.unpack_from("<I", self._data, start)[0]


def _follow(data: bytes, position: int) -> int:
    return position + int(struct.unpack_from("<I", data, position)[0])
