"""What every main loop offers, and how a workgroup's tile is shared out."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.index import Index, unflatten
from dotfuse.lowering.kernels.shared import PANEL, Layout, Shared, Tile


@dataclass(frozen=True)
class Fragment:
    """The smallest product that one group computes, and the types that it reads and sums in."""

    m: int
    n: int
    k: int
    threads: int
    a: DType
    b: DType

    @property
    def sums(self) -> DType:
        return DType.F32 if self.a.is_float else DType.I32


@dataclass(frozen=True)
class Background:
    """Of a unit whose `multiply` only starts the work."""

    lag: int
    wait: Callable[[], object]
    """Returns when all but the last `lag` steps are done."""


def matrix_type(dtype: DType) -> DType:
    """fp8 widens exactly to f16, whose matrix instructions keep full f32 sums."""
    return DType.F16 if dtype.is_float and dtype.size == 1 else dtype


class Unit(ABC):
    name: ClassVar[str]
    swizzles: ClassVar[bool] = False
    """Whether it can read swizzled tiles, which fill much faster than padded ones."""
    reorders_rows: ClassVar[bool] = False
    """Whether it follows B's `Loader.row_of` itself, where a loader cannot: across the depth.
    That is for clusters, which need it, and gains nothing elsewhere."""
    least_depth: ClassVar[int] = 1
    """Of the products that it is chosen for."""

    def __init__(self, shared: Shared, thread: Index, tiling: Tiling, fragment: Fragment) -> None:
        self.shared, self.kernel = shared, shared.kernel
        self.tiling, self.fragment = tiling, fragment
        group, self.member = divmod(thread, fragment.threads)
        self.slice, self.band, self.strip = unflatten(
            group, (tiling.groups_k, tiling.groups_m, tiling.groups_n)
        )
        self.first_row = self.band * tiling.group_m
        self.first_column = self.strip * tiling.group_n
        self.first_k = self.slice * tiling.group_k
        self.down, self.across = tiling.group_m // fragment.m, tiling.group_n // fragment.n

    @staticmethod
    @abstractmethod
    def fragment_for(device: Device, a: DType, b: DType) -> Fragment | None:
        """How this unit multiplies operands of these types on a device, if it can."""

    @staticmethod
    def orientations(fragment: Fragment, is_b: bool) -> tuple[bool, ...]:
        """The values of `Layout.along_depth` that it can read, the preferred one first."""
        return (True, False) if fragment.a.size == 2 else (True,)

    @classmethod
    def layout(cls, rows: int, depth: int, dtype: DType, along_depth: bool = True) -> Layout:
        padded = Layout(rows, depth, dtype, along_depth)
        swizzled = cls.swizzles and padded.line_words % PANEL == 0
        return replace(padded, padding=0) if swizzled else padded

    @staticmethod
    def accepts(tiling: Tiling, a: Layout, b: Layout) -> bool:
        """Any limit on tiles, beyond being made of whole fragments."""
        return True

    @classmethod
    def suits_windows(cls, tiling: Tiling) -> bool:
        """Whether it leaves the registers that loading a convolution's padded windows takes."""
        return True

    @classmethod
    def spare_words(cls, tiling: Tiling, a: Layout, b: Layout) -> int:
        """The workgroup memory that it needs beside the operands' tiles."""
        return 0

    @classmethod
    def held_registers(cls, tiling: Tiling, fragment: Fragment) -> int:
        """What a thread holds beside its sums while it multiplies."""
        operands = (tiling.group_m + tiling.group_n) * fragment.k * fragment.a.size
        return 0 if cls.background(tiling) else operands // (4 * fragment.threads)

    @classmethod
    def variants(cls, tiling: Tiling, device: Device) -> list[Tiling]:
        """What is worth trying in place of one of the usual tilings."""
        return [tiling]

    @staticmethod
    def background(tiling: Tiling) -> Background | None:
        return None

    @abstractmethod
    def zeros(self) -> Values:
        """This group's accumulators."""

    @abstractmethod
    def multiply(self, a: Tile, b: Tile, sums: Values) -> Values: ...

    def settle(self, sums: Values) -> Values:
        """Waits for products that are still in flight."""
        return sums

    @abstractmethod
    def spill(self, sums: Values, to: Tile, fragments: range) -> None:
        """Writes some rows of fragments: each group's in a block, in the order (slice, band)."""

    def _spill_row(self, fragments: range) -> Index:
        return (self.slice * self.tiling.groups_m + self.band) * (len(fragments) * self.fragment.m)
