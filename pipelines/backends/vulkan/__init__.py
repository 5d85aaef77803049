"""Any maker's GPU, through SPIR-V."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from dotfuse.dialects.device import ALL_TYPES, Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.pipelines.backends.base import Backend, Edit, Phase
from dotfuse.pipelines.backends.gpu import SUBGROUP_OPERATIONS, card, matrices, target_info
from dotfuse.pipelines.planning.blocks import OFFSET_ALIGNMENT
from dotfuse.runtime.plan import Launch, Plan
from dotfuse.runtime.signature import needs_of
from dotfuse.runtime.vulkan import WIDEST_EMULATED_SUBGROUP
from dotfuse.runtime.vulkan.limits import check_bindings

if TYPE_CHECKING:
    from iree.compiler import ir

_F16, _I8 = DType.F16, DType.I8
_TYPES = frozenset(dtype for dtype in ALL_TYPES if not dtype.is_narrow_float or dtype is _F16)
_FLOAT_CONTROLS = frozenset(f"preserves_nan_{bits}" for bits in (16, 32, 64))
_FEATURES = SUBGROUP_OPERATIONS | _FLOAT_CONTROLS | {"rounds_to_even_16", "packed_dots"}
_SUBGROUP_CAPABILITIES = {
    "subgroup_shuffle": "cap:GroupNonUniformShuffle",
    "subgroup_arithmetic": "cap:GroupNonUniformArithmetic",
}
_WIDEST_SUBGROUP = 64
"""That kernels are written for. Their shuffles are right in a wider one too."""
_LEAST_BINDING = 1 << 27
"""The least `maxStorageBufferRange` that Vulkan permits."""

_card = partial(card, "vulkan", types=_TYPES, features=_FEATURES)


class Vulkan(Backend):
    driver = "vulkan"
    architectures = (
        _card("rdna3", matrices(16, _F16, _I8), units=96, subgroup=64, kibibytes=32),
        _card(
            "ampere", matrices(16, _F16) + matrices(32, _I8), units=84, subgroup=32, kibibytes=48
        ),
        replace(
            _card("subgroups", [], units=32, subgroup=32, kibibytes=32),
            types=_TYPES - {DType.F64},
            max_workgroup_threads=256,
            largest_binding=_LEAST_BINDING,
        ),
        Device(
            api="vulkan",
            name="plain",
            arch="plain",
            types=_TYPES - {_F16, DType.F64},
            compute_units=16,
            subgroup_size=32,
            workgroup_memory=16384,
            max_workgroup_threads=128,
            largest_binding=_LEAST_BINDING,
        ),
    )
    aliases: ClassVar[Mapping[str, str]] = {"vulkan1.3": "rdna3,ampere,subgroups,plain"}
    shares_files = True
    flags = (
        "--iree-opt-generalize-matmul",
        f"--iree-stream-resource-min-offset-alignment={OFFSET_ALIGNMENT}",
    )
    assembly_suffixes = (".spirv.mlir", ".spv")
    largest_block = 1 << 30  # The least `maxMemoryAllocationSize` that Vulkan permits.

    def completed(self, device: Device) -> Device:
        if device.subgroup_size > _WIDEST_SUBGROUP and not device.matrix_shapes:
            device = replace(device, subgroup_size=_WIDEST_SUBGROUP)
        return super().completed(device)

    def abilities(self, device: Device) -> set[Ability]:
        found = {Ability.SPIRV}
        if device.subgroup_size <= WIDEST_EMULATED_SUBGROUP:
            found.add(Ability.EMULATED)
        # Cards before Ampere, which lack bf16, have other matrix instructions.
        has_bf16 = any(shape.operand is DType.BF16 for shape in device.matrix_shapes)
        if "nvidia_matrices" in device.features and has_bf16:
            found.add(Ability.MATRIX_LANES)
        if "quick_matrices" in device.features and has_bf16:
            found |= {Ability.QUICK_MATRICES, Ability.TF32}
        if "packed_dots" in device.features and not device.matrix_shapes:
            found.add(Ability.PACKED_DOTS)
        return found

    def executable_target(self, device: Device) -> str:
        features = ",".join(_spirv_features(device))
        info = target_info(device, arch="", features=features, subgroup="none", grid_width=65535)
        return f'#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", {{{info}}}>'

    def edits(self, device: Device) -> dict[Phase, Edit]:
        from dotfuse.pipelines.backends.threads import give_each_thread_one_element
        from dotfuse.pipelines.backends.vulkan import vectors

        return {
            "flow": partial(
                give_each_thread_one_element,
                device=device,
                is_unvectorizable=vectors.is_unvectorizable,
            ),
        }

    def finish(self, variants: Sequence[ir.Operation], device: Device, types: set[DType]) -> Device:
        from dotfuse.pipelines.backends.vulkan import needs, spirv

        capabilities = {name for variant in variants for name in spirv.correct(variant, device)}
        # A kernel may compute in a type that the program does not have, as a scan does in f64.
        unasked = {DType.F64, _F16} | ({DType.BF16} if "BFloat16TypeKHR" in capabilities else set())
        return needs.used_of(needs_of(device, types | unasked), capabilities)

    def check(self, plan: Plan, device: Device) -> None:
        """An architecture stands for cards of unlike limits, so there the call checks them."""
        if not device.arch:
            check_bindings(device, (x for x in plan.commands if isinstance(x, Launch)))


def _spirv_features(device: Device) -> list[str]:
    """What scheduled kernels may use. IREE's own schedules do not look here, and so stay off
    cooperative matrices, which they cannot compile, and subgroup maxima, which drop NaN."""
    features = ["spirv:v1.6", "cap:Shader", "cap:GroupNonUniform"]
    features += [cap for name, cap in _SUBGROUP_CAPABILITIES.items() if name in device.features]
    if device.matrix_shapes:
        features += ["cap:CooperativeMatrixKHR", "ext:SPV_KHR_cooperative_matrix"]
    if device.can(Ability.MATRIX_LANES):
        features += ["cap:GroupNonUniformVote"]
    if device.can(Ability.PACKED_DOTS):
        features += ["cap:DotProduct", "cap:DotProductInput4x8BitPacked"]
    return features


BACKEND = Vulkan()
