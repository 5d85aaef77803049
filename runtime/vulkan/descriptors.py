"""The descriptor sets through which a run's launches find their buffers."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_void_p, sizeof
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from dotfuse.dialects.dims import Sizes, is_open
from dotfuse.runtime.memory import Region, placement_of
from dotfuse.runtime.plan import WORD
from dotfuse.runtime.vulkan import api
from dotfuse.runtime.vulkan.kernels import VulkanKernels
from dotfuse.runtime.vulkan.limits import check_size, is_lenient
from dotfuse.runtime.vulkan.script import Script


class Descriptors:
    """Makes all the sets of a script at once, for any buffers.

    A binding of an open size reaches to its block's end, or as far as the device allows, so the
    same sets serve at all sizes.
    """

    def __init__(self, kernels: VulkanKernels, script: Script) -> None:
        self._queue, self._launches, count = kernels.queue, script.launches, len(script.sets)
        self._card = card = kernels.queue.found.device
        self._reach = sys.maxsize if is_lenient(card) else card.largest_binding
        reach = self._reach - self._reach % WORD
        bindings = [
            (place.slot, place.offset, reach if is_open(size) else max(size + -size % WORD, WORD))
            for launch in script.sets
            for place, size in zip(launch.buffers, launch.sizes, strict=True)
        ]
        self._slots, self._offsets, self._sizes = np.array(bindings, np.int64).reshape(-1, 3).T
        self._ranges = np.empty((len(bindings), 3), np.uint64)
        """The buffer, offset and size of each binding, as Vulkan reads them."""
        self._layouts = api.array(c_void_p, [kernels.find(x).set_layout for x in script.sets])
        self._writes = (api.SetWrite.layout * count)()
        start = self._ranges.ctypes.data
        for number, launch in enumerate(script.sets):
            self._writes[number] = api.SetWrite(
                count=len(launch.buffers), kind=api.STORAGE_BUFFER, buffers=start
            )
            start += len(launch.buffers) * self._ranges.strides[0]
        words = np.frombuffer(self._writes, np.uint64)
        first, step = api.SetWrite.layout.target.offset, sizeof(api.SetWrite.layout)
        self._targets = words[first // words.itemsize :: step // words.itemsize]
        self._made: WeakValueDictionary[object, Sets] = WeakValueDictionary()

    def check(self, slots: Sequence[Region], sizes: Sizes) -> None:
        """Refuses sizes at which a launch would need more of a slot than it can be given."""
        large = {slot for slot, region in enumerate(slots) if region.size > self._reach}
        for launch in self._launches if large else ():
            for place, size in zip(launch.buffers, launch.sizes, strict=True):
                if place.slot in large and all(sizes.of(launch.grid)):
                    check_size(self._card, launch, sizes[size])

    def sets_on(self, slots: Sequence[Region]) -> Sets:
        key = placement_of(slots)
        if (sets := self._made.get(key)) is None:
            sets = self._made[key] = self._make(slots)
        return sets

    def _make(self, slots: Sequence[Region]) -> Sets:
        sets, device = Sets(len(self._layouts)), self._queue.device
        if not self._layouts:
            return sets
        counts = api.array(c_uint32, [api.STORAGE_BUFFER, len(self._ranges)])
        pool_info = api.SetPoolInfo(sets=len(self._layouts), sizes_count=1, sizes=counts)
        pool = device.create("DescriptorPool", pool_info)
        self._queue.free_with(sets, partial(device.destroy, "DescriptorPool", pool))
        info = api.SetInfo(pool=pool, layouts_count=len(self._layouts), layouts=self._layouts)
        api.check("vkAllocateDescriptorSets", device.handle, byref(info), sets.handles)
        self._targets[:] = np.frombuffer(bytes(sets.handles), np.uint64)
        self._point_at(slots)
        device.vk.vkUpdateDescriptorSets(device.handle, len(self._writes), self._writes, 0, None)
        return sets

    def _point_at(self, slots: Sequence[Region]) -> None:
        """A launch that is for other sizes may not fit its block. It gets a range that does."""
        buffers = np.array([region.buffer.value for region in slots], np.uint64)
        starts, ends = np.array([(x.offset, x.lease.block.size) for x in slots]).T[:, self._slots]
        starts += self._offsets
        starts[starts >= ends] = 0
        self._ranges[:, 0] = buffers[self._slots]
        self._ranges[:, 1] = starts
        self._ranges[:, 2] = np.minimum(self._sizes, ends - starts)


class Sets:
    """The driver's sets are freed once this is gone."""

    def __init__(self, count: int) -> None:
        self.handles = (c_void_p * count)()
