"""Loading the CUDA kernels of a `.vmfb`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from ctypes import c_void_p
from dataclasses import dataclass
from functools import cache, partial

from dotfuse.runtime.cuda.queue import CudaQueue
from dotfuse.runtime.flatbuffer import Table
from dotfuse.runtime.parallel import run_all
from dotfuse.runtime.plan import Launch

_MAX_DYNAMIC_SHARED_MEMORY = 8


@dataclass(frozen=True)
class Export:
    """A kernel as the file describes it."""

    ptx: bytes
    block: tuple[int, ...]
    shared_memory: int
    waits_for_itself: bool
    """It runs `griddepcontrol.wait`, so it may start while the kernel before it is running."""


class CudaKernels:
    def __init__(self, queue: CudaQueue, read_member: Callable[[str], bytes]) -> None:
        self.queue = queue
        self._exports = cache(lambda file: read_exports(read_member(file)))
        self._modules: dict[bytes, c_void_p] = {}

    def load(self, launches: Iterable[Launch]) -> None:
        """The driver compiles PTX that it has not seen before, which is slow, so in parallel."""
        needed = {self._exports(launch.file)[launch.kernel].ptx for launch in launches}
        run_all(partial(self._load_module, ptx) for ptx in needed - self._modules.keys())

    def find(self, launch: Launch) -> tuple[c_void_p, Export]:
        cuda, export = self.queue.cuda, self._exports(launch.file)[launch.kernel]
        module = self._modules[export.ptx]
        function = cuda.handle("cuModuleGetFunction", module, launch.kernel.encode())
        cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_MEMORY, export.shared_memory)
        return function, export

    def _load_module(self, ptx: bytes) -> None:
        cuda = self.queue.cuda
        cuda.cuCtxSetCurrent(self.queue.context)
        self._modules[ptx] = cuda.handle("cuModuleLoadData", ptx)
        self.queue.free_with(self, partial(cuda.cuModuleUnload, self._modules[ptx]))


def read_exports(executable: bytes) -> dict[str, Export]:
    """Reads IREE's format `cuda-nvptx-fb`."""
    root = Table.root(executable)
    modules = [module.bytes_of(0) for module in root.tables(1)]
    waiting = {name for ptx in modules for name in _entries_that_wait(ptx)}
    return {
        export.bytes_of(1).decode(): Export(
            ptx=modules[export.word(0)],
            block=export.words(2, count=3),
            shared_memory=export.word(3),
            waits_for_itself=export.bytes_of(1) in waiting,
        )
        for export in root.tables(0)
    }


def _entries_that_wait(ptx: bytes) -> list[bytes]:
    entries = re.split(rb"\.entry\s+", ptx)[1:]
    return [entry.partition(b"(")[0] for entry in entries if b"griddepcontrol.wait" in entry]
