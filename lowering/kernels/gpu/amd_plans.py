"""Judging a plan for an AMD card by what its assembly will hold.

No card has fitted the cost model's rates. So the default is the fastest of those plans whose main
loop is as lean as IREE's own schedules make it, and that keep as many waves. Tuning tries the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.plans import Plan
from dotfuse.lowering.kernels.gpu.problems import Problem

_SIMDS = 4
_REGISTERS_BESIDE_TILES = 24
_STEEPNESS = 32
"""The power of a plan's shortfall that multiplies its time."""
_FEWEST_ROWS = 32
"""With fewer, the time is that of reading B, which takes many workgroups and not large tiles."""
_LARGE = 800
"""Operations for each element of the operands and the result."""
_SHALLOW = 256


class _Bar(NamedTuple):
    others: float
    """In the main loop, the other instructions for each 16x16x16 product of 16 bits."""
    waves: float
    """On one SIMD."""


class _Bars(NamedTuple):
    """What `python -m benchmarks amd` finds in IREE's kernels, by the kind of product."""

    windowed: _Bar
    large: _Bar
    shallow: _Bar
    plain: _Bar

    def of(self, problem: Problem) -> _Bar:
        if problem.windowed:
            return self.windowed
        if 2 / (1 / problem.m + 1 / problem.n + 1 / problem.k) >= _LARGE:
            return self.large
        return self.shallow if problem.k <= _SHALLOW else self.plain


_CDNA = _Bars(_Bar(2.65, 4), _Bar(0.7, 3), _Bar(0.95, 2), _Bar(1.03, 2))
_RDNA3 = _Bars(_Bar(4.6, 8), _Bar(2.2, 6), _Bar(2.45, 5), _Bar(3, 5))
_RDNA4 = _Bars(_Bar(4.6, 8), _Bar(1.1, 6), _Bar(1.65, 7), _Bar(2.45, 7))


def resident_workgroups(plan: Plan) -> int:
    """On a compute unit of CDNA, or on a pair of RDNA's."""
    lanes = plan.device.subgroup_size
    registers, granule, most, memories = (512, 8, 8, 1) if lanes == 64 else (1536, 24, 16, 2)
    waves = _SIMDS * min(registers // granule // math.ceil(_registers(plan) / granule), most)
    by_memory = memories * plan.device.workgroup_memory // (plan.words * WORD)
    return max(1, min(by_memory, waves * lanes // plan.threads))


def has_bar(plan: Plan) -> bool:
    return plan.device.can(Ability.AMDGPU) and plan.fragment.threads > 1


class Shortfalls:
    """How far each tiling of some stacked plans for one device falls short of IREE's."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._bars = _bars_of(device := plans[0].device)
        self._others = np.concatenate([_others(x) * 2 / x.fragment.a.size for x in plans])
        self._waves = np.concatenate([x.threads / (device.subgroup_size * _SIMDS) for x in plans])

    def penalties(self, problem: Problem, resident: Array) -> Array:
        """1 for a plan that is lean enough, and of whose workgroups enough are `resident`."""
        bar = self._bars.of(problem)
        ratios = np.array([self._others / bar.others, bar.waves / (self._waves * resident)])
        power = _STEEPNESS if problem.m >= _FEWEST_ROWS else 0
        return np.asarray(np.maximum(ratios, 1).prod(axis=0) ** power)


def _bars_of(device: Device) -> _Bars:
    if device.can(Ability.MFMA):
        return _CDNA
    return _RDNA3 if device.can(Ability.TWIN_TEAMS) else _RDNA4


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
    """A word takes a load and a store, and if it is a window's, an address and guards too.

    A step takes three instructions to count, and its barriers. On RDNA 4 each of those is two.
    Finding its place in a window takes about 20 more.
    """
    tiling = plan.tiling
    windows = plan.problem.windowed * tiling.m / (tiling.m + tiling.n)
    barriers = (3 - tiling.stages) * (2 if _bars_of(plan.device) is _RDNA4 else 1)
    others = _words_read(plan) + plan.words_per_thread * (2 + 5 * windows) + 3 + barriers
    others += 20 * plan.problem.windowed
    return others * 16**3 / (tiling.group_m * tiling.group_n * tiling.group_k)
