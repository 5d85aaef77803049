"""Filling a tile from an operand that lies the other way, for units that cannot turn it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from iree.compiler import ir

from dotfuse.dialects.device import Ability
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.staging import Loader
from dotfuse.lowering.kernels.index import Index, guards, lane_index
from dotfuse.lowering.kernels.views import Chain
from dotfuse.lowering.types import storage_type


def turning_if_better(loader: Loader) -> Loader:
    """Only on AMD's cards. The others read a tile either way as they multiply."""
    operand, along_depth = loader.operand, loader.layout.along_depth
    if not loader.shared.kernel.device.can(Ability.AMDGPU) or loader.factor != 1:
        return loader
    if Chain.ending_at(operand.value) is None:
        is_turned = along_depth and operand.value.shape.lens[-1] == operand.rows
    else:
        is_turned = operand.is_copyable(not along_depth) and not operand.is_copyable(along_depth)
    return _TurningLoader(**vars(loader)) if is_turned else loader


@dataclass(frozen=True, eq=False)
class _TurningLoader(Loader):
    """A thread fills the same word of a few neighbouring lines.

    It loads one short vector across those lines for each element of the word, and turns that block
    in its registers.
    """

    @property
    def _lines(self) -> int:
        """Of a block. Its vectors have 4 bytes at least, even if some threads then repeat."""
        layout = self.layout
        share = layout.lines * layout.line_words // self.shared.kernel.threads
        return max(4 if share >= 4 else 2, 4 // layout.dtype.size)

    def fetch(self, step: Index) -> Values:
        layout, (first_row, first_k) = self.layout, self.corner(step)
        fetched = []
        for line, column in self._blocks():
            for element in range(layout.per_word):
                across, along = line + lane_index(self._lines), column * layout.per_word + element
                row, k = (across, along) if layout.along_depth else (along, across)
                fetched.append(self._stored(first_row + row, first_k + k, step))
        return fetched

    def commit(self, words: Values, start: Index) -> None:
        layout, i32 = self.layout, ir.IntegerType.get_signless(32)
        for number, (line, column) in enumerate(self._blocks()):
            block = words[number * layout.per_word : (number + 1) * layout.per_word]
            for lane in range(self._lines):
                word = vectors.pack([vectors.lane_of(x, lane) for x in block])
                place = start + layout.word(line + lane, column)
                self.shared.store(place, vectors.reinterpret(word, i32))

    def _blocks(self) -> Iterator[tuple[Index, Index]]:
        """The first line and the word of each of this thread's."""
        down = self.layout.lines // self._lines
        count = down * self.layout.line_words
        for first in range(0, count, self.shared.kernel.threads):
            column, band = divmod((self.thread + first) % count, down)
            yield band * self._lines, column

    def _stored(self, row: Index, k: Index, step: Index) -> ir.Value:
        """A vector of the tile's storage type."""
        operand, elements, dtype = self.operand, self.elements, self.layout.dtype
        if operand.dtype is dtype and (raw := operand.word_at(self.batch, row, k)):
            parameter, number, conditions = raw
            buffer = elements.bindings.input(parameter)
            found = buffer.load_or_zeros(number, self._lines, conditions, step)
            return vectors.reinterpret(found, storage_type(dtype))
        at = operand.place(self.batch, row.confined(operand.rows), k)
        value = elements.value_or(operand.value, at, 0, *guards(k, operand.depth))
        spread = vectors.spread(value, self._lines)
        return scalar.narrow(elements.convert(spread, operand.dtype, dtype), dtype)
