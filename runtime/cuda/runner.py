"""Following a plan on CUDA: each run is one graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dotfuse.dialects.dims import Sizes
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.cuda.graph import Graph
from dotfuse.runtime.cuda.kernels import CudaKernels
from dotfuse.runtime.cuda.queue import CudaQueue
from dotfuse.runtime.cuda.stream import Stream
from dotfuse.runtime.direct import DirectRunner
from dotfuse.runtime.hal.queue import device_at
from dotfuse.runtime.memory import Launcher, Region
from dotfuse.runtime.plan import Launch, working_stages
from dotfuse.runtime.runner import Excerpt


class CudaRunner(DirectRunner):
    def __init__(self, archive: Archive, queue: CudaQueue) -> None:
        super().__init__(archive, queue)
        self._kernels = CudaKernels(queue, archive.read_member)

    def open_in_iree(self) -> Any:
        return device_at(f"cuda://{self._queue.found.ordinal}")

    def record(self, excerpt: Excerpt, slots: Sequence[Region], sizes: Sizes) -> Launcher:
        stages = working_stages(excerpt.stages, sizes)
        constants = self._constants_of(excerpt.plan)
        return Graph(self._kernels, stages * excerpt.times, slots, constants, sizes).launch

    def issuer(self, excerpt: Excerpt) -> Callable[[Sequence[Region], Sizes], None]:
        entry = self._archive.signature.specialization(excerpt.function)
        slots = len(entry.arguments) + len(excerpt.plan.blocks)
        constants = self._constants_of(excerpt.plan)
        return Stream(self._kernels, excerpt.commands, constants, slots).issue

    def _load(self, launches: Iterable[Launch]) -> None:
        self._kernels.load(launches)
