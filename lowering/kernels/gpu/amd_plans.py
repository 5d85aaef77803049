"""Judging a plan for an AMD card by what its assembly will hold.

No card has fitted the cost model's rates. So the default is the fastest of those plans whose main
loop is as lean as IREE's own schedules make it, and that keep as many waves. Tuning tries the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dotfuse.dialects.device import Ability
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.plans import Plan, Problem

_SIMDS = 4
_REGISTERS_BESIDE_TILES = 28
_STEEPNESS = 32
"""The power of a plan's shortfall that multiplies its time."""
_FEWEST_ROWS = 33
"""With fewer, the time is that of reading B, which takes many workgroups and not large tiles."""


def resident_workgroups(plan: Plan) -> int:
    """On a compute unit of CDNA, or on a pair of RDNA's."""
    lanes = plan.device.subgroup_size
    registers, most, memories = (512, 8, 1) if lanes == 64 else (1536, 16, 2)
    waves = _SIMDS * min(registers // _registers(plan), most)
    by_memory = memories * plan.device.workgroup_memory // (plan.words * WORD)
    return max(1, min(by_memory, waves * lanes // plan.threads))


def has_bar(plan: Plan) -> bool:
    return plan.device.can(Ability.AMDGPU) and plan.fragment.threads > 1


class Bar:
    """How far each of some plans falls short of IREE's."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        rows = [
            (_others(x), x.threads / (x.device.subgroup_size * _SIMDS), *_bar(x)) for x in plans
        ]
        others, waves, most_others, fewest_waves = np.array(rows).T
        self._excess, self._fewest_resident = others / most_others, fewest_waves / waves

    def penalties(self, problem: Problem, resident: Array) -> Array:
        """1 for a plan that is lean enough, and of whose workgroups enough are `resident`."""
        shortfall = np.maximum(self._excess, 1) * np.maximum(self._fewest_resident / resident, 1)
        return np.asarray(shortfall ** (_STEEPNESS * (problem.m >= _FEWEST_ROWS)))


def _bar(plan: Plan) -> tuple[float, float]:
    """The most other instructions for each 16x16x16 product, and the fewest waves on a SIMD."""
    problem, scale = plan.problem, plan.fragment.a.size / 2
    if plan.device.subgroup_size == 32:
        return 5 * scale, 8
    if problem.windowed:
        return 2.7 * scale, 4
    if problem.is_convolution:
        return 1.2 * scale, 2
    return 2.2 * scale, 3


def _registers(plan: Plan) -> int:
    operands = 4 * _words_read(plan) * plan.fragment.k // plan.tiling.group_k
    loaded = math.ceil(5 * plan.words_per_thread)
    return _REGISTERS_BESIDE_TILES + plan.sums_per_thread + operands + loaded


def _words_read(plan: Plan) -> int:
    """From workgroup memory, by each thread at each step."""
    tiling, twins = plan.tiling, 2 if plan.device.can(Ability.TWIN_TEAMS) else 1
    size = (tiling.group_m + tiling.group_n) * tiling.group_k * plan.fragment.a.size
    return twins * size // (WORD * plan.fragment.threads)


def _others(plan: Plan) -> float:
    """A word takes a load, a store and half an address, and guards if it is a window's."""
    tiling = plan.tiling
    windows = plan.problem.windowed * tiling.m / (tiling.m + tiling.n)
    others = _words_read(plan) + plan.words_per_thread * (2.5 + 5 * windows) + 5
    return others * 16**3 / (tiling.group_m * tiling.group_n * tiling.group_k)
