"""The cost model that ranks plans. It chooses the default, and what tuning tries first."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from dotfuse.dialects.device import Device
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.plans import Plan, Problem, candidate_plans
from dotfuse.lowering.kernels.staging import copies_asynchronously


@dataclass(frozen=True)
class Rates:
    """One multiprocessor's speed, in cycles."""

    product: float
    """For 1024 multiply-adds."""
    load: float
    """For a KiB from the cache."""
    reload: float
    """For a KiB from workgroup memory."""
    latency: float
    """From asking for a tile to having it."""
    step: float
    """That each step adds to a workgroup's path."""
    result: float
    """For 1024 results, before their arithmetic and their bytes."""


_RATES = {
    "wgmma": Rates(0.27, 20, 4, 900, 150, 80),
    "mma_sync": Rates(0.45, 20, 8, 900, 100, 80),
    "cooperative": Rates(0.45, 24, 8, 800, 150, 80),
    "fma": Rates(9, 24, 1, 800, 100, 80),
}


@lru_cache(maxsize=1024)
def ranked_plans(problem: Problem, device: Device) -> tuple[Plan, ...]:
    return tuple(sorted(candidate_plans(problem, device), key=cycles))


def resident_workgroups(plan: Plan) -> int:
    """How many fit on a multiprocessor at once."""
    prefetched = 0 if copies_asynchronously(plan.device) else 4 * plan.words_per_thread
    registers = min(255, plan.sums_per_thread + prefetched + 56)
    memory = max(plan.device.workgroup_memory, 100 << 10)
    return max(1, min(memory // (plan.words * WORD + 1024), int(65536 / registers / plan.threads)))


def cycles(plan: Plan) -> float:
    problem, tiling, rates = plan.problem, plan.tiling, _RATES[plan.tiling.unit]
    size = plan.fragment.a.size
    queued = math.ceil(plan.workgroups / plan.device.compute_units)
    together = min(queued, resident_workgroups(plan))
    product = tiling.m * tiling.n * tiling.k / 1024 * rates.product * min(size, 2) / 2
    load = (tiling.m + tiling.n) * tiling.k * size / 1024 * rates.load
    reloaded = (tiling.m * tiling.groups_n + tiling.n * tiling.groups_m) * tiling.k * size
    busy = (product**3 + load**3 + (reloaded / 1024 * rates.reload) ** 3) ** (1 / 3)
    background = plan.unit.background(tiling)
    ahead = max(1, tiling.stages - 1 - (background.lag if background else 0))
    step = max(together * busy, busy + rates.step, rates.latency / ahead + rates.step)
    per_result = (
        rates.result * tiling.groups_k + 10 * problem.epilogue_ops + 40 * problem.epilogue_bytes
    )
    ends = 2 * rates.latency + tiling.m * tiling.n / 1024 * per_result
    return queued / together * (plan.steps * step + ends)
