"""Reading AMD assembly, and running the MLIR that ROCm gets on a device that is here."""

import re
from dataclasses import dataclass, replace

import dotfuse as df
from dotfuse.dialects.ops.linear import Convolution, Dot
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.structure import structure_key
from dotfuse.pipelines.architectures import ARCHITECTURES
from dotfuse.pipelines.build import Build
from dotfuse.pipelines.dumps import ASSEMBLY_FLAGS
from dotfuse.pipelines.executables import build_executable
from dotfuse.pipelines.iree_target import set_target
from dotfuse.pipelines.lowered import mlir_ops

AMD = [name for name, device in ARCHITECTURES.items() if device.api == "rocm"]


@dataclass(frozen=True)
class Report:
    dispatches: int
    faults: list[str]


def inspect_assembly(program, arch, folder):
    """Finds kernels that spill, and roots of 64 or more each way without matrix instructions."""
    lowered = df.lower(program, arch=arch)
    build = Build(lowered, folder)
    build.generate_code(build.form_dispatches(), *ASSEMBLY_FLAGS)
    records = build.signature.specializations[0].mlir_ops
    assembly = "".join(path.read_text() for path in folder.glob("asm/*.rocmasm"))
    kernels = dict(re.findall(r"^(mlir_\w+):(.*?)\.end_amdhsa_kernel", assembly, re.M | re.S))
    spills = re.findall(r"\.name: +(mlir_\w+).*?\.vgpr_spill_count: +(\d+)", assembly, re.S)
    assert len(spills) == len(kernels)
    faults = [f"{name} spills {count} registers" for name, count in spills if int(count)]
    operands = {shape.operand for shape in ARCHITECTURES[arch].matrix_shapes}
    distinct = {
        structure_key(op.modules[0]): (op, record)
        for op, record in zip(mlir_ops(lowered.program), records, strict=True)
    }
    for op, record in distinct.values():
        for root in op.modules[0]:
            if min(_problem(root)) >= 64 and root.inputs[0].shape.dtype in operands:
                code = "".join(kernels[name] for name in record.dispatches)
                if not re.search("v_mfma|v_wmma", code):
                    faults.append(f"{record.dispatches} has no matrix instruction")
    return Report(sum(len(record.dispatches) for record in records), faults)


def compile_as_for_rocm(program, arch, target):
    """An executable for `target`, of the tosa and linalg that `arch` gets."""
    lowered = df.lower(program, arch=arch)
    lowered.settings = replace(lowered.settings, devices=(df.get_target(target).device,))
    set_target(lowered.assembly.module, lowered.settings.devices)
    return build_executable(lowered)


def _problem(root):
    """M, N and K."""
    lens = [x.shape.lens for x in root.inputs]
    match root.op:
        case Dot():
            return lens[0][-2], lens[1][-1], lens[0][-1]
        case Convolution(group=groups):
            filters = lens[1][0]
            pixels = root.shape.elements // filters
            return pixels, filters // groups, root.inputs[1].shape.elements // filters
        case Attention():
            return lens[0][-2], lens[1][-2], lens[0][-1]
    return (0,)
