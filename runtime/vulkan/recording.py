"""A plan's commands as a Vulkan command buffer, recorded once on buffers that never change.

IREE records them again at each call, with barriers that cost several times as much.
"""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref, c_uint32, c_uint64
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from dotfuse.dialects.dims import Sizes
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan import WORD, Copy, Fill, Launch, Place, Stage, working_stages
from dotfuse.runtime.vulkan import api
from dotfuse.runtime.vulkan.kernels import Pipeline, VulkanKernels
from dotfuse.runtime.vulkan.queue import COMPUTE, TRANSFER, record_barrier, record_copy
from dotfuse.runtime.vulkan.sets import Sets

_SIMULTANEOUS_USE = api.BeginInfo(flags=0x4)
_COMPUTE_PIPELINE = 1

_Form: TypeAlias = tuple[Pipeline, tuple[int, ...], Any]
"""A pipeline, a grid and push constants, which the like launches of a model's layers share."""


class Recording:
    def __init__(
        self,
        kernels: VulkanKernels,
        sets: Sets,
        stages: Sequence[Stage],
        slots: Sequence[Region],
        sizes: Sizes,
    ) -> None:
        self._kernels, self._slots = kernels, slots
        self._queue = queue = kernels.queue
        self._vk = queue.device.vk
        self._patterns: dict[int, Region] = {}
        self._sets, self._sizes = sets, sizes
        self._forms: dict[object, _Form] = {}
        stages = working_stages(stages, sizes)
        self._commands = queue.device.new_commands()
        queue.free_with(self, partial(queue.device.free_commands, self._commands))
        api.check("vkBeginCommandBuffer", self._commands, byref(_SIMULTANEOUS_USE))
        kinds = [*map(_pipeline_stages, stages), COMPUTE | TRANSFER]
        for index, stage in enumerate(stages):
            for launch in stage.launches:
                self._launch(launch)
            for fill in stage.fills:
                self._fill(fill)
            for copy in stage.copies:
                self._copy(copy)
            record_barrier(self._commands, kinds[index], kinds[index + 1])
        api.check("vkEndCommandBuffer", self._commands)

    def launch(self, slots: Sequence[Region]) -> None:
        """The slots are those that it was recorded on."""
        self._queue.execute(self._commands)

    def _launch(self, launch: Launch) -> None:
        key = launch.kernel, launch.grid, launch.constants
        if key not in self._forms:
            self._kernels.check_grid(launch, grid := self._sizes.of(launch.grid))
            constants = api.array(c_uint32, self._sizes.of(launch.constants))
            self._forms[key] = self._kernels.find(launch), grid, constants
        vk, commands, (pipeline, grid, constants) = self._vk, self._commands, self._forms[key]
        vk.vkCmdBindPipeline(commands, _COMPUTE_PIPELINE, pipeline.handle)
        buffers = byref(self._sets.of(launch, self._slots))
        vk.vkCmdBindDescriptorSets(
            commands, _COMPUTE_PIPELINE, pipeline.layout, 0, 1, buffers, 0, None
        )
        if size := WORD * len(launch.constants):
            vk.vkCmdPushConstants(commands, pipeline.layout, api.COMPUTE_SHADER, 0, size, constants)
        vk.vkCmdDispatch(commands, *grid)

    def _copy(self, copy: Copy) -> None:
        source, target = (self._region(place, copy.size) for place in (copy.source, copy.target))
        record_copy(self._commands, source, target)

    def _fill(self, fill: Fill) -> None:
        """Vulkan fills whole words. The bytes on either side are copied from one such word."""
        target = self._region(fill.target, fill.size)
        pattern = fill.pattern.to_bytes(fill.pattern_size, "little") * (WORD // fill.pattern_size)
        word = int.from_bytes(pattern, "little")
        head = min(-target.offset % WORD, fill.size)
        tail = (fill.size - head) % WORD
        if body := fill.size - head - tail:
            start, size = c_uint64(target.offset + head), c_uint64(body)
            self._vk.vkCmdFillBuffer(self._commands, target.buffer, start, size, c_uint32(word))
        if (head or tail) and word not in self._patterns:
            self._patterns[word] = self._queue.pool.take(WORD)
            self._queue.upload([np.frombuffer(pattern, np.uint8)], [self._patterns[word]])
        for offset, length in ((0, head), (fill.size - tail, tail)):
            if length:
                source = self._patterns[word].part(0, length)
                record_copy(self._commands, source, target.part(offset, length))

    def _region(self, place: Place, size: int) -> Region:
        return self._slots[place.slot].part(place.offset, size)


def _pipeline_stages(stage: Stage) -> int:
    return (COMPUTE if stage.launches else 0) | (TRANSFER if stage.fills or stage.copies else 0)
