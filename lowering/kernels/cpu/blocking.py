"""Cutting a product into tasks, and a task into blocks that stay in the caches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import (
    ceil_div,
    clamped,
    highest,
    is_open,
    lowest,
    maximum,
    minimum,
    possibly,
    typical,
)
from dotfuse.lowering.kernels.cpu.registers import AMX_SIDE, Multiplier, Strips

_USUAL_CACHE = 512 << 10
_STAGED_BYTES = 32 << 10
_SUMS_BYTES = 48 << 10
_STRIP_DEPTH_BYTES = 1536
_AMX_DEPTH_BYTES = 768
_MOST_ROWS = 240
_NARROWEST_SHARE = 64
"""The fewest columns of a task if the rows are open. With fewer, rows would be read too often."""
_TASKS_PER_CORE = 4
"""If the sizes are open."""

# What the parts of a task cost, in cycles.
_BYTE_CYCLES = 1 / 8
"""A byte of an operand, as far as its loading is not hidden behind the products."""
_TASK_CYCLES = 300
_SHARING_CYCLES = 3000
"""Starting the other cores, and waiting for them."""
_SLACK = 0.25
"""The part of a task by which the last core is later than the others."""


def cache_bytes(device: Device) -> int:
    """The second-level cache of a core."""
    return device.core_cache or _USUAL_CACHE


def cached_block_bytes(device: Device) -> int:
    """A block of the right operand, which shares that cache with the next one and with rows."""
    return cache_bytes(device) // 4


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
    window: tuple[int, ...]
    """The axes that the whole depth is made of."""
    keeps_columns: bool
    """Whether consecutive tasks share their columns, and not their rows. What they share is read
    from memory once, by one core, so it is the larger operand."""

    @property
    def columns(self) -> int:
        return self.panels * self.width


def choose_blocking(
    multiplier: Multiplier,
    device: Device,
    lens: tuple[int, int, int],
    window: tuple[int, ...],
    width: int,
    *,
    stages_a: bool,
    stages_b: bool,
    b_size: int,
) -> Blocking:
    """The blocking for a result of [batch, rows, columns] that sums over the axes of a window."""
    (batch, rows, columns), size, cores = lens, multiplier.factor.size, device.compute_units
    strips, depth = Strips(rows, multiplier.tallest(width)), math.prod(window)
    block, panel_count = depth, ceil_div(columns, width)
    if stages_a:
        most = _STAGED_BYTES // (max(width, 64) * size) if stages_b else _strip_depth(multiplier)
        block = _depth_block(window, most, multiplier)
    room = _STAGED_BYTES // size if stages_b else cached_block_bytes(device) // b_size
    line = stored_height(multiplier, strips) * width * multiplier.total.size
    holds_sums, most_strips = possibly(block < depth), _MOST_ROWS // strips.tallest
    held = min(highest(strips.count), most_strips * 2 // 5) if holds_sums else 2
    widest = max(1, min(room // (highest(block) * width), _SUMS_BYTES // (line * held)))
    rows_bytes = rows * (window[-1] * size + columns * multiplier.total.size)
    keeps_columns = typical(rows_bytes) < typical(depth * columns * b_size)
    speed = 2 * multiplier.lanes * multiplier.least_depth
    """Products in a cycle."""

    def tallest(panels: int) -> int:
        return _SUMS_BYTES // (line * panels) if holds_sums else most_strips

    if is_open(*lens, depth):
        # The fewest rows must still give each core a task.
        shared = highest(panel_count) * max(lowest(batch * strips.count), 1) // cores
        widest = min(widest, max(shared, _NARROWEST_SHARE // width, 1))
        panels = min(widest, max(highest(panel_count), 1))
        panels = panels if is_open(columns) else _share(panel_count, widest)
        work = batch * (rows + int(speed * b_size * _BYTE_CYCLES)) * columns * depth
        wanted = minimum(cores * _TASKS_PER_CORE, work // (speed * _SHARING_CYCLES))
        down = ceil_div(wanted, batch * ceil_div(panel_count, panels))
        down = maximum(down, ceil_div(strips.count, tallest(panels)))
        tall = clamped(ceil_div(strips.count, down), 1, tallest(panels))
        return Blocking(width, panels, tall, block, window, keeps_columns)

    def cycles(shape: tuple[int, int]) -> float:
        """The cores take turns of one task each."""
        panels, tall = shape
        tasks = batch * ceil_div(panel_count, panels) * ceil_div(strips.count, tall)
        height, breadth = tall * strips.height, panels * width
        loading = (height * size + breadth * b_size) * _BYTE_CYCLES
        each = depth * (height * breadth / speed + loading) + _TASK_CYCLES
        return each if tasks == 1 else (ceil_div(tasks, cores) + _SLACK) * each + _SHARING_CYCLES

    shapes = (
        (panels, tall)
        for panels in _shares(panel_count, widest)
        for tall in _shares(strips.count, tallest(panels))
    )
    return Blocking(width, *min(shapes, key=cycles), block, window, keeps_columns)


def stored_height(multiplier: Multiplier, strips: Strips) -> int:
    """The rows that a strip takes on the stack. AMX loads and stores whole tiles."""
    height = highest(strips.height)
    return height + -height % AMX_SIDE if multiplier.has_tiles else height


def staged_depth(multiplier: Multiplier, depth: int) -> int:
    """A dot's depth, filled up to whole blocks, if only its left operand is staged."""
    block = _depth_block((depth,), _strip_depth(multiplier), multiplier)
    return ceil_div(depth, block) * block


def _strip_depth(multiplier: Multiplier) -> int:
    """The most that a staged strip may have, so that it stays in the first-level cache."""
    return (
        _AMX_DEPTH_BYTES if multiplier.has_tiles else _STRIP_DEPTH_BYTES
    ) // multiplier.factor.size


def _shares(count: int, most: int) -> list[int]:
    """The sizes up to `most` of parts that are as equal as their number allows, largest first."""
    sizes = {ceil_div(count, ceil_div(count, size)) for size in range(1, min(most, count) + 1)}
    return sorted(sizes, reverse=True)


def _share(count: int, most: int) -> int:
    """The size of equal parts: a divisor if one is nearly `most`, else the last is smaller."""
    most = max(1, min(most, count))
    divisor = max(n for n in range(1, most + 1) if count % n == 0)
    return divisor if 2 * divisor > most else -(-count // -(-count // most))


def _depth_block(window: tuple[int, ...], most: int, multiplier: Multiplier) -> int:
    """A block's depth: whole runs of the innermost axis, or part of one, to avoid padding."""
    depth, run, group = math.prod(window), window[-1], multiplier.least_depth
    if is_open(depth):  # Equal blocks of whole vectors.
        unit = multiplier.lanes * multiplier.group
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
    return block + -block % max(group, 16)
