"""Loading the AMD kernels of a `.vmfb`."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_void_p
from functools import partial
from typing import NamedTuple

from dotfuse.runtime.flatbuffer import Table
from dotfuse.runtime.plan import Launch
from dotfuse.runtime.rocm.queue import HipQueue


class Kernel(NamedTuple):
    function: c_void_p
    block: tuple[int, ...]
    shared_memory: int
    """Beyond what its code declares."""


class HipKernels:
    def __init__(self, queue: HipQueue, read_member: Callable[[str], bytes]) -> None:
        self._queue, self._read_member = queue, read_member
        self._files: dict[str, dict[str, Kernel]] = {}
        self._images: list[bytes] = []
        """HIP may read one for as long as its module is loaded."""

    def find(self, launch: Launch) -> Kernel:
        if launch.file not in self._files:
            self._files[launch.file] = self._load(self._read_member(launch.file))
        return self._files[launch.file][launch.kernel]

    def _load(self, executable: bytes) -> dict[str, Kernel]:
        """Reads IREE's format `rocm-hsaco-fb`."""
        root, hip = Table.root(executable), self._queue.hip
        modules = [self._load_module(module.bytes_of(0)) for module in root.tables(1)]
        return {
            export.bytes_of(1).decode(): Kernel(
                hip.handle("hipModuleGetFunction", modules[export.word(0)], export.bytes_of(1)),
                block=export.words(2, count=3),
                shared_memory=export.word(3),
            )
            for export in root.tables(0)
        }

    def _load_module(self, image: bytes) -> c_void_p:
        hip = self._queue.hip
        module = hip.handle("hipModuleLoadData", image)
        self._images.append(image)
        self._queue.free_with(self, partial(hip.hipModuleUnload, module))
        return module
