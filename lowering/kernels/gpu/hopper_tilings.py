"""The tilings that are worth trying on Hopper beyond those of other devices."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from dotfuse.dialects.dims import ceil_div
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.nvidia import PersistentWgmma, Wgmma

HEIGHTS, WIDTHS = (64, 128, 192), (32, 48, 64, 80, 96, 128, 160, 192, 256)
_SPLITS = (2, 3, 4, 6, 8)
_LEAST_SPLIT, _LEAST_PART = 16, 6
"""The fewest steps that are worth splitting, and that a workgroup is worth."""
_SPLIT_SUMS = 128 * 160
_HALF, _WHOLE = 110 << 10, 224 << 10
"""Bytes of workgroup memory with which two workgroups fit on a multiprocessor, or one."""
_LINE = 128
"""The bytes of one row of a tile, if its step is as shallow as wgmma allows."""
_MOST_STAGES = 8


def shallowest(m: int, n: int, size: int, taps: int) -> Tiling:
    """For operands of `size` bytes, with a warpgroup for every 64 rows."""
    return Tiling(Wgmma.name, m, n, _LINE // size, m // 64, 1, taps=taps)


def unusual_tilings(tile: Tiling, depth: int) -> Iterator[Tiling]:
    """Of one of the `shallowest`: itself if other devices lack its size, and those for clusters."""
    m, n, stage = tile.m, tile.n, _stage_bytes(tile)
    steps = ceil_div(depth, tile.k * tile.taps)
    if (m == 192 and n < 256) or n in (48, 80, 160):
        yield from _rings(tile, steps, stage)
    for splits in _SPLITS if m * n <= _SPLIT_SUMS else ():
        if steps * tile.taps >= max(_LEAST_PART * splits, _LEAST_SPLIT):
            split, taken = replace(tile, splits=splits), ceil_div(steps, splits)
            yield _rings(split, taken, stage, beside=m * n * 4)[-1]
            if tile.taps == 1 and m + n <= 128:
                deeper = replace(split, k=2 * split.k)
                yield _rings(deeper, ceil_div(taken, 2), 2 * stage, beside=m * n * 4)[-1]


def persistent_tilings(tile: Tiling) -> Iterator[Tiling]:
    """Of one of the `shallowest`."""
    if tile.m > 64 and tile.n >= 64 and (stages := min(_WHOLE // _stage_bytes(tile), 6)) >= 3:
        persistent = replace(tile, unit=PersistentWgmma.name, stages=stages)
        yield persistent
        if tile.m == 128:
            yield replace(persistent, groups_m=1, teams=2)


def _stage_bytes(tile: Tiling) -> int:
    return (tile.m + 8 * (tile.taps > 1) + tile.n * tile.taps) * _LINE


def _rings(tiling: Tiling, steps: int, stage: int, beside: int = 0) -> list[Tiling]:
    """With as many stages of so many bytes as fit in half of the memory, and in all of it."""
    counts = {min((room - beside) // stage, steps, _MOST_STAGES) for room in (_HALF, _WHOLE)}
    return [replace(tiling, stages=max(n, 1)) for n in sorted(counts)]
