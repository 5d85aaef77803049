"""Finding what the host's processor has."""

from __future__ import annotations

import os
import platform
from pathlib import Path

from dotfuse.dialects.device import ALL_TYPES, Device
from dotfuse.runtime.found import Found, Kind

# LLVM's name for each feature that matters, and Linux's.
_X86 = {
    "sse2": "sse2",
    "sse3": "pni",
    "ssse3": "ssse3",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "popcnt": "popcnt",
    "avx": "avx",
    "avx2": "avx2",
    "fma": "fma",
    "f16c": "f16c",
    "bmi": "bmi1",
    "bmi2": "bmi2",
    "lzcnt": "abm",
    "movbe": "movbe",
    "avxvnni": "avx_vnni",
    "avx512f": "avx512f",
    "avx512bw": "avx512bw",
    "avx512cd": "avx512cd",
    "avx512dq": "avx512dq",
    "avx512vl": "avx512vl",
    "avx512vnni": "avx512_vnni",
    "avx512bf16": "avx512_bf16",
    "avx512fp16": "avx512_fp16",
}
_ARM = {
    "neon": "asimd",
    "fullfp16": "asimdhp",
    "dotprod": "asimddp",
    "i8mm": "i8mm",
    "bf16": "bf16",
}

_V2 = frozenset({"sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
X86_LEVELS = {"x86-64-v4": _V4, "x86-64-v3": _V3, "x86-64-v2": _V2, "x86-64": frozenset({"sse2"})}


def find() -> list[Found]:
    """Its `arch` is a generic LLVM CPU, so that `features` is all that compiled code may use.

    Only Linux lists features; elsewhere the processor is taken to have its baseline.
    """
    info = _cpuinfo()
    flags = set((info.get("flags") or info.get("Features", "")).split())
    if platform.machine().lower() in ("aarch64", "arm64"):
        features = frozenset(name for name, flag in _ARM.items() if flag in flags) | {"neon"}
        arch = "generic"
    else:
        features = frozenset(name for name, flag in _X86.items() if flag in flags) | {"sse2"}
        arch = next(level for level, needed in X86_LEVELS.items() if needed <= features)
    name = info.get("model name") or platform.machine()
    device = Device("cpu", name, arch, ALL_TYPES, _usable_cores(), features=features)
    return [Found(device, Kind.CPU)]


def _cpuinfo() -> dict[str, str]:
    """The fields of the first processor."""
    path = Path("/proc/cpuinfo")
    first = path.read_text().split("\n\n")[0] if path.exists() else ""
    fields = (line.partition(":") for line in first.splitlines())
    return {name.strip(): value.strip() for name, _, value in fields}


def _usable_cores() -> int:
    """Physical cores that this process may run on."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cores = set()
    for thread in os.sched_getaffinity(0):
        siblings = Path(f"/sys/devices/system/cpu/cpu{thread}/topology/thread_siblings_list")
        cores.add(siblings.read_text() if siblings.exists() else str(thread))
    return len(cores)
