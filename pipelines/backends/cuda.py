"""NVIDIA cards, through PTX."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.pipelines.backends.base import Backend, Edit, Phase
from dotfuse.pipelines.backends.gpu import card, matrices, target_info
from dotfuse.runtime.cuda.probe import compute_capability

if TYPE_CHECKING:
    from iree.compiler import ir

_TENSOR_CORES = matrices(16, DType.F16, DType.I8, DType.BF16)
_PTX_VERSIONS = {121: 88, 120: 87, 110: 90, 103: 88, 100: 86, 90: 80, 89: 78, 0: 76}
"""The first version of PTX that knows each compute capability."""
_AMPERE, _HOPPER = 80, 90


class Cuda(Backend):
    driver = "cuda"
    architectures = (
        card("cuda", "sm_80", _TENSOR_CORES, units=108, subgroup=32, kibibytes=163),
        card("cuda", "sm_86", _TENSOR_CORES, units=84, subgroup=32, kibibytes=99),
        card("cuda", "sm_89", _TENSOR_CORES, units=128, subgroup=32, kibibytes=99),
        card("cuda", "sm_90", _TENSOR_CORES, units=132, subgroup=32, kibibytes=227),
    )
    aliases: ClassVar[Mapping[str, str]] = {"sm_90a": "sm_90"}
    assembly_suffixes = (".ptx",)

    def abilities(self, device: Device) -> set[Ability]:
        capability = compute_capability(device.arch)
        found = {Ability.SCHEDULED_KERNELS, Ability.LONG_GRIDS, Ability.PTX}
        if capability >= _AMPERE:
            found |= {Ability.ASYNC_COPIES, Ability.WARP_MATRICES}
        if capability >= _HOPPER:
            found.add(Ability.EARLY_START)
        if capability == _HOPPER:
            found.add(Ability.WARPGROUP_MATRICES)
        return found

    def executable_target(self, device: Device) -> str:
        return _target(device, device.arch)

    def edits(self, device: Device) -> dict[Phase, Edit]:
        from dotfuse.pipelines.backends.threads import give_each_thread_one_element

        edits: dict[Phase, Edit] = {"flow": partial(give_each_thread_one_element, device=device)}
        if device.can(Ability.WARPGROUP_MATRICES):
            edits["executable-targets"] = partial(_enable_wgmma, device=device)
        return edits


def _target(device: Device, arch: str) -> str:
    capability = compute_capability(arch)
    ptx = next(version for since, version in _PTX_VERSIONS.items() if capability >= since)
    info = target_info(
        device,
        arch=arch,
        features=f"+ptx{ptx}",
        subgroup="shuffle|arithmetic",
        grid_width=2**31 - 1,
    )
    return f'#hal.executable.target<"cuda", "cuda-nvptx-fb", {{{info}}}>'


def _enable_wgmma(module: ir.Module, device: Device) -> None:
    """Renames Hopper to `sm_90a`, once IREE has generated its code.

    Any earlier, IREE would take that for a card older than Ampere, and drop NaN from its maxima.
    """
    from iree.compiler import ir

    from dotfuse.pipelines.iree.edits import variants_of

    for variant in variants_of(module):
        variant.attributes["target"] = ir.Attribute.parse(_target(device, "sm_90a"))


BACKEND = Cuda()
