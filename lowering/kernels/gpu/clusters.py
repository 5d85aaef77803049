"""Adding up the sums of a cluster of workgroups, each of which took a part of one tile's depth.

A thread's sums are runs of four columns. Each run has an owner among the workgroups, and the others
send theirs to the same thread there. The owner adds them in a fixed order, and does the epilogue.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce

from dotfuse.dialects.dims import ceil_div
from dotfuse.lowering.kernels import ptx, vectors
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.epilogue import Destination, as_root
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.nvidia import TensorCores
from dotfuse.lowering.kernels.index import Index, guards, lane_index
from dotfuse.lowering.types import register_type

LANES = 4


def inbox_words(tiling: Tiling, threads: int) -> int:
    """For the runs that one workgroup owns, and a barrier that counts their bytes."""
    runs = tiling.m * tiling.n // (LANES * threads)
    return ceil_div(runs, tiling.splits) * tiling.splits * threads + 1


@dataclass(frozen=True)
class Cluster:
    unit: TensorCores
    rank: Index
    thread: Index
    first_word: int
    """Where the inbox begins in workgroup memory."""

    def open(self) -> None:
        """As the kernel starts. It waits for nothing."""
        kernel, splits = self.unit.kernel, self.unit.tiling.splits
        kernel.form_clusters(splits)
        owned = (self.rank * -1 + self._runs + splits - 1) // splits
        with kernel.when(guards(self.thread, 1)):
            ptx.expect_bytes(
                self.unit.shared, self._barrier, owned * splits * kernel.threads * WORD
            )
        ptx.arrive_in_cluster()

    def finish(self, sums: Values, to: Destination) -> None:
        unit, splits = self.unit, self.unit.tiling.splits
        lefts = range(0, unit.tiling.group_n, 4 * LANES)
        ptx.await_cluster()
        for number, run in enumerate(run for x in lefts for run in unit.runs(sums, LANES, x)):
            slot, owner = divmod(number, splits)
            ptx.send(unit.shared, run, owner, self._word(slot, self.rank), self._barrier)
        ptx.await_barrier(unit.shared, self._barrier, Index())
        to.each_section(self._store_owned)

    def _store_owned(self, to: Destination) -> None:
        unit, splits, dtype = self.unit, self.unit.tiling.splits, self.unit.fragment.sums
        pending = []
        for slot in range(ceil_div(self._runs, splits)):
            words = (unit.shared.load(self._word(slot, Index(rank))) for rank in range(splits))
            parts = [vectors.reinterpret(word, register_type(dtype)) for word in words]
            total = as_root(to, reduce(partial(to.elements.apply, "add", dtype), parts), dtype)
            number = self.rank + slot * splits
            across, down = divmod(number.confined(self._runs), 2 * unit.down)
            row, column = unit.place_of_run(LANES, across * (4 * LANES), down)
            conditions, stores = to.stores(row, column + lane_index(LANES), total)
            pending.append((conditions + guards(number, self._runs), stores))
        to.write(pending)

    @property
    def _runs(self) -> int:
        return self.unit.down * self.unit.across * 8 // LANES

    @property
    def _barrier(self) -> Index:
        return Index(self.first_word * WORD)

    def _word(self, slot: int, sender: Index) -> Index:
        place = sender + slot * self.unit.tiling.splits
        return place * self.unit.kernel.threads + self.thread + self.first_word + 1
