"""How a product is cut up: what the cost model chooses, and a tuning record stores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

Tuning: TypeAlias = Mapping[str, Mapping[str, Any]]
"""The fields of a `Tiling`, by `Problem.key`, or by the name of one `mlir_op`."""


@dataclass(frozen=True)
class Tiling:
    """A workgroup computes `m` by `n` results, `k` deep at each step, from `stages` buffers.

    Its groups (threads, subgroups or warpgroups, by the unit) form a grid over that tile. Groups
    along k sum apart and are added in the epilogue, which gives thin problems their parallelism.
    """

    unit: str
    m: int
    n: int
    k: int
    groups_m: int
    groups_n: int
    groups_k: int = 1
    stages: int = 1
    taps: int = 1
    """If above 1, a step of a convolution is `k` deep at each of so many taps. See `sliding.py`."""
    splits: int = 1
    """How many workgroups share a tile's depth. They form a cluster, and add up their sums."""
    teams: int = 1
    """How many grids of groups a persistent workgroup has. Each takes tiles of its own."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Size classes look up thousands at each sample. No text is in it, so it may be pickled."""
        grid = self.groups_m, self.groups_n, self.groups_k
        return hash((self.m, self.n, self.k, grid, self.stages, self.taps, self.splits))

    @property
    def groups(self) -> int:
        return self.groups_m * self.groups_n * self.groups_k

    @property
    def group_m(self) -> int:
        return self.m // self.groups_m

    @property
    def group_n(self) -> int:
        return self.n // self.groups_n

    @property
    def group_k(self) -> int:
        return self.k // self.groups_k
