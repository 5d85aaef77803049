"""Any maker's GPU, through the Vulkan loader."""

from __future__ import annotations

from dotfuse.dialects.device import Device
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.driver import Driver, workgroup_shortcomings
from dotfuse.runtime.found import Found
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.runner import Runner
from dotfuse.runtime.vulkan import probe
from dotfuse.runtime.vulkan.queue import VulkanQueue
from dotfuse.runtime.vulkan.runner import VulkanRunner

WIDEST_EMULATED_SUBGROUP = 8
"""A device with none wider is taken for a CPU."""


class Vulkan(Driver):
    def find(self) -> list[Found]:
        return probe.find()

    def passed_over(self) -> list[str]:
        return probe.passed_over()

    def shortcomings(self, device: Device, need: Device) -> list[str]:
        subgroups = f"subgroups of {need.subgroup_size} (it has {device.subgroup_size})"
        return [
            *([] if _has_subgroups_for(device, need) else [subgroups]),
            *workgroup_shortcomings(device, need),
            *(f"the type {dtype}" for dtype in sorted(need.types - device.types, key=str)),
            *sorted(need.features - device.features),
            *(
                f"{shape.m}x{shape.n}x{shape.k} {shape.operand} matrices"
                for shape in need.matrix_shapes
                if shape not in device.matrix_shapes
            ),
        ]

    def open(self, found: Found, threads: int) -> Queue:
        return VulkanQueue(found)

    def load(self, archive: Archive, queue: Queue) -> Runner:
        assert isinstance(queue, VulkanQueue)
        return VulkanRunner(archive, queue)


def _has_subgroups_for(device: Device, need: Device) -> bool:
    """Matrices need the very size, and so does a CPU's code, which counts on a CPU's arithmetic.

    A shuffle stays among the lanes that it was compiled for, and so is right in a wider subgroup.
    """
    if need.subgroup_size <= WIDEST_EMULATED_SUBGROUP:
        return need.subgroup_size == device.subgroup_size
    sizes = {device.subgroup_size, *device.subgroup_sizes}
    if need.matrix_shapes:
        return need.subgroup_size in sizes
    return "subgroup_shuffle" not in need.features or need.subgroup_size <= max(sizes)


DRIVER = Vulkan()
