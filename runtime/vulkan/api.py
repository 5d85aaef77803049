"""The parts of Vulkan's C interface that dotfuse uses. Fields that it skips start with `_`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from ctypes import byref, c_char, c_char_p, c_uint32, c_uint64, c_void_p
from functools import cache
from itertools import pairwise
from typing import Any

from dotfuse.dialects.errors import DeviceError
from dotfuse.runtime.failures import OutOfMemoryError
from dotfuse.runtime.libraries import open_library

VERSION_1_3 = 1 << 22 | 3 << 12
STORAGE_BUFFER = 7
COMPUTE_SHADER = 0x20
_OUT_OF_MEMORY = [-1, -2]
_RESULTS = {
    -1: "OUT_OF_HOST_MEMORY",
    -2: "OUT_OF_DEVICE_MEMORY",
    -3: "INITIALIZATION_FAILED",
    -4: "DEVICE_LOST",
    -9: "INCOMPATIBLE_DRIVER",
    -13: "UNKNOWN",
}


def _plain(**fields: Any) -> Any:
    """A structure, as a function that makes one. What its pointers are given, it keeps alive."""
    layout = type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})

    def make(**values: Any) -> Any:
        structure = layout()
        structure.kept = values
        for name, value in values.items():
            is_pointee = isinstance(value, ctypes.Structure | ctypes.Array)
            is_pointer = is_pointee and fields[name] is c_void_p
            setattr(structure, name, ctypes.addressof(value) if is_pointer else value)
        return structure

    make.layout = layout  # type: ignore[attr-defined]
    return make


def _typed(code: int, /, **fields: Any) -> Any:
    """One that starts with its type and the next in a chain."""
    plain = _plain(type=c_uint32, next=c_void_p, **fields)

    def make(**values: Any) -> Any:
        return plain(type=code, **values)

    make.layout = plain.layout  # type: ignore[attr-defined]
    return make


def _words(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, c_uint32)


def _list(name: str) -> dict[str, Any]:
    return {f"{name}_count": c_uint32, name: c_void_p}


# Instances and physical devices.
Application = _typed(
    0, name=c_char_p, _version=c_uint32, _engine=c_char_p, **_words("_release", "api_version")
)
InstanceInfo = _typed(
    1, flags=c_uint32, application=c_void_p, **_list("_layers"), **_list("extensions")
)
Extension = _plain(name=c_char * 256, _version=c_uint32)
Properties = _typed(
    1000059001,
    **_words("api_version", "_driver", "_vendor", "_model", "kind"),
    name=c_char * 256,
    _early_limits=c_char * 48,
    largest_binding=c_uint32,
    _resource_limits=c_char * 184,
    workgroup_memory=c_uint32,
    workgroup_counts=c_uint32 * 3,
    workgroup_threads=c_uint32,
    _graphics_limits=c_char * 92,
    binding_alignment=c_uint64,
    _late_limits=c_char * 192,
)
DriverProperties = _typed(
    1000196000, _id=c_uint32, name=c_char * 256, details=c_char * 256, _conformance=c_uint32
)
Allocations = _typed(1000168000, _descriptors=c_uint32, largest=c_uint64)
SubgroupSizes = _typed(1000225000, **_words("least", "most", "_subgroups", "stages"))
QuickDots = _typed(1000280001, _unpacked=c_uint32 * 4, packed=c_uint32, _rest=c_uint32 * 25)
Subgroup = _typed(1000094000, **_words("size", "_stages", "operations", "_quads"))
FloatControls = _typed(
    1000197000,
    _modes=c_uint32 * 2,
    preserves=c_uint32 * 3,
    _subnormals=c_uint32 * 6,
    rounds_f16=c_uint32,
    _rest=c_uint32 * 5,
)
NvidiaCores = _typed(1000154001, **_words("count", "warps"))
AmdCores = _typed(1000227000, **_words("_features", "count"))
Matrix = _typed(1000506001, **_words("m", "n", "k", "a", "b", "c", "result", "saturating", "scope"))
QueueFamily = _plain(flags=c_uint32, _rest=c_uint32 * 5)
MemoryProperties = _plain(count=c_uint32, flags_and_heaps=c_uint32 * 64, _heaps=c_uint64 * 32)

# Features. Each is queried, then handed back to enable it.
Features = _typed(
    1000059000, _early=c_uint32 * 39, **_words("f64", "i64", "i16"), _late=c_uint32 * 13
)
Storage16 = _typed(1000083000, buffers=c_uint32, _others=c_uint32 * 3)
Storage8 = _typed(1000177000, buffers=c_uint32, _others=c_uint32 * 2)
SmallTypes = _typed(1000082000, **_words("f16", "i8"))
Bfloat = _typed(1000141000, **_words("bf16", "_dot", "_matrices"))
Matrices = _typed(1000506000, **_words("_matrices", "robust_access"))
PipelineRobustness = _typed(1000068001, _supported=c_uint32)
SubgroupTypes = _typed(1000175000, _supported=c_uint32)
SubgroupControl = _typed(1000225002, _supported=c_uint32 * 2)
ScalarLayout = _typed(1000221000, _supported=c_uint32)
MemoryModel = _typed(1000211000, _supported=c_uint32 * 3)
IntegerDot = _typed(1000280000, _supported=c_uint32)
Timelines = _typed(1000207000, _supported=c_uint32)

# Devices and memory.
QueueInfo = _typed(2, **_words("_flags", "family", "count"), priorities=c_void_p)
DeviceInfo = _typed(
    3, _flags=c_uint32, **_list("queues"), **_list("_layers"), **_list("extensions"), _old=c_void_p
)
BufferInfo = _typed(
    12, _flags=c_uint32, size=c_uint64, **_words("usage", "_sharing"), **_list("_families")
)
MemoryNeeds = _plain(size=c_uint64, alignment=c_uint64, allowed=c_uint32)
MemoryInfo = _typed(5, size=c_uint64, memory_type=c_uint32)

# Pipelines and their arguments.
ShaderInfo = _typed(16, _flags=c_uint32, size=c_uint64, code=c_char_p)
Binding = _plain(**_words("binding", "kind", "count", "stages"), _samplers=c_void_p)
SetLayoutInfo = _typed(32, _flags=c_uint32, **_list("bindings"))
LayoutInfo = _typed(30, _flags=c_uint32, **_list("sets"), **_list("constants"))
SubgroupSize = _typed(1000225001, size=c_uint32)
ShaderStage = _typed(
    18, **_words("_flags", "stage"), module=c_void_p, name=c_char_p, _rest=c_void_p
)
Robustness = _typed(1000068000, **_words("storage_buffers", "_uniforms", "_vertices", "_images"))
PipelineInfo = _typed(
    29, _flags=c_uint32, stage=ShaderStage.layout, layout=c_void_p, _base=c_void_p * 2
)
SetPoolInfo = _typed(33, **_words("_flags", "sets"), **_list("sizes"))
SetInfo = _typed(34, pool=c_void_p, **_list("layouts"))
SetWrite = _typed(
    35,
    target=c_void_p,
    **_words("_binding", "_element", "count", "kind"),
    _images=c_void_p,
    buffers=c_void_p,
    _views=c_void_p,
)

# Commands.
CommandPoolInfo = _typed(39, **_words("flags", "family"))
CommandBufferInfo = _typed(40, pool=c_void_p, **_words("_level", "count"))
BeginInfo = _typed(42, flags=c_uint32, _inherited=c_void_p)
Barrier = _typed(46, **_words("written", "accessed"))
SemaphoreInfo = _typed(9, _flags=c_uint32)
SemaphoreKind = _typed(1000207002, kind=c_uint32, _first_value=c_uint64)
SignalledValues = _typed(1000207003, **_list("_awaited"), **_list("values"))
WaitInfo = _typed(1000207004, _flags=c_uint32, **_list("semaphores"), values=c_void_p)
SubmitInfo = _typed(4, **_list("_waits"), _stages=c_void_p, **_list("commands"), **_list("signals"))


@cache
def loader() -> Any:
    names = ("libvulkan.so.1", "vulkan-1.dll", "libvulkan.1.dylib")
    return open_library(names, "install the Vulkan loader and your GPU's driver")


def check(name: str, *arguments: Any) -> int:
    """Calls a function that returns a VkResult."""
    result: int = getattr(loader(), name)(*arguments)
    if result < 0:
        raise failure(name, result)
    return result


def failure(name: str, result: int) -> DeviceError:
    kind = OutOfMemoryError if result in _OUT_OF_MEMORY else DeviceError
    return kind(f"{name} failed: {_RESULTS.get(result, result)}")


def create(name: str, *arguments: Any) -> c_void_p:
    """Calls a function whose last argument receives a handle."""
    handle = c_void_p()
    check(name, *arguments, byref(handle))
    return handle


def array(kind: Any, items: Sequence[Any]) -> Any:
    return (getattr(kind, "layout", kind) * len(items))(*items)


def chain(structures: Sequence[Any]) -> Any:
    """Links the structures, which the caller keeps alive, and gives the first."""
    for structure, following in pairwise(structures):
        structure.next = ctypes.addressof(following)
    return structures[0]


def enumerate_all(function: Callable[..., object], blank: Any, *arguments: Any) -> list[Any]:
    """Vulkan's two calls: the first for the count, the second to fill in copies of `blank`."""
    count = c_uint32()
    function(*arguments, byref(count), None)
    items = array(type(blank), [blank] * count.value)
    function(*arguments, byref(count), items)
    return list(items[: count.value])


def extensions_of(physical: c_void_p) -> set[str]:
    return _extensions(loader().vkEnumerateDeviceExtensionProperties, physical)


def instance_extensions() -> set[str]:
    return _extensions(loader().vkEnumerateInstanceExtensionProperties)


def _extensions(function: Callable[..., object], *owner: c_void_p) -> set[str]:
    return {found.name.decode() for found in enumerate_all(function, Extension(), *owner, None)}
