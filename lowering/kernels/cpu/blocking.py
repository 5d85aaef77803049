"""Cutting a product into tasks, and a task into blocks that stay in the caches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dotfuse.dialects.dims import (
    ceil_div,
    clamped,
    highest,
    is_open,
    lowest,
    maximum,
    minimum,
    possibly,
)
from dotfuse.lowering.kernels.cpu.registers import Multiplier, Strips

_CACHED_BYTES = 128 << 10
"""The size of a block of the right operand, which shares the L2 cache with the next, and rows."""
_STAGED_BYTES = 32 << 10
_SUMS_BYTES = 48 << 10
_STRIP_DEPTH_BYTES = 1536
_MOST_STRIPS = 40
_NARROWEST_SHARE = 64
"""The fewest columns of a task if the rows are open. With fewer, rows would be read too often."""
_TASKS_PER_CORE = 8
_LEAST_TASK = 1 << 19
"""The fewest multiplications in a task. Handing one out costs as much as a few thousand."""


@dataclass(frozen=True)
class Blocking:
    """A task computes `strips` by `panels` register tiles, `depth` products at a time.

    `strips` and `depth` may be open. The columns never are, so one packing serves every size.
    """

    width: int
    """The columns of a panel."""
    panels: int
    strips: int
    depth: int

    @property
    def columns(self) -> int:
        return self.panels * self.width


def choose_blocking(
    multiplier: Multiplier,
    cores: int,
    lens: tuple[int, int, int],
    window: tuple[int, ...],
    width: int,
    *,
    stages_a: bool,
    stages_b: bool,
    b_size: int,
) -> Blocking:
    """The blocking for a result of [batch, rows, columns] that sums over the axes of a window."""
    (batch, rows, columns), size = lens, multiplier.factor.size
    strips, depth = Strips(rows), math.prod(window)
    block, panel_count = depth, ceil_div(columns, width)
    if stages_a:
        most = _STAGED_BYTES // (max(width, 64) * size) if stages_b else _STRIP_DEPTH_BYTES // size
        block = _depth_block(window, most, multiplier)
    room = _STAGED_BYTES // size if stages_b else _CACHED_BYTES // b_size
    line, holds_sums = (
        highest(strips.height) * width * multiplier.total.size,
        possibly(block < depth),
    )
    held = min(highest(strips.count), 16) if holds_sums else 2
    widest = min(room // (highest(block) * width), _SUMS_BYTES // (line * held))
    if open_sizes := is_open(*lens, depth):
        # The fewest rows must still give each core a task.
        shared = highest(panel_count) * max(lowest(batch * strips.count), 1) // cores
        widest = min(widest, max(shared, _NARROWEST_SHARE // width))
    panels = (
        max(1, min(widest, highest(panel_count)))
        if is_open(columns)
        else _share(panel_count, widest)
    )
    tall = _SUMS_BYTES // (line * panels) if holds_sums else _MOST_STRIPS
    wanted = minimum(cores * _TASKS_PER_CORE, batch * rows * columns * depth // _LEAST_TASK)
    if open_sizes:
        down = ceil_div(wanted, batch * ceil_div(panel_count, panels))
        down = maximum(down, ceil_div(strips.count, tall))
        return Blocking(width, panels, clamped(ceil_div(strips.count, down), 1, tall), block)
    while True:
        down, across = -(-strips.count // tall), -(-panel_count // panels)
        tall = -(-strips.count // down)
        if batch * down * across >= wanted or tall == panels == 1:
            return Blocking(width, panels, tall, block)
        if panels == 1 or tall * strips.height > 2 * panels * width:
            tall = -(-tall // 2)
        else:
            panels = _share(panel_count, panels - 1)


def staged_depth(multiplier: Multiplier, depth: int) -> int:
    """A dot's depth, filled up to whole blocks, if only its left operand is staged."""
    block = _depth_block((depth,), _STRIP_DEPTH_BYTES // multiplier.factor.size, multiplier)
    return ceil_div(depth, block) * block


def _share(count: int, most: int) -> int:
    """The size of equal parts: a divisor if one is nearly `most`, else the last is smaller."""
    most = max(1, min(most, count))
    divisor = max(n for n in range(1, most + 1) if count % n == 0)
    return divisor if 2 * divisor > most else -(-count // -(-count // most))


def _depth_block(window: tuple[int, ...], most: int, multiplier: Multiplier) -> int:
    """A block's depth: whole runs of the innermost axis, or part of one, to avoid padding."""
    depth, run, group = math.prod(window), window[-1], multiplier.group
    if is_open(depth):  # Equal blocks of whole vectors.
        unit = multiplier.lanes * group
        units = ceil_div(depth, unit)
        passes = ceil_div(units, most // unit)
        return unit * clamped(ceil_div(units, passes), 1, most // unit)
    if depth <= most:
        return depth + -depth % group
    even = [n for n in range(most // 3, most + 1) if depth % n == 0 and n % group == 0]
    aligned = [n for n in even if n % run == 0 or (run % n == 0 and n % 8 == 0)]
    if aligned:
        return aligned[-1]
    block = -(-depth // -(-depth // most))
    return block + -block % 16
