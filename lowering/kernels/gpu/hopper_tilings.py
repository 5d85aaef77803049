"""The tilings that are worth trying on Hopper beyond those of other devices."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dotfuse.dialects.dims import ceil_div
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.nvidia import PersistentWgmma, Wgmma

_WIDTHS = (32, 48, 64, 80, 96, 128, 160, 192, 256)
_SPLITS = (2, 3, 4, 6, 8)
_LEAST_SPLIT, _LEAST_PART = 16, 6
"""The fewest steps that are worth splitting, and that a workgroup is worth."""
_SPLIT_SUMS = 128 * 160
_HALF, _WHOLE = 110 << 10, 224 << 10
"""Bytes of workgroup memory with which two workgroups fit on a multiprocessor, or one."""
_LINE = 128
"""The bytes of one row of a tile, if its step is as shallow as wgmma allows."""
_MOST_STAGES = 8


def hopper_tilings(
    rows: int, columns: int, depth: int, size: int, taps: Sequence[int]
) -> Iterator[Tiling]:
    """For operands of `size` bytes. `taps` are the numbers of them that a step may take."""
    heights = [m for m in (64, 128, 192) if m < rows + 64]
    widths = [n for n, less in zip(_WIDTHS, (0, *_WIDTHS), strict=False) if less < columns]
    for m, n, count in itertools.product(heights, widths, taps):
        tiling = Tiling(Wgmma.name, m, n, _LINE // size, m // 64, 1, taps=count)
        steps = ceil_div(depth, tiling.k * count)
        stage = (m + 8 * (count > 1) + n * count) * _LINE
        if (m == 192 and n < 256) or n in (48, 80, 160):
            yield from _rings(tiling, steps, stage)
        for splits in _SPLITS if m * n <= _SPLIT_SUMS else ():
            if steps * count >= max(_LEAST_PART * splits, _LEAST_SPLIT):
                split, taken = replace(tiling, splits=splits), ceil_div(steps, splits)
                yield _rings(split, taken, stage, beside=m * n * 4)[-1]
                if count == 1 and m + n <= 128:
                    deeper = replace(split, k=2 * split.k)
                    yield _rings(deeper, ceil_div(taken, 2), 2 * stage, beside=m * n * 4)[-1]
        if m > 64 and n >= 64 and (stages := min(_WHOLE // stage, 6)) >= 3:
            persistent = replace(tiling, unit=PersistentWgmma.name, stages=stages)
            yield persistent
            if m == 128:
                yield replace(persistent, groups_m=1, teams=2)


def _rings(tiling: Tiling, steps: int, stage: int, beside: int = 0) -> list[Tiling]:
    """With as many stages of so many bytes as fit in half of the memory, and in all of it."""
    counts = {min((room - beside) // stage, steps, _MOST_STAGES) for room in (_HALF, _WHOLE)}
    return [replace(tiling, stages=max(n, 1)) for n in sorted(counts)]
