"""Making pipelines of the SPIR-V kernels in a `.vmfb`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from ctypes import byref, c_uint32, c_void_p
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from dotfuse.dialects.errors import DeviceError, UnsupportedError
from dotfuse.runtime.failures import OutOfMemoryError
from dotfuse.runtime.flatbuffer import Table
from dotfuse.runtime.parallel import run_all
from dotfuse.runtime.plan import Launch
from dotfuse.runtime.vulkan import api
from dotfuse.runtime.vulkan.queue import VulkanQueue


@dataclass(frozen=True)
class Export:
    spirv: bytes
    subgroup_size: int
    """The size that it was compiled for, or 0."""


@dataclass(frozen=True)
class Pipeline:
    handle: c_void_p
    layout: c_void_p
    set_layout: c_void_p


class VulkanKernels:
    def __init__(self, queue: VulkanQueue, read_member: Callable[[str], bytes]) -> None:
        self.queue = queue
        self._exports = cache(lambda file: read_exports(read_member(file)))
        self._pipelines: dict[tuple[str, str], Pipeline] = {}

    def load(self, launches: Iterable[Launch]) -> None:
        """The driver compiles SPIR-V that it has not seen before, which is slow, so in parallel."""
        needed = {(launch.file, launch.kernel): launch for launch in launches}
        run_all(
            partial(self._compile, launch, self._exports(launch.file)[launch.kernel])
            for key, launch in needed.items()
            if key not in self._pipelines
        )

    def check_grid(self, launch: Launch, grid: Sequence[int]) -> None:
        """A driver does not refuse too many workgroups, and what it then does is undefined."""
        largest = self.queue.device.largest_grid
        if any(count > most for count, most in zip(grid, largest, strict=True)):
            raise UnsupportedError(
                f"{launch.kernel} needs {list(grid)} workgroups, and the device allows "
                f"{largest}; compile without --portable, or for smaller inputs"
            )

    def find(self, launch: Launch) -> Pipeline:
        return self._pipelines[launch.file, launch.kernel]

    def _compile(self, launch: Launch, export: Export) -> None:
        """A kernel takes its buffers as the bindings of set 0, and 32-bit push constants."""
        bindings = [
            api.Binding(binding=i, kind=api.STORAGE_BUFFER, count=1, stages=api.COMPUTE_SHADER)
            for i in range(len(launch.buffers))
        ]
        set_info = api.SetLayoutInfo(
            bindings_count=len(bindings), bindings=api.array(api.Binding, bindings)
        )
        set_layout = self._create("DescriptorSetLayout", set_info)
        layout_info = api.LayoutInfo(
            sets_count=1,
            sets=api.array(c_void_p, [set_layout]),
            constants_count=bool(launch.constants),
            constants=api.array(c_uint32, [api.COMPUTE_SHADER, 0, 4 * len(launch.constants)]),
        )
        layout = self._create("PipelineLayout", layout_info)
        shader_info = api.ShaderInfo(size=len(export.spirv), code=export.spirv)
        may_ask = export.subgroup_size in self.queue.found.device.subgroup_sizes
        stage = api.ShaderStage(
            next=api.SubgroupSize(size=export.subgroup_size) if may_ask else None,
            stage=api.COMPUTE_SHADER,
            module=self._create("ShaderModule", shader_info),
            name=launch.kernel.encode(),
        )
        device = self.queue.device
        info = api.PipelineInfo(next=device.unchecked, stage=stage, layout=layout)
        try:
            handle = api.create(
                "vkCreateComputePipelines", device.handle, None, 1, byref(info), None
            )
        except OutOfMemoryError:
            raise
        except DeviceError as error:
            raise DeviceError(
                f"the Vulkan driver cannot compile {launch.kernel} ({error}); try --portable"
            ) from error
        self.queue.free_with(self, partial(device.destroy, "Pipeline", handle))
        self._pipelines[launch.file, launch.kernel] = Pipeline(handle, layout, set_layout)

    def _create(self, kind: str, info: Any) -> c_void_p:
        handle = self.queue.device.create(kind, info)
        self.queue.free_with(self, partial(self.queue.device.destroy, kind, handle))
        return handle


def read_exports(executable: bytes) -> dict[str, Export]:
    """Reads IREE's format `vulkan-spirv-fb`."""
    root = Table.root(executable)
    modules = [module.bytes_of(0, item_size=4) for module in root.tables(3)]
    return {
        pipeline.bytes_of(1).decode(): Export(modules[pipeline.word(0)], pipeline.word(3))
        for pipeline in root.tables(0)
    }
