"""Making the whole body of a recurrent loop one `mlir_op`."""

from __future__ import annotations

from dataclasses import dataclass

from dotfuse.dialects.ir.builtins import Parameter, Return
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, Remark
from dotfuse.lowering.kernels.recurrence import Trip
from dotfuse.pipelines.passes.fusion.group import MAX_BINDINGS, MAX_STEPS, Group
from dotfuse.pipelines.passes.fusion.outline import ModuleNames, outline


@dataclass(frozen=True)
class FuseTrips:
    """For a GPU, where the launches of a small trip take far longer than its work."""

    name = "fuse_trips"

    def apply(self, module: Module) -> None:
        if (trip := Trip.of(module)) is None or trip.dot.inputs[1].literal is None:
            return
        members = [x for x in module if not (isinstance(x.op, Return) or _is_stored(x))]
        results = [x for x in dict.fromkeys(module.results) if not _is_stored(x)]
        group, tensors = (
            Group(trip.dot, results=results),
            len(results) + sum(map(_is_stored, module)),
        )
        for member in members:
            group.add(member)
        if tensors > MAX_BINDINGS or group.steps > MAX_STEPS:
            return
        fused = outline(module, group, ModuleNames(module).for_group("trip"), trip.dot.op)
        module.remarks.append(Remark(self.name, True, "a trip is one kernel", fused.origin))


def _is_stored(value: Instruction) -> bool:
    return isinstance(value.op, Parameter) or (value.literal is not None and value.literal.size > 1)
