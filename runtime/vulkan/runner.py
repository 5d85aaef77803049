"""Following a plan on Vulkan: each run is one command buffer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from iree.runtime._binding import create_hal_driver

from dotfuse.runtime.archive import Archive
from dotfuse.runtime.direct import DirectRunner
from dotfuse.runtime.memory import Launcher, Region
from dotfuse.runtime.plan import Launch, Stage
from dotfuse.runtime.vulkan.kernels import VulkanKernels
from dotfuse.runtime.vulkan.queue import VulkanQueue
from dotfuse.runtime.vulkan.recording import Recording


class VulkanRunner(DirectRunner):
    has_fixed_slots = True

    def __init__(self, archive: Archive, queue: VulkanQueue) -> None:
        super().__init__(archive, queue)
        self._kernels = VulkanKernels(queue, archive.read_member)

    def open_in_iree(self) -> Any:
        return create_hal_driver("vulkan").create_device(self._queue.found.ordinal + 1)

    def _load(self, launches: Iterable[Launch]) -> None:
        self._kernels.load(launches)

    def _record(
        self, stages: Sequence[Stage], slots: Sequence[Region], constants: Sequence[Region]
    ) -> Launcher:
        return Recording(self._kernels, stages, [*slots, *constants]).launch
