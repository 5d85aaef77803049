"""A plain description of a device: all that the compiler may assume about it."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, TypeAlias, get_args

from dotfuse.dialects.ir.dtypes import DType

Api: TypeAlias = Literal["cpu", "vulkan", "rocm", "cuda"]
"""Each names a module of `pipelines/backends` and a folder of `runtime`. Where two can drive one
card, the later is preferred."""

F32Products: TypeAlias = Literal["plain", "split", "tf32"]

APIS: tuple[Api, ...] = get_args(Api)
ALL_TYPES = frozenset(DType) - {DType.TUPLE}


class Ability(StrEnum):
    """What code for a device may use. Its back end states these, and one not stated is absent."""

    HOST_CODE = auto()
    """It is the host's cores: a workgroup is one thread with a stack, and indices have 64 bits."""
    LONG_GRIDS = auto()
    """One axis of a grid may have more than 65,535 workgroups."""
    EMULATED = auto()
    """It is a GPU made of a CPU's vector lanes, where long kernels take minutes to load."""
    SPIRV = auto()
    """Its code passes through SPIR-V, with that dialect's instructions and IREE's faults in it."""
    PTX = auto()
    """Its kernels may hold inline PTX."""
    ASYNC_COPIES = auto()
    """PTX's `cp.async`."""
    WARP_MATRICES = auto()
    """PTX's `mma.sync` and `ldmatrix`."""
    SHALLOW_MATRICES = auto()
    """`ldmatrix`, and Turing's smaller shapes of `mma.sync`, which take no bf16."""
    WARPGROUP_MATRICES = auto()
    """PTX's `wgmma`."""
    QUICK_MATRICES = auto()
    """Its matrix instructions multiply bf16 at least eight times as fast as its threads do f32."""
    TF32 = auto()
    """It multiplies f32 faster if it may round the operands, to no fewer than 11 bits."""
    MATRIX_LANES = auto()
    """Its cooperative matrices of 16 by 16 give each lane the elements that `mma.sync` does."""
    PACKED_DOTS = auto()
    """SPIR-V's sums of four products of bytes are its quickest way to multiply them."""
    EARLY_START = auto()
    """A kernel may start before the one ahead of it has ended, and wait for it itself."""
    CLUSTERS = auto()
    """Up to 8 workgroups may run together, and read each other's memory."""
    AMDGPU = auto()
    """Its kernels may hold the `amdgpu` and `rocdl` dialects."""
    MFMA = auto()
    """The matrix instructions of AMD's CDNA."""
    WMMA = auto()
    """Those of RDNA."""
    TWIN_TEAMS = auto()
    """Its WMMA wants the same operands in both halves of a subgroup, as on RDNA 3."""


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
    """A description of a processor, which holds all that the compiler may assume about it.

    `dotfuse.runtime.devices.probe` lists those in this machine, and `get_target` and `load` take
    one as `device`. Make one yourself only to compile for hardware that no `arch` names.
    """

    api: Api
    """The target that drives it: `cpu`, `vulkan`, `rocm` or `cuda`."""
    name: str
    """What people call it, such as `NVIDIA H100 80GB HBM3`."""
    arch: str
    """Such as `sm_90`, `gfx942`, `rdna3` or LLVM's name of a CPU. Vulkan's probe leaves it empty.
    """
    types: frozenset[DType]
    """The set of `DType`s that it can store and compute."""
    compute_units: int
    """How many multiprocessors or cores it has. This guides tiling, and changes no result."""
    subgroup_size: int = 1
    """How many threads it runs in step."""
    matrix_shapes: tuple[MatrixShape, ...] = ()
    """The sizes and types that its matrix instructions multiply."""
    workgroup_memory: int = 0
    """How many bytes of memory the threads of one workgroup may share."""
    max_workgroup_threads: int = 1
    """How many threads one workgroup may have."""
    features: frozenset[str] = frozenset()
    """LLVM feature names (`avx2`, `fma`) on a CPU; `subgroup_shuffle` on a GPU that has it."""
    subgroup_sizes: tuple[int, ...] = ()
    """The sizes of subgroup that a kernel may ask a Vulkan driver for."""
    largest_binding: int = 0
    """The most bytes of one tensor that a kernel may be given, or 0 if no limit is known."""
    binding_alignment: int = 1
    """Such a tensor must start at a multiple of this many bytes in its buffer."""
    core_cache: int = 0
    """How many bytes of second-level cache each core of a CPU has, or 0 if that is not known."""
    f32_products: F32Products = "split"
    """How its matrix instructions may serve f32. `get_target` sets this from its arguments."""
    abilities: frozenset[Ability] = field(default=frozenset(), compare=False)
    """These follow from the other fields. A target fills them in for its devices."""

    def can(self, ability: Ability) -> bool:
        return ability in self.abilities
