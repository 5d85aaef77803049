"""The tilings of the direct kernel, and the cost model that ranks them.

There are thousands, so that for almost any product some tile fills the device evenly.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dotfuse.dialects.device import Device
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.epilogue import scratch_layout
from dotfuse.lowering.kernels.gpu.plans import REGISTERS, Plan
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.ranking import in_waves, ranking, slowest, stacked, streamed_bytes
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
_UNROLLED_STEPS = 4
"""The driver unrolls so few even though it is told not to."""
_CACHE = 28 << 10
"""The KiB that stay in the device's cache."""
_BESIDE_OPERANDS, _FOR_WINDOWS = 20, 1.25
"""The registers that a thread needs for addresses, and more for each row if A is padded."""


@dataclass(frozen=True)
class _Rates:
    """In cycles, fitted to an H200 whose cache held no weights."""

    launch: float = 4900
    start: float = 240
    """From a workgroup's launch to its first load, and from its last store to its end."""
    seat: float = 8.3
    """For a multiprocessor to start one subgroup, and to compute its addresses."""
    latency: float = 85
    """From a step's loads to its first product."""
    cold: float = 940
    """What that takes more if few rows share the weights, which then come from memory."""
    far: float = 72
    """The same if A is too large for the device's cache."""
    economy: float = 0.94
    """The waits in a step, for each word for each sum: with few sums, few loads are in flight."""
    unrolled: float = 0.079
    """The share of the latency that a step saves if it is loaded ahead."""
    asking: float = 15
    """For a subgroup to issue one load."""
    padding: float = 9.8
    """What that takes more in a window."""
    product: float = 9.5
    """For a matrix unit to do one instruction."""
    word: float = 8.1
    """For the multiprocessor's cache to serve one load of a subgroup."""
    fetch: float = 17
    """To bring a KiB into that cache."""
    half_line: float = 0.051
    """The share that this takes more if a step reads only half of each line."""
    shared_cache: float = 0.23
    """For the device's cache to deliver a KiB, to any multiprocessor."""
    memory: float = 0.51
    """The same for its memory."""
    operand: float = 95
    """The epilogue's wait for a batch of loads."""
    operation: float = 6.9
    """To do one of the epilogue's operations on 1024 results."""
    byte: float = 40
    """To read or write one byte for each of 1024 results."""
    narrow: float = 0.17
    """The share that this takes more if threads do not move whole words."""
    spill: float = 95
    """To pass 1024 sums through workgroup memory."""
    drain: float = 110
    """The barriers of one such pass."""
    instruction: float = 0.52
    """To fetch one of the kernel's instructions for the first time."""
    crowding: float = 0.0027
    """The share of time that is lost for each register that a thread lacks."""
    overlap: float = 0.81
    """The share of a window's words that the multiprocessor's cache does not hold yet."""
    small: float = 4500
    """What a small tile loses besides, times the sums of a thread."""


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
    def tilings(self) -> list[Tiling]:
        numbers = np.array([*self.tile, self.down, self.across, self.slices], int)
        return [Tiling(Direct.name, *row) for row in numbers.T.tolist()]

    @cached_property
    def stacked(self) -> Tiling:
        return stacked(self.tilings)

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
    def products(self) -> _Each:
        """A subgroup's matrix instructions at each step."""
        return self.sums * self.depth / 64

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


class DirectCandidates:
    """Like `costs.Candidates`, for a problem whose operands are plain words."""

    def __init__(self, problem: Problem, device: Device) -> None:
        self._device = device
        self._ending = _ending(_shapes(), problem, device, _RATES)

    def ranked(
        self, problem: Problem, within: float, *, by_time_alone: bool = False
    ) -> dict[Tiling, float]:
        cycles = _cycles(_shapes(), self._ending, problem, self._device, _RATES)
        return ranking(_shapes().tilings, cycles, within)


def _cycles(x: _Shapes, ending: _Ending, problem: Problem, device: Device, rates: _Rates) -> _Each:
    """Infinite for a tiling that does not fit. The busiest multiprocessor runs waves of tiles."""
    m, n, k = x.tile
    tiles = problem.batch * np.ceil(problem.m / m) * np.ceil(problem.n / n)
    steps = np.ceil(problem.k / k)
    rows = m * (rates.overlap if problem.windowed else 1) + n
    kibibytes = rows * k / 512 * (1 + rates.half_line * (x.depth == FRAGMENT.k))
    is_unrolled = steps <= _UNROLLED_STEPS
    alone = _lone_step(x, problem, rates, is_unrolled * (1 - 1 / steps))

    def wave(count: _Each) -> _Each:
        busy = slowest(
            count * x.groups * x.words * rates.word,
            np.ceil(count * x.groups / _SCHEDULERS) * x.products * rates.product,
            count * kibibytes * rates.fetch,
        )
        waiting = steps * slowest(alone, busy) + ending.alone
        working = steps * busy + count * ending.busy
        return np.asarray(count * x.groups * rates.seat + np.maximum(waiting, working))

    wanted = x.registers + problem.windowed * x.height * _FOR_WINDOWS
    resident = _resident(x, wanted + is_unrolled * (steps - 1) * 4 * x.words, ending.scratch)
    waves, rest = in_waves(tiles / device.compute_units, resident)
    time = waves * wave(resident) + (rest > 0) * wave(rest)
    fetching = tiles * steps * kibibytes * rates.shared_cache + ending.alone
    time = slowest(np.maximum(time, fetching), _kibibytes_moved(problem) * rates.memory)
    needed = wanted - 4 * x.words * (1 - FRAGMENT.k / x.depth)
    time *= 1 + rates.crowding * np.maximum(needed - x.most_registers, 0)
    code = 3 * x.words + 2 * x.products + ending.instructions
    time += rates.launch + code * rates.instruction + rates.small / x.sums
    return np.where(ending.scratch * WORD <= device.workgroup_memory, time, np.inf)


def _lone_step(x: _Shapes, problem: Problem, rates: _Rates, unrolled: _Each) -> _Each:
    """A step of a subgroup that nothing holds up, if this share of the steps is loaded ahead."""
    uncached = min(max(_kibibytes_moved(problem) / _CACHE - 1, 0), 1)
    latency = rates.latency + rates.cold / (1 + problem.m / 1024) + rates.far * uncached
    waits = np.maximum(1, x.words / x.sums * rates.economy) * (1 - unrolled * rates.unrolled)
    windows = problem.windowed * x.height / (x.height + x.width)
    asking = x.words * (rates.asking + windows * rates.padding)
    return np.asarray(waits * latency + asking + x.products * rates.product)


class _Ending(NamedTuple):
    alone: _Each
    """The cycles of a workgroup's start and epilogue."""
    busy: _Each
    """Those that keep the multiprocessor from other workgroups."""
    scratch: _Each
    """Words of workgroup memory."""
    instructions: _Each


def _ending(x: _Shapes, problem: Problem, device: Device, rates: _Rates) -> _Ending:
    (m, n, _), lanes = x.tile, Plan(problem, device, x.stacked, FRAGMENT).lanes
    passes, scratch = _passes(device.workgroup_memory // WORD) * (lanes == 0)
    moving = rates.byte * problem.epilogue_bytes * (1 + rates.narrow * (lanes < 8))
    spilling = rates.spill * x.slices * (lanes == 0)
    busy = m * n / 1024 * (moving + spilling + rates.operation * problem.epilogue_ops)
    batches = np.maximum(passes, np.ceil(x.sums / 64)) * (problem.epilogue_bytes > 2)
    waiting = rates.start + passes * rates.drain + batches * rates.operand
    code = passes * x.slices * 8 + (lanes > 0) * x.sums * (2 + problem.epilogue_ops)
    return _Ending(waiting + busy * np.maximum(1, _SCHEDULERS / x.groups), busy, scratch, code)


@cache
def _passes(room: int) -> _Each:
    """Two rows: how often `drain` would fill its scratch, and the words that this has."""
    layouts = ((x, scratch_layout(x, FRAGMENT, room)) for x in _shapes().tilings)
    return np.array([(x.m * x.groups_k / layout.rows, layout.words) for x, layout in layouts]).T


def _resident(x: _Shapes, registers: _Each, scratch: _Each) -> _Each:
    """How many workgroups a multiprocessor holds, if their threads want so many registers."""
    registers = np.minimum(registers, x.most_registers)
    each = np.floor(REGISTERS / (_SCHEDULERS * FRAGMENT.threads * np.ceil(registers / 8) * 8))
    by_registers, by_memory = each * _SCHEDULERS / x.groups, _MEMORY_WORDS / (scratch + 64)
    return np.asarray(np.maximum(np.floor(np.minimum(by_registers, by_memory)), 1))


def _kibibytes_moved(problem: Problem) -> float:
    weights = problem.batch * problem.n * problem.k * problem.b.size
    return (streamed_bytes(problem) + weights) / 1024
