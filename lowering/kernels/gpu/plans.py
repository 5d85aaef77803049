"""The ways to tile a product that a device allows, and the resources that each takes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, divides, is_open, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu import clusters, split, units
from dotfuse.lowering.kernels.gpu.epilogue import scratch_layout
from dotfuse.lowering.kernels.gpu.hopper_tilings import hopper_tilings
from dotfuse.lowering.kernels.gpu.sliding import Line
from dotfuse.lowering.kernels.gpu.staging import copies_asynchronously
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.gpu.units.direct import Direct
from dotfuse.lowering.kernels.gpu.units.nvidia import (
    FP8_TYPES,
    WARPGROUP,
    KnownLanes,
    MmaSync,
    PersistentWgmma,
    Wgmma,
)
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.shared import Layout
from dotfuse.lowering.kernels.views import Chain

UNITS = units.UNITS | split.UNITS
LARGEST_TILE = 256
REGISTERS = 65536
"""Of a multiprocessor."""
_LARGEST_CLUSTER = 8
_BESIDE_SUMS = 40
_MAX_SUMS = 128
"""Accumulator registers in one thread."""
_MAX_PREFETCH = 16
"""Words that a thread holds in registers on their way to workgroup memory."""


@dataclass(frozen=True)
class Problem:
    """All that the choice of a tiling depends on, besides the device. Lengths are numbers."""

    batch: int
    m: int
    n: int
    k: int
    a: DType
    b: DType
    a_runs: str
    b_runs: str
    """Along which axes whole words are cheap to load: `k` the depth, `r` the rows."""
    windowed: bool
    """Whether A is read through windows that reach into padding."""
    epilogue_bytes: int
    """What the epilogue reads and writes for each element."""
    epilogue_ops: int
    has_open_depth: bool = False
    """Whether a call may take any number of steps."""
    line: Line | None = None
    """Of a convolution whose tiles can slide."""
    lanes: int = 0
    """How many neighbouring results one thread can store at once, if that is 4 or more."""
    partners: int = 0
    """How far apart the columns are that the epilogue needs together, if it needs two."""
    is_copied: bool = True
    """Whether both operands are plain memory, and not computed as they are loaded."""
    is_coarse: bool = False
    """Whether every result is rounded to a float of 16 bits or fewer."""
    has_plain_words: bool = False
    """Whether both operands lie in memory as they are multiplied, in words along the depth."""

    @staticmethod
    def of(product: Product, constants: Collection[Instruction]) -> Problem:
        a, b, root = product.a, product.b, product.root
        module = root.module
        assert module is not None
        after = {root}
        for found in module:
            if after.intersection(found.inputs):
                after.add(found)
        sides = {x for found in after - {root} for x in found.inputs if not x.inputs}
        moved = [x for x in [*sides, *module.results] if x.shape.elements == root.shape.elements]
        widest = max(x.shape.dtype.size for x in module.results)
        batch, m, n, k = (max(typical(length), 1) for length in product.lengths)
        return Problem(
            batch,
            m,
            n,
            k,
            a.dtype,
            b.dtype,
            _runs(a, constants),
            _runs(b, constants),
            windowed=bool(a.padded_axes),
            epilogue_bytes=max(sum(x.shape.dtype.size for x in moved), 2 if product.cut else 0),
            epilogue_ops=sum(_cost_of(found) for found in after - {root}),
            has_open_depth=is_open(a.depth),
            line=Line.of(product),
            is_copied=all(Chain.ending_at(x.value) for x in (a, b)),
            is_coarse=widest <= 2 and all(x.shape.dtype.is_float for x in module.results),
            has_plain_words=all(_has_plain_words(x, constants) for x in (a, b)),
            lanes=next((n for n in (8, 4) if n * widest <= WORD and divides(n, b.rows)), 0),
            partners=product.cut.distance if product.cut and product.cut.sides > 1 else 0,
        )

    def sized(self, product: Product, size_of: Callable[[int], int]) -> Problem:
        """The same with other numbers for its product's open lengths."""
        batch, m, n, k = (max(size_of(length), 1) for length in product.lengths)
        return replace(self, batch=batch, m=m, n=n, k=k)

    def useful_stages(self, wanted: int, depth: int) -> int:
        """No more stages than there can be steps of this depth."""
        return wanted if self.has_open_depth else min(wanted, ceil_div(self.k, depth))

    @property
    def key(self) -> str:
        """Its name in a tuning record."""
        return (
            f"{'windows' if self.windowed else 'dot'} {self.batch}x{self.m}x{self.n}x{self.k} "
            f"{self.a}:{self.a_runs or '-'} {self.b}:{self.b_runs or '-'} "
            f"epilogue {self.epilogue_bytes}B"
        )


def _runs(operand: Operand, constants: Collection[Instruction]) -> str:
    if operand.is_constant(constants):
        return "kr"
    if operand.parts:
        return "k"
    if Chain.ending_at(operand.value) is None:
        return "r" if operand.value.shape.lens[-1] == operand.rows else "k"
    return "k" * operand.is_copyable(along_depth=True) + "r" * operand.is_copyable(
        along_depth=False
    )


def _has_plain_words(operand: Operand, constants: Collection[Instruction]) -> bool:
    parts = operand.parts or [operand]
    return operand.is_constant(constants) or all(x.is_copyable(along_depth=True) for x in parts)


def _cost_of(instruction: Instruction) -> int:
    if not isinstance(instruction.op, Elementwise):
        return 0
    return 10 if instruction.op.has(Trait.TRANSCENDENTAL) else 1


@dataclass(frozen=True)
class Plan:
    problem: Problem
    device: Device
    tiling: Tiling
    fragment: Fragment

    @property
    def unit(self) -> type[Unit]:
        return UNITS[self.tiling.unit]

    @cached_property
    def a(self) -> Layout:
        if self.tiling.taps > 1:
            return self.line.layouts(self.tiling, self.fragment)[0]
        return self._layout(self.tiling.m, self.fragment.a, self.problem.a_runs, is_b=False)

    @cached_property
    def b(self) -> Layout:
        if self.tiling.taps > 1:
            return self.line.layouts(self.tiling, self.fragment)[1]
        return self._layout(self.tiling.n, self.fragment.b, self.problem.b_runs, is_b=True)

    @property
    def line(self) -> Line:
        return self.problem.line or Line()

    @property
    def loaded_rows(self) -> tuple[int, int]:
        """How many rows of A and of B, each `k` deep, a step loads."""
        tiling = self.tiling
        return tiling.m + self.line.overlap(tiling.taps), tiling.n * tiling.taps

    @property
    def threads(self) -> int:
        producers = WARPGROUP if self.is_persistent else 0
        return self.tiling.teams * self.tiling.groups * self.fragment.threads + producers

    @property
    def is_persistent(self) -> bool:
        return issubclass(self.unit, PersistentWgmma)

    @property
    def is_direct(self) -> bool:
        return issubclass(self.unit, Direct)

    @cached_property
    def lanes(self) -> int:
        """The length of the vectors that are finished in registers, or 0 if none can be."""
        tiling, partners = self.tiling, self.problem.partners
        can_reorder = self.b.along_depth or (self.unit.reorders_rows and tiling.splits > 1)
        if not (issubclass(self.unit, KnownLanes) and tiling.groups_k == 1 and can_reorder):
            return 0
        if partners and tiling.groups_n * tiling.splits > 1:
            return 0
        run = math.gcd(partners, tiling.n // 2) if partners else tiling.group_n
        most = min(self.problem.lanes, clusters.LANES if tiling.splits > 1 else 8)
        return next((n for n in (8, 4) if n <= most and run % (4 * n) == 0), 0)

    @property
    def registers_at_start(self) -> int:
        """The most that each thread can have, in the steps of 8 in which they are given out."""
        return REGISTERS // self.threads // 8 * 8

    @property
    def register_shares(self) -> tuple[int, int] | None:
        """Those of a persistent kernel's producer and of the others, unless all have enough."""
        wanted, consumers = self.sum_registers + 80, self.threads // WARPGROUP - 1
        if wanted <= self.registers_at_start:
            return None
        total = self.registers_at_start * (consumers + 1)
        each = min(wanted, (total - 40) // consumers) // 8 * 8
        return total - each * consumers, each

    @property
    def sums_per_thread(self) -> int:
        return self.tiling.group_m * self.tiling.group_n // self.fragment.threads

    @property
    def sum_registers(self) -> int:
        """Of a thread. With fp8, wgmma holds a step's sums beside the totals."""
        is_twice = issubclass(self.unit, Wgmma) and self.fragment.a in FP8_TYPES
        return self.sums_per_thread * (1 + is_twice)

    @property
    def words_per_thread(self) -> float:
        """What each thread loads at each step."""
        loading = WARPGROUP if self.is_persistent else self.threads
        return sum(self.loaded_rows) * self.tiling.k * self.fragment.a.size / (WORD * loading)

    @cached_property
    def scratch(self) -> Layout:
        room = self.device.workgroup_memory // WORD if self.is_direct else self.operand_words
        return scratch_layout(self.tiling, self.fragment, room)

    @property
    def words(self) -> int:
        """Of workgroup memory."""
        if self.is_persistent:
            return self.operand_words + self.tiling.stages  # A word holds a stage's two barriers.
        if self.tiling.splits > 1:
            return self.operand_words + clusters.inbox_words(self.tiling, self.threads)
        return self.operand_words if self.lanes else max(self.operand_words, self.scratch.words)

    def is_valid(self) -> bool:
        """Whether the kernel would be correct and would fit the device."""
        tiling, fragment = self.tiling, self.fragment
        whole = (
            tiling.m % (tiling.groups_m * fragment.m) == 0
            and tiling.n % (tiling.groups_n * fragment.n) == 0
            and tiling.k % (tiling.groups_k * fragment.k) == 0
        )
        ring = copies_asynchronously(self.device)
        fewest = self.problem.useful_stages(2, tiling.k * tiling.taps)
        return (
            whole
            and (tiling.taps == 1 or self.line.suits(tiling))
            and self.threads <= self.device.max_workgroup_threads
            and self.threads % self.device.subgroup_size == 0
            and (tiling.stages >= fewest if ring else tiling.stages <= 2)
            and self.unit.accepts(tiling, self.a, self.b)
            and self.words * WORD <= self.device.workgroup_memory
            and self._is_shared_rightly()
            and self._has_registers()
            and (self.problem.has_plain_words or not self.is_direct)
        )

    def _is_shared_rightly(self) -> bool:
        """Among the teams of a persistent workgroup, or the workgroups of a cluster."""
        tiling = self.tiling
        is_shareable = self.lanes > 0 and not self.problem.has_open_depth
        if self.is_persistent:
            return is_shareable and tiling.splits == 1 and tiling.teams <= 2 <= tiling.stages
        can_split = is_shareable and self.device.can(Ability.CLUSTERS)
        most = min(_LARGEST_CLUSTER, self.sums_per_thread // clusters.LANES) if can_split else 1
        return tiling.teams == 1 and tiling.splits <= most

    def _has_registers(self) -> bool:
        """Those of wgmma cannot spill. One instruction's must fit before any are traded."""
        if not issubclass(self.unit, Wgmma):
            return True
        at_start = min(self.registers_at_start, 255)
        shares = self.register_shares if self.is_persistent else None
        return (
            self.sum_registers + _BESIDE_SUMS * (1 + bool(self.problem.partners))
            <= (shares[1] if shares else at_start)
            and self.tiling.group_n // 2 + 32 <= at_start
        )

    @property
    def operand_words(self) -> int:
        if self.is_direct:
            return 0
        ring = (self.a.words + self.b.words) * self.tiling.stages
        return ring + self.unit.spare_words(self.tiling, self.a, self.b)

    def _layout(self, rows: int, dtype: DType, runs: str, *, is_b: bool) -> Layout:
        readable = self.unit.orientations(self.fragment, is_b)
        copyable = (along for along in readable if ("k" if along else "r") in runs)
        return self.unit.layout(rows, self.tiling.k, dtype, next(copyable, readable[0]))


def plan_with(problem: Problem, device: Device, tiling: Tiling) -> Plan | None:
    """The plan for a tiling from outside, such as a tuning record's, if it is valid."""
    unit = UNITS.get(tiling.unit)
    fragment = _fragment_of(unit, problem, device) if unit else None
    plan = Plan(problem, device, tiling, fragment) if fragment else None
    return plan if plan and plan.is_valid() else None


def sensible_plans(problem: Problem, device: Device) -> list[Plan]:
    """On matrix cores, if the device has them for these types. Some of them are not valid."""
    plans: list[Plan] = []
    for name, unit in UNITS.items():
        if issubclass(unit, Direct):  # `direct_costs.py` has its tilings.
            continue
        fragment = _fragment_of(unit, problem, device)
        if fragment is not None and not (fragment.threads == 1 and any(map(Plan.is_valid, plans))):
            usual = _tilings(name, problem, device, fragment)
            tilings = (tiling for x in usual for tiling in unit.variants(x, device))
            plans += filter(_is_sensible, (Plan(problem, device, t, fragment) for t in tilings))
    return plans


def _fragment_of(unit: type[Unit], problem: Problem, device: Device) -> Fragment | None:
    """wgmma's own sums of fp8 are too rough for a result in f32, so there fp8 is widened."""
    fragment = unit.fragment_for(device, problem.a, problem.b)
    takes_fp8 = issubclass(unit, Wgmma) and {problem.a, problem.b} <= FP8_TYPES
    if fragment and takes_fp8 and problem.is_coarse:
        return replace(fragment, k=2 * fragment.k, a=problem.a, b=problem.b)
    return fragment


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
