"""Finding what the host's processor has."""

from __future__ import annotations

import ctypes
import math
import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from dotfuse.dialects.device import ALL_TYPES, Device
from dotfuse.runtime.found import Found, Kind

# LLVM's name for each feature that matters, then Linux's, then numpy's if it has one.
_X86 = {
    "sse2": ("sse2", "SSE2"),
    "sse3": ("pni", "SSE3"),
    "ssse3": ("ssse3", "SSSE3"),
    "sse4.1": ("sse4_1", "SSE41"),
    "sse4.2": ("sse4_2", "SSE42"),
    "popcnt": ("popcnt", "POPCNT"),
    "avx": ("avx", "AVX"),
    "avx2": ("avx2", "AVX2"),
    "fma": ("fma", "FMA3"),
    "f16c": ("f16c", "F16C"),
    "bmi": ("bmi1", "BMI"),
    "bmi2": ("bmi2", "BMI2"),
    "lzcnt": ("abm", "LZCNT"),
    "movbe": ("movbe", "MOVBE"),
    "avxvnni": ("avx_vnni", ""),
    "avx512f": ("avx512f", "AVX512F"),
    "avx512bw": ("avx512bw", "AVX512BW"),
    "avx512cd": ("avx512cd", "AVX512CD"),
    "avx512dq": ("avx512dq", "AVX512DQ"),
    "avx512vl": ("avx512vl", "AVX512VL"),
    "avx512vnni": ("avx512_vnni", "AVX512VNNI"),
    "avx512bf16": ("avx512_bf16", "AVX512BF16"),
    "avx512fp16": ("avx512_fp16", "AVX512FP16"),
    "amx-tile": ("amx_tile", ""),
    "amx-int8": ("amx_int8", ""),
    "amx-bf16": ("amx_bf16", ""),
}
_ARM = {
    "neon": ("asimd", "ASIMD"),
    "fullfp16": ("asimdhp", "ASIMDHP"),
    "dotprod": ("asimddp", "ASIMDDP"),
    "i8mm": ("i8mm", ""),
    "bf16": ("bf16", ""),
}
_ARCH_PRCTL, _REQUEST_STATE, _TILE_STATE = 158, 0x1023, 18
_LEVEL2_CACHE_SIZE = 191
"""glibc's number for it in `sysconf`."""
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
"""Where versions 2 and 1 of cgroups give a container's CPU time, and the period that it is for."""
_WITH_AVX2 = ("BMI", "BMI2", "LZCNT", "MOVBE")
"""Older releases of numpy do not list these, which every processor with AVX2 has."""

_V2 = frozenset({"sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
X86_LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "x86-64": frozenset({"sse2"})}


def find() -> list[Found]:
    """The host's CPU. Its `arch` is a generic one, so code may use only what `features` lists."""
    info = _cpuinfo()
    if platform.machine().lower() in ("aarch64", "arm64"):
        features = _features(_ARM, info.get("Features")) | {"neon"}
        arch = "generic"
    else:
        features = _features(_X86, info.get("flags")) | {"sse2"}
        if (amx := {name for name in features if name.startswith("amx")}) and not _may_use_tiles():
            features -= amx
        arch = next(level for level, needed in X86_LEVELS.items() if needed <= features)
    name = info.get("model name") or platform.processor() or platform.machine()
    device = Device(
        "cpu", name, arch, ALL_TYPES, _usable_cores(), features=features, core_cache=_core_cache()
    )
    return [Found(device, Kind.CPU)]


def _features(names: Mapping[str, tuple[str, str]], listed: str | None) -> frozenset[str]:
    """The features that Linux lists. On other systems, they are those that numpy has detected."""
    if listed:
        return frozenset(name for name, (flag, _) in names.items() if flag in listed.split())
    found = getattr(import_module("numpy._core._multiarray_umath"), "__cpu_features__", {})
    found = dict.fromkeys(_WITH_AVX2, found.get("AVX2")) | found
    return frozenset(name for name, (_, flag) in names.items() if found.get(flag))


def _may_use_tiles() -> bool:
    """Linux kills a process that touches AMX's registers without having asked for them."""
    return bool(ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_STATE, _TILE_STATE) == 0)


def _core_cache() -> int:
    """The bytes of the second-level cache. glibc knows them on x86, and Linux lists them on Arm."""
    with suppress(OSError, ValueError):
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) << 10
    with suppress(OSError, ValueError, AttributeError):
        return max(os.sysconf(_LEVEL2_CACHE_SIZE), 0)
    return 0


def _cpuinfo() -> dict[str, str]:
    """The fields of the first processor."""
    path = Path("/proc/cpuinfo")
    first = path.read_text().split("\n\n")[0] if path.exists() else ""
    fields = (line.partition(":") for line in first.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def _usable_cores() -> int:
    """Physical cores that this process may run on, and has the time for."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = set()
    for thread in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{thread}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(thread))
    return min(len(cores), _quota() or len(cores))


def _quota() -> int | None:
    """A container's CPU time in cores, if it is limited. More threads would spin it away."""
    for names in _QUOTA_FILES:
        with suppress(OSError, ValueError):
            time, period = map(int, " ".join((_CGROUP / x).read_text() for x in names).split())
            return math.ceil(time / period) if time > 0 else None
    return None
