"""The cost model that ranks plans. It chooses the default, and what tuning tries first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, TypeVar, cast

import numpy as np

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu import amd_plans
from dotfuse.lowering.kernels.gpu.choices import LARGEST_TILE, sensible_plans
from dotfuse.lowering.kernels.gpu.direct_costs import DirectCandidates
from dotfuse.lowering.kernels.gpu.plans import REGISTERS, Plan
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.staging import copies_asynchronously
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.direct import Direct

_Time = TypeVar("_Time", float, Array)


@dataclass(frozen=True)
class Rates:
    """Cycles that things take on one multiprocessor, fitted to tuning runs on Hopper."""

    product: float
    """To do 1024 multiply-adds of 16 bits."""
    load: float
    """To load a KiB from the cache."""
    reload: float
    """To load a KiB from workgroup memory."""
    latency: float
    """From asking for a tile to having it."""
    step: float
    """The barriers and bookkeeping of one step."""
    word: float
    """For one thread to issue the load of one word."""
    window: float
    """What that load costs more if the word is in the window of a padded convolution."""
    start: float
    """From a workgroup's launch to its first tile."""
    result: float
    """To pass 1024 sums from the main loop to the epilogue."""
    operation: float
    """For the epilogue to do one operation on each of 1024 results."""
    byte: float
    """For the epilogue to read or write one byte for each of 1024 results."""
    vector: float
    """One thread's wait for one vector of the epilogue."""
    vector_operation: float = 0
    """What each operation of the epilogue adds to that wait."""
    seat: float = 0
    """The part of `start` that keeps the multiprocessor from other workgroups."""
    memory: float = 0
    """For all multiprocessors together to move a KiB to or from the device's memory."""
    in_registers: float = 1
    """The share of `result` and `byte` that remains if the epilogue stays in registers."""
    exchange: float = 0
    """For a cluster to start together, and later to pass on its sums."""
    exchanged: float = 0
    """What that takes more for each 1024 sums."""


_RATES = {
    "wgmma": Rates(
        0.073, 18, 8.6, 150, 130, 0.19, 34, 530, 78, 2, 5.8, 120, 9.5, 570, 0.62, 0.38, 250, 400
    ),
    "persistent_wgmma": Rates(
        0.39, 6.2, 4.6, 34, 220, 0.51, 15, 3500, 7.5, 1.9, 21, 51, 6.9, 0, 0.61
    ),
    "mma_sync": Rates(0.7, 27, 7.7, 31, 210, 1.4, 7.7, 1600, 20, 4.9, 76, 4.8, 0, 300, 0.7, 0.7),
    "cooperative": Rates(0.65, 35, 2.2, 5.5, 450, 0.32, 2.4, 140, 9.1, 2.8, 180, 190),
    "wgmma_x6": Rates(
        2.8, 49, 15, 23, 500, 3.3, 2.9, 250, 17, 2.5, 24, 250, 140, 21, 0.42, 0.64, 400, 350
    ),
    "wgmma_tf32": Rates(0.4, 31, 5, 500, 300, 4.1, 9.2, 850, 29, 2.9, 25, 250, 140, 110, 0.42),
    "mma_sync_x6": Rates(6, 44, 28, 72, 580, 12, 5.2, 660, 27, 5, 100, 100),
    "mma_sync_tf32": Rates(2, 30, 14, 72, 400, 5, 5.2, 660, 27, 5, 100, 100),
    "cooperative_x6": Rates(6.5, 53, 38, 81, 36, 1.7, 1.7, 54, 8.7, 120, 5.3, 11, 25, 78, 1.2),
    "cooperative_x3": Rates(3, 55, 22, 100, 200, 5, 2.3, 75, 10, 100, 20, 26, 19, 47, 0.8),
    # These two are not fitted. They follow from the units' published rates.
    "mfma": Rates(1, 32, 8, 300, 100, 4, 10, 600, 20, 5, 30, 10),
    "wmma": Rates(2, 32, 12, 300, 100, 4, 10, 600, 20, 5, 30, 10),
    "fma": Rates(14, 47, 6, 93, 21, 3, 10, 350, 16, 5, 14, 24),
}
_RATES["packed_dots"] = replace(_RATES["fma"], product=7)  # Four bytes take an fma's time.
_GROUP, _CLUSTERED = 16, 0.85
"""A cluster lies within one group of multiprocessors, and not every group is complete."""
_CACHE = 32 << 20
_REGISTERS_BESIDE_SUMS = 36
_UNKNOWN = float(1 << 40)
"""More resident workgroups than any launch has."""
_LAID_OUT_TOGETHER = 16


def ranked_tilings(problem: Problem, device: Device) -> list[Tiling]:
    """The valid tilings: the default, and then the others from the fastest on."""
    default = default_tiling(problem, device)
    ranked = candidates_for(problem, device).ranked(problem, math.inf, by_time_alone=True)
    return sorted(ranked, key=lambda tiling: tiling != default)


def default_tiling(problem: Problem, device: Device) -> Tiling | None:
    return next(iter(candidates_for(problem, device).ranked(problem, within=1)), None)


def candidates_for(problem: Problem, device: Device) -> Candidates | DirectCandidates:
    """The plans to rank. Problems share them if they differ only beyond the largest tile."""
    if problem.has_plain_words and Direct.fragment_for(device, problem.a, problem.b):
        return DirectCandidates(device)
    m, n = min(problem.m, LARGEST_TILE), min(problem.n, LARGEST_TILE)
    return _candidates(replace(problem, batch=1, m=m, n=n), device)


@lru_cache(maxsize=64)
def _candidates(problem: Problem, device: Device) -> Candidates:
    return Candidates(sensible_plans(problem, device))


class Candidates:
    """Some plans for one problem, to be ranked at any lengths of it.

    Laying out a plan's memory is slow. So each counts as if all of its workgroups were resident at
    once, which bounds its time from below, until that brings it near the front.
    """

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plans = plans
        rows = [(*_extent(x), *_slots(x), *_workgroup(x)) for x in plans]
        self._columns = np.array(rows, float).T
        self._resident = np.full(len(plans), _UNKNOWN)
        self._is_dropped = np.zeros(len(plans), bool)
        has_bar = plans and amd_plans.has_bar(plans[0])
        self._shortfalls = amd_plans.Shortfalls(plans) if has_bar else None

    def ranked(
        self, problem: Problem, within: float, *, by_time_alone: bool = False
    ) -> dict[Tiling, float]:
        """The valid tilings, best first, each with its cost over the first one's, up to a limit."""
        while not self._is_dropped.all():
            kept = np.flatnonzero(~self._is_dropped)
            cycles = self._cycles(problem)[kept]
            if self._shortfalls is not None and not by_time_alone:
                cycles = cycles * self._shortfalls.penalties(problem, self._resident)[kept]
            order = np.argsort(cycles, kind="stable")
            numbers, times = kept[order], cycles[order] / cycles.min()
            count = np.count_nonzero(times <= within)
            if (self._resident[numbers[:count]] != _UNKNOWN).all():
                return {self._plans[numbers[i]].tiling: float(times[i]) for i in range(count)}
            for number in numbers[self._resident[numbers] == _UNKNOWN][:_LAID_OUT_TOGETHER]:
                self._is_dropped[number] = not self._plans[number].is_valid()
                self._resident[number] = _resident_workgroups(self._plans[number])
        return {}

    def _cycles(self, problem: Problem) -> Array:
        """The busiest multiprocessor runs its workgroups in waves of as many as fit.

        Those of a wave share each unit's throughput, and hide each other's waits.
        """
        m, n, k, splits, units, step, ends, busy_step, busy_end, once, memory = self._columns
        tiles = problem.batch * np.ceil(problem.m / m) * np.ceil(problem.n / n) * splits
        steps = np.ceil(problem.k / k)
        path, busy = steps * step + ends, steps * busy_step + busy_end
        waves, rest = np.divmod(np.ceil(tiles / units), self._resident)
        full, last = _slowest(path, self._resident * busy), _slowest(path, rest * busy)
        working = once + waves * full + (rest > 0) * last
        return np.asarray(_slowest(working, memory * _kibibytes_moved(problem)))


class _Workgroup(NamedTuple):
    """The cycles that one workgroup takes."""

    step: float
    ends: float
    """Its start and its epilogue."""
    busy_step: float
    """The part of a step that keeps a unit from other workgroups."""
    busy_end: float
    once: float
    """The start of a persistent workgroup, whose other times are those of one tile."""
    memory: float


def _kibibytes_moved(problem: Problem) -> float:
    """By the epilogue, and of A unless it is windows. What the cache can hold counts half."""
    row = problem.n * problem.epilogue_bytes + (not problem.windowed) * problem.k * problem.a.size
    moved = problem.batch * problem.m * row
    return (moved - min(moved, _CACHE) / 2) / 1024


def _extent(plan: Plan) -> tuple[float, int, int]:
    """The rows and columns of results that a workgroup keeps, and the depth of its step."""
    tiling = plan.tiling
    return (
        tiling.m * plan.line.kept_share(tiling.taps),
        tiling.n,
        tiling.k * tiling.taps * tiling.splits,
    )


def _slots(plan: Plan) -> tuple[int, int]:
    """The workgroups that a tile takes, and the multiprocessors that such clusters can fill."""
    splits, units = plan.tiling.splits, plan.device.compute_units
    if splits <= 2:
        return splits, units
    clusters = min(int(units * _CLUSTERED) // splits, units // _GROUP * (_GROUP // splits))
    return splits, max(clusters, 1) * splits


def _resident_workgroups(plan: Plan) -> int:
    device, tiling, fragment = plan.device, plan.tiling, plan.fragment
    if device.can(Ability.AMDGPU):
        return amd_plans.resident_workgroups(plan)
    if plan.is_persistent or tiling.splits > 1:  # Clusters that share a multiprocessor are slow.
        return tiling.teams
    registers = _REGISTERS_BESIDE_SUMS + plan.sum_registers
    registers += plan.unit.held_registers(tiling, fragment)
    if not copies_asynchronously(device):
        registers += math.ceil(5 * plan.words_per_thread)
    by_memory = (device.workgroup_memory + 1024) // (plan.words * WORD + 1024)
    return max(1, min(by_memory, REGISTERS // (min(registers, 255) * plan.threads)))


def _workgroup(plan: Plan) -> _Workgroup:
    problem, tiling, size = plan.problem, plan.tiling, plan.fragment.a.size
    rates = _RATES[tiling.unit]
    product = tiling.m * tiling.n * tiling.k / 1024 * min(size, 2) / 2 * rates.product
    kibibytes = tiling.k * size / 1024
    load = sum(plan.loaded_rows) * kibibytes * rates.load
    bands = tiling.m // 64 if plan.fragment.m == 64 else tiling.groups_m
    reload = (tiling.m * tiling.groups_n + tiling.n * bands) * kibibytes * rates.reload
    windows = problem.windowed * plan.loaded_rows[0] / sum(plan.loaded_rows)
    asking = plan.words_per_thread * (rates.word + windows * rates.window)
    background = plan.unit.background(tiling)
    lag = background.lag if background else 0
    ahead = max(1, tiling.stages - 1 - lag)
    waiting = (rates.latency + load) / ahead + asking
    working = tiling.taps * _slowest(product, reload)
    overlaps = lag or plan.is_persistent
    alone = rates.step + (_slowest(working, asking) if overlaps else working + asking)
    results = tiling.m * tiling.n / 1024
    moving = rates.result * tiling.groups_k + rates.byte * problem.epilogue_bytes
    moving = moving * (rates.in_registers if plan.lanes else 1)
    epilogue = results * (moving + rates.operation * problem.epilogue_ops) / tiling.splits
    threads = tiling.groups * plan.fragment.threads
    vector = rates.vector + rates.vector_operation * problem.epilogue_ops
    ends = epilogue + results * 256 / threads * vector / tiling.splits
    if tiling.splits > 1:
        ends = ends + rates.exchange + results * rates.exchanged
    step, busy_step = _slowest(alone, waiting), _slowest(working, load)
    if plan.is_persistent:
        return _Workgroup(step, ends, step * (tiling.teams - 1), 0, rates.start, rates.memory)
    return _Workgroup(step, rates.start + ends, busy_step, rates.seat + epilogue, 0, rates.memory)


def _slowest(a: _Time, b: _Time) -> _Time:
    """A little more than the larger, since two things never overlap perfectly."""
    return cast(_Time, (a**3 + b**3) ** (1 / 3))
