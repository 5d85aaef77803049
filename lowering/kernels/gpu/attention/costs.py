"""How long attention takes on NVIDIA's tensor cores. The rates were fitted on an H200."""

from __future__ import annotations

import math
from typing import NamedTuple

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, typical
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.attention.chains import (
    CooperativeChain,
    WarpChain,
    WarpgroupChain,
)
from dotfuse.lowering.kernels.gpu.attention.f32_chain import F32Chain
from dotfuse.lowering.kernels.gpu.attention.plans import Plan
from dotfuse.lowering.kernels.gpu.plans import REGISTERS
from dotfuse.lowering.kernels.gpu.units.base import Unit
from dotfuse.lowering.kernels.heads import Heads

_THREAD_REGISTERS, _SPARE_REGISTERS = 255, 32
"""The most of one thread, and those that a thread needs beside its data."""
_SCHEDULERS, _LINE = 4, 128
_VULKAN_MEMORY = 64 << 10
"""What the driver gives all the workgroups of a multiprocessor together."""


class Costs(NamedTuple):
    """Nanoseconds of a warp, for each of these."""

    tile: float
    step: float
    score: float
    """Of those that a thread holds."""
    product: float
    """A multiplication of two fragments of 16 by 16."""
    word: float
    """Of those that a thread loads."""
    merged: float
    """A slice of the keys, past the first."""
    span: float
    """Finding the tile's span, and hiding the keys at its edges."""


class Rates(NamedTuple):
    launch: float
    waiting: Costs
    """The time that a workgroup takes alone."""
    working: Costs
    """The time for which it keeps others from a scheduler."""


RATES: dict[type[Unit], Rates] = {
    WarpgroupChain: Rates(
        1200, Costs(110, 150, 3, 1.1, 13, 110, 490), Costs(690, 3.2, 3.9, 2.4, 7, 1.3, 1300)
    ),
    WarpChain: Rates(
        1300, Costs(300, 8.3, 0.43, 2.3, 36, 3.9, 2600), Costs(680, 19, 3.4, 9.2, 0.74, 2.1, 340)
    ),
    F32Chain: Rates(
        430, Costs(1100, 30, 1.6, 100, 25, 14, 900), Costs(810, 11, 5.4, 60, 4.1, 8.5, 200)
    ),
    CooperativeChain: Rates(
        1800, Costs(22, 420, 0.26, 7.6, 18, 130, 1700), Costs(1000, 110, 2.2, 10, 1.4, 5.3, 1300)
    ),
}


def resident(plan: Plan, device: Device, heads: Heads) -> int:
    """How many of its workgroups a multiprocessor holds. It is 0 if registers would spill."""
    scoring, down = plan.scoring, plan.scoring.group_m // plan.fragment.m
    queries = scoring.k // 4 * plan.holds_queries
    # With more than one stage, the next scores or the old ones stay beside the weights.
    scores, sums = scoring.group_n // 2, plan.mixing.n // 2
    held = scores + sums + scores // 2 * (scoring.stages > 1)
    terms_vary = () if heads.op.spans else heads.terms_vary
    fetched = sum(down * scores if varies else scores // 2 for varies in terms_vary)
    if scoring.stages == 1 and device.can(Ability.ASYNC_COPIES):  # The sums come after the terms.
        fetched = max(fetched - down * sums, 0)
    fetched += 0 if device.can(Ability.ASYNC_COPIES) else int(4 * _words_per_step(plan))
    registers = ceil_div(down * (queries + held) + fetched + _SPARE_REGISTERS, 8) * 8
    if registers > _THREAD_REGISTERS + 1:
        return 0
    memory = _VULKAN_MEMORY if device.can(Ability.SPIRV) else device.workgroup_memory
    warps = REGISTERS // (_SCHEDULERS * 32 * registers) * _SCHEDULERS
    return min(warps * 32 // plan.threads, memory // (plan.words * WORD))


def time_of(plan: Plan, device: Device, heads: Heads, rows: int, keys: int) -> float:
    """In nanoseconds. A mask with spans is taken to be causal."""
    rates, steps = RATES[plan.unit], ceil_div(keys, plan.scoring.n)
    workgroups = typical(heads.batch) * ceil_div(rows, plan.rows) * plan.strips
    mean_steps, each = float(steps), float(ceil_div(workgroups, device.compute_units))
    words = _words_per_step(plan) * _lines_touched(heads)
    if heads.op.spans:
        seen = (keys + plan.rows / typical(heads.group) + plan.scoring.n) / 2
        mean_steps = min(steps, seen / plan.scoring.n)
        each = max(workgroups / device.compute_units, 1)

    def time(costs: Costs, steps: float) -> float:
        return _time(plan, costs, steps, words) + costs.span * heads.op.spans

    waves = max(each / max(resident(plan, device, heads), 1), 1)
    waiting = max(time(rates.waiting, steps), waves * time(rates.waiting, mean_steps))
    warps = plan.threads / (32 * _SCHEDULERS)
    longest = math.ceil(warps) * time(rates.working, steps)
    working = max(longest, math.ceil(each * warps) * time(rates.working, mean_steps))
    return rates.launch + math.hypot(waiting, working)


def _time(plan: Plan, costs: Costs, steps: float, words: float) -> float:
    scoring, down = plan.scoring, plan.scoring.group_m // plan.fragment.m
    products = down * scoring.group_n * (scoring.k + plan.mixing.n) / 16**2
    step = costs.step + costs.score * down * scoring.group_n / 2 + costs.product * products
    ends = down * (scoring.k + plan.mixing.n) / 16  # The words of queries and results.
    tile = costs.tile + steps * step + costs.word * ends + costs.merged * (plan.slices - 1)
    return plan.rounds * tile + steps * costs.word * words


def _lines_touched(heads: Heads) -> float:
    """The cache's lines that a key touches, over those that it would if it were aligned."""
    size = 2 * max(typical(heads.q.depth), 1)
    return (size + _LINE - math.gcd(size, _LINE)) / (ceil_div(size, _LINE) * _LINE)


def _words_per_step(plan: Plan) -> float:
    return (plan.keys.words + plan.values.words) / plan.threads
