"""The cost model that ranks plans. It chooses the default, and what tuning tries first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu import amd_plans
from dotfuse.lowering.kernels.gpu.choices import LARGEST_TILE, sensible_tilings
from dotfuse.lowering.kernels.gpu.direct_costs import DirectCandidates
from dotfuse.lowering.kernels.gpu.plans import REGISTERS, Plan, plan_with
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.ranking import (
    in_waves,
    ranking,
    slowest,
    stacked_plan,
    streamed_bytes,
)
from dotfuse.lowering.kernels.gpu.staging import copies_asynchronously
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.direct import Direct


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
    m, n = min(problem.m, LARGEST_TILE), min(problem.n, LARGEST_TILE)
    return _candidates(replace(problem, batch=1, m=m, n=n), device)


@lru_cache(maxsize=64)
def _candidates(problem: Problem, device: Device) -> Candidates | DirectCandidates:
    if problem.has_plain_words and Direct.fragment_for(device, problem.a, problem.b):
        return DirectCandidates(problem, device)
    return Candidates(problem, device)


class Candidates:
    """The sensible plans for one problem, to be ranked at any lengths of it.

    Laying out a plan's memory is slow. So each counts as if all of its workgroups were resident at
    once, which bounds its time from below, until that brings it near the front.
    """

    def __init__(self, problem: Problem, device: Device) -> None:
        self._problem, self._device = problem, device
        units = sensible_tilings(problem, device)
        self._tilings = [tiling for tilings in units for tiling in tilings]
        plans = [stacked_plan(problem, device, tilings) for tilings in units]
        self._columns = np.hstack(list(map(_columns, plans, units))) if units else np.empty(0)
        self._resident = np.full(len(self._tilings), _UNKNOWN)
        self._is_valid = np.ones(len(self._tilings), bool)
        has_bar = plans and amd_plans.has_bar(plans[0])
        self._shortfalls = amd_plans.Shortfalls(plans) if has_bar else None

    def ranked(
        self, problem: Problem, within: float, *, by_time_alone: bool = False
    ) -> dict[Tiling, float]:
        """The valid tilings, best first, each with its cost over the first one's, up to a limit."""
        while self._is_valid.any():
            cycles = np.where(self._is_valid, self._cycles(problem), math.inf)
            if self._shortfalls is not None and not by_time_alone:
                cycles *= self._shortfalls.penalties(problem, self._resident)
            unknown = np.flatnonzero(self._resident == _UNKNOWN)
            if not (cycles[unknown] / cycles.min() <= within).any():
                return ranking(self._tilings, cycles, within)
            for number in unknown[np.argsort(cycles[unknown], kind="stable")[:_LAID_OUT_TOGETHER]]:
                plan = plan_with(self._problem, self._device, self._tilings[number])
                self._is_valid[number] = plan is not None
                self._resident[number] = _resident_workgroups(plan) if plan else 1
        return {}

    def _cycles(self, problem: Problem) -> Array:
        """The busiest multiprocessor runs its workgroups in waves of as many as fit.

        Those of a wave share each unit's throughput, and hide each other's waits.
        """
        m, n, k, splits, units, step, ends, busy_step, busy_end, once, memory = self._columns
        tiles = problem.batch * np.ceil(problem.m / m) * np.ceil(problem.n / n) * splits
        steps = np.ceil(problem.k / k)
        path, busy = steps * step + ends, steps * busy_step + busy_end
        waves, rest = in_waves(tiles / units, self._resident)
        full, last = slowest(path, self._resident * busy), slowest(path, rest * busy)
        working = once + waves * full + (rest > 0) * last
        return slowest(working, memory * _kibibytes_moved(problem))


class _Workgroup(NamedTuple):
    """The cycles that one workgroup takes, for each tiling."""

    step: Array
    ends: Array
    """Its start and its epilogue."""
    busy_step: Array
    """The part of a step that keeps a unit from other workgroups."""
    busy_end: Array | float
    once: float
    """The start of a persistent workgroup, whose other times are those of one tile."""
    memory: float


def _kibibytes_moved(problem: Problem) -> float:
    """What the cache can hold counts half."""
    moved = streamed_bytes(problem)
    return (moved - min(moved, _CACHE) / 2) / 1024


def _columns(plan: Plan, tilings: Sequence[Tiling]) -> Array:
    """All that does not depend on the lengths, for the stacked plan of some tilings."""
    lag = np.array([x.lag if x else 0 for x in map(plan.unit.background, tilings)])
    columns = *_extent(plan), plan.tiling.splits, _units(plan), *_workgroup(plan, lag)
    return np.array(np.broadcast_arrays(*columns), float)


def _extent(plan: Plan) -> tuple[float, int, int]:
    """The rows and columns of results that a workgroup keeps, and the depth of its step."""
    tiling = plan.tiling
    return (
        tiling.m * plan.line.kept_share(tiling.taps),
        tiling.n,
        tiling.k * tiling.taps * tiling.splits,
    )


def _units(plan: Plan) -> Array:
    """The multiprocessors that clusters can fill."""
    splits, units = plan.tiling.splits, plan.device.compute_units
    clusters = np.minimum(int(units * _CLUSTERED) // splits, units // _GROUP * (_GROUP // splits))
    return np.where(splits <= 2, units, np.maximum(clusters, 1) * splits)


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


def _workgroup(plan: Plan, lag: Array) -> _Workgroup:
    problem, tiling, size = plan.problem, plan.tiling, plan.fragment.a.size
    rates = _RATES[tiling.unit]
    product = tiling.m * tiling.n * tiling.k / 1024 * min(size, 2) / 2 * rates.product
    kibibytes = tiling.k * size / 1024
    load = sum(plan.loaded_rows) * kibibytes * rates.load
    bands = tiling.m // 64 if plan.fragment.m == 64 else tiling.groups_m
    reload = (tiling.m * tiling.groups_n + tiling.n * bands) * kibibytes * rates.reload
    windows = problem.windowed * plan.loaded_rows[0] / sum(plan.loaded_rows)
    asking = plan.words_per_thread * (rates.word + windows * rates.window)
    ahead = np.maximum(1, tiling.stages - 1 - lag)
    waiting = (rates.latency + load) / ahead + asking
    working = tiling.taps * slowest(product, reload)
    overlaps = (lag > 0) | plan.is_persistent
    alone = rates.step + np.where(overlaps, slowest(working, asking), working + asking)
    results = tiling.m * tiling.n / 1024
    share = np.where(plan.lanes, rates.in_registers, 1)
    moving = (rates.result * tiling.groups_k + rates.byte * problem.epilogue_bytes) * share
    epilogue = results * (moving + rates.operation * problem.epilogue_ops) / tiling.splits
    threads = tiling.groups * plan.fragment.threads
    vector = rates.vector + rates.vector_operation * problem.epilogue_ops
    ends = epilogue + results * 256 / threads * vector / tiling.splits
    ends = np.where(tiling.splits > 1, ends + rates.exchange + results * rates.exchanged, ends)
    step, busy_step = slowest(alone, waiting), slowest(working, load)
    if plan.is_persistent:
        return _Workgroup(step, ends, step * (tiling.teams - 1), 0, rates.start, rates.memory)
    return _Workgroup(step, rates.start + ends, busy_step, rates.seat + epilogue, 0, rates.memory)
