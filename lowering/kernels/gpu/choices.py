"""The ways to tile a product that are worth ranking on a device."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache

import numpy as np

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu import hopper_tilings
from dotfuse.lowering.kernels.gpu.plans import UNITS, Plan, fragment_of, plan_with
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.ranking import stacked_plan
from dotfuse.lowering.kernels.gpu.staging import copies_asynchronously
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment
from dotfuse.lowering.kernels.gpu.units.direct import Direct
from dotfuse.lowering.kernels.gpu.units.nvidia import MmaSync, PersistentWgmma, Wgmma

LARGEST_TILE = 256
_MAX_SUMS = 128
"""Accumulator registers in one thread."""
_MAX_PREFETCH = 16
"""Words that a thread holds in registers on their way to workgroup memory."""


def sensible_tilings(problem: Problem, device: Device) -> list[list[Tiling]]:
    """A list for each unit that has any, on matrix cores if it can be. Some are not valid."""
    found: list[list[Tiling]] = []
    for name, unit in UNITS.items():
        fragment = fragment_of(unit, problem, device)
        if fragment is None or problem.k < unit.least_depth:
            continue
        if issubclass(unit, Direct):  # `direct_costs.py` has its tilings.
            continue
        valid = (plan_with(problem, device, x) for x in itertools.chain(*found))
        if fragment.threads == 1 and any(valid):
            continue
        tilings = list(_tilings(name, problem, device, fragment))
        if problem.windowed:
            tilings = list(filter(unit.suits_windows, tilings))
        if tilings and (kept := _are_sensible(stacked_plan(problem, device, tilings))).any():
            found.append(list(itertools.compress(tilings, kept)))
    return found


def _are_sensible(plan: Plan) -> Array:
    """Each tiling of a stacked plan."""
    problem, device, fragment = plan.problem, plan.device, plan.fragment
    words, sums = np.asarray(plan.words_per_thread), np.asarray(plan.sums_per_thread)
    if device.can(Ability.EMULATED):
        return (words <= 4) & (sums <= (16 if fragment.threads == 1 else 32))
    kept = words <= (2 * _MAX_PREFETCH if copies_asynchronously(device) else _MAX_PREFETCH)
    if plan.is_persistent:  # Its producer has too few threads and registers to compute elements.
        kept &= bool(problem.is_copied and problem.a_runs and problem.a is fragment.a)
    if device.can(Ability.SPIRV) and fragment.a is DType.I32:
        kept &= sums <= 32  # Adreno makes an integer product of three instructions, and spills.
    return kept


def _sizes(choices: tuple[int, ...], unit: int, extent: int) -> list[int]:
    """Multiples of a unit, up to the first that covers the extent."""
    usable = [size for size in choices if size % unit == 0]
    return [size for size, smaller in zip(usable, [0, *usable], strict=False) if smaller < extent]


def _tilings(name: str, problem: Problem, device: Device, fragment: Fragment) -> Iterator[Tiling]:
    if name == PersistentWgmma.name:
        for tile in _hopper_tiles(problem, fragment):
            yield from hopper_tilings.persistent_tilings(tile)
        return
    yield from _usual_tilings(name, problem, device, fragment)
    if name == Wgmma.name:
        for tile in _hopper_tiles(problem, fragment):
            yield from hopper_tilings.unusual_tilings(tile, problem.k)


def _hopper_tiles(problem: Problem, fragment: Fragment) -> Iterator[Tiling]:
    size = fragment.a.size
    slides = problem.line.steps(PersistentWgmma.name, WORD // size) if problem.line else []
    for m, n, taps in itertools.product(
        _sizes(hopper_tilings.HEIGHTS, fragment.m, problem.m),
        _sizes(hopper_tilings.WIDTHS, fragment.n, problem.n),
        [1, *(taps for _, taps in slides)],
    ):
        yield hopper_tilings.shallowest(m, n, size, taps)


def _usual_tilings(
    name: str, problem: Problem, device: Device, fragment: Fragment
) -> Iterator[Tiling]:
    per_word = WORD // fragment.a.size
    depths = tuple(words * per_word for words in (4, 8, 16, 32, 64))
    if UNITS[name].swizzles:
        depths = depths[1:]
    is_outdone = UNITS[name] is MmaSync and device.can(Ability.WARPGROUP_MATRICES)
    steps = [(k, 1) for k in _sizes(depths, fragment.k, problem.k)]
    steps += problem.line.steps(name, per_word) if problem.line else []
    rings = (2, 3, 4, 6, 8) if copies_asynchronously(device) else (1, 2)
    useful = [frozenset(problem.useful_stages(n, k * taps) for n in rings) for k, taps in steps]
    for m, n, ((k, taps), stages) in itertools.product(
        _sizes((16, 32, 64, 128, LARGEST_TILE), fragment.m, problem.m),
        _sizes((16, 32, 64, 96, 128, 192, LARGEST_TILE), fragment.n, problem.n),
        zip(steps, useful, strict=True),
    ):
        if not (is_outdone and m > 32 and taps == 1):
            yield from _of_tile(name, device, fragment, m, n, k, taps, stages)


@cache
def _of_tile(
    name: str,
    device: Device,
    fragment: Fragment,
    m: int,
    n: int,
    k: int,
    taps: int,
    stages: frozenset[int],
) -> list[Tiling]:
    """A network's products have most of these in common."""
    ways = itertools.product(_grids(m, n, k, fragment, device), sorted(stages))
    usual = (Tiling(name, m, n, k, *grid, count, taps) for grid, count in ways)
    return [variant for tiling in usual for variant in UNITS[name].variants(tiling, device)]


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
