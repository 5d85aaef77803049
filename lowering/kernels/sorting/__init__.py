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
    Runs,
    Writer,
)
from dotfuse.lowering.number import Number

_CPU_SHARE = 4096
_GPU_SHARES = range(2, 17)
"""Records of a merge that one thread writes: few while threads are idle, else enough to repay its
search."""
_RESIDENT_THREADS = 1024
"""About as many as one compute unit runs at once."""


def sort(
    job: Job, rows: int, length: int, kept: int, key: DType, keys: Keys, write: Writer
) -> None:
    """Adds launches that `write` the `kept` lowest records of each row, each at its rank.

    `key` is the type of the keys, i32 or i64.
    """
    if length >= 1 << 31:
        raise Unschedulable(f"it sorts an axis of {length:,} elements, and the limit is 2^31")
    packs = key is DType.I32 and DType.I64 in job.device.types
    form = Format((DType.I64,) if packs else (key, DType.I32))
    longest = (
        cores.longest_tile(form, kept) if job.on_cpu else workgroups.longest_tile(job.device, form)
    )

    def first_records(elements: Elements, row: Index, column: Index) -> Record:
        return form.record(keys(elements, row, column), elements.kernel.numeric(column))

    stored: _Stored | None = None
    while stored is None or stored.runs.count > 1:
        length = length if stored is None else stored.runs.length
        # Where a tile holds many short runs, sorting it again takes fewer launches than merging.
        merges = stored is not None and (job.on_cpu or 4 * kept > longest)
        width = 2 * stored.runs.width if stored and merges else longest
        parts = Runs(rows, length, min(width, length))
        following = _Stored(form, parts.keeping(kept))
        writer = write if parts.count == 1 else following.write
        with job.kernel("merge" if merges else "sort") as elements:
            if stored and merges:
                _merge_pairs(elements, stored, following.runs, writer)
            elif job.on_cpu:
                cores.sort_tiles(elements, form, parts, kept, keys, writer)
            else:
                read = stored.read if stored else first_records
                workgroups.sort_tiles(elements, form, parts, kept, read, writer)
        stored = following


class _Stored:
    """Sorted runs in scratch memory, between two launches."""

    def __init__(self, form: Format, runs: Runs) -> None:
        self.runs = runs
        self._tensors = [Tensor(Shape(word, [runs.rows, runs.length])) for word in form.words]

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
    share = output.rows * output.length // (_RESIDENT_THREADS * kernel.device.compute_units)
    share = _CPU_SHARE if kernel.on_cpu else min(max(share, _GPU_SHARES[0]), _GPU_SHARES[-1])
    per_run = -(-output.width // share)
    whole, rest = divmod(output.length, output.width)
    per_row = whole * per_run + -(-rest // share)
    with each_item(kernel, output.rows * per_row, min(share, output.width)) as item:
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
