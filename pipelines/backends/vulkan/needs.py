"""What compiled shaders need of a device, read from the capabilities that they declare."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.types import storage_dtype

_TYPES = {
    DType.F64: {"Float64"},
    DType.F16: {"Float16"},
    DType.I64: {"Int64"},
    DType.I16: {"Int16", "StorageBuffer16BitAccess"},
    DType.I8: {"Int8", "StorageBuffer8BitAccess"},
}
_FEATURES = {
    "subgroup_shuffle": {"GroupNonUniformShuffle"},
    "subgroup_arithmetic": {"GroupNonUniformArithmetic"},
    "preserves_nan_16": {"Float16"},
    "preserves_nan_64": {"Float64"},
    "rounds_to_even_16": {"RoundingModeRTE"},
    "packed_dots": {"DotProduct"},  # Every device has them, but one that emulates them spills.
    "quick_matrices": set(),
}


def used_of(device: Device, capabilities: Collection[str]) -> Device:
    def is_used(signs: set[str] | None) -> bool:
        return signs is None or not signs.isdisjoint(capabilities)

    def holder(dtype: DType) -> DType:
        return dtype if dtype is DType.BF16 else storage_dtype(dtype)

    return replace(
        device,
        types=frozenset(x for x in device.types if is_used(_TYPES.get(holder(x)))),
        features=frozenset(x for x in device.features if is_used(_FEATURES.get(x))),
        matrix_shapes=device.matrix_shapes if "CooperativeMatrixKHR" in capabilities else (),
    )
