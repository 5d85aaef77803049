"""The block sizes of attention, and where its tiles lie in workgroup memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, highest, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.attention.chains import (
    Chain,
    CooperativeChain,
    WarpChain,
    WarpgroupChain,
)
from dotfuse.lowering.kernels.gpu.attention.team_chains import MfmaChain, TeamChain, WmmaChain
from dotfuse.lowering.kernels.gpu.epilogue import scratch_layout
from dotfuse.lowering.kernels.gpu.staging import (
    copies_asynchronously,
)
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.gpu.units.cooperative import Cooperative
from dotfuse.lowering.kernels.gpu.units.fma import Fma
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.shared import Layout, sums_layout

_WIDEST, _WIDEST_IN_STRIPS = 256, 512
"""The widest heads, whole and in strips. Strips need more workgroup memory than Vulkan gives."""
_LARGE: dict[type[Unit], tuple[int, int, int]] = {
    WarpgroupChain: (64, 128, 1),
    WarpChain: (128, 64, 2),
    CooperativeChain: (128, 64, 1),
}
"""For narrow heads and much work: a block's rows and keys, and a group's rows of fragments."""
_NARROW, _MANY_KEYS, _ROWS_TO_FILL = 64, 256, 128
_SIZES = (64, 32, 16)
_TEAM_KEYS = 32
"""The keys in a block on AMD's cards. With more, workgroup memory would hold too few waves."""
_START, _MARGIN = 1 << 14, 32
"""Two terms of `Plan.cost`. The first is the time to start, counted in scores. The second is the
time of a block's loads and barriers, counted in extra rows and keys."""
_GAIN, _MISFIT = 0.7, 2
"""Factors on a plan's time: if it has an advantage, and if it is outside its intended sizes."""
_UNITS: tuple[type[Unit], ...] = (
    WarpgroupChain,
    WarpChain,
    CooperativeChain,
    Cooperative,
    Fma,
)


@dataclass(frozen=True)
class Plan:
    """Two products a step: `scoring` of queries by keys, and `mixing` of weights by values."""

    unit: type[Unit]
    fragment: Fragment
    scoring: Tiling
    mixing: Tiling
    strips: int = 1
    """The workgroups that share out the columns of very wide values, each finding the scores."""
    is_short: bool = False
    """It stands for a size class of its own, for the sizes that fit one block."""

    @property
    def in_registers(self) -> bool:
        return issubclass(self.unit, Chain)

    def is_like(self, other: Plan) -> bool:
        return self.unit is other.unit or (self.in_registers and other.in_registers)

    @property
    def threads(self) -> int:
        return self.scoring.groups * self.fragment.threads

    @cached_property
    def queries(self) -> Layout:
        return self.unit.layout(self.scoring.m, self.scoring.k, self.fragment.a)

    @cached_property
    def keys(self) -> Layout:
        return self.unit.layout(
            self.scoring.n, self.scoring.k, self.fragment.b, self.unit is not Fma
        )

    @cached_property
    def values(self) -> Layout:
        along_depth = all(self.unit.orientations(self.fragment, is_b=True))
        return self.unit.layout(self.mixing.n, self.mixing.k, self.fragment.b, along_depth)

    @cached_property
    def weights(self) -> Layout:
        return self.unit.layout(self.mixing.m, self.mixing.k, self.fragment.a)

    @cached_property
    def sums(self) -> Layout:
        if self.in_registers:
            return scratch_layout(self.mixing, self.fragment, self.streamed_end)
        return sums_layout(self.scoring.m, max(self.scoring.n, self.mixing.n), DType.F32)

    @property
    def streamed_end(self) -> int:
        return self.queries.words + (self.keys.words + self.values.words) * self.scoring.stages

    @property
    def weights_replace_keys(self) -> bool:
        return self.weights.words <= self.keys.words

    @property
    def words(self) -> int:
        if issubclass(self.unit, TeamChain):
            return self.streamed_end
        if issubclass(self.unit, Chain):
            return max(self.streamed_end + self.unit.checking_words, self.sums.words)
        return (
            self.streamed_end
            + self.sums.words
            + self.weights.words * (not self.weights_replace_keys)
        )

    def cost(self, device: Device, batch: int, rows: int, keys: int) -> float:
        """A rough time for one head, which counts the padding of its blocks."""
        height, block = self.scoring.m, self.scoring.n
        steps = ceil_div(rows, height) * ceil_div(keys, block)
        time = _START + steps * (height + _MARGIN) * (block + _MARGIN)
        if self.is_short:
            return time * (_GAIN if steps == 1 else _MISFIT)
        if max(height, block) > max(_SIZES):
            time *= 1 if _fills(device, batch, rows, keys) else _MISFIT
        return time * (_GAIN if self.unit is WarpgroupChain else 1)

    def fits(self, device: Device) -> bool:
        return (
            self.words * WORD <= device.workgroup_memory
            and self.threads <= device.max_workgroup_threads
            and self.threads % device.subgroup_size == 0
            and self.unit.accepts(self.scoring, self.queries, self.keys)
            and self.unit.accepts(self.mixing, self.weights, self.values)
            and (self.in_registers or self._rows_split_evenly(device))
        )

    def _rows_split_evenly(self, device: Device) -> bool:
        sharing, rest = divmod(self.threads, self.scoring.m)
        shares = (self.weights.line_words, self.mixing.n // 4, device.subgroup_size)
        return not rest and all(share % sharing == 0 for share in shares)


def _fills(device: Device, batch: int, rows: int, keys: int) -> bool:
    """Whether there is work enough for large blocks."""
    blocks = batch * (rows // _ROWS_TO_FILL)
    return keys >= _MANY_KEYS and blocks >= device.compute_units


def plans(device: Device, heads: Heads, rows: int, keys: int) -> Iterator[Plan]:
    """The plans that fit the device, the best for these sizes first. Each works at any size."""
    if heads.q.dtype is DType.F64:
        return
    yield from _in_teams(device, heads, rows)
    sizes = (16,) if device.can(Ability.EMULATED) else _SIZES
    heights, blocks = ([size for size in sizes if size // 2 < max(n, 16)] for n in (rows, keys))
    shapes = [(unit, *shape) for unit in _UNITS for shape in itertools.product(blocks, heights)]
    found = (_plan(device, heads, unit, height, block) for unit, block, height in shapes)
    fitting = list(filter(None, found))
    if fitting and (unit := fitting[0].unit) in _LARGE:
        large = _plan(device, heads, unit, *_LARGE[unit])
        is_narrow = max(fitting[0].scoring.k, fitting[0].mixing.n) <= _NARROW
        if large and is_narrow and _fills(device, typical(heads.batch), rows, keys):
            yield large
    yield from fitting


def _in_teams(device: Device, heads: Heads, rows: int) -> list[Plan]:
    """AMD's tiles load through registers, so even a few rows get four subgroups if those fit."""
    tall = (128,) if device.subgroup_size == 32 and rows > 64 else ()
    for heights in ((*tall, 64), (32,), (16,)):
        shapes = itertools.product((MfmaChain, WmmaChain), (_TEAM_KEYS, 16), heights)
        found = (_plan(device, heads, unit, height, block) for unit, block, height in shapes)
        if fitting := list(dict.fromkeys(filter(None, found))):
            return fitting
    return []


def _plan(
    device: Device,
    heads: Heads,
    unit: type[Unit],
    rows: int,
    block: int,
    down: int = 1,
) -> Plan | None:
    """A group has `down` rows of fragments. Heads are padded to whole fragments."""
    fragment = unit.fragment_for(device, heads.q.dtype, heads.q.dtype)
    depth, width = (ceil_div(highest(n), 16) * 16 for n in (heads.q.depth, heads.width))
    if fragment is None or rows % (fragment.m * down):
        return None
    if issubclass(unit, TeamChain):
        depth, block = (ceil_div(n, fragment.k) * fragment.k for n in (depth, block))
    elif 16 % fragment.k:
        return None
    if max(depth, width) > (_WIDEST_IN_STRIPS if unit in (WarpgroupChain, WarpChain) else _WIDEST):
        return None
    strips = ceil_div(width, _WIDEST)
    across = 2 if device.can(Ability.EMULATED) else 1
    grid = (16, 4) if unit is Fma else (rows // (fragment.m * down), across)
    stages = min(2, ceil_div(highest(heads.keys), block)) if copies_asynchronously(device) else 1
    scoring = Tiling(unit.name, rows, block, depth, *grid, stages=stages)
    mixing = replace(scoring, n=ceil_div(width, 16 * strips) * 16, k=block)
    plan = Plan(unit, fragment, scoring, mixing, strips)
    return plan if plan.fits(device) else None
