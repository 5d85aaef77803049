"""AMD cards, through HIP. IREE schedules all of their code, with some tiles of our choosing."""

from __future__ import annotations

from dataclasses import replace

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.pipelines.backends.base import Backend, Edit, Phase
from dotfuse.pipelines.backends.gpu import card, matrices

_F16, _BF16, _F32, _I8 = DType.F16, DType.BF16, DType.F32, DType.I8
_FP8, _FP8_FNUZ = (DType.F8E4M3FN, DType.F8E5M2), (DType.F8E4M3FNUZ, DType.F8E5M2FNUZ)
_CDNA2 = matrices(16, _F16, _BF16, _I8) + matrices(4, _F32)
_CDNA3 = matrices(16, _F16, _BF16) + matrices(32, _I8) + matrices(4, _F32)
_RDNA3 = matrices(16, _F16, _BF16, _I8)


class Rocm(Backend):
    driver = "hip"
    architectures = (
        card("rocm", "gfx90a", _CDNA2, units=104, subgroup=64, kibibytes=64),
        card(
            "rocm",
            "gfx942",
            _CDNA3 + matrices(32, *_FP8_FNUZ),
            units=304,
            subgroup=64,
            kibibytes=64,
        ),
        card("rocm", "gfx950", _CDNA3 + matrices(32, *_FP8), units=256, subgroup=64, kibibytes=160),
        card("rocm", "gfx1100", _RDNA3, units=96, subgroup=32, kibibytes=64),
        card("rocm", "gfx1201", _RDNA3 + matrices(16, *_FP8), units=64, subgroup=32, kibibytes=64),
    )
    flags = (
        "--iree-dispatch-creation-enable-fuse-padding-into-linalg-consumer-ops",
        "--iree-dispatch-creation-enable-aggressive-fusion",
        "--iree-opt-generalize-matmul",
        # Padding before the implicit product, rather than after, can spill thousands of registers.
        "--iree-codegen-llvmgpu-igemm-pad-convolution=false",
    )
    assembly_suffixes = (".rocmasm",)
    shares_files = True

    def completed(self, device: Device) -> Device:
        """HIP does not report a card's matrix instructions, but its architecture implies them."""
        known = next((found for found in self.architectures if found.arch == device.arch), device)
        return replace(super().completed(device), matrix_shapes=known.matrix_shapes)

    def knows(self, device: Device) -> bool:
        return any(found.arch == device.arch for found in self.architectures)

    def abilities(self, device: Device) -> set[Ability]:
        return {Ability.PORTABLE_MATRICES}

    def executable_target(self, device: Device) -> str:
        from dotfuse.pipelines.backends.rocm.chips import executable_target

        return executable_target(device.arch)

    def edits(self, device: Device) -> dict[Phase, Edit]:
        from dotfuse.pipelines.backends.rocm.tiles import choose_tiles

        return {"executable-sources": choose_tiles}


BACKEND = Rocm()
