"""A `.vmfb` as IREE loads it: a VM context, with its kernels and weights on the device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import iree.runtime as ireert

from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime.archive import Archive
from dotfuse.runtime.devices import architecture_for
from dotfuse.runtime.failures import FAILURES
from dotfuse.runtime.hal.queue import HalQueue, vm_instance
from dotfuse.runtime.memory import Block, Launcher, Lease, Region
from dotfuse.runtime.plan import RECORD_SUFFIX, REPLAY_SUFFIX, Invoke, Plan
from dotfuse.runtime.runner import Excerpt, Runner, located


class Context(Runner):
    records_extents = True

    def __init__(self, archive: Archive, queue: HalQueue) -> None:
        self.queue, self._module, self._signature = queue, archive.module, archive.signature
        instance = vm_instance()
        modules = [ireert.create_hal_module(instance, queue.hal), archive.module]
        needs, architecture = archive.signature.devices, 0
        if len(needs) > 1:
            architecture = architecture_for(needs, queue.found.device)
            modules.insert(0, _architecture_module(architecture))
        functions = (entry.function for entry in archive.signature.specializations)
        self._names = {name: archive.name_on(name, architecture) for name in functions}
        if archive.weights is not None:
            modules.insert(
                0, ireert.create_io_parameters_module(instance, archive.weights.provider)
            )
        try:
            self._context = ireert.VmContext(instance, modules)
        except FAILURES as error:
            if archive.weights is not None and "no parameter found" in str(error):
                raise archive.weights.mismatch() from error
            raise

    def prepare(self, plan: Plan) -> bool:
        return True

    def record(self, excerpt: Excerpt, slots: Sequence[Region], sizes: Sizes) -> Launcher:
        """The commands can run on any slots."""
        function, plan, first, _, times = excerpt
        name, count = self._names[function], len(excerpt.commands)
        if self._module.lookup_function(name + RECORD_SUFFIX):
            dims = sizes.of(self._signature.specialization(function).all_dims)
            recorded = self._invoke(name + RECORD_SUFFIX, [first, first + count, times, *dims])
        elif (count, times) == (len(plan.commands), 1):  # These two come with a plan of version 1.
            recorded = self._invoke(f"{name}.recorded", [])
        else:
            recorded = self._invoke(f"{name}.repeat", [first, times])
        commands = recorded.get_as_object(0, ireert.HalCommandBuffer)
        replay = self._module.lookup_function(name + REPLAY_SUFFIX)
        return partial(self.queue.replay, self._context, replay, commands)

    def invoke(self, call: Invoke, slots: Sequence[Region]) -> None:
        inputs, shapes = located(call.inputs, slots)
        results = self.call(call.function, inputs, shapes)
        self.queue.copy(results, located(call.outputs, slots)[0])
        self.queue.finish()  # IREE frees the results as soon as they are dropped.

    def call(
        self, function: str, inputs: Sequence[Region], shapes: Sequence[Shape]
    ) -> list[Region]:
        """As iree-run-module would. A result may share memory with an input or a weight."""
        inputs = [self.queue.copies_of([part])[0] if part.offset else part for part in inputs]
        self.queue.finish()
        views = [
            ireert.HalBufferView(region.buffer, shape.lens, _element_type(shape))
            for region, shape in zip(inputs, shapes, strict=True)
        ]
        results = self._invoke(function, views)
        views = [results.get_as_object(i, ireert.HalBufferView) for i in range(len(results))]
        return [Region(Lease(Block(view.get_buffer())), 0, view.byte_length) for view in views]

    def _invoke(self, name: str, values: Sequence[Any]) -> Any:
        arguments, results = ireert.VmVariantList(len(values)), ireert.VmVariantList(1)
        for value in values:
            (arguments.push_int if isinstance(value, int) else arguments.push_ref)(value)
        self._context.invoke(self._module.lookup_function(name), arguments, results)
        return results


def _architecture_module(position: int) -> Any:
    """Answers the import by which a file with several architectures picks its kernels.

    IREE itself would take the first in a format that it knows.
    """
    interface = ireert.PyModuleInterface("dotfuse", lambda interface: None)
    interface.export("architecture", "0v_i", lambda state: position)
    return interface.create()


def _element_type(shape: Shape) -> Any:
    """Only IEEE's own floats keep their type in a `.vmfb`; all else is signless bits."""
    kind = "FLOAT" if shape.dtype in (DType.F16, DType.F32, DType.F64) else "INT"
    return getattr(ireert.HalElementType, f"{kind}_{shape.dtype.size * 8}")
