"""Following a plan on Vulkan: each run is one command buffer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from iree.runtime._binding import create_hal_driver

from dotfuse.dialects.dims import Sizes
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.direct import DirectRunner
from dotfuse.runtime.memory import Launcher, Region
from dotfuse.runtime.plan import Launch
from dotfuse.runtime.runner import Excerpt
from dotfuse.runtime.vulkan.kernels import VulkanKernels
from dotfuse.runtime.vulkan.limits import check_bindings
from dotfuse.runtime.vulkan.queue import VulkanQueue
from dotfuse.runtime.vulkan.recording import Recorder


class VulkanRunner(DirectRunner):
    has_fixed_slots = True

    def __init__(self, archive: Archive, queue: VulkanQueue) -> None:
        super().__init__(archive, queue)
        self._kernels = VulkanKernels(queue, archive.read_member)
        self._recorders: dict[object, Recorder] = {}

    def record(self, excerpt: Excerpt, slots: Sequence[Region], sizes: Sizes) -> Launcher:
        stages = excerpt.stages
        key = excerpt.function, excerpt.first, len(stages), len(stages[0].commands), excerpt.times
        if key not in self._recorders:
            self._recorders[key] = Recorder(self._kernels, [*stages] * excerpt.times)
        slots = [*slots, *self._constants_of(excerpt.plan)]
        return self._recorders[key].record(slots, sizes).launch

    def open_in_iree(self) -> Any:
        return create_hal_driver("vulkan").create_device(self._queue.found.ordinal + 1)

    def _load(self, launches: Iterable[Launch]) -> None:
        launches = list(launches)
        check_bindings(self._queue.found.device, launches)
        self._kernels.load(launches)
