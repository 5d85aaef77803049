"""The kernels of one MLIR module. `mlir_op`s that are alike share one."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from iree.compiler import ir

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import Dim, dims_in, indicator, substitute
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.structure import structure_key
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.emitter import Unschedulable
from dotfuse.lowering.kernels.gpu.tiling import Tuning
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.schedule import constant_parameters, schedule


class KernelLibrary:
    def __init__(
        self, module: ir.Module, device: Device, tuning: Tuning, live: Sequence[str] = ()
    ) -> None:
        self._module, self.device, self._tuning, self._live = module, device, tuning, live
        self._measured: set[str] = set()
        self._jobs: dict[Hashable, Job | str] = {}
        self._firsts: dict[Hashable, tuple[Job | str, list[str]]] = {}
        """The jobs that were generated, each with the measured dimensions that it was made for."""

    def note_measured(self, dims: Iterable[Dim]) -> None:
        """Lets `mlir_op`s share kernels if they differ only in these measured dimensions."""
        self._measured.update(dim.name for dim in dims if dim.name not in self._live)

    def job_for(self, mlir_op: Instruction, starts: Sequence[int] = ()) -> Job | str:
        """The launches of an `mlir_op`, with their kernels generated, or why it has none.

        If there are `starts`, each result begins that many elements into its buffer.
        """
        (module,) = mlir_op.modules
        variables = tuple(value.literal is None for value in mlir_op.inputs)
        tuned = module.name if module.name in self._tuning else None
        key = structure_key(module), variables, tuned, tuple(starts)
        if key in self._jobs:
            return self._jobs[key]
        dims = [] if starts else [dim for dim in module.dims if dim.name in self._measured]
        names = [dim.name for dim in dims]
        numbered = {dim.name: dim.named(f"measured {number}") for number, dim in enumerate(dims)}
        pattern = module.copy(dims=numbered) if dims else None
        alike = key if pattern is None else (structure_key(pattern), variables, tuned)
        if alike not in self._firsts:
            self._firsts[alike] = self._generate(mlir_op, starts), names
        job, own = self._firsts[alike]
        if isinstance(job, Job) and own != names:
            job = _renamed(job, dict(zip(own, dims, strict=True)))
        self._jobs[key] = job
        return job

    def _generate(self, mlir_op: Instruction, starts: Sequence[int]) -> Job | str:
        (module,), device = mlir_op.modules, self.device
        root = re.sub(r"\W", "_", mlir_op.op.attributes()["op"].name, flags=re.ASCII)
        name = f"kernel{len(self._firsts)}_{root}"
        body = _when_not_empty(module)
        job = Job.of(body, constant_parameters(mlir_op, body), name, device, self._module)
        placed = [replace(x, start=start) for x, start in zip(job.results, starts, strict=False)]
        job = replace(job, results=placed or job.results, live=self._live)
        try:
            schedule(job, self._tuning)
        except Unschedulable as reason:
            job.discard()
            return str(reason)
        has_work = indicator(sum(shape.elements for shape in module.get_output_shapes()) > 0)
        job.launches[:] = [replace(x, is_on=x.is_on * has_work) for x in job.launches]
        return job


def _renamed(job: Job, values: Mapping[str, int]) -> Job:
    """The same kernels, launched for other dimensions.

    Those have their whole ranges, not the job's, in which a launch with no work would be on.
    """
    used = {*job.results, *(x for launch in job.launches for x in (*launch.reads, *launch.writes))}
    tensors = {x: Tensor(x.shape.with_dims(values)) for x in used if isinstance(x, Tensor)}
    launches = [
        replace(
            launch,
            reads=tuple(tensors[x] if isinstance(x, Tensor) else x for x in launch.reads),
            writes=tuple(tensors[x] for x in launch.writes),
            grid=tuple(substitute(n, values) for n in launch.grid),
            constants=tuple(substitute(n, values) for n in launch.constants),
            is_on=substitute(launch.is_on, values),
        )
        for launch in job.launches
    ]
    return replace(job, results=[tensors[x] for x in job.results], launches=launches)


def _when_not_empty(module: Module) -> Module:
    """The module as its kernels see it: they never run at a size of 0 that leaves no result."""
    counts = [shape.elements for shape in module.get_output_shapes()]
    emptying = (dim for dim in dims_in(counts) if not dim.min)
    raised = {
        dim.name: dim.within(1, dim.max)
        for dim in emptying
        if all(substitute(count, {dim.name: 0}) == 0 for count in counts)
    }
    return module.copy(dims=raised) if raised else module
