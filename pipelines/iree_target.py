"""Telling IREE about a device: the module's target attribute, and the flags that go with it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache

from iree.compiler import ir

from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.tensors import nested_ops
from dotfuse.pipelines.iree import iree_compile, scratch_folder
from dotfuse.pipelines.settings import DEFAULT_TIME_LIMIT

_DRIVERS = {"cpu": "local", "vulkan": "vulkan", "cuda": "cuda", "rocm": "hip"}
_COMPUTE = {
    DType.F64: "fp64",
    DType.F32: "fp32",
    DType.F16: "fp16",
    DType.I64: "int64",
    DType.I32: "int32",
    DType.I16: "int16",
    DType.I8: "int8",
}
_SUBGROUP_CAPABILITIES = {
    "subgroup_shuffle": "cap:GroupNonUniformShuffle",
    "subgroup_arithmetic": "cap:GroupNonUniformArithmetic",
}
_DATA_LAYOUT = "e-m:e-p270:32:32-p271:32:32-p272:64:64-"
_CPU_FAMILIES = {
    "x86_64": ("x86_64", "i64:64-i128:128-f80:128-n8:16:32:64-S128"),
    "aarch64": ("arm_64", "i8:8:32-i16:16:32-i64:64-i128:128-n32:64-S128-Fn32"),
}
# The first PTX version that knows each compute capability.
_PTX_VERSIONS = {121: 88, 120: 87, 110: 90, 103: 88, 100: 86, 90: 80, 89: 78, 0: 76}

_FLAGS = (
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-const-eval=false",  # The passes have folded every constant already.
    "--iree-opt-const-expr-hoisting=false",
    "--iree-global-opt-enable-attention-v-transpose=false",  # It breaks a generic of three results.
    "--iree-vm-bytecode-module-strip-source-map",
)
_TARGET_FLAGS = {
    "cpu": ("--iree-llvmcpu-debug-symbols=false",),
    "vulkan": ("--iree-opt-generalize-matmul",),
    "rocm": (
        "--iree-dispatch-creation-enable-fuse-padding-into-linalg-consumer-ops",
        "--iree-dispatch-creation-enable-aggressive-fusion",
        "--iree-opt-generalize-matmul",
        # Padding before the implicit product, rather than after, can spill thousands of registers.
        "--iree-codegen-llvmgpu-igemm-pad-convolution=false",
    ),
}
SIMPLE_REDUCTIONS = ["--iree-codegen-llvmgpu-use-reduction-vector-distribution=false"]
"""For CUDA and ROCm, where IREE cannot spread some reductions of gathers over a subgroup."""


def flags_for(device: Device) -> list[str]:
    return [*_FLAGS, *_TARGET_FLAGS.get(device.api, ())]


def set_target(module: ir.Module, devices: Sequence[Device]) -> None:
    """Names the devices in the module, which then needs no target flag."""
    variants = ", ".join(map(_executable_target, devices))
    text = f'[#hal.device.target<"{_DRIVERS[devices[0].api]}", [{variants}]> : !hal.device]'
    module.operation.attributes["hal.device.targets"] = ir.Attribute.parse(text, module.context)


def enable_wgmma(module: ir.Module) -> None:
    """Renames Hopper to `sm_90a`, at the end of IREE's phase `executable-targets`.

    Any earlier, IREE would take that for a card older than Ampere, and drop NaN from its maxima.
    """
    for op in nested_ops(module):
        if op.name == "hal.executable.variant":
            renamed = str(op.attributes["target"]).replace('"sm_90"', '"sm_90a"')
            op.attributes["target"] = ir.Attribute.parse(renamed)


def _executable_target(device: Device) -> str:
    if device.api == "rocm":
        return _rocm_target(device.arch)
    if device.api == "cpu":
        return _cpu_target(device)
    if device.api == "cuda":
        capability = int(device.arch.removeprefix("sm_"))
        ptx = next(version for since, version in _PTX_VERSIONS.items() if capability >= since)
        info = _gpu_info(device, device.arch, f"+ptx{ptx}", "shuffle|arithmetic", 2**31 - 1)
        return f'#hal.executable.target<"cuda", "cuda-nvptx-fb", {{{info}}}>'
    info = _gpu_info(device, "", ",".join(_spirv_features(device)), "none", 65535)
    return f'#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {{{info}}}>'


def _spirv_features(device: Device) -> list[str]:
    """What scheduled kernels may use. IREE's own schedules do not look here, and so stay off
    cooperative matrices, which they cannot compile, and subgroup maxima, which drop NaN."""
    features = ["spirv:v1.6", "cap:Shader", "cap:GroupNonUniform"]
    features += [cap for name, cap in _SUBGROUP_CAPABILITIES.items() if name in device.features]
    if device.matrix_shapes:
        features += ["cap:CooperativeMatrixKHR", "ext:SPV_KHR_cooperative_matrix"]
    return features


def _gpu_info(device: Device, arch: str, features: str, subgroup: str, grid_width: int) -> str:
    types = [dtype for dtype in _COMPUTE if dtype in device.types]
    storage = dict.fromkeys(f"b{8 * dtype.size}" for dtype in types)
    threads = device.max_workgroup_threads
    return (
        f'iree_codegen.target_info = #iree_gpu.target<arch = "{arch}", features = "{features}", '
        f"wgp = <compute = {'|'.join(_COMPUTE[dtype] for dtype in types)}, "
        f"storage = {'|'.join(storage)}, subgroup = {subgroup}, "
        f"subgroup_size_choices = [{device.subgroup_size}], "
        f"max_workgroup_sizes = [{threads}, {threads}, 64], "
        f"max_thread_count_per_workgroup = {threads}, "
        f"max_workgroup_memory_bytes = {device.workgroup_memory}, "
        f"max_workgroup_counts = [{grid_width}, 65535, 65535]>>"
    )


def _cpu_target(device: Device) -> str:
    family = "aarch64" if "neon" in device.features else "x86_64"
    format_name, layout = _CPU_FAMILIES[family]
    features = sorted(device.features) + (["reserve-x18"] if family == "aarch64" else [])
    vector_bytes = 64 if "avx512f" in features else 32 if "avx" in features else 16
    return (
        f'#hal.executable.target<"llvm-cpu", "embedded-elf-{format_name}", '
        f'{{cpu = "{device.arch}", '
        f'cpu_features = "{",".join(f"+{name}" for name in features)}", '
        f'data_layout = "{_DATA_LAYOUT}{layout}", max_stack_allocation_size = 102400 : i64, '
        f"native_vector_size = {vector_bytes} : i64, "
        f'target_triple = "{family}-unknown-unknown-eabi-elf"}}>'
    )


@cache
def _rocm_target(arch: str) -> str:
    """IREE schedules all ROCm code, so its own description of the chip is the one to use."""
    flags = [
        "--iree-hal-target-device=hip",
        f"--iree-rocm-target={arch}",
        "--mlir-print-local-scope",
    ]
    with scratch_folder() as folder:
        (source := folder / "empty.mlir").write_text("module {}")
        described = iree_compile(
            source, "out.mlir", [*flags, "--compile-to=preprocessing"], DEFAULT_TIME_LIMIT
        )
        (target,) = re.findall(r"#hal\.executable\.target<.*}>", described.read_text())
    # IREE sizes its tiles by the workgroup memory, and with all of it RDNA's registers overflow.
    limit = "32768" if arch.startswith("gfx1") else r"\2"
    return re.sub(r"(max_workgroup_memory_bytes) = (\d+)", rf"\1 = {limit}", target)
