"""The ways to call a compiled function. Each takes regions of a queue and returns new ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import iree.runtime as ireert

from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.shape import Shape
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.cuda.graph import Graph
from dotfuse.runtime.cuda.kernels import Kernels
from dotfuse.runtime.cuda.queue import CudaQueue
from dotfuse.runtime.memory import Region
from dotfuse.runtime.plan import RECORDED_SUFFIX, REPEAT_SUFFIX, REPLAY_SUFFIX, Plan, Stage
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.signature import Specialization

Call: TypeAlias = Callable[[Sequence[Region]], list[Region]]
Launcher: TypeAlias = Callable[[Sequence[Region]], None]


class Loaded:
    """An archive on a device. Callers hold the queue's lock."""

    def __init__(self, archive: Archive, queue: Queue) -> None:
        self.queue, self._archive = queue, archive
        self._context = archive.instantiate(queue.hal)
        self._calls: dict[str, Call] = {}
        self._kernels = Kernels(queue, archive.member) if isinstance(queue, CudaQueue) else None
        if queue.found.device.api != "cpu":
            archive.release_pages()

    def call_of(self, specialization: Specialization) -> Call:
        name = specialization.function
        if name not in self._calls:
            if plan := self._archive.plan(name):
                launch = self.launcher(name, plan.stages)
                self._calls[name] = Replay(self.queue, plan, specialization, launch)
            else:
                function = self._archive.module.lookup_function(name)
                call = partial(_call_plainly, self.queue, self._context, function, specialization)
                self._calls[name] = call
        return self._calls[name]

    def launcher(
        self, name: str, stages: Sequence[Stage], repeat: tuple[int, int] | None = None
    ) -> Launcher:
        """What queues `stages`: all of a function, or what its `repeat` records for these."""
        lookup = self._archive.module.lookup_function
        recorded = _invoke(self._context, lookup(name + RECORDED_SUFFIX), [])
        if self._kernels is not None:
            buffers = [recorded.get_as_object(i, ireert.HalBuffer) for i in range(1, len(recorded))]
            return Graph(self._kernels, stages, buffers).launch
        if repeat is not None:
            recorded = _invoke(self._context, lookup(name + REPEAT_SUFFIX), repeat)
        commands = recorded.get_as_object(0, ireert.HalCommandBuffer)
        return partial(self.queue.submit, self._context, lookup(name + REPLAY_SUFFIX), commands)


class Replay:
    """Results get blocks of their own. Temporaries are kept: the next call runs after this one."""

    def __init__(
        self, queue: Queue, plan: Plan, specialization: Specialization, launch: Launcher
    ) -> None:
        self.plan, self._queue, self._launch = plan, queue, launch
        first = len(specialization.inputs)
        sizes = [output.shape.bytes for output in specialization.outputs]
        self._results = [(p.slot, p.offset, n) for p, n in zip(plan.results, sizes, strict=True)]
        returned = {place.slot for place in plan.results}
        self._blocks = [
            (size, None if slot in returned else queue.pool.take_for_good(size))
            for slot, size in enumerate(plan.blocks, first)
        ]
        self._echoes = [i for i, place in enumerate(plan.results) if place.slot < first]

    def slots(self, inputs: Sequence[Region]) -> list[Region]:
        take = self._queue.pool.take
        return [*inputs, *[kept or take(size) for size, kept in self._blocks]]

    def __call__(self, inputs: Sequence[Region]) -> list[Region]:
        slots = self.slots(inputs)
        self._launch(slots)
        results = [
            Region(slots[slot].lease, slots[slot].offset + offset, size)
            for slot, offset, size in self._results
        ]
        for position in self._echoes:
            results[position] = _copy_of(self._queue, results[position])
        return results


def _call_plainly(
    queue: Queue,
    context: Any,
    function: Any,
    specialization: Specialization,
    inputs: Sequence[Region],
) -> list[Region]:
    """As iree-run-module would: the function allocates what it needs, and returns when done."""
    inputs = [_copy_of(queue, region) if region.offset else region for region in inputs]
    queue.finish()
    views = [
        ireert.HalBufferView(queue.buffer_of(region), tensor.shape.lens, _element(tensor.shape))
        for region, tensor in zip(inputs, specialization.inputs, strict=True)
    ]
    results = _invoke(context, function, views)
    return queue.adopt(
        [results.get_as_object(i, ireert.HalBufferView) for i in range(len(results))]
    )


def _invoke(context: Any, function: Any, values: Sequence[Any]) -> Any:
    arguments, results = ireert.VmVariantList(len(values)), ireert.VmVariantList(1)
    for value in values:
        (arguments.push_int if isinstance(value, int) else arguments.push_ref)(value)
    context.invoke(function, arguments, results)
    return results


def _copy_of(queue: Queue, region: Region) -> Region:
    copied = queue.pool.take(region.size)
    queue.copy([region], [copied])
    return copied


def _element(shape: Shape) -> Any:
    """Only IEEE's own floats keep their type in a `.vmfb`; all else is signless bits."""
    kind = "FLOAT" if shape.dtype in (DType.F16, DType.F32, DType.F64) else "INT"
    return getattr(ireert.HalElementType, f"{kind}_{shape.dtype.size * 8}")
