"""Attention in one dispatch: a workgroup walks the keys for a block of queries.

The softmax is online: each row keeps its running maximum and sum, and rescales what it has when
the maximum rises, so the scores never reach device memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from dotfuse.dialects.dims import dims_in, highest, typical
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.lowering.kernels.classes import by_alignment, emit_classes
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Unschedulable
from dotfuse.lowering.kernels.gpu.attention.in_registers import InRegisters
from dotfuse.lowering.kernels.gpu.attention.plans import Plan, plans
from dotfuse.lowering.kernels.gpu.attention.through_memory import ThroughMemory
from dotfuse.lowering.kernels.gpu.units.nvidia import MmaSync
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.problem import matrix_operand


def schedule_attention(job: Job, root: Instruction) -> None:
    """The rows of a mask or a bias are read in vectors of four where their length allows."""
    masked = [mask.shape.lens[-1] for mask in root.inputs[3:]]
    for part, twin in by_alignment(job, root, masked, unit=4):
        _schedule_classes(part, twin)


def _schedule_classes(job: Job, root: Instruction) -> None:
    """They go by the queries. Keys that vary apart from them are taken to be many."""
    device = job.device
    q, k = (matrix_operand(value, depth_is_last=True) for value in root.inputs[:2])
    v = matrix_operand(root.inputs[2], depth_is_last=False)
    keys_follow = set(dims_in([k.rows])) <= set(dims_in([q.rows]))
    keys = k.rows if keys_follow else highest(k.rows)

    def fitting(size_of: Callable[[int], int]) -> Iterator[Plan]:
        found = plans(device, q, v, size_of(q.rows), size_of(keys))
        return (plan for plan in found if plan.fits(device))

    favourite = next(fitting(typical), None)
    if favourite is None or "subgroup_shuffle" not in device.features:
        raise Unschedulable("the heads are too wide, or the device has no shuffles")
    variants = [plan for plan in fitting(highest) if plan.unit is favourite.unit]

    def costs() -> dict[Plan, float]:
        sizes = typical(q.rows), typical(keys)
        return {plan: plan.cost(*sizes) for plan in variants}

    def emit(elements: Elements, plan: Plan) -> None:
        kind = InRegisters if plan.unit is MmaSync else ThroughMemory
        kind(elements, root, plan, q, k, v).emit()

    emit_classes(job, q.rows, favourite, costs, emit)
