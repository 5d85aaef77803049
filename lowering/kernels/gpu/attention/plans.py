"""The block sizes of attention, and where its tiles lie in workgroup memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, highest
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.staging import (
    copies_asynchronously,
)
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.gpu.units.base import Fragment, Unit
from dotfuse.lowering.kernels.gpu.units.cooperative import Cooperative
from dotfuse.lowering.kernels.gpu.units.fma import Fma
from dotfuse.lowering.kernels.gpu.units.nvidia import MmaSync
from dotfuse.lowering.kernels.problem import Operand
from dotfuse.lowering.kernels.shared import Layout, sums_layout

_MAX_WIDTH = 256
_START, _MARGIN = 1 << 14, 32
"""In scores, the time to start; in rows and keys, what a block's loads and barriers add to it."""
_UNITS: tuple[type[Unit], ...] = (MmaSync, Cooperative, Fma)


@dataclass(frozen=True)
class Plan:
    """Two products a step: `scoring` of queries by keys, and `mixing` of weights by values."""

    unit: type[Unit]
    fragment: Fragment
    scoring: Tiling
    mixing: Tiling

    @property
    def threads(self) -> int:
        return self.scoring.groups * self.fragment.threads

    @cached_property
    def queries(self) -> Layout:
        return self.unit.layout(self.scoring.m, self.scoring.k, self.fragment.a)

    @cached_property
    def keys(self) -> Layout:
        return self.unit.layout(
            self.scoring.n, self.scoring.k, self.fragment.b, self.unit is not Fma
        )

    @cached_property
    def values(self) -> Layout:
        return self.unit.layout(self.mixing.n, self.mixing.k, self.fragment.b, along_depth=False)

    @cached_property
    def weights(self) -> Layout:
        return self.unit.layout(self.mixing.m, self.mixing.k, self.fragment.a)

    @cached_property
    def sums(self) -> Layout:
        widest = self.mixing.n if self.unit is MmaSync else max(self.scoring.n, self.mixing.n)
        return sums_layout(self.scoring.m, widest, DType.F32)

    @property
    def streamed_end(self) -> int:
        return self.queries.words + (self.keys.words + self.values.words) * self.scoring.stages

    @property
    def weights_replace_keys(self) -> bool:
        return self.weights.words <= self.keys.words

    @property
    def words(self) -> int:
        if self.unit is MmaSync:
            return max(self.streamed_end, self.sums.words)
        return (
            self.streamed_end
            + self.sums.words
            + self.weights.words * (not self.weights_replace_keys)
        )

    def cost(self, queries: int, keys: int) -> float:
        """A rough time for one head, which counts the padding of its blocks."""
        rows, block = self.scoring.m, self.scoring.n
        steps = ceil_div(queries, rows) * ceil_div(keys, block)
        return _START + steps * (rows + _MARGIN) * (block + _MARGIN)

    def fits(self, device: Device) -> bool:
        return (
            self.words * WORD <= device.workgroup_memory
            and self.threads <= device.max_workgroup_threads
            and self.threads % device.subgroup_size == 0
            and (self.unit is MmaSync or self._rows_split_evenly(device))
        )

    def _rows_split_evenly(self, device: Device) -> bool:
        sharing, rest = divmod(self.threads, self.scoring.m)
        shares = (self.weights.line_words, self.mixing.n // 4, device.subgroup_size)
        return not rest and all(share % sharing == 0 for share in shares)


def plans(device: Device, q: Operand, v: Operand, queries: int, keys: int) -> Iterator[Plan]:
    """From the most to the least preferred for so many queries and keys. Each suits any number."""
    widths = highest(q.depth), highest(v.rows)
    if q.dtype is DType.F64 or max(widths) > _MAX_WIDTH:
        return
    depth, width = (ceil_div(length, 16) * 16 for length in widths)
    sizes = (16,) if device.can(Ability.EMULATED) else (64, 32, 16)
    blocks = [size for size in sizes if size // 2 < max(keys, 16)]
    for unit, block in itertools.product(_UNITS, blocks):
        fragment = unit.fragment_for(device, q.dtype, q.dtype)
        if fragment is None or 16 % fragment.k:
            continue
        stages = min(2, ceil_div(highest(v.depth), block)) if copies_asynchronously(device) else 1
        for rows in (size for size in sizes if size // 2 < max(queries, 16)):
            strips = 2 if device.can(Ability.EMULATED) else 1
            grid = (16, 4) if unit is Fma else (rows // fragment.m, strips)
            scoring = Tiling(unit.name, rows, block, depth, *grid, stages=stages)
            yield Plan(unit, fragment, scoring, replace(scoring, n=width, k=block))
