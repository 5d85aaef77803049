"""AMD cards, through HIP."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from dotfuse.dialects.device import Ability, Device
from dotfuse.pipelines.backends.base import Backend, Edit, Phase
from dotfuse.pipelines.backends.gpu import target_info
from dotfuse.pipelines.backends.rocm.chips import FAMILIES

if TYPE_CHECKING:
    from iree.compiler import ir

_KERNELS_PER_EXECUTABLE = 8
"""Each executable costs a run of the linker, and a module for HIP to load."""


class Rocm(Backend):
    driver = "hip"
    architectures = tuple(family.card(arch) for arch, family in FAMILIES.items())
    assembly_suffixes = (".rocmasm",)
    shares_files = True

    def completed(self, device: Device) -> Device:
        """HIP does not report a card's matrix instructions, but its architecture implies them."""
        known = next((found for found in self.architectures if found.arch == device.arch), device)
        return replace(super().completed(device), matrix_shapes=known.matrix_shapes)

    def knows(self, device: Device) -> bool:
        return any(found.arch == device.arch for found in self.architectures)

    def abilities(self, device: Device) -> set[Ability]:
        own = FAMILIES[device.arch].abilities if device.arch in FAMILIES else ()
        return {Ability.LONG_GRIDS, Ability.AMDGPU, *own}

    def executable_target(self, device: Device) -> str:
        """It names no matrix instructions: with them IREE gets some convolutions wrong."""
        info = target_info(
            device,
            arch=device.arch,
            features="",
            subgroup="shuffle|arithmetic",
            grid_width=2**31 - 1,
        )
        return f'#hal.executable.target<"rocm", "rocm-hsaco-fb", {{abi = "hip", {info}}}>'

    def edits(self, device: Device) -> dict[Phase, Edit]:
        from dotfuse.pipelines.backends.threads import give_each_thread_one_element
        from dotfuse.pipelines.iree.bundles import bundle_kernels

        def prepare(module: ir.Module) -> None:
            give_each_thread_one_element(module, device=device, is_unvectorizable=_sums_ragged_rows)
            bundle_kernels(module, most=_KERNELS_PER_EXECUTABLE)

        return {"flow": prepare}


def _sums_ragged_rows(op: ir.Operation) -> bool:
    """IREE may take those in vectors of 5 or 7, on which LLVM crashes."""
    from dotfuse.lowering.tensors import reduces

    shapes = (getattr(operand.type, "shape", []) for operand in op.operands)
    return reduces(op) and any(shape and shape[-1] % 4 for shape in shapes)


BACKEND = Rocm()
