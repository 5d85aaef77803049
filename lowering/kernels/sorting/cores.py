"""Sorting tiles on a CPU: a merge sort on the stack, behind a filter if few records are kept."""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import math, vector

from dotfuse.dialects.dims import is_open, surely
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu.scratch import STACK_BYTES, repeat
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, lane_index
from dotfuse.lowering.kernels.maps import each_item
from dotfuse.lowering.kernels.sorting.records import (
    Format,
    Keys,
    Record,
    Writer,
    key_of,
    pick,
    precedes,
    sorted_in_registers,
)
from dotfuse.lowering.number import Number
from dotfuse.lowering.ordering import Runs

_IN_REGISTERS = 8
_BLOCK = 32
"""Keys that the filter rejects with one test."""
_FILTERED_TILE = 1 << 18
"""Takes about as long as waking more cores and merging what they found. It is whole blocks."""


def longest_tile(form: Format, length: int, kept: int) -> int:
    return _FILTERED_TILE if _can_filter(form, length, kept) else _room(form)


def _can_filter(form: Format, length: int, kept: int) -> bool:
    return not is_open(kept) and surely(length >= _BLOCK) and _candidates(kept) <= _room(form)


def _room(form: Format) -> int:
    """The stack holds two copies of this many records."""
    return 1 << (STACK_BYTES // (2 * form.size) - 1).bit_length() - 1


def _candidates(kept: int) -> int:
    """How many records the filter collects before it sorts them, and drops all but `kept`."""
    return 2 * kept + _BLOCK


def sort_tiles(
    elements: Elements, form: Format, rows: int, tiles: Runs, kept: int, keys: Keys, write: Writer
) -> None:
    """Writes the first `kept` of each tile, in order."""
    kernel, output = elements.kernel, tiles.keeping(kept)
    can_filter = _can_filter(form, tiles.length, kept)
    filters = can_filter and tiles.width > min(2 * _candidates(kept), _room(form))
    stack = _Stack(elements, form, _candidates(kept) if filters else tiles.width)
    steps = stack.capacity * (stack.rounds + 1) + tiles.width // 8
    with each_item(kernel, rows * tiles.count, steps) as item:
        row, tile = divmod(item, tiles.count)
        first = kernel.numeric(tile * tiles.width)
        stop = (first + tiles.width).minimum(kernel.numeric(tiles.length))
        columns = _Columns(elements, form, keys, row, tiles.length)
        if filters:
            stack.filter(columns, first, stop, kept)
        else:
            stack.fill(columns, first, stop)

        def emit(rank: Number, _: list[Number]) -> list[Number]:
            column = kernel.index_of(kernel.numeric(tile * output.width) + rank, output.length)
            write(elements, row, column, stack.records[rank])
            return []

        kernel.between(first.like(0), (stop - first).minimum(kernel.numeric(kept)), emit)


class _Columns:
    """The records of one row."""

    def __init__(
        self, elements: Elements, form: Format, keys: Keys, row: Index, length: int
    ) -> None:
        self._elements, self._form, self._keys = elements, form, keys
        self._row, self._length = row, length

    def record(self, column: Number) -> Record:
        at = self._elements.kernel.index_of(column, self._length)
        return self._form.record(self._keys(self._elements, self._row, at), column)

    def candidates(self, first: Number, bound: Record) -> Number:
        """A bit for each column of a block, which is set if its record may precede the bound."""
        start = first.minimum(self._elements.kernel.numeric(self._length - _BLOCK))
        at = self._elements.kernel.index_of(start, self._length - _BLOCK + 1) + lane_index(_BLOCK)
        keys, limit = vectors.spread_together(
            [self._keys(self._elements, self._row, at).value, key_of(bound).value]
        )
        word = ir.VectorType.get([1], ir.IntegerType.get_signless(_BLOCK))
        flags = Number(
            vectors.lane_of(vector.bitcast(word, (Number(keys) <= Number(limit)).value), 0)
        )
        return flags.unsigned.to_integer(64) >> first - start


class _Stack:
    """Room to sort `capacity` records. They start and end in its first half."""

    def __init__(self, elements: Elements, form: Format, least: int) -> None:
        self.kernel, self._form = elements.kernel, form
        self.rounds = ((least - 1) // _IN_REGISTERS).bit_length()
        self._group = -(-least // (1 << self.rounds))
        self.capacity = self._group << self.rounds
        self.records = form.local(self.kernel, 2 * self.capacity)

    def fill(self, columns: _Columns, first: Number, stop: Number) -> None:
        def append(column: Number, _: list[Number]) -> list[Number]:
            self.records[column - first] = columns.record(column)
            return []

        self.kernel.between(first, stop, append)
        self._sort(stop - first)

    def filter(self, columns: _Columns, first: Number, stop: Number, kept: int) -> None:
        """Collects the records that precede a bound: the last one kept at the latest sort."""
        kernel, blocks = self.kernel, (stop - first + (_BLOCK - 1)) / _BLOCK

        def scan_block(block: Number, state: list[Number]) -> list[Number]:
            (count, *bound), start = state, first + block * _BLOCK

            def append(_: Number, found: list[Number]) -> list[Number]:
                count, flags = found
                self.records[count] = record = columns.record(start + flags.apply(math.cttz))
                return [count + precedes(record, bound).to_integer(count.width), flags & flags - 1]

            def drop_surplus() -> list[Number]:
                self._sort(count)
                return [count.like(kept), *self.records[Index(kept - 1)]]

            flags = columns.candidates(start, bound)
            count, _ = kernel.between(
                first.like(0), flags.apply(math.ctpop), append, [count, flags]
            )
            due = (count > self.capacity - _BLOCK) | block.equals(blocks - 1)
            return kernel.changed_if(due, [count, *bound], drop_surplus)

        kernel.between(first.like(0), blocks, scan_block, [first.like(0), *self._form.padding()])

    def _sort(self, count: Number) -> None:
        """Each round merges pairs of runs from one half of the room into the other."""
        kernel, records, group, capacity = self.kernel, self.records, self._group, self.capacity
        zero = count.like(0)

        def pad(position: Number, _: list[Number]) -> list[Number]:
            records[position] = self._form.padding()
            return []

        def sort_group(number: Index) -> None:
            places = [number * group + step for step in range(group)]
            ordered = sorted_in_registers([records[place] for place in places])
            for place, record in zip(places, ordered, strict=True):
                records[place + self.rounds % 2 * capacity] = record

        def merge_pairs(level: Number, _: list[Number]) -> list[Number]:
            source, width = (self.rounds - level & 1) * capacity, level.like(group) << level

            def merge_pair(pair: Number, _: list[Number]) -> list[Number]:
                start = source + pair * width * 2
                self._merge(start, width, capacity - source + pair * width * 2)
                return []

            return kernel.between(zero, level.like(1 << self.rounds) >> level + 1, merge_pair)

        kernel.between(count, count.like(capacity), pad)
        repeat(kernel, capacity // group, sort_group)
        kernel.between(zero, count.like(self.rounds), merge_pairs)

    def _merge(self, start: Number, width: Number, target: Number) -> None:
        """Merges two runs of one width from both ends at once, so that neither can run out."""
        records, last = self.records, width * 2 - 1

        def step(number: Number, places: list[Number]) -> list[Number]:
            left, right, left_end, right_end = places
            a, b, c, d = (records[place] for place in places)
            right_first, left_last = precedes(b, a), precedes(d, c)
            records[target + number] = pick(right_first, b, a)
            records[target + last - number] = pick(left_last, c, d)
            # Arithmetic, since LLVM would make unpredictable branches of choices.
            front, back = (flag.to_integer(width.width) for flag in (right_first, left_last))
            return [left + (front ^ 1), right + front, left_end - back, right_end - (back ^ 1)]

        places = [start, start + width, start + width - 1, start + last]
        self.kernel.between(width.like(0), width, step, places)
