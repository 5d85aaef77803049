"""The ways to call a compiled function, and the choice among them.

With a plan, CUDA and Vulkan launch its commands themselves, and IREE replays them elsewhere.
Without one, IREE calls the function as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TypeAlias

from dotfuse.runtime.archive import Archive
from dotfuse.runtime.cuda.graph import Graph
from dotfuse.runtime.cuda.kernels import CudaKernels
from dotfuse.runtime.cuda.queue import CudaQueue
from dotfuse.runtime.hal.bridge import Bridge
from dotfuse.runtime.hal.context import Context
from dotfuse.runtime.hal.queue import HalQueue
from dotfuse.runtime.memory import Launcher, Region
from dotfuse.runtime.plan import Constant, Launch, Plan, Stage
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.replay import FixedReplay, Replay
from dotfuse.runtime.signature import Specialization
from dotfuse.runtime.vulkan.kernels import VulkanKernels
from dotfuse.runtime.vulkan.queue import VulkanQueue
from dotfuse.runtime.vulkan.recording import Recording

Call: TypeAlias = Callable[[Sequence[Region]], list[Region]]

_UPLOAD_BYTES = 8 << 20


class Loaded:
    """An archive on a device. Use it inside `with queue:`."""

    def __init__(self, archive: Archive, queue: Queue) -> None:
        self.queue, self._archive = queue, archive
        self._calls: dict[str, Call] = {}
        self._constants: dict[Constant, Region] = {}
        self._runner: CudaKernels | VulkanKernels | Context
        if isinstance(queue, CudaQueue):
            self._runner = CudaKernels(queue, archive.read_member)
        elif isinstance(queue, VulkanQueue):
            self._runner = VulkanKernels(queue, archive.read_member)
        else:
            assert isinstance(queue, HalQueue)
            self._runner = Context(archive, queue)
        self.call_of(archive.signature.specializations[0])

    def call_of(self, specialization: Specialization) -> Call:
        if specialization.function not in self._calls:
            self._calls[specialization.function] = self._prepare(specialization)
            if self.queue.found.device.api != "cpu":
                self._archive.release_pages()
        return self._calls[specialization.function]

    def _prepare(self, specialization: Specialization) -> Call:
        runner, plan = self._runner, self._archive.plan(specialization.function)
        if isinstance(runner, Context):
            if plan is None:
                return partial(runner.call, specialization)
            record = partial(runner.record, specialization.function)
            return Replay(self.queue, plan, specialization, record)
        if plan is None or plan.constants is None:
            return partial(self._bridge.call, specialization)
        runner.load(command for command in plan.commands if isinstance(command, Launch))
        constants = [self._upload(constant) for constant in plan.constants]
        kind = Replay if isinstance(runner, CudaKernels) else FixedReplay
        return kind(self.queue, plan, specialization, partial(_record, runner, plan, constants))

    @cached_property
    def _bridge(self) -> Bridge:
        return Bridge(self._archive, self.queue, self.queue.open_in_iree())

    def _upload(self, constant: Constant) -> Region:
        """Specializations share their weights."""
        if constant not in self._constants:
            data = self._archive.read_constant(constant)
            region = self.queue.pool.take_for_good(constant.size)
            for start in range(0, constant.size, _UPLOAD_BYTES):
                piece = data[start : start + _UPLOAD_BYTES]
                self.queue.upload([piece], [region.part(start, piece.size)])
                self._archive.release_pages()
            self._constants[constant] = region
        return self._constants[constant]


def _record(
    kernels: CudaKernels | VulkanKernels,
    plan: Plan,
    constants: Sequence[Region],
    slots: Sequence[Region],
    repeat: tuple[int, int] | None,
) -> Launcher:
    stages = [Stage.of([plan.commands[repeat[0]]])] * repeat[1] if repeat else plan.stages
    if isinstance(kernels, CudaKernels):
        return Graph(kernels, stages, slots, constants).launch
    return Recording(kernels, stages, [*slots, *constants]).launch
