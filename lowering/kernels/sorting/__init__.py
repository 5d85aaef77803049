"""Sorting rows by integer keys, and keeping the first few or all of each.

One launch sorts tiles of every row. Each later launch merges pairs of sorted runs, until a row is
one run. No run keeps more records than the result has.
"""

from __future__ import annotations

import math
from dataclasses import replace

from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.dims import (
    Dim,
    ceil_div,
    highest,
    indicator,
    is_open,
    lowest,
    possibly,
    substitute,
    surely,
    typical,
)
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.kernels.bindings import Launch, Tensor
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel, Unschedulable
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.maps import each_item
from dotfuse.lowering.kernels.sorting import cores, workgroups
from dotfuse.lowering.kernels.sorting.records import (
    Format,
    Keys,
    Merge,
    Record,
    Records,
    Writer,
)
from dotfuse.lowering.number import Number
from dotfuse.lowering.ordering import Runs

_CPU_SHARE = 4096
_GPU_SHARE = 2
"""Records of a merge that one thread writes. With more, a GPU's accesses no longer coalesce."""
_SHORTEST_OPEN_TILE = 64
_LONGEST_OPEN_ROW = 1 << 31


def sort(
    job: Job, rows: int, length: int, kept: int, key: DType, keys: Keys, write: Writer
) -> None:
    """Adds launches that `write` the `kept` lowest records of each row, each at its rank.

    `key` is the type of the keys, i32 or i64.
    """
    if lowest(length) >= 1 << 31:
        raise Unschedulable(f"it sorts {length:,} elements, and the kernels take fewer than 2^31")
    packs = key is DType.I32 and DType.I64 in job.device.types
    form = Format((DType.I64,) if packs else (key, DType.I32))
    tile = (
        cores.longest_tile(form, length, kept)
        if job.on_cpu
        else workgroups.longest_tile(job.device, form)
    )

    def cut(length: int, width: int) -> tuple[Runs, _Stored, Writer]:
        """The parts of a row that a launch sorts, what it leaves of them, and how it writes."""
        parts = Runs(length, min(width, length))
        left = _Stored(form, rows, parts.keeping(kept))
        return parts, left, write if parts.count == 1 else left.write

    def read(elements: Elements, row: Index, column: Index) -> Record:
        return form.record(keys(elements, row, column), elements.kernel.numeric(column))

    def sort_tiles(tiles: Runs, writer: Writer, *only_if: bool) -> None:
        with job.kernel("sort", only_if) as elements:
            if job.on_cpu:
                cores.sort_tiles(elements, form, rows, tiles, kept, keys, writer)
            else:
                workgroups.sort_tiles(elements, form, rows, tiles, kept, read, writer)

    if is_open(length):
        # A tile costs the same however little of it is used, so it is as long as a typical row.
        tiles = Runs(length, min(tile, highest(length), max(typical(length), _SHORTEST_OPEN_TILE)))
        sort_tiles(tiles, write, length <= tiles.width)
        if possibly(length > tiles.width):
            stored = _Stored(form, rows, tiles.keeping(kept))
            sort_tiles(tiles, stored.write, length > tiles.width)
            _merge_any_number(job, stored, tiles, kept, write)
        return
    tiles, stored, writer = cut(length, tile)
    sort_tiles(tiles, writer)
    while (source := stored).runs.count > 1:
        # Where a GPU's tile holds many runs, sorting it again takes fewer launches than merging.
        sorts_again = not job.on_cpu and surely(4 * kept <= tile)
        parts, stored, writer = cut(
            source.runs.length, tile if sorts_again else 2 * source.runs.width
        )
        with job.kernel("sort" if sorts_again else "merge") as elements:
            if sorts_again:
                workgroups.sort_tiles(elements, form, rows, parts, kept, source.read, writer)
            else:
                _merge_pairs(elements, source, stored.runs, writer)


class _Stored:
    """Sorted runs in scratch memory, between two launches."""

    def __init__(self, form: Format, rows: int, runs: Runs) -> None:
        self.form, self.rows, self.runs = form, rows, runs
        self.tensors = [Tensor(Shape(word, [rows, runs.length])) for word in form.words]

    def records(self, elements: Elements) -> Records:
        return Records(list(map(elements.bindings.reading, self.tensors)))

    def read(self, elements: Elements, row: Index, column: Index) -> Record:
        return self.records(elements)[row * self.runs.length + column]

    def write(self, elements: Elements, row: Index, column: Index, record: Record) -> None:
        records = Records(list(map(elements.bindings.writing, self.tensors)))
        records[row * self.runs.length + column] = record


def _merge_any_number(job: Job, stored: _Stored, tiles: Runs, kept: int, write: Writer) -> None:
    """As many rounds as the longest row would need, of which a call skips those that it does not.

    All share two kernels, the last round's and any other's, which take the runs as open lengths.
    """
    length, width = (Dim(1, name=f"{job.name} {name}") for name in ("length", "width"))
    given = _Stored(stored.form, stored.rows, Runs(length, width))
    left = _Stored(stored.form, stored.rows, Runs(length, 2 * width).keeping(kept))
    for writer in (write, left.write):
        with job.kernel("merge") as elements:
            _merge_pairs(elements, given, left.runs, writer)
    other, last = job.launches.pop(), job.launches.pop()

    def at_round(launch: Launch, source: _Stored, target: _Stored, *only_if: bool) -> Launch:
        sizes = {length.name: source.runs.length, width.name: source.runs.width}
        tensors = dict(
            zip(given.tensors + left.tensors, source.tensors + target.tensors, strict=True)
        )
        return replace(
            launch,
            reads=tuple(tensors.get(x, x) if isinstance(x, Tensor) else x for x in launch.reads),
            writes=tuple(tensors.get(x, x) for x in launch.writes),
            grid=tuple(substitute(n, sizes) for n in launch.grid),
            constants=tuple(substitute(n, sizes) for n in launch.constants),
            is_on=math.prod(map(indicator, only_if)),
        )

    while possibly(tiles.length > tiles.width) and tiles.width < _LONGEST_OPEN_ROW:
        merged = Runs(tiles.length, 2 * tiles.width)
        source, stored = stored, _Stored(stored.form, stored.rows, merged.keeping(kept))
        is_needed, is_last = tiles.length > tiles.width, tiles.length <= merged.width
        job.launches.append(at_round(last, source, stored, is_needed, is_last))
        job.launches.append(at_round(other, source, stored, tiles.length > merged.width))
        tiles = merged


def _merge_pairs(elements: Elements, source: _Stored, output: Runs, write: Writer) -> None:
    """Each thread writes a share of one merged run."""
    kernel, runs = elements.kernel, source.runs
    share = _CPU_SHARE if kernel.on_cpu else _GPU_SHARE
    per_run = ceil_div(output.width, share)
    whole, rest = divmod(output.length, output.width)
    per_row = whole * per_run + -(-rest // share)
    with each_item(
        kernel, source.rows * per_row, share if is_open(output.width) else min(share, output.width)
    ) as item:
        row, within = divmod(item, per_row)
        pair, part = divmod(within, per_run)
        row_end = kernel.numeric(row * runs.length + runs.length)
        start = kernel.numeric(row * runs.length + pair * (2 * runs.width))
        middle, end = (
            start + (row_end - start).minimum(kernel.numeric(n * runs.width)) for n in (1, 2)
        )
        merge = Merge(source.records(elements), start, middle, end)

        def step(rank: Number, state: list[Number]) -> list[Number]:
            record, state = merge.take(state)
            column = kernel.numeric(pair * output.width) + rank
            write(elements, row, kernel.index_of(column, output.length), record)
            return state

        first = kernel.numeric(part * share)
        stop = (first + share).minimum(end - start).minimum(kernel.numeric(output.width))
        kernel.between(first, stop, step, merge.at_rank(first, _bit_length(kernel, runs.width)))


def _bit_length(kernel: Kernel, length: int) -> Number:
    if not is_open(length):
        return kernel.numeric(length.bit_length())
    return 32 - Number(kernel.length(length, 32)).apply(math_ops.ctlz).to_integer(
        kernel.integer.width
    )
