"""Choosing how attention of a few rows fills a device: by splitting its keys, if they are many."""

from __future__ import annotations

from dataclasses import dataclass

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import (
    ceil_div,
    clamped,
    highest,
    is_open,
    lowest,
    maximum,
    possibly,
    surely,
    typical,
)
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.gpu.attention.chains import WarpChain
from dotfuse.lowering.kernels.gpu.attention.choices import plain_plans
from dotfuse.lowering.kernels.gpu.attention.plans import Plan
from dotfuse.lowering.kernels.gpu.attention.thin import Thin
from dotfuse.lowering.kernels.heads import Heads

_THIN_ROWS, _MOST_ROWS = 8, 64
_FEWEST_THIN_KEYS = 32
_THREADS, _THREADS_ALONE = 128, 512
_MOST_SPLITS, _MOST_THIN_SPLITS, _FEWEST_IN_A_SPLIT = 48, 33, 64
_WHOLE_KEYS, _WHOLE_KEYS_IF_EARLY = 768, 256
"""Up to so many keys, merging splits costs more than they save. An early start hides a launch."""
_WAVES = 4
"""The workgroups that splitting gives each multiprocessor."""


@dataclass(frozen=True)
class Split:
    plan: Plan | Thin
    count: int
    most_rows: int
    above: int
    """It serves more keys than this."""


def split_for(device: Device, heads: Heads) -> Split | None:
    """Its count does not depend on the keys, so that a decoder's grids stay as they are."""
    above = _WHOLE_KEYS_IF_EARLY if device.can(Ability.EARLY_START) else _WHOLE_KEYS
    most_rows = _MOST_ROWS // 2 if is_open(heads.rows) else _MOST_ROWS
    if lowest(heads.rows) > most_rows or not possibly(heads.keys > maximum(above, heads.queries)):
        return None
    rows = heads.group if is_open(heads.rows) else heads.rows
    tiled = next(iter(plain_plans(device, heads, rows, above)), None)
    is_quicker = tiled is not None and tiled.unit is WarpChain
    thin = _thin(device, heads, rows, _THREADS) if rows <= _THIN_ROWS and not is_quicker else None
    if (plan := thin or tiled) is None:
        return None
    most = _MOST_THIN_SPLITS if thin else _MOST_SPLITS
    most = min(most, ceil_div(highest(heads.keys), _FEWEST_IN_A_SPLIT))
    count = clamped(_WAVES * device.compute_units // maximum(heads.batch, 1), 1, most)
    return None if surely(count < 2) else Split(plan, count, most_rows, above)


def whole_for(device: Device, heads: Heads) -> Thin | None:
    """Without splits, each head has a large workgroup of its own while the device has room."""
    if highest(heads.rows) > _THIN_ROWS or highest(heads.keys) <= _FEWEST_THIN_KEYS:
        return None
    if typical(heads.batch * heads.rows) > device.compute_units:
        return _thin(device, heads, highest(heads.rows), _THREADS)
    return _thin(device, heads, 1, _THREADS_ALONE)


def _thin(device: Device, heads: Heads, rows: int, threads: int) -> Thin | None:
    if heads.q.dtype is DType.F64:
        return None
    return Thin.of(device, heads, rows, threads, in_flight=4 if rows <= 4 else 2)
