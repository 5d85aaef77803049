"""A Vulkan device. What one call queues goes to the driver as one submission."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref, c_uint64, c_void_p
from functools import cache, partial
from typing import Any

from dotfuse.dialects.errors import DeviceError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.found import Found
from dotfuse.runtime.memory import Block, Region
from dotfuse.runtime.submissions import MAX_IN_FLIGHT, NumberedQueue
from dotfuse.runtime.vulkan import api
from dotfuse.runtime.vulkan.device import LogicalDevice
from dotfuse.runtime.vulkan.limits import is_lenient
from dotfuse.runtime.vulkan.probe import physical_devices
from dotfuse.runtime.vulkan.slabs import LARGEST_SHARED
from dotfuse.runtime.vulkan.timeline import Timeline

COMPUTE, TRANSFER, HOST = 0x800, 0x1000, 0x4000
"""Pipeline stages."""

_READS = {COMPUTE: 0x20, TRANSFER: 0x800, HOST: 0x2000}
_WRITES = {COMPUTE: 0x40, TRANSFER: 0x1000}
_ONE_TIME = api.BeginInfo(flags=0x1)
_LARGEST_SHARED_FOR_GOOD = 256 << 10
_Extent = c_uint64 * 3


class VulkanQueue(NumberedQueue):
    """Each command buffer ends in a barrier, which orders it before the next."""

    def __init__(self, found: Found) -> None:
        super().__init__(found)
        self.device = LogicalDevice(physical_devices()[1][found.ordinal])
        self._vk = self.device.vk
        self._end_commands = self._vk.vkEndCommandBuffer
        self._timeline = Timeline(self.device)
        self._spare: list[list[c_void_p]] = [[] for _ in range(MAX_IN_FLIGHT)]
        """For each submission that may be in flight, the command buffers for its copies."""
        self._spares_used = 0
        self._held: list[c_void_p] = []
        """What the submission of the number `_last` has gathered, until it is made."""
        self._copying: c_void_p | None = None

    def execute(self, commands: c_void_p) -> None:
        self._end_copies()
        self._gather()
        self._held.append(commands)

    def copy(self, sources: Sequence[Region], targets: Sequence[Region]) -> None:
        commands = self._copying or self._begin_copies()
        after = COMPUTE | TRANSFER
        for source, target in zip(sources, targets, strict=True):
            record_copy(commands, source, target)
            if target.lease.block.host is not None:
                after |= HOST
        record_barrier(commands, TRANSFER, after)

    def write(self, words: Array, target: Region) -> None:
        commands = self._copying or self._begin_copies()
        extent = c_uint64(target.offset), c_uint64(words.size)
        self._vk.vkCmdUpdateBuffer(commands, target.buffer, *extent, words.tobytes())
        record_barrier(commands, TRANSFER, COMPUTE | TRANSFER)

    def _gather(self) -> None:
        """Begins the next submission, unless one is being gathered."""
        if not self._held:
            self._wait(self._last + 1 - MAX_IN_FLIGHT)
            self._last += 1
            self._spares_used = 0

    def _begin_copies(self) -> c_void_p:
        self._gather()
        spare = self._spare[self._last % MAX_IN_FLIGHT]
        if self._spares_used == len(spare):
            spare.append(self.device.new_commands())
        commands = spare[self._spares_used]
        self._spares_used += 1
        api.check("vkBeginCommandBuffer", commands, byref(_ONE_TIME))
        self._copying = commands
        self._held.append(commands)
        return commands

    def _end_copies(self) -> None:
        """Python notices Ctrl-C at its own calls, so none comes before the driver's."""
        commands, self._copying = self._copying, None
        if commands and (result := self._end_commands(commands)):
            raise api.failure("vkEndCommandBuffer", result)

    def _flush(self) -> None:
        if self._held:
            self._end_copies()
            self._timeline.submit(self._held, self._last)

    def _is_done(self, submission: int, timeout: int) -> bool:
        if submission == self._last:
            self._flush()
        return self._timeline.has_reached(submission, timeout)

    def _allocate(self, size: int) -> Block:
        return self._new_block(size, in_slab=size <= LARGEST_SHARED)

    def _allocate_for_good(self, size: int) -> Block:
        """Weights and temporaries leave the slabs to the results of calls at new sizes."""
        return self._new_block(size, in_slab=size <= _LARGEST_SHARED_FOR_GOOD)

    def _allocate_pinned(self, size: int) -> Block:
        return self._new_block(size, on_host=True)

    def _new_block(self, size: int, *, on_host: bool = False, in_slab: bool = False) -> Block:
        card, largest = self.found.device, self.device.largest_allocation
        if size > largest and not is_lenient(card):
            raise DeviceError(
                f"{card.name} is out of memory for one buffer of {size:,} bytes, as it allows "
                f"{largest:,} (maxMemoryAllocationSize); use smaller inputs or a narrower type"
            )
        buffer, space = self.device.new_buffer(size, on_host=on_host, in_slab=in_slab)
        block = Block(buffer, size=size)
        self.free_with(block, partial(self.device.free_buffer, buffer, space))
        block.host = self.device.map(space.slab.memory, size) if on_host else None
        return block


def record_copy(commands: c_void_p, source: Region, target: Region) -> None:
    if source.size:
        extent = _Extent(source.offset, target.offset, source.size)
        api.loader().vkCmdCopyBuffer(commands, source.buffer, target.buffer, 1, extent)


def record_barrier(commands: c_void_p, before: int, after: int) -> None:
    """What the stages `before` wrote is seen by the stages `after`."""
    barrier = _barrier(before, after)
    api.loader().vkCmdPipelineBarrier(commands, before, after, 0, 1, barrier, 0, None, 0, None)


@cache
def _barrier(before: int, after: int) -> Any:
    """Names each kind of access: on NVIDIA, `MEMORY_WRITE` costs 3 us more for every dispatch."""
    written = sum(access for stage, access in _WRITES.items() if before & stage)
    kinds = (*_READS.items(), *_WRITES.items())
    accessed = sum(access for stage, access in kinds if after & stage)
    return byref(api.Barrier(written=written, accessed=accessed))
