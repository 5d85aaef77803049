"""The kernels of one MLIR module. `mlir_op`s that are alike share one."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable

from iree.compiler import ir
from iree.compiler.dialects import flow

from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.structure import structure_key
from dotfuse.lowering.kernels.bindings import Argument, Source, Tensor
from dotfuse.lowering.kernels.emitter import Unschedulable
from dotfuse.lowering.kernels.gpu.tiling import Tuning
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.schedule import constant_parameters, schedule
from dotfuse.lowering.types import tensor_type


class KernelLibrary:
    def __init__(self, module: ir.Module, device: Device, tuning: Tuning) -> None:
        self.symbols: dict[str, list[str]] = {}
        """The dispatches that run each scheduled `mlir_op`, by the name of its submodule."""
        self.refusals: dict[str, str] = {}
        """Why each of the others takes the portable route."""
        self._module, self._device, self._tuning = module, device, tuning
        self._jobs: dict[Hashable, Job | str] = {}

    def dispatch(
        self,
        mlir_op: Instruction,
        value_of: Callable[[Instruction], ir.Value],
        constant: Callable[[Array], ir.Value],
    ) -> list[ir.Value] | None:
        """Emits the launches at the insertion point, or nothing if there is no kernel."""
        job = self.job_for(mlir_op)
        if job is None:
            return None
        written: dict[Tensor, ir.Value] = {}

        def operand(source: Source) -> ir.Value:
            if not isinstance(source, Argument):
                return written[source]
            value = mlir_op.inputs[source.position]
            if source.repack is None or value.literal is None:
                return value_of(value)
            return constant(source.repack(value.literal))

        for launch in job.launches:
            updated = [tensor for tensor in launch.writes if tensor in written]
            operands = list(map(operand, [*launch.reads, *updated]))
            results = [tensor_type(tensor.shape) for tensor in launch.writes]
            export = ir.ArrayAttr.get([ir.SymbolRefAttr.get([launch.symbol, launch.symbol])])
            call = flow.DispatchOp(results, [], export, operands, [], [])
            if updated:
                assert len(results) == 1, "IREE would bind the updated tensor before the others"
                position = ir.IntegerAttr.get(ir.IndexType.get(), len(launch.reads))
                call.attributes["tied_operands"] = ir.ArrayAttr.get([position])
            written.update(zip(launch.writes, call.results, strict=True))
        return [written[tensor] for tensor in job.results]

    def job_for(self, mlir_op: Instruction) -> Job | None:
        """The launches of an `mlir_op`, with their kernels generated, if it can be scheduled."""
        (module,) = mlir_op.modules
        variables = tuple(value.literal is None for value in mlir_op.inputs)
        key = structure_key(module), variables, module.name if module.name in self._tuning else None
        if key not in self._jobs:
            self._jobs[key] = self._generate(mlir_op)
        job = self._jobs[key]
        if isinstance(job, str):
            self.refusals[module.name] = job
            return None
        self.symbols[module.name] = [launch.symbol for launch in job.launches]
        return job

    def _generate(self, mlir_op: Instruction) -> Job | str:
        (module,), device = mlir_op.modules, self._device
        root = re.sub(r"\W", "_", mlir_op.op.attributes()["op"].name, flags=re.ASCII)
        name = f"kernel{len(self._jobs)}_{root}"
        job = Job.of(module, constant_parameters(mlir_op), name, device, self._module)
        try:
            schedule(job, self._tuning)
        except Unschedulable as reason:
            job.discard()
            return str(reason)
        return job
