"""The least and the greatest element of a whole tensor, and what follows from them, on all cores.

That is dynamic quantization. One launch finds the extremes of each part. In the next, each task
joins those, and writes its part of the results.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from dotfuse.dialects.dims import ceil_div, is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.numerics import identity_of
from dotfuse.dialects.ops.reductions import ArgExtreme, Reduce
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.cpu.registers import Multiplier
from dotfuse.lowering.kernels.cpu.scratch import Scratch, sweep
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.job import Job

F32 = DType.F32
_SHORTEST_PART = 1 << 11
_FEWEST_PARTS, _MOST_PARTS = 8, 64


def suits(module: Module) -> bool:
    """Whether all its reductions are extremes of tensors of one large size, and need no other."""
    reductions = [x for x in module if isinstance(x.op, Reduce | ArgExtreme)]
    lengths = {x.inputs[0].shape.elements for x in reductions}
    if len(lengths) != 1 or is_open(length := lengths.pop()):
        return False
    later: set[Instruction] = set()
    for x in module:
        later |= {x} if any(y in later or y in reductions for y in x.inputs) else set()
    return (
        length >= _FEWEST_PARTS * _SHORTEST_PART
        and all(x.name in ("reduce_min", "reduce_max") for x in reductions)
        and all((x.shape.dtype, x.shape.elements) == (F32, 1) for x in reductions)
        and later.isdisjoint(reductions)
        and all(result.shape.elements in (1, length) for result in module.results)
    )


def schedule_extremes(job: Job) -> None:
    extremes = _Extremes(job)
    with job.kernel("parts") as elements:
        extremes.find(elements)
    with job.kernel("results") as elements:
        extremes.use(elements)


class _Extremes:
    def __init__(self, job: Job) -> None:
        self.reductions = {x: x.op for x in job.module if isinstance(x.op, Reduce)}
        self.length = next(iter(self.reductions)).inputs[0].shape.elements
        self.lanes = 2 * Multiplier.of(job.device, F32, F32).lanes
        wanted = min(2 * job.device.compute_units, _MOST_PARTS, self.length // _SHORTEST_PART)
        self.span = ceil_div(self.length, wanted * self.lanes) * self.lanes
        self.parts = ceil_div(self.length, self.span)
        self.found = Tensor(Shape(F32, (len(self.reductions), self.parts)))

    def find(self, elements: Elements) -> None:
        kernel, found, lane = (
            elements.kernel,
            elements.bindings.writing(self.found),
            lane_index(self.lanes),
        )
        best = {x: Scratch(kernel, F32, [self.lanes]) for x in self.reductions}

        def compare(position: Index) -> None:
            for x, op in self.reductions.items():
                (source,), at = x.inputs, lane_index(position.lanes)
                value = elements.value(source, unflatten(position, source.shape.lens))
                best[x].store(elements.apply(op.combiner, F32, best[x].load(at), value), at)

        with each_task(kernel, self.parts) as part:
            for x, op in self.reductions.items():
                best[x].store(scalar.constant(identity_of(op.kind, F32), F32), lane)
            self._each_vector(elements, part, compare)
            for number, (x, op) in enumerate(self.reductions.items()):
                extreme = vectors.fold(
                    best[x].load(lane), partial(elements.apply, op.combiner, F32)
                )
                found.store(part + number * self.parts, extreme)

    def use(self, elements: Elements) -> None:
        kernel, found = elements.kernel, elements.bindings.reading(self.found)
        for number, (x, op) in enumerate(self.reductions.items()):
            parts = found.load(lane_index(self.parts) + number * self.parts)
            extreme = vectors.fold(parts, partial(elements.apply, op.combiner, F32))
            elements.supply(x, (Index(),) * x.shape.rank, extreme)
        has_parts = any(x.shape.elements > 1 for x in elements.module.results)
        with each_task(kernel, self.parts if has_parts else 1) as part:
            self._each_vector(
                elements, part, lambda at: elements.write(elements.stores(at, self.length, {}))
            )
            with kernel.when(guards(part, 1)):
                elements.write(elements.stores(Index(), 1, {}))

    def _each_vector(self, elements: Elements, part: Index, body: Callable[[Index], None]) -> None:
        sweep(elements.kernel, part, self.span, self.length, self.lanes, lambda _, at: body(at))
