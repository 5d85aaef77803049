"""Which plans of attention are worth considering, and in which order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, highest, is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.gpu.attention import costs
from dotfuse.lowering.kernels.gpu.attention.chains import (
    CooperativeChain,
    WarpChain,
    WarpgroupChain,
)
from dotfuse.lowering.kernels.gpu.attention.f32_chain import F32Chain
from dotfuse.lowering.kernels.gpu.attention.plans import Plan, plan_for
from dotfuse.lowering.kernels.gpu.attention.team_chains import MfmaChain, WmmaChain
from dotfuse.lowering.kernels.gpu.units.base import Unit
from dotfuse.lowering.kernels.gpu.units.cooperative import Cooperative
from dotfuse.lowering.kernels.gpu.units.fma import Fma
from dotfuse.lowering.kernels.heads import Heads

_UNITS: tuple[type[Unit], ...] = (
    WarpgroupChain,
    WarpChain,
    F32Chain,
    CooperativeChain,
    Cooperative,
    Fma,
)
_SIZES = (64, 32, 16)
_TEAM_KEYS = 32
"""The keys in a block on AMD's cards. With more, workgroup memory would hold too few waves."""
_OF_WARPS = [(128, 64, 2, 1), (128, 64, 1, 1), (128, 32, 1, 1), (64, 64, 1, 1)]
_OF_WARPS += [(64, 32, 1, 1), (64, 64, 1, 2), (64, 32, 1, 2), (32, 32, 1, 4), (16, 32, 1, 4)]
_OF_WARPS += [(32, 64, 1, 2), (16, 16, 1, 4)]
_OF_WARPGROUPS = [(256, 64, 1, 1), *itertools.product((128, 64), (128, 64), [1], [1])]
_SHAPES: dict[type[Unit], list[tuple[int, int, int, int]]] = {
    WarpgroupChain: _OF_WARPGROUPS,
    WarpChain: _OF_WARPS,
    F32Chain: [*_OF_WARPS, (128, 16, 1, 1), (64, 16, 1, 1)],
    CooperativeChain: _OF_WARPS,
}
"""A tile's rows, a group's keys at each step, its rows of fragments, and the slices of the keys."""
_LONGEST = 256
"""A fixed length up to this may also be one block or two, with the least padding."""
_START, _MARGIN = 1 << 14, 32
"""Two terms of a rough cost. The first is the time to start, counted in scores. The second is the
time of a block's loads and barriers, counted in extra rows and keys."""
_GAIN, _MISFIT = 0.7, 2
"""Factors on the time of a plan for short sizes: within those sizes, and outside them."""


def plans(device: Device, heads: Heads, rows: int, keys: int) -> list[Plan]:
    """The plans that fit the device, the best for these sizes first. Each works at any size."""
    plain = plain_plans(device, heads, rows, keys)
    if not plain or plain[0].unit not in costs.RATES:
        return plain
    found = (
        x for x in _on_tensor_cores(device, heads, rows, keys) if not _spills(x, device, heads)
    )
    fitting = dict.fromkeys([*found, plain[0]])
    return sorted(fitting, key=lambda plan: cost(plan, device, heads, rows, keys))


def cost(plan: Plan, device: Device, heads: Heads, rows: int, keys: int) -> float:
    """A time that compares with those of plans like it."""
    height, block = plan.rows, plan.scoring.n
    steps = ceil_div(rows, height) * ceil_div(keys, block)
    if plan.unit in costs.RATES:
        time = costs.time_of(plan, device, heads, rows, keys)
    else:
        time = _START + steps * (height + _MARGIN) * (block + _MARGIN)
    return time * (1 if not plan.is_short else _GAIN if steps == 1 else _MISFIT)


def plain_plans(device: Device, heads: Heads, rows: int, keys: int) -> list[Plan]:
    """Those with tiles of up to 64 by 64, from the best unit and the largest tile down."""
    if heads.q.dtype is DType.F64:
        return []
    sizes = (16,) if device.can(Ability.EMULATED) else _SIZES
    heights, blocks = ([size for size in sizes if size // 2 < max(n, 16)] for n in (rows, keys))
    found = _in_teams(device, heads, rows)
    for unit in _UNITS:
        shapes = list(itertools.product(blocks, heights))
        if unit is Fma:  # It gains more from a tall tile than from a long block.
            shapes.sort(key=lambda shape: -shape[1])
        fitting = [plan for n, m in shapes if (plan := plan_for(device, heads, unit, m, n))]
        found += sorted(fitting, key=lambda plan: _spills(plan, device, heads))
    return found


def _spills(plan: Plan, device: Device, heads: Heads) -> bool:
    return plan.unit in costs.RATES and not costs.resident(plan, device, heads)


def _in_teams(device: Device, heads: Heads, rows: int) -> list[Plan]:
    """AMD's tiles load through registers, so even a few rows get four subgroups if those fit."""
    tall = (128,) if device.subgroup_size == 32 and rows > 64 else ()
    for heights in ((*tall, 64), (32,), (16,)):
        shapes = itertools.product((MfmaChain, WmmaChain), (_TEAM_KEYS, 16), heights)
        found = (plan_for(device, heads, unit, height, block) for unit, block, height in shapes)
        if fitting := list(dict.fromkeys(filter(None, found))):
            return fitting
    return []


def _on_tensor_cores(device: Device, heads: Heads, rows: int, keys: int) -> Iterator[Plan]:
    for unit, shapes in _SHAPES.items():
        for height, block, down, slices in shapes:
            if height > 128 and heads.op.spans:  # Most of so tall a tile may be hidden.
                continue
            if unit is CooperativeChain and height // down > 64 >= highest(heads.q.depth):
                continue  # With narrow heads, four warps are quicker there than eight.
            if height // 2 < max(rows, 64) and block * slices // 2 < max(keys, 64):
                stages = 3 if unit is WarpgroupChain and height > 64 else 2
                if plan := plan_for(device, heads, unit, height, block, down, slices, stages):
                    yield plan
    if is_open(heads.keys) or not 0 < keys <= _LONGEST:
        return
    whole = [] if is_open(heads.rows) or rows > _LONGEST else [ceil_div(rows, 16) * 16]
    for unit, height, parts in itertools.product(_SHAPES, [64, 128, *whole], (1, 2)):
        block = ceil_div(keys, 16 * parts) * 16
        if block > _LONGEST // 2 and unit is not WarpgroupChain:
            continue
        if plan := plan_for(device, heads, unit, height, block):
            yield plan
            is_plain = not (is_open(heads.rows) or heads.root.inputs[3:])
            if unit is WarpgroupChain and (height, parts) == (64, 1) and is_plain:
                tiles = ceil_div(rows, height)
                yield from (replace(plan, rounds=n) for n in (2, 4) if tiles % n == 0)
