"""x86-64 and AArch64 processors, through LLVM."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from dotfuse.dialects.device import ALL_TYPES, Ability, Device
from dotfuse.pipelines.backends.base import Backend, Edit, Phase
from dotfuse.runtime.cpu.probe import X86_LEVELS

if TYPE_CHECKING:
    from iree.compiler import ir

_DATA_LAYOUT = "e-m:e-p270:32:32-p271:32:32-p272:64:64-"
_FAMILIES = {
    "x86_64": ("x86_64", "i64:64-i128:128-f80:128-n8:16:32:64-S128"),
    "aarch64": ("arm_64", "i8:8:32-i16:16:32-i64:64-i128:128-n32:64-S128-Fn32"),
}
_KERNELS_PER_EXECUTABLE = 8
"""IREE compiles its C library into each executable, which takes longer than a typical kernel.
One executable for all would keep the work on one core."""


def _processor(name: str, arch: str, features: Iterable[str]) -> Device:
    return Device("cpu", name, arch, ALL_TYPES, compute_units=8, features=frozenset(features))


class Cpu(Backend):
    driver = "local"
    architectures = (
        *(_processor(level, level, features) for level, features in X86_LEVELS.items()),
        _processor("arm64", "generic", ["neon"]),
        _processor("arm64-v8.2", "generic", ["neon", "fullfp16", "dotprod"]),
    )
    flags = ("--iree-llvmcpu-debug-symbols=false",)
    assembly_suffixes = (".s",)

    def abilities(self, device: Device) -> set[Ability]:
        return {Ability.HOST_CODE, Ability.LONG_GRIDS}

    def executable_target(self, device: Device) -> str:
        family = "aarch64" if "neon" in device.features else "x86_64"
        format_name, layout = _FAMILIES[family]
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

    def edits(self, device: Device) -> dict[Phase, Edit]:
        from dotfuse.pipelines.backends.cpu.team import add_team_kernel, restore_calls
        from dotfuse.pipelines.iree.bundles import bundle_kernels
        from dotfuse.pipelines.iree.edits import top_level

        def bundle(module: ir.Module) -> None:
            if top_level(module, "hal.executable.source"):
                add_team_kernel(module, device)
            bundle_kernels(module, _KERNELS_PER_EXECUTABLE)

        return {"flow": bundle, "executable-targets": restore_calls}


BACKEND = Cpu()
