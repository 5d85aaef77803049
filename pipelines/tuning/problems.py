"""Finding what there is to tune in a program."""

from __future__ import annotations

from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.program import Program
from dotfuse.lowering.kernels.gpu.aligning import aligned
from dotfuse.lowering.kernels.gpu.patches import takes_patches
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.thin import is_thin
from dotfuse.lowering.kernels.schedule import constant_parameters, tiled_product
from dotfuse.pipelines.lowered import mlir_ops
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes


def tunable_ops(program: Program, device: Device) -> dict[Problem, Instruction]:
    """For each distinct tiled product in the fused program, one `mlir_op` that holds it."""
    fused = program.copy()
    fused.apply([*optimization_passes(device), *fusion_passes(device)])
    found: dict[Problem, Instruction] = {}
    for op in mlir_ops(fused):
        module = at_typical_sizes(op.modules[0])
        product, constants = tiled_product(module), constant_parameters(op, module)
        if product is None or takes_patches(product, constants, device):
            continue
        if not is_thin(product, constants):
            tiled, _ = aligned(product, constants, device)
            found.setdefault(Problem.of(tiled, constants), op)
    return found


def at_typical_sizes(module: Module) -> Module:
    """A copy with no open dimension. It is what is tuned."""
    return module.copy(dims={dim.name: max(dim.typical, 1) for dim in module.dims})
