"""The block sizes of attention, and where its tiles lie in workgroup memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, highest
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.attention.chains import (
    Chain,
    CooperativeChain,
    WarpChain,
    WarpgroupChain,
)
from dotfuse.lowering.kernels.gpu.attention.team_chains import TeamChain
from dotfuse.lowering.kernels.gpu.staging import copies_asynchronously
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.gpu.units.fma import Fma
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.shared import Layout, sums_layout

_WIDEST, _WIDEST_IN_STRIPS = 256, 512
"""The widest heads, whole and in strips. Strips need more workgroup memory than Vulkan gives."""
_DEEPEST_HELD = 160


@dataclass(frozen=True)
class Plan:
    """Two products a step: `scoring` of queries by keys, and `mixing` of weights by values."""

    unit: type[Unit]
    fragment: Fragment
    scoring: Tiling
    mixing: Tiling
    strips: int = 1
    """The workgroups that share out the columns of very wide values, each finding the scores."""
    is_short: bool = False
    """It stands for a size class of its own, for the sizes that fit one block."""
    rounds: int = 1
    """The tiles of queries that a workgroup takes in turn, if all keys fit one block."""

    @property
    def rows(self) -> int:
        return self.scoring.m * self.rounds

    @property
    def holds_queries(self) -> bool:
        """Whether they stay in registers, which leaves all workgroup memory to keys and values."""
        return self.unit in (WarpChain, CooperativeChain) and self.scoring.k <= _DEEPEST_HELD

    @property
    def slices(self) -> int:
        """The groups that divide each block's keys among them."""
        return self.mixing.groups_k

    @property
    def in_registers(self) -> bool:
        return issubclass(self.unit, Chain | TeamChain)

    def is_like(self, other: Plan) -> bool:
        return self.unit is other.unit or (self.in_registers and other.in_registers)

    @property
    def threads(self) -> int:
        return self.scoring.groups * self.fragment.threads

    @cached_property
    def queries(self) -> Layout:
        return self.unit.layout(self.scoring.m, self.scoring.k, self.fragment.a)

    @cached_property
    def keys(self) -> Layout:
        return self.unit.layout(
            self.scoring.n, self.scoring.k, self.fragment.b, self.unit is not Fma
        )

    @cached_property
    def values(self) -> Layout:
        along_depth = all(self.unit.orientations(self.fragment, is_b=True))
        return self.unit.layout(self.mixing.n, self.mixing.k, self.fragment.b, along_depth)

    @cached_property
    def weights(self) -> Layout:
        return self.unit.layout(self.mixing.m, self.mixing.k, self.fragment.a)

    @cached_property
    def sums(self) -> Layout:
        if self.in_registers:
            return Layout(self.slices * self.mixing.m, self.mixing.n, DType.F32)
        return sums_layout(self.scoring.m, max(self.scoring.n, self.mixing.n), DType.F32)

    @property
    def query_words(self) -> int:
        return 0 if self.holds_queries else self.queries.words

    @property
    def checking_start(self) -> int:
        return max(self.streamed_end, self.sums.words * (self.slices > 1))

    @property
    def streamed_end(self) -> int:
        return self.query_words + (self.keys.words + self.values.words) * self.scoring.stages

    @property
    def weights_replace_keys(self) -> bool:
        return self.weights.words <= self.keys.words

    @property
    def words(self) -> int:
        if issubclass(self.unit, TeamChain):
            return self.streamed_end
        if issubclass(self.unit, Chain):
            return self.checking_start + self.unit.checking_words
        return (
            self.streamed_end
            + self.sums.words
            + self.weights.words * (not self.weights_replace_keys)
        )

    def fits(self, device: Device) -> bool:
        return (
            self.words * WORD <= device.workgroup_memory
            and self.threads <= device.max_workgroup_threads
            and self.threads % device.subgroup_size == 0
            and self.unit.accepts(self.scoring, self.queries, self.keys)
            and self.unit.accepts(self.mixing, self.weights, self.values)
            and (self.in_registers or self._rows_split_evenly(device))
        )

    def _rows_split_evenly(self, device: Device) -> bool:
        sharing, rest = divmod(self.threads, self.scoring.m)
        shares = (self.weights.line_words, self.mixing.n // 4, device.subgroup_size)
        return not rest and all(share % sharing == 0 for share in shares)


def plan_for(
    device: Device,
    heads: Heads,
    unit: type[Unit],
    rows: int,
    block: int,
    down: int = 1,
    slices: int = 1,
    stages: int = 2,
) -> Plan | None:
    """A group has `down` rows of fragments and `block` keys. Heads are padded to fragments."""
    fragment = unit.fragment_for(device, heads.q.dtype, heads.q.dtype)
    depth, width = (ceil_div(highest(n), 16) * 16 for n in (heads.q.depth, heads.width))
    if fragment is None or rows % (fragment.m * down):
        return None
    if issubclass(unit, TeamChain):
        depth, block = (ceil_div(n, fragment.k) * fragment.k for n in (depth, block))
    elif 16 % fragment.k:
        return None
    if max(depth, width) > (_WIDEST_IN_STRIPS if unit in (WarpgroupChain, WarpChain) else _WIDEST):
        return None
    strips = ceil_div(width, _WIDEST)
    across = 2 if device.can(Ability.EMULATED) else 1
    grid = rows // (fragment.m * down), across
    if unit is Fma:  # Where memory is too short for long blocks, few workgroups are resident.
        grid = 32 if rows == 64 > block else 16, 4
    blocks = ceil_div(highest(heads.keys), block * slices)
    stages = min(stages, blocks) if copies_asynchronously(device) else 1
    scoring = Tiling(unit.name, rows, block, depth, *grid, stages=stages)
    mixing = replace(scoring, n=ceil_div(width, 16 * strips) * 16, k=block)
    if slices > 1:
        scoring = replace(scoring, n=block * slices, groups_n=slices)
        mixing = replace(mixing, k=block * slices, groups_k=slices)
    plan = Plan(unit, fragment, scoring, mixing, strips)
    return plan if plan.fits(device) else None
