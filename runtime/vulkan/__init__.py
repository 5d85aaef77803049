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


class Vulkan(Driver):
    def find(self) -> list[Found]:
        return probe.find()

    def shortcomings(self, device: Device, need: Device) -> list[str]:
        return [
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


DRIVER = Vulkan()
