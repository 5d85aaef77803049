"""The ways to tile a product that are worth ranking on a device."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.hopper_tilings import hopper_tilings
from dotfuse.lowering.kernels.gpu.plans import UNITS, Plan, fragment_of
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.staging import copies_asynchronously
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment
from dotfuse.lowering.kernels.gpu.units.direct import Direct
from dotfuse.lowering.kernels.gpu.units.nvidia import (
    MmaSync,
    PersistentWgmma,
)

LARGEST_TILE = 256
_MAX_SUMS = 128
"""Accumulator registers in one thread."""
_MAX_PREFETCH = 16
"""Words that a thread holds in registers on their way to workgroup memory."""


def sensible_plans(problem: Problem, device: Device) -> list[Plan]:
    """On matrix cores, if the device has them for these types. Some of them are not valid."""
    plans: list[Plan] = []
    for name, unit in UNITS.items():
        if issubclass(unit, Direct):  # `direct_costs.py` has its tilings.
            continue
        fragment = fragment_of(unit, problem, device)
        if fragment is not None and not (fragment.threads == 1 and any(map(Plan.is_valid, plans))):
            usual = _tilings(name, problem, device, fragment)
            tilings = (tiling for x in usual for tiling in unit.variants(x, device))
            plans += filter(_is_sensible, (Plan(problem, device, t, fragment) for t in tilings))
    return plans


def _is_sensible(plan: Plan) -> bool:
    if plan.problem.k < plan.unit.least_depth:
        return False
    if plan.problem.windowed and not plan.unit.suits_windows(plan.tiling):
        return False
    if plan.device.can(Ability.EMULATED):
        sums = 16 if plan.fragment.threads == 1 else 32
        return plan.words_per_thread <= 4 and plan.sums_per_thread <= sums
    problem = plan.problem
    is_raw = problem.is_copied and problem.a_runs and problem.a is plan.fragment.a
    if plan.is_persistent and not is_raw:
        return False  # Its producer has too few threads and registers to compute elements.
    widens_integers = plan.fragment.a is DType.I32
    if plan.device.can(Ability.SPIRV) and widens_integers and plan.sums_per_thread > 32:
        return False  # Adreno makes an integer product of three instructions, and would spill.
    prefetch = 2 * _MAX_PREFETCH if copies_asynchronously(plan.device) else _MAX_PREFETCH
    return plan.words_per_thread <= prefetch


def _sizes(choices: tuple[int, ...], unit: int, extent: int) -> list[int]:
    """Multiples of a unit, up to the first that covers the extent."""
    usable = [size for size in choices if size % unit == 0]
    return [size for size, smaller in zip(usable, [0, *usable], strict=False) if smaller < extent]


def _tilings(name: str, problem: Problem, device: Device, fragment: Fragment) -> Iterator[Tiling]:
    per_word = WORD // fragment.a.size
    if name == PersistentWgmma.name:
        slides = problem.line.steps(name, per_word) if problem.line else []
        counts = [1, *(count for _, count in slides)]
        yield from hopper_tilings(problem.m, problem.n, problem.k, fragment.a.size, counts)
        return
    depths = tuple(words * per_word for words in (4, 8, 16, 32, 64))
    if UNITS[name].swizzles:
        depths = depths[1:]
    is_outdone = UNITS[name] is MmaSync and device.can(Ability.WARPGROUP_MATRICES)
    steps = [(k, 1) for k in _sizes(depths, fragment.k, problem.k)]
    steps += problem.line.steps(name, per_word) if problem.line else []
    for m, n, (k, taps) in itertools.product(
        _sizes((16, 32, 64, 128, LARGEST_TILE), fragment.m, problem.m),
        _sizes((16, 32, 64, 96, 128, 192, LARGEST_TILE), fragment.n, problem.n),
        steps,
    ):
        if is_outdone and m > 32 and taps == 1:
            continue
        rings = (2, 3, 4, 6, 8) if copies_asynchronously(device) else (1, 2)
        for grid in _grids(m, n, k, fragment, device):
            for stages in sorted({problem.useful_stages(stages, k * taps) for stages in rings}):
                yield Tiling(name, m, n, k, *grid, stages, taps)


def _grids(
    m: int, n: int, k: int, fragment: Fragment, device: Device
) -> Iterator[tuple[int, int, int]]:
    """For each size of workgroup and split of k, the squarest share for a group."""
    most = 64 if fragment.threads == 1 else _MAX_SUMS
    sizes = (32, 64) if device.can(Ability.EMULATED) else (128, 256)
    for threads, slices in itertools.product(sizes, (1, 2, 4, 8)):
        groups = threads // fragment.threads // slices
        fitting = [
            (down, groups // down, slices)
            for down in (1, 2, 4, 8, 16, 32)
            if down <= groups
            and m % (down * fragment.m) == 0
            and n % (groups // down * fragment.n) == 0
            and k % (slices * fragment.k) == 0
            and m * n // (groups * fragment.threads) <= most
            and (slices == 1 or m * n <= 64 * 64)
        ]
        if fitting and fragment.m == 64:
            yield fitting[-1]  # A warpgroup reads A once and B for every 64 rows: it wants width.
        elif fitting:
            yield min(fitting, key=lambda grid: m // grid[0] + n // grid[1])
