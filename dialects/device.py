"""A plain description of a device: all that the compiler may assume about it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from dotfuse.dialects.ir.dtypes import DType

Api: TypeAlias = Literal["cpu", "vulkan", "rocm", "cuda"]


@dataclass(frozen=True)
class MatrixShape:
    """One matrix instruction of a subgroup: (m x k) times (k x n), added into `accumulator`."""

    m: int
    n: int
    k: int
    operand: DType
    accumulator: DType


@dataclass(frozen=True)
class Device:
    api: Api
    name: str
    """What people call it, such as `NVIDIA H100 80GB HBM3`."""
    arch: str
    """`sm_90`, `gfx942`, `rdna3` or an LLVM CPU name; empty for a probed Vulkan device."""
    types: frozenset[DType]
    """The element types that it can store and compute."""
    compute_units: int
    """Multiprocessors, or cores. A hint for tiling: no result depends on it."""
    subgroup_size: int = 1
    matrix_shapes: tuple[MatrixShape, ...] = ()
    workgroup_memory: int = 0
    """Bytes that one workgroup may share."""
    max_workgroup_threads: int = 1
    features: frozenset[str] = frozenset()
    """LLVM feature names (`avx2`, `fma`) on a CPU; `subgroup_shuffle` on a GPU that has it."""
