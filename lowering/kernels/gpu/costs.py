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
from dotfuse.lowering.kernels.gpu.plans import LARGEST_TILE, Plan, Problem, sensible_plans
from dotfuse.lowering.kernels.gpu.staging import copies_asynchronously
from dotfuse.lowering.kernels.gpu.tiling import Tiling

_Time = TypeVar("_Time", float, Array)


@dataclass(frozen=True)
class Rates:
    """Cycles that things take on one multiprocessor, fitted to tuning runs on an H100."""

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


_RATES = {
    "wgmma": Rates(0.087, 21, 5.6, 250, 170, 0.32, 36, 670, 140, 3.4, 47, 3.1),
    "mma_sync": Rates(0.7, 27, 7.7, 31, 210, 1.4, 7.7, 1600, 20, 4.9, 76, 4.8),
    "cooperative": Rates(0.65, 35, 2.2, 5.5, 450, 0.32, 2.4, 140, 9.1, 2.8, 180, 190),
    # These two are not fitted. They follow from the units' published rates.
    "mfma": Rates(1, 32, 8, 300, 100, 4, 10, 600, 20, 5, 30, 10),
    "wmma": Rates(2, 32, 12, 300, 100, 4, 10, 600, 20, 5, 30, 10),
    "fma": Rates(14, 47, 6, 93, 21, 3, 10, 350, 16, 5, 14, 24),
}
_RATES["packed_dots"] = replace(_RATES["fma"], product=7)  # Four bytes take an fma's time.
_REGISTERS = 65536
_REGISTERS_BESIDE_SUMS = 36
_SLIDING = 8
"""How much slower a sliding tile counts, so that only tuning takes one."""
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


def candidates_for(problem: Problem, device: Device) -> Candidates:
    """The plans to rank. Problems share them if they differ only beyond the largest tile."""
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
        rows = [(*_extent(x), x.device.compute_units, *_workgroup(x)) for x in plans]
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
        m, n, k, units, step, ends, busy_step, busy_end = self._columns
        tiles = problem.batch * np.ceil(problem.m / m) * np.ceil(problem.n / n)
        steps = np.ceil(problem.k / k)
        path, busy = steps * step + ends, steps * busy_step + busy_end
        waves, rest = np.divmod(np.ceil(tiles / units), self._resident)
        full, last = _slowest(path, self._resident * busy), _slowest(path, rest * busy)
        return np.asarray(waves * full + (rest > 0) * last)


class _Workgroup(NamedTuple):
    """The cycles that one workgroup takes."""

    step: float
    ends: float
    """Its start and its epilogue."""
    busy_step: float
    """The part of a step that keeps a unit from other workgroups."""
    busy_end: float


def _extent(plan: Plan) -> tuple[float, int, int]:
    """The rows and columns of results that a workgroup keeps, and the depth of its step."""
    tiling = plan.tiling
    return tiling.m * plan.line.kept_share(tiling.taps), tiling.n, tiling.k * tiling.taps


def _resident_workgroups(plan: Plan) -> int:
    device, tiling, fragment = plan.device, plan.tiling, plan.fragment
    if device.can(Ability.AMDGPU):
        return amd_plans.resident_workgroups(plan)
    registers = _REGISTERS_BESIDE_SUMS + plan.sums_per_thread
    if not plan.unit.background(tiling):
        operands = (tiling.group_m + tiling.group_n) * fragment.k * fragment.a.size
        registers += operands // (4 * fragment.threads)
    if not copies_asynchronously(device):
        registers += math.ceil(5 * plan.words_per_thread)
    by_memory = (device.workgroup_memory + 1024) // (plan.words * WORD + 1024)
    return max(1, min(by_memory, _REGISTERS // (min(registers, 255) * plan.threads)))


def _workgroup(plan: Plan) -> _Workgroup:
    problem, tiling, size = plan.problem, plan.tiling, plan.fragment.a.size
    rates = _RATES[tiling.unit]
    product = tiling.m * tiling.n * tiling.k / 1024 * min(size, 2) / 2 * rates.product
    kibibytes = tiling.k * size / 1024
    load = sum(plan.loaded_rows) * kibibytes * rates.load
    reload = (tiling.m * tiling.groups_n + tiling.n * tiling.groups_m) * kibibytes * rates.reload
    windows = problem.windowed * plan.loaded_rows[0] / sum(plan.loaded_rows)
    asking = plan.words_per_thread * (rates.word + windows * rates.window)
    background = plan.unit.background(tiling)
    lag = background.lag if background else 0
    ahead = max(1, tiling.stages - 1 - lag)
    waiting = (rates.latency + load) / ahead + asking
    working = tiling.taps * _slowest(product, reload) * (_SLIDING if tiling.taps > 1 else 1)
    alone = rates.step + (_slowest(working, asking) if lag else working + asking)
    results = tiling.m * tiling.n / 1024
    epilogue = results * (
        rates.result * tiling.groups_k
        + rates.operation * problem.epilogue_ops
        + rates.byte * problem.epilogue_bytes
    )
    return _Workgroup(
        step=_slowest(alone, waiting),
        ends=rates.start + results * 256 / plan.threads * rates.vector + epilogue,
        busy_step=_slowest(working, load),
        busy_end=epilogue,
    )


def _slowest(a: _Time, b: _Time) -> _Time:
    """A little more than the larger, since two things never overlap perfectly."""
    return cast(_Time, (a**3 + b**3) ** (1 / 3))
