"""The devices that `--arch` names, for compiling where they are absent."""

from __future__ import annotations

from collections.abc import Iterable

from dotfuse.dialects.device import Api, Device, MatrixShape
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.runtime.devices.cpu import X86_LEVELS

_ALL_TYPES = frozenset(DType) - {DType.TUPLE}
_VULKAN_TYPES = frozenset(
    dtype for dtype in _ALL_TYPES if not dtype.is_narrow_float or dtype is DType.F16
)
_SUBGROUPS = frozenset({"subgroup_shuffle", "subgroup_arithmetic"})
_FLOAT_CONTROLS = frozenset(f"preserves_nan_{bits}" for bits in (16, 32, 64))
_F16, _BF16, _F32, _I8 = DType.F16, DType.BF16, DType.F32, DType.I8
_FP8, _FP8_FNUZ = (DType.F8E4M3FN, DType.F8E5M2), (DType.F8E4M3FNUZ, DType.F8E5M2FNUZ)


def _matrices(k: int, *operands: DType) -> list[MatrixShape]:
    return [MatrixShape(16, 16, k, x, _F32 if x.is_float else DType.I32) for x in operands]


def _cpu(name: str, arch: str, features: Iterable[str]) -> Device:
    return Device("cpu", name, arch, _ALL_TYPES, compute_units=8, features=frozenset(features))


def _gpu(
    api: Api, arch: str, units: int, subgroup: int, kibibytes: int, matrices: list[MatrixShape]
) -> Device:
    return Device(
        api=api,
        name=arch,
        arch=arch,
        types=_VULKAN_TYPES if api == "vulkan" else _ALL_TYPES,
        compute_units=units,
        subgroup_size=subgroup,
        matrix_shapes=tuple(matrices),
        workgroup_memory=kibibytes * 1024,
        max_workgroup_threads=1024,
        features=_SUBGROUPS | _FLOAT_CONTROLS if api == "vulkan" else _SUBGROUPS,
    )


_TENSOR_CORES = _matrices(16, _F16, _I8, _BF16)
_CDNA2 = _matrices(16, _F16, _BF16, _I8) + _matrices(4, _F32)
_CDNA3 = _matrices(16, _F16, _BF16) + _matrices(32, _I8) + _matrices(4, _F32)

ARCHITECTURES: dict[str, Device] = {
    device.name: device
    for device in (
        *(_cpu(level, level, features) for level, features in X86_LEVELS.items()),
        _cpu("arm64", "generic", ["neon"]),
        _cpu("arm64-v8.2", "generic", ["neon", "fullfp16", "dotprod"]),
        _gpu("cuda", "sm_80", 108, 32, 163, _TENSOR_CORES),
        _gpu("cuda", "sm_86", 84, 32, 99, _TENSOR_CORES),
        _gpu("cuda", "sm_89", 128, 32, 99, _TENSOR_CORES),
        _gpu("cuda", "sm_90", 132, 32, 227, _TENSOR_CORES),
        _gpu("rocm", "gfx90a", 104, 64, 64, _CDNA2),
        _gpu("rocm", "gfx942", 304, 64, 64, _CDNA3 + _matrices(32, *_FP8_FNUZ)),
        _gpu("rocm", "gfx950", 256, 64, 160, _CDNA3 + _matrices(32, *_FP8)),
        _gpu("rocm", "gfx1100", 96, 32, 64, _matrices(16, _F16, _BF16, _I8)),
        _gpu("rocm", "gfx1201", 64, 32, 64, _matrices(16, _F16, _BF16, _I8, *_FP8)),
        _gpu("vulkan", "rdna3", 96, 64, 32, _matrices(16, _F16, _I8)),
        _gpu("vulkan", "ampere", 84, 32, 48, _matrices(16, _F16) + _matrices(32, _I8)),
        Device(
            api="vulkan",
            name="plain",
            arch="plain",
            types=_VULKAN_TYPES - {DType.F16, DType.F64},
            compute_units=16,
            subgroup_size=32,
            workgroup_memory=16384,
            max_workgroup_threads=128,
        ),
    )
}
