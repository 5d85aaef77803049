"""Sorting tiles on a CPU: a merge sort on the stack, behind a filter if few records are kept."""

from __future__ import annotations

from iree.compiler.dialects import arith

from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu.scratch import STACK_BYTES, repeat
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, lane_index
from dotfuse.lowering.kernels.maps import each_item
from dotfuse.lowering.kernels.sorting.records import (
    Format,
    Keys,
    Merge,
    Record,
    Writer,
    key_of,
    precedes,
    sorted_in_registers,
)
from dotfuse.lowering.number import Number
from dotfuse.lowering.ordering import Runs

_IN_REGISTERS = 8
_BLOCK = 32
"""Keys that the filter rejects with one test."""
_FILTERED_TILE = 1 << 18
"""Takes about as long as waking more cores and merging what they found."""


def longest_tile(form: Format, kept: int) -> int:
    return _FILTERED_TILE if _candidates(kept) <= _room(form) else _room(form)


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
    filters = tiles.width > min(2 * _candidates(kept), _room(form))
    stack = _Stack(elements, form, _candidates(kept) if filters else tiles.width)
    steps = stack.capacity * (stack.rounds + 1) + tiles.width // 8
    with each_item(kernel, rows * tiles.count, steps) as item:
        row, tile = divmod(item, tiles.count)
        first = kernel.numeric(tile * tiles.width)
        stop = (first + tiles.width).minimum(tiles.length)
        columns = _Columns(elements, form, keys, row, tiles.length)
        if filters:
            stack.filter(columns, first, stop, kept)
        else:
            stack.fill(columns, first, stop)

        def emit(rank: Number, _: list[Number]) -> list[Number]:
            column = kernel.index_of(kernel.numeric(tile * output.width) + rank, output.length)
            write(elements, row, column, stack.records[rank])
            return []

        kernel.between(first.like(0), (stop - first).minimum(kept), emit)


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

    def may_precede(self, first: Number, bound: Record) -> Number:
        """False only if no record of the block that begins here precedes the bound."""
        last = self._length - _BLOCK
        start = self._elements.kernel.index_of(first.minimum(last), last + 1)
        keys = self._keys(self._elements, self._row, start + lane_index(_BLOCK))
        lowest = vectors.fold(vectors.spread(keys.value, _BLOCK), arith.minsi)
        return Number(lowest) <= key_of(bound)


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

            def append(column: Number, counts: list[Number]) -> list[Number]:
                self.records[counts[0]] = record = columns.record(column)
                return [counts[0] + precedes(record, bound).to_integer(count.width)]

            def drop_surplus() -> list[Number]:
                self._sort(count)
                return [count.like(kept), *self.records[Index(kept - 1)]]

            (count,) = kernel.changed_if(
                columns.may_precede(start, bound),
                [count],
                lambda: kernel.between(start, (start + _BLOCK).minimum(stop), append, [count]),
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
                merge = Merge(records, start, start + width, start + width * 2)
                target = capacity - source + pair * width * 2

                def step(position: Number, state: list[Number]) -> list[Number]:
                    records[position], state = merge.take(state)
                    return state

                kernel.between(target, target + width * 2, step, merge.at_start())
                return []

            return kernel.between(zero, level.like(1 << self.rounds) >> level + 1, merge_pair)

        kernel.between(count, count.like(capacity), pad)
        repeat(kernel, capacity // group, sort_group)
        kernel.between(zero, count.like(self.rounds), merge_pairs)
