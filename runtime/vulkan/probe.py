"""Vulkan devices, asked through the loader: IREE does not report matrix shapes or limits."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_void_p
from functools import cache

from dotfuse.dialects.device import Device, MatrixShape
from dotfuse.dialects.errors import DeviceError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.runtime.found import Found, Kind
from dotfuse.runtime.vulkan import api

_KINDS = {2: Kind.DISCRETE_GPU, 4: Kind.SOFTWARE}
_SUBGROUP_OPERATIONS = {0x4: "subgroup_arithmetic", 0x10: "subgroup_shuffle"}
_SUBGROUP_SCOPE = 3
_COMPONENT_TYPES = {
    0: DType.F16,
    1: DType.F32,
    3: DType.I8,
    5: DType.I32,
    7: DType.U8,
    9: DType.U32,
    1000141000: DType.BF16,
}
_USUAL_COMPUTE_UNITS = 32
_NVIDIA_MATRICES = {"VK_NV_cooperative_matrix", "VK_KHR_cooperative_matrix"}
"""Only NVIDIA's own driver has the first."""
_DATA_CENTRE_WARPS = 64
"""A multiprocessor of an A100 or an H100 holds so many. NVIDIA's cards with fewer have tensor cores
that are only two to four times as fast as their f32 arithmetic."""
_PORTABILITY, _LIST_PORTABILITY = b"VK_KHR_portability_enumeration", 0x1
"""Without these, the loader hides a driver that is built on another API, such as MoltenVK."""


def find() -> list[Found]:
    """The devices that can run IREE's code: those with Vulkan 1.3."""
    handles = enumerate(physical_devices()[1])
    return [_describe(handle, ordinal) for ordinal, handle in handles if not _refusal(handle)]


def passed_over() -> list[str]:
    return list(filter(None, map(_refusal, physical_devices()[1])))


def _refusal(handle: c_void_p) -> str:
    properties = api.Properties()
    api.loader().vkGetPhysicalDeviceProperties2(handle, byref(properties))
    if (version := properties.api_version) >= api.VERSION_1_3:
        return ""
    return (
        f"{properties.name.decode(errors='replace')} has Vulkan {version >> 22}."
        f"{version >> 12 & 0x3FF}, and dotfuse needs 1.3; update its driver"
    )


@cache
def physical_devices() -> tuple[c_void_p, list[c_void_p]]:
    """An instance, which lasts as long as the process, and its devices."""
    list_devices = api.loader().vkEnumeratePhysicalDevices
    names = [_PORTABILITY] if _PORTABILITY.decode() in api.instance_extensions() else []
    info = api.InstanceInfo(
        flags=_LIST_PORTABILITY if names else 0,
        application=api.Application(name=b"dotfuse", api_version=api.VERSION_1_3),
        extensions_count=len(names),
        extensions=api.array(c_char_p, names),
    )
    try:
        instance = api.create("vkCreateInstance", byref(info), None)
    except DeviceError as error:
        raise DeviceError(
            f"the Vulkan loader found no driver ({error}); install your GPU's driver, "
            "or name its manifest in VK_DRIVER_FILES"
        ) from error
    return instance, list(map(c_void_p, api.enumerate_all(list_devices, c_void_p(), instance)))


def _describe(handle: c_void_p, ordinal: int) -> Found:
    extensions = api.extensions_of(handle)
    properties, subgroup, floats = api.Properties(), api.Subgroup(), api.FloatControls()
    sizes, allocations, dots = api.SubgroupSizes(), api.Allocations(), api.QuickDots()
    driver = api.DriverProperties()
    chain = [properties, subgroup, floats, sizes, allocations, dots, driver]
    if "VK_NV_shader_sm_builtins" in extensions:
        chain.append(api.NvidiaCores())
    elif "VK_AMD_shader_core_properties2" in extensions:
        chain.append(api.AmdCores())
    api.loader().vkGetPhysicalDeviceProperties2(handle, byref(api.chain(chain)))
    may_ask = bool(sizes.stages & api.COMPUTE_SHADER)
    is_steady = may_ask or sizes.least == sizes.most  # Otherwise no kernel knows its subgroups.
    operations = subgroup.operations if is_steady else 0
    has_matrices = is_steady and "VK_KHR_cooperative_matrix" in extensions
    powers = range(sizes.least.bit_length() - 1, sizes.most.bit_length()) if may_ask else ()
    device = Device(
        api="vulkan",
        name=properties.name.decode(errors="replace"),
        arch="",
        types=_types(handle, extensions),
        compute_units=getattr(chain[-1], "count", _USUAL_COMPUTE_UNITS),
        subgroup_size=subgroup.size,
        matrix_shapes=_matrix_shapes(handle) if has_matrices else (),
        workgroup_memory=properties.workgroup_memory,
        max_workgroup_threads=properties.workgroup_threads,
        features=frozenset(
            [name for bit, name in _SUBGROUP_OPERATIONS.items() if operations & bit]
            + [f"preserves_nan_{16 << i}" for i, does in enumerate(floats.preserves) if does]
            + (["nvidia_matrices"] if extensions >= _NVIDIA_MATRICES else [])
            + (["quick_matrices"] if getattr(chain[-1], "warps", 0) >= _DATA_CENTRE_WARPS else [])
            + (["rounds_to_even_16"] if floats.rounds_f16 else [])
            + (["packed_dots"] if dots.packed else [])
        ),
        subgroup_sizes=tuple(1 << power for power in powers),
        largest_binding=min(properties.largest_binding, allocations.largest),
        binding_alignment=properties.binding_alignment,
    )
    version = b" ".join((driver.name, driver.details)).decode(errors="replace")
    return Found(device, _KINDS.get(properties.kind, Kind.OTHER_GPU), ordinal, version)


def _types(handle: c_void_p, extensions: set[str]) -> frozenset[DType]:
    core, storage16, storage8 = api.Features(), api.Storage16(), api.Storage8()
    small, bfloat = api.SmallTypes(), api.Bfloat()
    optional = [bfloat] if "VK_KHR_shader_bfloat16" in extensions else []
    chain = api.chain([core, storage16, storage8, small, *optional])
    api.loader().vkGetPhysicalDeviceFeatures2(handle, byref(chain))
    bytes_or_less = (DType.I8, DType.U8, DType.I4, DType.U4, DType.I2, DType.U2)
    support = {
        (DType.F32, DType.I32, DType.U32): True,
        (DType.F64,): core.f64,
        (DType.I64, DType.U64): core.i64,
        (DType.F16,): small.f16 and storage16.buffers,
        (DType.BF16,): bfloat.bf16 and storage16.buffers,
        (DType.I16, DType.U16): core.i16 and storage16.buffers,
        (DType.BOOL, *bytes_or_less): small.i8 and storage8.buffers,
    }
    return frozenset(dtype for group, supported in support.items() if supported for dtype in group)


def _matrix_shapes(handle: c_void_p) -> tuple[MatrixShape, ...]:
    look_up = api.loader()["vkGetInstanceProcAddr"]
    look_up.restype = ctypes.CFUNCTYPE(ctypes.c_int, c_void_p, c_void_p, c_void_p)
    query = look_up(physical_devices()[0], b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
    shapes = (
        MatrixShape(m.m, m.n, m.k, _COMPONENT_TYPES[m.a], _COMPONENT_TYPES[m.c])
        for m in api.enumerate_all(query, api.Matrix(), handle)
        if m.scope == _SUBGROUP_SCOPE
        and not m.saturating
        and (m.a, m.c) == (m.b, m.result)
        and {m.a, m.c} <= _COMPONENT_TYPES.keys()
    )
    return tuple(dict.fromkeys(shapes))
