"""One way to tile a product: the resources that it takes, and whether a device allows it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu import clusters, split, units
from dotfuse.lowering.kernels.gpu.epilogue import scratch_layout
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.sliding import Line
from dotfuse.lowering.kernels.gpu.staging import copies_asynchronously
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.gpu.units.direct import Direct
from dotfuse.lowering.kernels.gpu.units.nvidia import (
    FP8_TYPES,
    WARPGROUP,
    KnownLanes,
    PersistentWgmma,
    Wgmma,
)
from dotfuse.lowering.kernels.shared import Layout

UNITS = units.UNITS | split.UNITS
REGISTERS = 65536
"""Of a multiprocessor."""
_LARGEST_CLUSTER = 8
_BESIDE_SUMS = 40


@dataclass(frozen=True)
class Plan:
    problem: Problem
    device: Device
    tiling: Tiling
    fragment: Fragment

    @property
    def unit(self) -> type[Unit]:
        return UNITS[self.tiling.unit]

    @cached_property
    def a(self) -> Layout:
        if self.tiling.taps > 1:
            return self.line.layouts(self.tiling, self.fragment)[0]
        return self._layout(self.tiling.m, self.fragment.a, self.problem.a_runs, is_b=False)

    @cached_property
    def b(self) -> Layout:
        if self.tiling.taps > 1:
            return self.line.layouts(self.tiling, self.fragment)[1]
        return self._layout(self.tiling.n, self.fragment.b, self.problem.b_runs, is_b=True)

    @property
    def line(self) -> Line:
        return self.problem.line or Line()

    @property
    def loaded_rows(self) -> tuple[int, int]:
        """How many rows of A and of B, each `k` deep, a step loads."""
        tiling = self.tiling
        return tiling.m + self.line.overlap(tiling.taps), tiling.n * tiling.taps

    @property
    def threads(self) -> int:
        producers = WARPGROUP if self.is_persistent else 0
        return self.tiling.teams * self.tiling.groups * self.fragment.threads + producers

    @property
    def is_persistent(self) -> bool:
        return issubclass(self.unit, PersistentWgmma)

    @property
    def is_direct(self) -> bool:
        return issubclass(self.unit, Direct)

    @cached_property
    def lanes(self) -> int:
        """The length of the vectors that are finished in registers, or 0 if none can be."""
        if not issubclass(self.unit, KnownLanes):
            return 0
        # This does not branch on the tiling, so that it also serves `ranking.stacked_plan`.
        tiling, partners, is_split = self.tiling, self.problem.partners, self.tiling.splits > 1
        is_along = (tiling.taps > 1) | self._is_along_depth(self.problem.b_runs, is_b=True)
        can_reorder = is_along | (is_split & self.unit.reorders_rows)
        holds_partners = (tiling.groups_n * tiling.splits == 1) | (not partners)
        run = tiling.n // 2 if partners else tiling.group_n

        def suits(lanes: int) -> bool:
            is_whole = (run % (4 * lanes) == 0) & (partners % (4 * lanes) == 0)
            can_be_sent = (tiling.splits == 1) | (lanes <= clusters.LANES)
            return is_whole & can_be_sent & (lanes <= self.problem.lanes)

        is_possible = (tiling.groups_k == 1) & can_reorder & holds_partners
        return is_possible * (4 * suits(4) + 4 * suits(8))

    @property
    def registers_at_start(self) -> int:
        """The most that each thread can have, in the steps of 8 in which they are given out."""
        return REGISTERS // self.threads // 8 * 8

    @property
    def register_shares(self) -> tuple[int, int] | None:
        """Those of a persistent kernel's producer and of the others, unless all have enough."""
        wanted, consumers = self.sum_registers + 80, self.threads // WARPGROUP - 1
        if wanted <= self.registers_at_start:
            return None
        total = self.registers_at_start * (consumers + 1)
        each = min(wanted, (total - 40) // consumers) // 8 * 8
        return total - each * consumers, each

    @property
    def sums_per_thread(self) -> int:
        return self.tiling.group_m * self.tiling.group_n // self.fragment.threads

    @property
    def sum_registers(self) -> int:
        """Of a thread. With fp8, wgmma holds a step's sums beside the totals."""
        is_twice = issubclass(self.unit, Wgmma) and self.fragment.a in FP8_TYPES
        return self.sums_per_thread * (1 + is_twice)

    @property
    def words_per_thread(self) -> float:
        """What each thread loads at each step."""
        loading = WARPGROUP if self.is_persistent else self.threads
        return sum(self.loaded_rows) * self.tiling.k * self.fragment.a.size / (WORD * loading)

    @cached_property
    def scratch(self) -> Layout:
        room = self.device.workgroup_memory // WORD if self.is_direct else self.operand_words
        return scratch_layout(self.tiling, self.fragment, room)

    @property
    def words(self) -> int:
        """Of workgroup memory."""
        if self.is_persistent:
            return self.operand_words + self.tiling.stages  # A word holds a stage's two barriers.
        if self.tiling.splits > 1:
            return self.operand_words + clusters.inbox_words(self.tiling, self.threads)
        return self.operand_words if self.lanes else max(self.operand_words, self.scratch.words)

    def is_valid(self) -> bool:
        """Whether the kernel would be correct and would fit the device."""
        tiling, fragment = self.tiling, self.fragment
        whole = (
            tiling.m % (tiling.groups_m * fragment.m) == 0
            and tiling.n % (tiling.groups_n * fragment.n) == 0
            and tiling.k % (tiling.groups_k * fragment.k) == 0
        )
        ring = copies_asynchronously(self.device)
        fewest = self.problem.useful_stages(2, tiling.k * tiling.taps)
        return (
            whole
            and (tiling.taps == 1 or self.line.suits(tiling))
            and self.threads <= self.device.max_workgroup_threads
            and self.threads % self.device.subgroup_size == 0
            and (tiling.stages >= fewest if ring else tiling.stages <= 2)
            and self.unit.accepts(tiling, self.a, self.b)
            and self.words * WORD <= self.device.workgroup_memory
            and self._is_shared_rightly()
            and self._has_registers()
            and (self.problem.has_plain_words or not self.is_direct)
        )

    def _is_shared_rightly(self) -> bool:
        """Among the teams of a persistent workgroup, or the workgroups of a cluster."""
        tiling = self.tiling
        is_shareable = self.lanes > 0 and not self.problem.has_open_depth
        if self.is_persistent:
            return is_shareable and tiling.splits == 1 and tiling.teams <= 2 <= tiling.stages
        can_split = is_shareable and self.device.can(Ability.CLUSTERS)
        most = min(_LARGEST_CLUSTER, self.sums_per_thread // clusters.LANES) if can_split else 1
        return tiling.teams == 1 and tiling.splits <= most

    def _has_registers(self) -> bool:
        """Those of wgmma cannot spill. One instruction's must fit before any are traded."""
        if not issubclass(self.unit, Wgmma):
            return True
        at_start = min(self.registers_at_start, 255)
        shares = self.register_shares if self.is_persistent else None
        return (
            self.sum_registers + _BESIDE_SUMS * (1 + bool(self.problem.partners))
            <= (shares[1] if shares else at_start)
            and self.tiling.group_n // 2 + 32 <= at_start
        )

    @property
    def operand_words(self) -> int:
        if self.is_direct:
            return 0
        ring = (self.a.words + self.b.words) * self.tiling.stages
        return ring + self.unit.spare_words(self.tiling, self.a, self.b)

    def _layout(self, rows: int, dtype: DType, runs: str, *, is_b: bool) -> Layout:
        return self.unit.layout(rows, self.tiling.k, dtype, self._is_along_depth(runs, is_b=is_b))

    def _is_along_depth(self, runs: str, *, is_b: bool) -> bool:
        readable = self.unit.orientations(self.fragment, is_b)
        copyable = (along for along in readable if ("k" if along else "r") in runs)
        return next(copyable, readable[0])


def plan_with(problem: Problem, device: Device, tiling: Tiling) -> Plan | None:
    """The plan for a tiling from outside, such as a tuning record's, if it is valid."""
    unit = UNITS.get(tiling.unit)
    fragment = fragment_of(unit, problem, device) if unit else None
    plan = Plan(problem, device, tiling, fragment) if fragment else None
    return plan if plan and plan.is_valid() else None


def fragment_of(unit: type[Unit], problem: Problem, device: Device) -> Fragment | None:
    """wgmma's own sums of fp8 are too rough for a result in f32, so there fp8 is widened."""
    fragment = unit.fragment_for(device, problem.a, problem.b)
    takes_fp8 = issubclass(unit, Wgmma) and {problem.a, problem.b} <= FP8_TYPES
    if fragment and takes_fp8 and problem.is_coarse:
        return replace(fragment, k=2 * fragment.k, a=problem.a, b=problem.b)
    return fragment
