"""The descriptor sets of a run's launches, which its recordings at all sizes share."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from functools import partial
from weakref import ref

from dotfuse.dialects.dims import is_open
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan import WORD, Launch
from dotfuse.runtime.vulkan import api
from dotfuse.runtime.vulkan.kernels import VulkanKernels


class Sets:
    """Each is made when it is first needed. A binding of an open size reaches to its slot's end."""

    def __init__(
        self, kernels: VulkanKernels, launches: Sequence[Launch], slots: Sequence[Region]
    ) -> None:
        self._kernels, self._device = kernels, kernels.queue.device
        self._blocks = [ref(region.lease.block) for region in slots]
        self._made: dict[int, c_void_p] = {}
        distinct = {id(launch): len(launch.buffers) for launch in launches}
        sizes = api.array(c_uint32, [api.STORAGE_BUFFER, sum(distinct.values()) + 1])
        info = api.SetPoolInfo(sets=len(distinct) + 1, sizes_count=1, sizes=sizes)
        self._pool = self._device.create("DescriptorPool", info)
        kernels.queue.free_with(self, partial(self._device.destroy, "DescriptorPool", self._pool))

    def are_for(self, slots: Sequence[Region]) -> bool:
        return self._blocks == [ref(region.lease.block) for region in slots]

    def of(self, launch: Launch, slots: Sequence[Region]) -> c_void_p:
        """For one of the very launches, and the slots, that these were made for."""
        if id(launch) not in self._made:
            self._made[id(launch)] = self._make(launch, slots)
        return self._made[id(launch)]

    def _make(self, launch: Launch, slots: Sequence[Region]) -> c_void_p:
        device, layouts = self._device, api.array(c_void_p, [self._kernels.find(launch).set_layout])
        info = api.SetInfo(pool=self._pool, layouts_count=1, layouts=layouts)
        made = api.create("vkAllocateDescriptorSets", device.handle, byref(info))
        ranges: list[int] = []
        for place, size in zip(launch.buffers, launch.sizes, strict=True):
            region = slots[place.slot]
            size = max(region.size - place.offset if is_open(size) else size, 1)
            ranges += region.buffer.value, region.offset + place.offset, size + -size % WORD
        write = api.SetWrite(
            target=made,
            count=len(launch.buffers),
            kind=api.STORAGE_BUFFER,
            buffers=api.array(c_uint64, ranges),
        )
        device.vk.vkUpdateDescriptorSets(device.handle, 1, byref(write), 0, None)
        return made
