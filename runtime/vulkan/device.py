"""A logical device with one compute queue, and buffers on it."""

from __future__ import annotations

from contextlib import ExitStack
from ctypes import byref, c_char_p, c_float, c_uint64, c_void_p
from typing import Any

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.memory import bytes_at
from dotfuse.runtime.vulkan import api
from dotfuse.runtime.vulkan.slabs import Slabs, Space

_GRAPHICS_QUEUE, _COMPUTE_QUEUE = 0x1, 0x2
_STORAGE_AND_TRANSFERS = 0x23
_DEVICE_LOCAL, _HOST_VISIBLE, _HOST_COHERENT, _HOST_CACHED = 0x1, 0x2, 0x4, 0x8
_RESETTABLE = 0x2
_CORE_FEATURES = (
    api.Storage16,
    api.Storage8,
    api.SmallTypes,
    api.SubgroupTypes,
    api.SubgroupControl,
    api.ScalarLayout,
    api.MemoryModel,
    api.IntegerDot,
    api.Timelines,
)
_ROBUSTNESS = "VK_EXT_pipeline_robustness"
_EXTENSIONS = {
    "VK_KHR_cooperative_matrix": api.Matrices,
    "VK_KHR_shader_bfloat16": api.Bfloat,
    _ROBUSTNESS: api.PipelineRobustness,
}
_NO_CHECKS = 1


class LogicalDevice:
    """It lasts as long as the process."""

    def __init__(self, physical: c_void_p) -> None:
        self.vk = api.loader()
        list_families = self.vk.vkGetPhysicalDeviceQueueFamilyProperties
        families = api.enumerate_all(list_families, api.QueueFamily(), physical)
        # A queue that cannot draw starts its work a little sooner.
        _, family = min(
            (each.flags & _GRAPHICS_QUEUE, number)
            for number, each in enumerate(families)
            if each.flags & _COMPUTE_QUEUE
        )
        self.handle = _create(physical, family)
        may_choose = _ROBUSTNESS in api.extensions_of(physical)
        self.unchecked = api.Robustness(storage_buffers=_NO_CHECKS) if may_choose else None
        """For a pipeline. Without it NVIDIA's driver checks the bounds of every access, unasked."""
        self.queue = c_void_p()
        self.vk.vkGetDeviceQueue(self.handle, family, 0, byref(self.queue))
        self._commands = self.create(
            "CommandPool", api.CommandPoolInfo(flags=_RESETTABLE, family=family)
        )
        properties, memory = api.Properties(), api.MemoryProperties()
        allocations = api.Allocations()
        self.vk.vkGetPhysicalDeviceProperties2(
            physical, byref(api.chain([properties, allocations]))
        )
        self.largest_allocation: int = allocations.largest
        self.largest_grid: list[int] = list(properties.workgroup_counts)
        self.vk.vkGetPhysicalDeviceMemoryProperties(physical, byref(memory))
        self._memory_flags: list[int] = memory.flags_and_heaps[: 2 * memory.count : 2]
        self._slabs = Slabs(self._allocate, self._free)

    def create(self, kind: str, info: Any) -> c_void_p:
        return api.create(f"vkCreate{kind}", self.handle, byref(info), None)

    def destroy(self, kind: str, handle: c_void_p) -> None:
        getattr(self.vk, f"vkDestroy{kind}")(self.handle, handle, None)

    def new_commands(self) -> c_void_p:
        info = api.CommandBufferInfo(pool=self._commands, count=1)
        return api.create("vkAllocateCommandBuffers", self.handle, byref(info))

    def free_commands(self, commands: c_void_p) -> None:
        self.vk.vkFreeCommandBuffers(self.handle, self._commands, 1, byref(commands))

    def new_buffer(self, size: int, *, on_host: bool, in_slab: bool) -> tuple[c_void_p, Space]:
        """A buffer and its memory."""
        buffer = self.create("Buffer", api.BufferInfo(size=size, usage=_STORAGE_AND_TRANSFERS))
        with ExitStack() as undo:
            undo.callback(self.destroy, "Buffer", buffer)
            needs = api.MemoryNeeds()
            self.vk.vkGetBufferMemoryRequirements(self.handle, buffer, byref(needs))
            kind = self._memory(needs.allowed, on_host)
            if in_slab:
                space = self._slabs.take(needs.size, needs.alignment, kind)
            else:
                space = self._slabs.take_whole(needs.size, kind)
            undo.callback(self._slabs.give_back, space)
            memory, start = space.slab.memory, c_uint64(space.start)
            api.check("vkBindBufferMemory", self.handle, buffer, memory, start)
            undo.pop_all()
        return buffer, space

    def free_buffer(self, buffer: c_void_p, space: Space) -> None:
        self.destroy("Buffer", buffer)
        self._slabs.give_back(space)

    def map(self, memory: c_void_p, size: int) -> Array:
        start = api.create("vkMapMemory", self.handle, memory, c_uint64(0), c_uint64(size), 0)
        return bytes_at(start, size)

    def _allocate(self, size: int, kind: int) -> c_void_p:
        info = api.MemoryInfo(size=size, memory_type=kind)
        return api.create("vkAllocateMemory", self.handle, byref(info), None)

    def _free(self, memory: c_void_p) -> None:
        self.vk.vkFreeMemory(self.handle, memory, None)

    def _memory(self, allowed: int, on_host: bool) -> int:
        """Drivers list their memory types best first, and must have one with the needed flags."""
        needed = _HOST_VISIBLE | _HOST_COHERENT if on_host else _DEVICE_LOCAL
        fitting = [
            (on_host and not flags & _HOST_CACHED, index)
            for index, flags in enumerate(self._memory_flags)
            if allowed >> index & 1 and flags & needed == needed
        ]
        return min(fitting)[1]


def _create(physical: c_void_p, family: int) -> c_void_p:
    """Enables what shaders may use, and no bounds checks."""
    offered = api.extensions_of(physical)
    names = sorted(_EXTENSIONS.keys() & offered)
    supported = api.Features()
    features = [kind() for kind in (*_CORE_FEATURES, *(_EXTENSIONS[name] for name in names))]
    api.loader().vkGetPhysicalDeviceFeatures2(physical, byref(api.chain([supported, *features])))
    for feature in features:
        if isinstance(feature, api.Matrices.layout):
            feature.robust_access = 0
    names += offered & {"VK_KHR_portability_subset"}  # It must be enabled where it is offered.
    core = api.Features(next=features[0], f64=supported.f64, i64=supported.i64, i16=supported.i16)
    info = api.DeviceInfo(
        next=core,
        queues_count=1,
        queues=api.QueueInfo(family=family, count=1, priorities=api.array(c_float, [1.0])),
        extensions_count=len(names),
        extensions=api.array(c_char_p, [name.encode() for name in names]),
    )
    return api.create("vkCreateDevice", physical, byref(info), None)
