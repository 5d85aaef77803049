"""Attention in one dispatch: a workgroup walks the keys for a block of queries.

The softmax is online: each row keeps its running maximum and sum, and rescales what it has when
the maximum rises, so the scores never reach device memory.
"""

from __future__ import annotations

from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Unschedulable
from dotfuse.lowering.kernels.gpu.attention.in_registers import InRegisters
from dotfuse.lowering.kernels.gpu.attention.plans import plans
from dotfuse.lowering.kernels.gpu.attention.through_memory import ThroughMemory
from dotfuse.lowering.kernels.gpu.units.nvidia import MmaSync
from dotfuse.lowering.kernels.problem import matrix_operand


def emit_attention(elements: Elements, root: Instruction) -> None:
    device = elements.kernel.device
    q, k = (matrix_operand(value, depth_is_last=True) for value in root.inputs[:2])
    v = matrix_operand(root.inputs[2], depth_is_last=False)
    plan = next((found for found in plans(device, q, k, v) if found.fits(device)), None)
    if plan is None or "subgroup_shuffle" not in device.features:
        raise Unschedulable("the heads are too wide, or the device has no shuffles")
    (InRegisters if plan.unit is MmaSync else ThroughMemory)(elements, root, plan, q, k, v).emit()
