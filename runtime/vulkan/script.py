"""What a run's recordings at all sizes share: its launches by form, and their descriptor sets."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias
from weakref import ref

from dotfuse.dialects.dims import Sizes, is_open
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan import WORD, Launch, Stage
from dotfuse.runtime.vulkan import api
from dotfuse.runtime.vulkan.kernels import VulkanKernels
from dotfuse.runtime.vulkan.limits import check_size, is_lenient

Form: TypeAlias = tuple[str, tuple[int, ...], tuple[int, ...]]
"""A kernel, a grid and push constants, which the like launches of a model's layers share."""


class Script:
    """A set is made when it is first needed. A binding of an open size reaches to its slot's end,
    or as far as the device allows.

    Launches on the same buffers share a set, as the size classes of one kernel do.
    """

    def __init__(
        self, kernels: VulkanKernels, stages: Sequence[Stage], slots: Sequence[Region]
    ) -> None:
        self._kernels, self._device = kernels, kernels.queue.device
        self._blocks = [ref(region.lease.block) for region in slots]
        forms: dict[Form, int] = {}
        bindings: dict[object, int] = {}
        self.examples: list[Launch] = []
        """A launch of each form."""
        self.stages: list[tuple[list[tuple[int, int, Launch]], Stage]] = []
        """Each launch with the numbers of its form and its set, and the stage's other commands."""
        for stage in stages:
            numbered = []
            for x in stage.launches:
                form = forms.setdefault((x.kernel, x.grid, x.constants), len(forms))
                self.examples[form : form + 1] = [x]
                numbered.append((form, bindings.setdefault((x.buffers, x.sizes), len(bindings)), x))
            self.stages.append((numbered, replace(stage, launches=())))
        self._made: list[Any] = [None] * len(bindings)
        self._card = card = kernels.queue.found.device
        self._reach = sys.maxsize if is_lenient(card) else card.largest_binding
        large = {slot for slot, region in enumerate(slots) if region.size > self._reach}
        self._cut_short = [
            (x, size)
            for stage in (stages if large else ())
            for x in stage.launches
            for place, size in zip(x.buffers, x.sizes, strict=True)
            if place.slot in large and is_open(size)
        ]
        distinct = {n: len(x.buffers) for launches, _ in self.stages for _, n, x in launches}
        sizes = api.array(c_uint32, [api.STORAGE_BUFFER, sum(distinct.values()) + 1])
        info = api.SetPoolInfo(sets=len(distinct) + 1, sizes_count=1, sizes=sizes)
        self._pool = self._device.create("DescriptorPool", info)
        kernels.queue.free_with(self, partial(self._device.destroy, "DescriptorPool", self._pool))

    def is_for(self, slots: Sequence[Region]) -> bool:
        return self._blocks == [ref(region.lease.block) for region in slots]

    def check(self, sizes: Sizes) -> None:
        """Refuses sizes at which a launch would need more of a slot than it can be given."""
        for launch, size in self._cut_short:
            if all(sizes.of(launch.grid)):
                check_size(self._card, launch, sizes[size])

    def set_of(self, number: int, launch: Launch, slots: Sequence[Region]) -> Any:
        """A reference to it. The slots are those that this was made for."""
        if self._made[number] is None:
            self._made[number] = byref(self._make(launch, slots))
        return self._made[number]

    def _make(self, launch: Launch, slots: Sequence[Region]) -> c_void_p:
        device, layouts = self._device, api.array(c_void_p, [self._kernels.find(launch).set_layout])
        info = api.SetInfo(pool=self._pool, layouts_count=1, layouts=layouts)
        made = api.create("vkAllocateDescriptorSets", device.handle, byref(info))
        ranges: list[int] = []
        for place, size in zip(launch.buffers, launch.sizes, strict=True):
            region = slots[place.slot]
            if is_open(size):
                size = min(region.size - place.offset, self._reach - self._reach % WORD)
            size = max(size, 1)
            ranges += region.buffer.value, region.offset + place.offset, size + -size % WORD
        write = api.SetWrite(
            target=made,
            count=len(launch.buffers),
            kind=api.STORAGE_BUFFER,
            buffers=api.array(c_uint64, ranges),
        )
        device.vk.vkUpdateDescriptorSets(device.handle, 1, byref(write), 0, None)
        return made
