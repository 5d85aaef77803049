"""The tilings of the direct kernel, and the cost model that ranks them.

There are thousands, so that for almost any product some tile fills the device evenly. They are
therefore ranked as arrays.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from dotfuse.dialects.device import Device
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.direct import UNROLLED_STEPS
from dotfuse.lowering.kernels.gpu.plans import REGISTERS, Problem
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.direct import FRAGMENT, Direct

_Each: TypeAlias = NDArray[np.float64]
"""A number for each tiling."""

_HEIGHTS, _WIDTHS = (16, 32, 48, 64), (8, 16, 24, 32, 48, 64, 80, 96)
_DEPTHS = (32, 64, 96, 128, 192)
"""Of one subgroup's share of a step."""
_SLICES, _GROUPS = (1, 2, 3, 4, 6, 8, 12), (2, 4, 6, 8, 12, 16)
_LARGEST_SLICED_TILE = 96 * 96
_SCHEDULERS = 4
"""Of a multiprocessor. Each has its own registers and matrix unit."""
_MEMORY_WORDS = 4096
"""The workgroup memory that a multiprocessor has at least."""
_CACHE = 28 << 10
"""The KiB that stay in the device's cache."""
_BESIDE_OPERANDS, _FOR_WINDOWS = 20, 1.25
"""The registers that a thread needs for addresses, and more for each row if A is padded."""


@dataclass(frozen=True)
class _Rates:
    """In cycles, fitted to an H200 whose cache held no weights."""

    launch: float = 4600
    start: float = 170
    """From a workgroup's launch to its first load, and from its last store to its end."""
    seat: float = 24
    """For a multiprocessor to start one subgroup, and to compute its addresses."""
    latency: float = 48
    """From a step's loads to its first product."""
    cold: float = 1100
    """What that takes more if few rows share the weights, which then come from memory."""
    far: float = 810
    """The same if A is too large for the device's cache."""
    economy: float = 0.66
    """The driver keeps fewer loads in flight for small tiles: a wait for so many words a sum."""
    unrolled: float = 0.85
    """The share of the latency that is left for each later step, if the steps are unrolled."""
    asking: float = 25
    """For a subgroup to issue one load."""
    padding: float = 22
    """What that takes more in a window."""
    product: float = 7.3
    """For a matrix unit to do one instruction."""
    word: float = 8.4
    """For the multiprocessor's cache to serve one load of a subgroup."""
    fetch: float = 15
    """To bring a KiB into that cache."""
    half_line: float = 0.042
    """The share that this takes more if a step reads only half of each line."""
    shared_cache: float = 0.17
    """For the device's cache to deliver a KiB, to any multiprocessor."""
    memory: float = 0.44
    """The same for its memory."""
    operand: float = 370
    """The epilogue's wait for a batch of loads."""
    operation: float = 14
    """To do one of the epilogue's operations on 1024 results."""
    byte: float = 35
    """To read or write one byte for each of 1024 results."""
    narrow: float = 0.42
    """The share that this takes more if threads do not move whole words."""
    spill: float = 87
    """To pass 1024 sums through workgroup memory."""
    drain: float = 260
    """The barriers of one such pass."""
    instruction: float = 1.7
    """To fetch one of the kernel's instructions for the first time."""
    crowding: float = 0.0057
    """The share of time that is lost for each register that a thread lacks."""


_RATES = _Rates()


@dataclass(frozen=True)
class _Shapes:
    """Some tilings: a subgroup's share of a step, and the grid of subgroups."""

    height: _Each
    width: _Each
    depth: _Each
    down: _Each
    across: _Each
    slices: _Each

    @cached_property
    def tile(self) -> tuple[_Each, _Each, _Each]:
        return self.height * self.down, self.width * self.across, self.depth * self.slices

    @cached_property
    def groups(self) -> _Each:
        return self.down * self.across * self.slices

    @cached_property
    def sums(self) -> _Each:
        """Of a thread."""
        return self.height * self.width / FRAGMENT.threads

    @cached_property
    def words(self) -> _Each:
        """What a thread loads at each step."""
        return (self.height + self.width) * self.depth * 2 / (WORD * FRAGMENT.threads)

    @cached_property
    def registers(self) -> _Each:
        return self.sums + 4 * self.words + _BESIDE_OPERANDS

    @cached_property
    def most_registers(self) -> _Each:
        threads = np.ceil(self.groups / _SCHEDULERS) * _SCHEDULERS * FRAGMENT.threads
        return np.asarray(np.minimum(REGISTERS // threads // 8 * 8, 256))


@cache
def _shapes() -> _Shapes:
    grids = itertools.product(range(1, 5), range(1, 5), _SLICES)
    grids_and_shares = itertools.product(grids, itertools.product(_HEIGHTS, _WIDTHS, _DEPTHS))
    table = np.array([(*share, *grid) for grid, share in grids_and_shares], float).T
    each = _Shapes(*table)
    m, n, _ = each.tile
    is_kept = np.isin(each.groups, _GROUPS) & (each.registers <= each.most_registers + 4)
    return _Shapes(*table[:, is_kept & ((each.slices == 1) | (m * n <= _LARGEST_SLICED_TILE))])


@cache
def _tiling(number: int) -> Tiling:
    x = _shapes()
    return Tiling(Direct.name, *(int(n[number]) for n in (*x.tile, x.down, x.across, x.slices)))


@dataclass(frozen=True)
class DirectCandidates:
    """Like `costs.Candidates`. They serve any problem whose operands are plain words."""

    device: Device

    def ranked(
        self, problem: Problem, within: float, *, by_time_alone: bool = False
    ) -> dict[Tiling, float]:
        times = _cycles(_shapes(), problem, self.device, _RATES)
        times /= times.min()
        close = np.flatnonzero(np.isfinite(times) & (times <= within))
        return {_tiling(i): float(times[i]) for i in sorted(close.tolist(), key=times.__getitem__)}


def _cycles(x: _Shapes, problem: Problem, device: Device, rates: _Rates) -> _Each:
    """Infinite for a tiling that does not fit. The busiest multiprocessor runs waves of tiles."""
    (m, n, k), lanes = x.tile, _lanes(x, problem)
    tiles = problem.batch * np.ceil(problem.m / m) * np.ceil(problem.n / n)
    steps = np.ceil(problem.k / k)
    products = x.sums * x.depth / 64
    kibibytes = (m + n) * k / 512 * (1 + rates.half_line * (x.depth == FRAGMENT.k))
    windows = problem.windowed * x.words * x.height / (x.height + x.width)
    waits = np.maximum(1, x.words / x.sums * rates.economy)
    moved = _kibibytes_moved(problem)
    latency = rates.latency + rates.cold / (1 + problem.m / 1024)
    latency += rates.far * min(max(moved / _CACHE - 1, 0), 1)
    is_unrolled = (x.slices > 1) & (steps <= UNROLLED_STEPS)
    waits *= 1 - is_unrolled * (1 - rates.unrolled) * (1 - 1 / steps)
    alone = waits * latency + x.words * rates.asking + windows * rates.padding
    alone += products * rates.product

    passes, scratch = _passes(x, device.workgroup_memory // WORD)
    passes, scratch = passes * (lanes == 0), scratch * (lanes == 0)
    moving = rates.byte * problem.epilogue_bytes * (1 + rates.narrow * (lanes < 8))
    spilling = rates.spill * x.slices * (lanes == 0)
    finishing = m * n / 1024 * (moving + spilling + rates.operation * problem.epilogue_ops)
    batches = np.maximum(passes, np.ceil(x.sums / 64)) * (problem.epilogue_bytes > 2)
    ends = rates.start + passes * rates.drain + batches * rates.operand
    ends += finishing * np.maximum(1, _SCHEDULERS / x.groups)

    def wave(count: _Each) -> _Each:
        busy = _slowest(
            count * x.groups * x.words * rates.word,
            np.ceil(count * x.groups / _SCHEDULERS) * products * rates.product,
            count * kibibytes * rates.fetch,
        )
        seating = count * x.groups * rates.seat
        waiting = steps * _slowest(alone, busy) + ends
        return np.asarray(seating + np.maximum(waiting, steps * busy + count * finishing))

    wanted = x.registers + problem.windowed * x.height * _FOR_WINDOWS
    taken = np.minimum(wanted + is_unrolled * (steps - 1) * 4 * x.words, x.most_registers)
    resident = _resident(x, taken, scratch)
    waves, rest = np.divmod(np.ceil(tiles / device.compute_units), resident)
    time = _slowest(
        waves * wave(resident) + (rest > 0) * wave(rest),
        tiles * steps * kibibytes * rates.shared_cache,
        moved * rates.memory,
    )
    needed = wanted - 4 * x.words * (1 - FRAGMENT.k / x.depth)
    time *= 1 + rates.crowding * np.maximum(needed - x.most_registers, 0)
    code = 3 * x.words + 2 * products + passes * x.slices * 8
    code += (lanes > 0) * x.sums * (2 + problem.epilogue_ops)
    fits = scratch * WORD <= device.workgroup_memory
    return np.where(fits, rates.launch + code * rates.instruction + time, np.inf)


def _lanes(x: _Shapes, problem: Problem) -> _Each:
    """`Plan.lanes` of each."""
    run = x.width
    if problem.partners:
        run = np.where(x.across == 1, np.gcd(problem.partners, x.width.astype(int) // 2), 1)
    lanes = np.where(run % 32 == 0, 8, np.where(run % 16 == 0, 4, 0))
    return np.asarray(np.minimum(lanes, problem.lanes) * (x.slices == 1))


def _passes(x: _Shapes, room: int) -> tuple[_Each, _Each]:
    """How often `drain` would fill its scratch, and the words that this has."""
    bands = x.height / FRAGMENT.m
    band = FRAGMENT.m * x.down * x.slices * (x.tile[1] / 4 + 2)
    halves_fit = (bands == 4) & (2 * band <= room)
    passes = np.where(bands * band <= room, 1, np.where(halves_fit, 2, bands))
    return passes, bands / passes * band


def _resident(x: _Shapes, registers: _Each, scratch: _Each) -> _Each:
    """How many workgroups a multiprocessor holds."""
    each = REGISTERS // (_SCHEDULERS * FRAGMENT.threads * np.ceil(registers / 8) * 8)
    by_registers, by_memory = each * _SCHEDULERS // x.groups, _MEMORY_WORDS // (scratch + 64)
    return np.asarray(np.maximum(np.minimum(by_registers, by_memory), 1))


def _kibibytes_moved(problem: Problem) -> float:
    """Windows overlap, so they count for nothing."""
    row = problem.n * problem.epilogue_bytes + (not problem.windowed) * problem.k * 2
    return problem.batch * (problem.m * row + problem.n * problem.k * 2) / 1024


def _slowest(*times: _Each | float) -> _Each:
    """A little more than the largest, since things never overlap perfectly."""
    return np.asarray(np.cbrt(sum(time * time * time for time in times)))
