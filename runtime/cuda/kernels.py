"""Loading the CUDA kernels of a `.vmfb`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_void_p
from dataclasses import dataclass
from functools import cache, partial

from dotfuse.runtime.cuda.queue import CudaQueue
from dotfuse.runtime.flatbuffer import Table
from dotfuse.runtime.parallel import run_all
from dotfuse.runtime.plan import Launch

_MAX_DYNAMIC_SHARED_MEMORY, _PREFERRED_SHARED_MEMORY_CARVEOUT = 8, 9
_OVER_HALF = 117 << 10
"""Of the shared memory in one of Hopper's multiprocessors."""


@dataclass(frozen=True)
class Export:
    """A kernel as the file describes it."""

    ptx: bytes
    block: tuple[int, ...]
    shared_memory: int
    waits_for_itself: bool
    """It runs `griddepcontrol.wait`, so it may start while the kernel before it is running."""
    uses_wgmma: bool

    def spreads(self, grid: Sequence[int], units: int) -> bool:
        """Whether each workgroup should have a multiprocessor to itself.

        A kernel that starts early would crowd them into those that the one before left free.
        """
        return self.uses_wgmma and math.prod(grid) <= units

    def memory_for(self, grid: Sequence[int], units: int) -> int:
        return max(self.shared_memory, _OVER_HALF * self.spreads(grid, units))


class CudaKernels:
    def __init__(self, queue: CudaQueue, read_member: Callable[[str], bytes]) -> None:
        self.queue, self.units = queue, queue.found.device.compute_units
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
        cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_MEMORY, export.memory_for([1], 1))
        return function, export

    def leave_room(self, function: c_void_p) -> None:
        """Has it run with all the shared memory that a multiprocessor can take from its cache.

        That division changes only while the multiprocessor is idle, so the next kernel would wait.
        """
        self.queue.cuda.cuFuncSetAttribute(function, _PREFERRED_SHARED_MEMORY_CARVEOUT, 100)

    def _load_module(self, ptx: bytes) -> None:
        cuda = self.queue.cuda
        cuda.cuCtxSetCurrent(self.queue.context)
        self._modules[ptx] = cuda.handle("cuModuleLoadData", ptx)
        self.queue.free_with(self, partial(cuda.cuModuleUnload, self._modules[ptx]))


def read_exports(executable: bytes) -> dict[str, Export]:
    """Reads IREE's format `cuda-nvptx-fb`."""
    root = Table.root(executable)
    modules = [module.bytes_of(0) for module in root.tables(1)]
    entries = (entry for ptx in modules for entry in re.split(rb"\.entry\s+", ptx)[1:])
    code = {entry.partition(b"(")[0]: entry for entry in entries}
    return {
        export.bytes_of(1).decode(): Export(
            ptx=modules[export.word(0)],
            block=export.words(2, count=3),
            shared_memory=export.word(3),
            waits_for_itself=b"griddepcontrol.wait" in code[export.bytes_of(1)],
            uses_wgmma=b"wgmma.mma_async" in code[export.bytes_of(1)],
        )
        for export in root.tables(0)
    }
