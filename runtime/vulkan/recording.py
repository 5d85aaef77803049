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
from dotfuse.runtime.plan import WORD, Copy, Fill, Launch, Place
from dotfuse.runtime.vulkan import api
from dotfuse.runtime.vulkan.kernels import Pipeline, VulkanKernels
from dotfuse.runtime.vulkan.queue import COMPUTE, TRANSFER, record_barrier, record_copy
from dotfuse.runtime.vulkan.script import Script

_SIMULTANEOUS_USE = api.BeginInfo(flags=0x4)
_COMPUTE_PIPELINE = 1

_Sized: TypeAlias = tuple[Pipeline, tuple[int, ...], int, Any]
"""A form at some sizes: its pipeline, its grid, and the bytes and values of its constants."""


class Recording:
    """A call at new sizes waits for this, so it makes few calls of Python for each launch."""

    def __init__(
        self, kernels: VulkanKernels, script: Script, slots: Sequence[Region], sizes: Sizes
    ) -> None:
        script.check(sizes)
        self._kernels, self._slots, self._script = kernels, slots, script
        self._queue = queue = kernels.queue
        self._vk = queue.device.vk
        self._patterns: dict[int, Region] = {}
        self._commands = queue.device.new_commands()
        queue.free_with(self, partial(queue.device.free_commands, self._commands))
        api.check("vkBeginCommandBuffer", self._commands, byref(_SIMULTANEOUS_USE))
        forms, before = [self._sized(launch, sizes) for launch in script.examples], 0
        for launches, rest in script.stages:
            working = [(form, i, x) for n, i, x in launches if (form := forms[n])]
            rest = rest.working(sizes) if rest.fills or rest.copies else rest
            kind = COMPUTE * bool(working) | TRANSFER * bool(rest.fills or rest.copies)
            if before and kind:
                record_barrier(self._commands, before, kind)
            before = kind or before
            for launch in working:
                self._launch(*launch)
            for fill in rest.fills:
                self._fill(fill)
            for copy in rest.copies:
                self._copy(copy)
        if before:
            record_barrier(self._commands, before, COMPUTE | TRANSFER)
        api.check("vkEndCommandBuffer", self._commands)

    def launch(self, slots: Sequence[Region]) -> None:
        """The slots are those that it was recorded on."""
        self._queue.execute(self._commands)

    def _sized(self, launch: Launch, sizes: Sizes) -> _Sized | None:
        """None if it has no work."""
        if not all(grid := sizes.of(launch.grid)):
            return None
        self._kernels.check_grid(launch, grid)
        constants = api.array(c_uint32, sizes.of(launch.constants))
        return self._kernels.find(launch), grid, WORD * len(constants), constants

    def _launch(self, form: _Sized, number: int, launch: Launch) -> None:
        vk, commands, (pipeline, grid, size, constants) = self._vk, self._commands, form
        vk.vkCmdBindPipeline(commands, _COMPUTE_PIPELINE, pipeline.handle)
        buffers = self._script.set_of(number, launch, self._slots)
        vk.vkCmdBindDescriptorSets(
            commands, _COMPUTE_PIPELINE, pipeline.layout, 0, 1, buffers, 0, None
        )
        if size:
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
