"""Following a plan on CUDA: each run is one graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from dotfuse.runtime.archive import Archive
from dotfuse.runtime.cuda.graph import Graph
from dotfuse.runtime.cuda.kernels import CudaKernels
from dotfuse.runtime.cuda.queue import CudaQueue
from dotfuse.runtime.direct import DirectRunner
from dotfuse.runtime.hal.queue import device_at
from dotfuse.runtime.memory import Launcher, Region
from dotfuse.runtime.plan import Launch, Stage


class CudaRunner(DirectRunner):
    def __init__(self, archive: Archive, queue: CudaQueue) -> None:
        super().__init__(archive, queue)
        self._kernels = CudaKernels(queue, archive.read_member)

    def open_in_iree(self) -> Any:
        return device_at(f"cuda://{self._queue.found.ordinal}")

    def _load(self, launches: Iterable[Launch]) -> None:
        self._kernels.load(launches)

    def _record(
        self, stages: Sequence[Stage], slots: Sequence[Region], constants: Sequence[Region]
    ) -> Launcher:
        return Graph(self._kernels, stages, slots, constants).launch
