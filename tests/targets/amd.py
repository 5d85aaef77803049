"""Reading AMD assembly, and running the MLIR that ROCm gets on a device that is here."""

import re
from dataclasses import dataclass, replace

from iree.compiler import ir

import dotfuse as df
from dotfuse.dialects.ir.structure import structure_key
from dotfuse.dialects.ops.linear import Convolution, Dot
from dotfuse.dialects.ops.networks import Attention
from dotfuse.pipelines.backends import ARCHITECTURES
from dotfuse.pipelines.backends.rocm.tiles import choose_tiles
from dotfuse.pipelines.iree.build import Build, flags_for
from dotfuse.pipelines.iree.dumps import ASSEMBLY_FLAGS
from dotfuse.pipelines.iree.edits import set_target
from dotfuse.pipelines.iree.executables import build_executable
from dotfuse.pipelines.lowered import mlir_ops

AMD = [name for name, device in ARCHITECTURES.items() if device.api == "rocm"]
_NVIDIA_MMA = "mma = [<NV_MMA_SYNC_F32_16x8x16_F16>, <NV_MMA_SYNC_F32_16x8x16_BF16>]"


@dataclass(frozen=True)
class Report:
    dispatches: int
    faults: list[str]
    split: list[tuple[str, ...]]
    """The dispatches of each dot, convolution and attention that has several."""


def inspect_assembly(program, arch, folder):
    """Finds kernels that spill, and roots of 64 or more each way without matrix instructions."""
    lowered = df.lower(program, arch=arch)
    build = Build(lowered, folder)
    build.generate_code(*ASSEMBLY_FLAGS)
    records = build.planned.signature.specializations[0].mlir_ops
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
    split = []
    for op, record in distinct.values():
        for root in op.modules[0]:
            if any(_problem(root)) and len(record.dispatches) > 1:
                split.append(record.dispatches)
            if min(_problem(root)) >= 64 and root.inputs[0].shape.dtype in operands:
                code = "".join(kernels[name] for name in record.dispatches)
                if not re.search("v_mfma|v_wmma", code):
                    faults.append(f"{record.dispatches} has no matrix instruction")
    return Report(sum(len(record.dispatches) for record in records), faults, split)


def compile_as_for_rocm(program, arch, target):
    """An executable for `target`, of the tosa and linalg that `arch` gets."""
    lowered = df.lower(program, arch=arch)
    lowered.settings = replace(lowered.settings, devices=(df.get_target(target).device,))
    set_target(lowered.assembly.module, lowered.settings.devices)
    return build_executable(lowered)


class BuildForNvidia(Build):
    """Takes what was lowered for ROCm through ROCm's flags, tiles and IREE pipelines, to PTX.

    Only the matrix instructions and LLVM's backend differ, so an NVIDIA card can stand in.
    """

    def __init__(self, lowered, folder, progress):
        flags = flags_for(lowered.settings)
        nvidia = replace(ARCHITECTURES["sm_80"], workgroup_memory=48 * 1024)
        lowered.settings = replace(lowered.settings, devices=(nvidia,))
        module, after = lowered.assembly.module, "subgroup_size_choices"
        set_target(module, [nvidia])
        attributes = module.operation.attributes
        head, tail = str(attributes["hal.device.targets"]).split(after)
        target = f"{head}{_NVIDIA_MMA}, {after}{tail}"
        attributes["hal.device.targets"] = ir.Attribute.parse(target, module.context)
        super().__init__(lowered, folder, progress)
        self.flags, self.edits = flags, {"executable-sources": choose_tiles}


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
