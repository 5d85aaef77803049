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
_PTX_VERSIONS = {121: 88, 120: 87, 110: 90, 103: 88, 100: 86, 90: 81, 89: 78, 0: 76}
"""The first version of PTX that has all that kernels for each compute capability use."""
_TURING, _AMPERE, _HOPPER = 75, 80, 90
_FOR_DATA_CENTRES = (_AMPERE, _HOPPER, 100, 103)


class Cuda(Backend):
    driver = "cuda"
    architectures = (
        card("cuda", "sm_75", _TENSOR_CORES[:2], units=40, subgroup=32, kibibytes=64),
        # An A100 has 163 KiB, but this code is also for the later cards that have 99.
        card("cuda", "sm_80", _TENSOR_CORES, units=108, subgroup=32, kibibytes=99),
        card("cuda", "sm_86", _TENSOR_CORES, units=84, subgroup=32, kibibytes=99),
        card("cuda", "sm_89", _TENSOR_CORES, units=128, subgroup=32, kibibytes=99),
        card("cuda", "sm_90", _TENSOR_CORES, units=132, subgroup=32, kibibytes=227),
        card("cuda", "sm_100", _TENSOR_CORES, units=148, subgroup=32, kibibytes=227),
        card("cuda", "sm_120", _TENSOR_CORES, units=84, subgroup=32, kibibytes=99),
    )
    aliases: ClassVar[Mapping[str, str]] = {"sm_90a": "sm_90"}
    assembly_suffixes = (".ptx",)

    def abilities(self, device: Device) -> set[Ability]:
        capability = compute_capability(device.arch)
        found = {Ability.LONG_GRIDS, Ability.PTX}
        if capability == _TURING:
            found.add(Ability.SHALLOW_MATRICES)
        if capability >= _AMPERE:
            found |= {Ability.ASYNC_COPIES, Ability.WARP_MATRICES, Ability.TF32}
        if capability >= _HOPPER:
            found.add(Ability.EARLY_START)
        if capability in _FOR_DATA_CENTRES:
            found.add(Ability.QUICK_MATRICES)
        if capability == _HOPPER:
            found |= {Ability.CLUSTERS, Ability.WARPGROUP_MATRICES}
        return found

    def executable_target(self, device: Device) -> str:
        """IREE drops NaN from maxima before Ampere, and for a name such as `sm_90a` that it
        cannot read. So those cards get their names once it has generated their code."""
        is_old = compute_capability(device.arch) < _AMPERE
        return _target(device, f"sm_{_AMPERE}" if is_old else device.arch)

    def edits(self, device: Device) -> dict[Phase, Edit]:
        from dotfuse.pipelines.backends.threads import give_each_thread_one_element

        edits: dict[Phase, Edit] = {"flow": partial(give_each_thread_one_element, device=device)}
        if device.can(Ability.WARPGROUP_MATRICES):
            edits["executable-targets"] = partial(_rename, target=_target(device, "sm_90a"))
        elif compute_capability(device.arch) < _AMPERE:
            edits["executable-targets"] = partial(_rename, target=_target(device, device.arch))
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


def _rename(module: ir.Module, target: str) -> None:
    from iree.compiler import ir

    from dotfuse.pipelines.iree.edits import variants_of

    for variant in variants_of(module):
        variant.attributes["target"] = ir.Attribute.parse(target)


BACKEND = Cuda()
