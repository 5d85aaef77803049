"""Vulkan devices, asked through the loader: IREE does not report matrix shapes or limits."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char, c_char_p, c_uint32, c_void_p
from typing import Any

from dotfuse.dialects.device import Device, MatrixShape
from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime.devices.found import Found, Kind, open_library

_VULKAN_1_3 = 1 << 22 | 3 << 12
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


def _structure(code: int, **fields: Any) -> Any:
    """A Vulkan structure, as a function that makes one. Names in `_` are fields that we skip."""
    members = [("type", c_uint32), ("next", c_void_p), *fields.items()]
    layout = type("Structure", (ctypes.Structure,), {"_fields_": members})
    return lambda **values: layout(type=code, **values)


def _words(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, c_uint32)


_Application = _structure(
    0, name=c_char_p, version=c_uint32, engine=c_char_p, **_words("engine_version", "api_version")
)
_InstanceInfo = _structure(1, flags=c_uint32, application=c_void_p, _layers=c_void_p * 4)
_Properties = _structure(
    1000059001,
    **_words("api_version", "driver_version", "vendor", "model", "kind"),
    name=c_char * 256,
    _early_limits=c_char * 236,
    workgroup_memory=c_uint32,
    _workgroup_counts=c_uint32 * 3,
    workgroup_threads=c_uint32,
    _late_limits=c_char * 292,
)
_Subgroup = _structure(1000094000, **_words("size", "stages", "operations", "_quads"))
_NvidiaCores = _structure(1000154001, **_words("count", "_warps"))
_AmdCores = _structure(1000227000, **_words("_features", "count"))
_Features = _structure(
    1000059000, _early=c_uint32 * 39, **_words("f64", "i64", "i16"), _late=c_uint32 * 13
)
_Storage16 = _structure(1000083000, buffers=c_uint32, _others=c_uint32 * 3)
_Storage8 = _structure(1000177000, buffers=c_uint32, _others=c_uint32 * 2)
_SmallTypes = _structure(1000082000, **_words("f16", "i8"))
_Bfloat = _structure(1000141000, **_words("bf16", "_dot", "_matrices"))
_Matrix = _structure(
    1000506001, **_words("m", "n", "k", "a", "b", "c", "result", "saturating", "scope")
)


class _Extension(ctypes.Structure):
    _fields_ = (("name", c_char * 256), ("version", c_uint32))


def find() -> list[Found]:
    """The devices that IREE can drive: those with Vulkan 1.3."""
    loader = open_library(
        ("libvulkan.so.1", "vulkan-1.dll", "libvulkan.1.dylib"),
        "install the Vulkan loader and your GPU's driver",
    )
    application = _Application(name=b"dotfuse", api_version=_VULKAN_1_3)
    info, instance = _InstanceInfo(application=ctypes.addressof(application)), c_void_p()
    if status := loader.vkCreateInstance(byref(info), None, byref(instance)):
        raise DeviceError(
            f"the Vulkan loader found no driver (VkResult {status}); install your GPU's driver, "
            "or name its manifest in VK_DRIVER_FILES"
        )
    # The instance is never destroyed: that would unload drivers that IREE is about to load.
    handles = _enumerate(loader.vkEnumeratePhysicalDevices, c_void_p(), instance)
    found = (_describe(loader, instance, c_void_p(h), index) for index, h in enumerate(handles))
    return [item for item in found if item]


def _describe(loader: Any, instance: c_void_p, handle: c_void_p, ordinal: int) -> Found | None:
    listed = _enumerate(loader.vkEnumerateDeviceExtensionProperties, _Extension(), handle, None)
    extensions = {extension.name.decode() for extension in listed}
    properties, subgroup = _Properties(), _Subgroup()
    chain = [properties, subgroup]
    if "VK_NV_shader_sm_builtins" in extensions:
        chain.append(_NvidiaCores())
    elif "VK_AMD_shader_core_properties2" in extensions:
        chain.append(_AmdCores())
    _query(loader.vkGetPhysicalDeviceProperties2, handle, chain)
    if properties.api_version < _VULKAN_1_3:
        return None
    types = _types(loader, handle, extensions)
    has_matrices = "VK_KHR_cooperative_matrix" in extensions
    device = Device(
        api="vulkan",
        name=properties.name.decode(errors="replace"),
        arch="",
        types=types,
        compute_units=getattr(chain[-1], "count", _USUAL_COMPUTE_UNITS),
        subgroup_size=subgroup.size,
        matrix_shapes=_matrix_shapes(loader, instance, handle) if has_matrices else (),
        workgroup_memory=properties.workgroup_memory,
        max_workgroup_threads=properties.workgroup_threads,
        features=frozenset(
            name for bit, name in _SUBGROUP_OPERATIONS.items() if subgroup.operations & bit
        ),
    )
    return Found(device, _KINDS.get(properties.kind, Kind.OTHER_GPU), ordinal)


def _types(loader: Any, handle: c_void_p, extensions: set[str]) -> frozenset[DType]:
    core, storage16, storage8 = _Features(), _Storage16(), _Storage8()
    small, bfloat = _SmallTypes(), _Bfloat()
    optional = [bfloat] if "VK_KHR_shader_bfloat16" in extensions else []
    _query(
        loader.vkGetPhysicalDeviceFeatures2, handle, [core, storage16, storage8, small, *optional]
    )
    support = {
        (DType.F32, DType.I32, DType.U32): True,
        (DType.F64,): core.f64,
        (DType.I64, DType.U64): core.i64,
        (DType.F16,): small.f16 and storage16.buffers,
        (DType.BF16,): bfloat.bf16 and storage16.buffers,
        (DType.I16, DType.U16): core.i16 and storage16.buffers,
        (DType.I8, DType.U8, DType.BOOL, DType.I4, DType.U4): small.i8 and storage8.buffers,
    }
    return frozenset(dtype for group, supported in support.items() if supported for dtype in group)


def _matrix_shapes(loader: Any, instance: c_void_p, handle: c_void_p) -> tuple[MatrixShape, ...]:
    loader.vkGetInstanceProcAddr.restype = ctypes.CFUNCTYPE(ctypes.c_int, *[c_void_p] * 3)
    name = b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
    shapes = (
        MatrixShape(m.m, m.n, m.k, _COMPONENT_TYPES[m.a], _COMPONENT_TYPES[m.c])
        for m in _enumerate(loader.vkGetInstanceProcAddr(instance, name), _Matrix(), handle)
        if m.scope == _SUBGROUP_SCOPE
        and not m.saturating
        and (m.a, m.c) == (m.b, m.result)
        and {m.a, m.c} <= _COMPONENT_TYPES.keys()
    )
    return tuple(dict.fromkeys(shapes))


def _query(function: Any, handle: c_void_p, chain: list[Any]) -> None:
    for structure, following in zip(chain, chain[1:], strict=False):
        structure.next = ctypes.addressof(following)
    function(handle, byref(chain[0]))


def _enumerate(function: Any, blank: Any, *arguments: Any) -> list[Any]:
    """Vulkan's two calls: the first for the count, the second to fill in copies of `blank`."""
    count = c_uint32()
    function(*arguments, byref(count), None)
    items = (type(blank) * count.value)(*[blank] * count.value)
    function(*arguments, byref(count), items)
    return list(items[: count.value])
