"""A plan's commands as a Vulkan command buffer, which is tied to the buffers it was recorded on.

IREE records them again at each call, with barriers that cost several times as much.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p, sizeof
from functools import partial
from typing import TypeAlias

import numpy as np

from dotfuse.dialects.dims import Sizes
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan import WORD, Copy, Fill, Launch, Stage
from dotfuse.runtime.vulkan import api
from dotfuse.runtime.vulkan.descriptors import Descriptors, Sets
from dotfuse.runtime.vulkan.kernels import Pipeline, VulkanKernels
from dotfuse.runtime.vulkan.queue import COMPUTE, TRANSFER, VulkanQueue, record_barrier, record_copy
from dotfuse.runtime.vulkan.script import Script

_SIMULTANEOUS_USE = api.BeginInfo(flags=0x4)
_COMPUTE_PIPELINE = 1
_HANDLE_BYTES = sizeof(c_void_p)

_Sized: TypeAlias = tuple[Pipeline, tuple[int, ...], bytes]
"""A form at some sizes: its pipeline, its grid, and its constants."""


class Recording:
    """It keeps no slot alive, and may be launched only while they all are."""

    def __init__(self, queue: VulkanQueue, sets: Sets) -> None:
        self._queue, self._sets = queue, sets
        self.patterns: dict[int, Region] = {}
        """Words that its fills copy from."""
        self.commands = queue.device.new_commands()
        queue.free_with(self, partial(queue.device.free_commands, self.commands))

    def launch(self, slots: Sequence[Region]) -> None:
        """The slots are those that it was recorded on."""
        self._queue.execute(self.commands)


class Recorder:
    """Records some stages on any buffers and at any sizes.

    A call at new sizes waits for that, so it makes few calls of Python for each launch.
    """

    def __init__(self, kernels: VulkanKernels, stages: Sequence[Stage]) -> None:
        self._kernels, self._queue, self._script = kernels, kernels.queue, Script(stages)
        self._vk = kernels.queue.device.vk
        self._descriptors = Descriptors(kernels, self._script)

    def record(self, slots: Sequence[Region], sizes: Sizes) -> Recording:
        self._descriptors.check(slots, sizes)
        forms = [self._sized(launch, sizes) for launch in self._script.forms]
        sets = self._descriptors.sets_on(slots)
        recording = Recording(self._queue, sets)
        commands, before = recording.commands, 0
        api.check("vkBeginCommandBuffer", commands, byref(_SIMULTANEOUS_USE))
        for launches, rest in self._script.stages:
            working = [(form, number) for n, number in launches if (form := forms[n])]
            transfers = _transfers(rest.working(sizes)) if rest else ()
            if not (kind := COMPUTE * bool(working) | TRANSFER * bool(transfers)):
                continue
            if before:
                record_barrier(commands, before, kind)
            before = kind
            for form, number in working:
                self._launch(commands, form, byref(sets.handles, _HANDLE_BYTES * number))
            for transfer in transfers:
                regions = [slots[x.slot].part(x.offset, transfer.size) for x in transfer.places]
                if isinstance(transfer, Fill):
                    self._fill(recording, transfer, *regions)
                else:
                    record_copy(commands, *regions)
        if before:
            record_barrier(commands, before, COMPUTE | TRANSFER)
        api.check("vkEndCommandBuffer", commands)
        return recording

    def _sized(self, launch: Launch, sizes: Sizes) -> _Sized | None:
        """None if it has no work."""
        if not all(grid := sizes.of(launch.grid)):
            return None
        self._kernels.check_grid(launch, grid)
        constants = array("I", sizes.of(launch.constants)).tobytes()
        return self._kernels.find(launch), grid, constants

    def _launch(self, commands: c_void_p, form: _Sized, buffers: object) -> None:
        vk, (pipeline, grid, constants) = self._vk, form
        vk.vkCmdBindPipeline(commands, _COMPUTE_PIPELINE, pipeline.handle)
        vk.vkCmdBindDescriptorSets(
            commands, _COMPUTE_PIPELINE, pipeline.layout, 0, 1, buffers, 0, None
        )
        if size := len(constants):
            vk.vkCmdPushConstants(commands, pipeline.layout, api.COMPUTE_SHADER, 0, size, constants)
        vk.vkCmdDispatch(commands, *grid)

    def _fill(self, recording: Recording, fill: Fill, target: Region) -> None:
        """Vulkan fills whole words. The bytes on either side are copied from one such word."""
        commands, patterns = recording.commands, recording.patterns
        pattern = fill.pattern.to_bytes(fill.pattern_size, "little") * (WORD // fill.pattern_size)
        word = int.from_bytes(pattern, "little")
        head = min(-target.offset % WORD, fill.size)
        tail = (fill.size - head) % WORD
        if body := fill.size - head - tail:
            start, size = c_uint64(target.offset + head), c_uint64(body)
            self._vk.vkCmdFillBuffer(commands, target.buffer, start, size, c_uint32(word))
        if (head or tail) and word not in patterns:
            patterns[word] = self._queue.pool.take(WORD)
            self._queue.upload([np.frombuffer(pattern, np.uint8)], [patterns[word]])
        for offset, length in ((0, head), (fill.size - tail, tail)):
            if length:
                record_copy(commands, patterns[word].part(0, length), target.part(offset, length))


def _transfers(stage: Stage) -> Sequence[Fill | Copy]:
    return (*stage.fills, *stage.copies)
