"""Describing a GPU, to dotfuse and to IREE."""

from __future__ import annotations

from dotfuse.dialects.device import ALL_TYPES, Api, Device, MatrixShape
from dotfuse.dialects.ir.dtypes import DType

SUBGROUP_OPERATIONS = frozenset({"subgroup_shuffle", "subgroup_arithmetic"})

_COMPUTE = {
    DType.F64: "fp64",
    DType.F32: "fp32",
    DType.F16: "fp16",
    DType.I64: "int64",
    DType.I32: "int32",
    DType.I16: "int16",
    DType.I8: "int8",
}


def matrices(k: int, *operands: DType) -> list[MatrixShape]:
    """The 16x16xk instruction for each type of operand."""
    return [MatrixShape(16, 16, k, x, DType.F32 if x.is_float else DType.I32) for x in operands]


def card(
    api: Api,
    arch: str,
    shapes: list[MatrixShape],
    *,
    units: int,
    subgroup: int,
    kibibytes: int,
    types: frozenset[DType] = ALL_TYPES,
    features: frozenset[str] = SUBGROUP_OPERATIONS,
) -> Device:
    """A typical card of an architecture. `kibibytes` is its workgroup memory."""
    return Device(
        api=api,
        name=arch,
        arch=arch,
        types=types,
        compute_units=units,
        subgroup_size=subgroup,
        matrix_shapes=tuple(shapes),
        workgroup_memory=kibibytes * 1024,
        max_workgroup_threads=1024,
        features=features,
    )


def target_info(device: Device, *, arch: str, features: str, subgroup: str, grid_width: int) -> str:
    """The entry of an executable target that IREE's GPU code generator reads."""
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
