"""Attention split over the keys: what each split leaves, and the launch that merges them.

The number of splits does not depend on the number of keys, so a decoder's grids stay as they are
from step to step. Splits are merged in a fixed order, so results are reproducible.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.dims import ceil_div, common_factor, highest
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.bindings import Tensor
from dotfuse.lowering.kernels.buffers import Buffer
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.index import Index, flatten, guards, lane_index, unflatten
from dotfuse.lowering.kernels.job import Job
from dotfuse.lowering.kernels.maps import each_item, native_lanes, workgroup_threads
from dotfuse.lowering.kernels.rows import shuffle_fold
from dotfuse.lowering.kernels.scores import Scoring, softmax_shift
from dotfuse.lowering.number import Number

_SPLITS_PER_THREAD = 2
_MERGING_THREADS = 128


class Partial(NamedTuple):
    """The softmax over some of a row's keys: the highest score, and the sums of the weights and of
    the weighted values, both relative to that score."""

    peak: ir.Value
    total: ir.Value
    sums: ir.Value


def merged(
    scoring: Scoring, count: int, read: Callable[[Index], Partial], member: Index, sharing: int
) -> Partial:
    """Merges `count` partials. Neighbouring threads share the work, and all get the result."""
    elements, kernel = scoring.elements, scoring.elements.kernel

    def part(number: Index) -> Partial:
        pairs = zip(read(number.confined(count)), (-math.inf, 0, 0), strict=True)
        return Partial(*(elements.masked(x, guards(number, count), n, DType.F32) for x, n in pairs))

    parts = [part(member + first) for first in range(0, highest(count), sharing)]
    peak = reduce(arith.maxnumf, (x.peak for x in parts))
    peak = shuffle_fold(kernel, peak, sharing, arith.maxnumf)
    shift, lanes = softmax_shift(Number(peak)), vectors.lanes_in(parts[0].sums)
    factors = [scoring.decay(Number(x.peak) - shift).value for x in parts]
    total = reduce(arith.addf, map(arith.mulf, (x.total for x in parts), factors))
    spread = (vectors.spread(scoring.for_mixing(factor), lanes) for factor in factors)
    sums = reduce(arith.addf, map(arith.mulf, (x.sums for x in parts), spread))

    def across(value: ir.Value) -> ir.Value:
        return shuffle_fold(kernel, value, sharing, arith.addf)

    if sharing > 1:
        sums = vectors.by_lane(lanes, lambda lane: across(vectors.lane_of(sums, lane)))
    return Partial(peak, across(total), sums)


class Partials:
    """Scratch with a line for each row and split: its sums, and then its peak and its total."""

    def __init__(self, heads: Heads, splits: int, most_rows: int) -> None:
        self.heads, self.splits = heads, splits
        self._padded = ceil_div(heads.width, 4) * 4
        rows = min(highest(heads.rows), most_rows)
        self._tensor = Tensor(Shape(DType.F32, (heads.batch, rows, splits, self._padded + 4)))

    def share(
        self, kernel: Kernel, first: Number, stop: Number, split: Index, unit: int
    ) -> tuple[Number, Number]:
        """A split's part of a range, in whole units. The last splits may end before they start."""
        whole = kernel.numeric(self.splits * unit)
        each = ((stop - first).maximum(0) + whole - 1).unsigned / whole * unit
        start = first + kernel.numeric(split) * each
        return start, (start + each).minimum(stop)

    def buffer(self, elements: Elements) -> Buffer:
        return elements.bindings.writing(self._tensor)

    def offset(self, at: tuple[Index, ...]) -> Index:
        return flatten(at, self._tensor.shape.lens)

    def store_sums(self, elements: Elements, at: tuple[Index, ...], sums: ir.Value) -> None:
        """`at` is a batch, row, split and columns. The columns may run on to a multiple of 4."""
        self.buffer(elements).store(self.offset(at), sums)

    def store_row(
        self, elements: Elements, at: tuple[Index, ...], peak: ir.Value, total: ir.Value
    ) -> None:
        self.store_sums(elements, (*at, lane_index(2) + self._padded), vectors.pack([peak, total]))

    def schedule(self, job: Job, runs: int, emit_splits: Callable[[Elements], None]) -> None:
        """Adds both launches, for the sizes where `runs` is 1. Other size classes may follow."""
        with job.kernel("splits", [runs > 0]) as elements:
            emit_splits(elements)
        with job.kernel("merge", [runs > 0]) as elements:
            self._emit_merge(elements)
        job.launches[-1] = replace(job.launches[-1], is_class=True)

    def _emit_merge(self, elements: Elements) -> None:
        heads, kernel, scoring = self.heads, elements.kernel, Scoring(elements, self.heads)
        lanes = common_factor(heads.width, native_lanes(kernel.device))
        lens = heads.batch, heads.rows, heads.width // lanes
        count, stored = math.prod(lens), elements.bindings.reading(self._tensor)

        def merge(item: Index, member: Index, sharing: int) -> None:
            batch, row, vector = unflatten(item.confined(count), lens)
            columns = vector * lanes + lane_index(lanes)

            def read(split: Index) -> Partial:
                line = self.offset((batch, row, split, Index()))
                pair = stored.load(line + lane_index(2) + self._padded)
                peak, total = (vectors.lane_of(pair, lane) for lane in range(2))
                return Partial(peak, total, stored.load(line + columns))

            _, total, sums = merged(scoring, self.splits, read, member, sharing)
            conditions = guards(item, count) + guards(member, 1)
            scoring.conclude(batch, row, columns, total, sums, conditions)

        if kernel.on_cpu:
            with each_item(kernel, count, self.splits) as item:
                merge(item, Index(), 1)
            return
        wanted = ceil_div(highest(self.splits), _SPLITS_PER_THREAD)
        sharing = min(kernel.device.subgroup_size, 1 << (wanted - 1).bit_length())
        threads = min(workgroup_threads(kernel.device), _MERGING_THREADS)
        workgroup, thread = kernel.launch(ceil_div(count * sharing, threads), threads, wait=False)
        kernel.await_inputs()  # A thin dot that started beside the splits would hold them up.
        merge(*divmod(workgroup * threads + thread, sharing), sharing)
