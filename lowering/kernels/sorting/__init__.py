"""Sorting rows by integer keys, and keeping the first few or all of each.

One launch sorts tiles of every row. Each later launch merges pairs of sorted runs, until a row is
one run. No run keeps more records than the result has.
"""

from __future__ import annotations

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Unschedulable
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


def sort(
    job: Job, rows: int, length: int, kept: int, key: DType, keys: Keys, write: Writer
) -> None:
    """Adds launches that `write` the `kept` lowest records of each row, each at its rank.

    `key` is the type of the keys, i32 or i64.
    """
    if length >= 1 << 31:
        raise Unschedulable(f"it sorts {length:,} elements, and the kernels take fewer than 2^31")
    packs = key is DType.I32 and DType.I64 in job.device.types
    form = Format((DType.I64,) if packs else (key, DType.I32))
    tile = (
        cores.longest_tile(form, kept) if job.on_cpu else workgroups.longest_tile(job.device, form)
    )

    def cut(length: int, width: int) -> tuple[Runs, _Stored, Writer]:
        """The parts of a row that a launch sorts, what it leaves of them, and how it writes."""
        parts = Runs(length, min(width, length))
        left = _Stored(form, rows, parts.keeping(kept))
        return parts, left, write if parts.count == 1 else left.write

    def read(elements: Elements, row: Index, column: Index) -> Record:
        return form.record(keys(elements, row, column), elements.kernel.numeric(column))

    tiles, stored, writer = cut(length, tile)
    with job.kernel("sort") as elements:
        if job.on_cpu:
            cores.sort_tiles(elements, form, rows, tiles, kept, keys, writer)
        else:
            workgroups.sort_tiles(elements, form, rows, tiles, kept, read, writer)
    while (source := stored).runs.count > 1:
        # Where a GPU's tile holds many runs, sorting it again takes fewer launches than merging.
        sorts_again = not job.on_cpu and 4 * kept <= tile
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
        self.rows, self.runs = rows, runs
        self._tensors = [Tensor(Shape(word, [rows, runs.length])) for word in form.words]

    def records(self, elements: Elements) -> Records:
        return Records(list(map(elements.bindings.reading, self._tensors)))

    def read(self, elements: Elements, row: Index, column: Index) -> Record:
        return self.records(elements)[row * self.runs.length + column]

    def write(self, elements: Elements, row: Index, column: Index, record: Record) -> None:
        records = Records(list(map(elements.bindings.writing, self._tensors)))
        records[row * self.runs.length + column] = record


def _merge_pairs(elements: Elements, source: _Stored, output: Runs, write: Writer) -> None:
    """Each thread writes a share of one merged run."""
    kernel, runs = elements.kernel, source.runs
    share = _CPU_SHARE if kernel.on_cpu else _GPU_SHARE
    per_run = -(-output.width // share)
    whole, rest = divmod(output.length, output.width)
    per_row = whole * per_run + -(-rest // share)
    with each_item(kernel, source.rows * per_row, min(share, output.width)) as item:
        row, within = divmod(item, per_row)
        pair, part = divmod(within, per_run)
        row_end = kernel.numeric(row * runs.length + runs.length)
        start = kernel.numeric(row * runs.length + pair * (2 * runs.width))
        middle, end = (start + (row_end - start).minimum(n * runs.width) for n in (1, 2))
        merge = Merge(source.records(elements), start, middle, end)

        def step(rank: Number, state: list[Number]) -> list[Number]:
            record, state = merge.take(state)
            column = kernel.numeric(pair * output.width) + rank
            write(elements, row, kernel.index_of(column, output.length), record)
            return state

        first = kernel.numeric(part * share)
        stop = (first + share).minimum(end - start).minimum(output.width)
        kernel.between(first, stop, step, merge.at_rank(first, first.like(runs.width.bit_length())))
