"""The cost model that ranks plans. It chooses the default, and what tuning tries first."""

from __future__ import annotations

import heapq
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from dotfuse.dialects.device import Device
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.plans import Plan, Problem, sensible_plans
from dotfuse.lowering.kernels.gpu.staging import copies_asynchronously
from dotfuse.lowering.kernels.gpu.tiling import Tiling


@dataclass(frozen=True)
class Rates:
    """Cycles that things take on one multiprocessor, fitted to tuning runs on an H100."""

    product: float
    """1024 multiply-adds of 16 bits."""
    load: float
    """A KiB from the cache."""
    reload: float
    """A KiB from workgroup memory."""
    latency: float
    """From asking for a tile to having it."""
    step: float
    """The barriers and bookkeeping of one step."""
    word: float
    """One thread's asking for one word."""
    window: float
    """What a word of a padded convolution adds to that."""
    start: float
    """From a workgroup's launch to its first tile."""
    result: float
    """1024 sums on their way to the epilogue."""
    operation: float
    """An operation of the epilogue on them."""
    byte: float
    """A byte that it moves for each of them."""
    vector: float
    """One thread's wait for one vector of the epilogue."""


_RATES = {
    "wgmma": Rates(0.087, 21, 5.6, 250, 170, 0.32, 36, 670, 140, 3.4, 47, 3.1),
    "mma_sync": Rates(0.7, 27, 7.7, 31, 210, 1.4, 7.7, 1600, 20, 4.9, 76, 4.8),
    "cooperative": Rates(0.65, 35, 2.2, 5.5, 450, 0.32, 2.4, 140, 9.1, 2.8, 180, 190),
    "fma": Rates(14, 47, 6, 93, 21, 3, 10, 350, 16, 5, 14, 24),
}
_REGISTERS = 65536
_REGISTERS_BESIDE_SUMS = 36


def ranked_plans(problem: Problem, device: Device) -> Iterator[Plan]:
    """The valid plans, fastest first.

    Laying out a plan's memory is slow. So each waits with a lower bound, its time if all of its
    workgroups were resident at once, and is laid out only when that comes first.
    """
    plans = sensible_plans(problem, device)
    queue = [(_timing(x, sys.maxsize).cycles(problem), n, False) for n, x in enumerate(plans)]
    heapq.heapify(queue)
    while queue:
        _, number, is_exact = heapq.heappop(queue)
        plan = plans[number]
        if is_exact:
            yield plan
        elif plan.is_valid():
            heapq.heappush(queue, (timing_of(plan).cycles(problem), number, True))


@lru_cache(maxsize=1024)
def best_plan(problem: Problem, device: Device) -> Plan | None:
    return next(ranked_plans(problem, device), None)


@dataclass(frozen=True)
class Timing:
    """Cycles that one workgroup takes, whatever the problem's lengths are."""

    tiling: Tiling
    compute_units: int
    resident: int
    """How many workgroups fit on a multiprocessor."""
    step: float
    ends: float
    """Its start and its epilogue."""
    busy_step: float
    """The part of a step that keeps a unit from other workgroups."""
    busy_end: float

    def cycles(self, problem: Problem) -> float:
        """The busiest multiprocessor runs its workgroups in waves of as many as fit.

        Those of a wave share each unit's throughput, and hide each other's waits.
        """
        tiling = self.tiling
        tiles = problem.batch * -(-problem.m // tiling.m) * -(-problem.n // tiling.n)
        queued, steps = -(-tiles // self.compute_units), -(-problem.k // tiling.k)
        path, busy = steps * self.step + self.ends, steps * self.busy_step + self.busy_end
        waves, rest = divmod(queued, self.resident)
        full = waves and waves * _slowest(path, self.resident * busy)
        return full + (rest and _slowest(path, rest * busy))


def _resident_workgroups(plan: Plan) -> int:
    device, tiling, fragment = plan.device, plan.tiling, plan.fragment
    registers = _REGISTERS_BESIDE_SUMS + plan.sums_per_thread
    if not plan.unit.background(tiling):
        operands = (tiling.group_m + tiling.group_n) * fragment.k * fragment.a.size
        registers += operands // (4 * fragment.threads)
    if not copies_asynchronously(device):
        registers += math.ceil(5 * plan.words_per_thread)
    by_memory = (device.workgroup_memory + 1024) // (plan.words * WORD + 1024)
    return max(1, min(by_memory, _REGISTERS // (min(registers, 255) * plan.threads)))


def timing_of(plan: Plan) -> Timing:
    return _timing(plan, _resident_workgroups(plan))


def _timing(plan: Plan, resident: int) -> Timing:
    problem, tiling, size = plan.problem, plan.tiling, plan.fragment.a.size
    rates = _RATES[tiling.unit]
    product = tiling.m * tiling.n * tiling.k / 1024 * min(size, 2) / 2 * rates.product
    kibibytes = tiling.k * size / 1024
    load = (tiling.m + tiling.n) * kibibytes * rates.load
    reload = (tiling.m * tiling.groups_n + tiling.n * tiling.groups_m) * kibibytes * rates.reload
    windows = problem.windowed * tiling.m / (tiling.m + tiling.n)
    asking = plan.words_per_thread * (rates.word + windows * rates.window)
    background = plan.unit.background(tiling)
    lag = background.lag if background else 0
    ahead = max(1, tiling.stages - 1 - lag)
    waiting = (rates.latency + load) / ahead + asking
    working = _slowest(product, reload)
    alone = rates.step + (_slowest(working, asking) if lag else working + asking)
    results = tiling.m * tiling.n / 1024
    epilogue = results * (
        rates.result * tiling.groups_k
        + rates.operation * problem.epilogue_ops
        + rates.byte * problem.epilogue_bytes
    )
    return Timing(
        tiling,
        plan.device.compute_units,
        resident,
        step=_slowest(alone, waiting),
        ends=rates.start + results * 256 / plan.threads * rates.vector + epilogue,
        busy_step=_slowest(working, load),
        busy_end=epilogue,
    )


def _slowest(a: float, b: float) -> float:
    """A little more than the larger, since two things never overlap perfectly."""
    return float((a**3 + b**3) ** (1 / 3))
