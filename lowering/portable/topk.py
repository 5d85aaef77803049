"""Top-k by counting: an element's rank is how many others precede it.

That takes only plain reductions. IREE's own topk has a GPU's threads race over each row. A long
axis is cut into blocks. The k best of each go on to the next round or, if k is large, the sorted
blocks are merged in pairs. Where the length or k is open, nothing is dropped between merges.
"""

from __future__ import annotations

from collections.abc import Sequence

from dotfuse.dialects.dims import ceil_div, highest, is_open, surely
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.reductions import TopK
from dotfuse.lowering.number import Number
from dotfuse.lowering.ordering import Runs, sort_key
from dotfuse.lowering.portable.group import Group, Held, Reader
from dotfuse.lowering.portable.loops import START, Index, Loops, length_like, position_at
from dotfuse.lowering.portable.reductions import dtype_of, fold
from dotfuse.lowering.tensors import apart

LONGEST_OPEN_AXIS = 1 << 30
"""Two runs of half as many still end within 32 bits."""
_SMALLEST_BLOCK = 64
_MOST_OPEN_ROUNDS = 6


def lower_topk(group: Group, topk: Instruction) -> list[Reader]:
    op, (x,) = topk.op, topk.inputs
    assert isinstance(op, TopK)
    axis, source = x.shape.axis(op.axis), Held(group.operand(x), x.shape.dtype)
    outer, length = x.shape.lens[:axis] + x.shape.lens[axis + 1 :], x.shape.lens[axis]

    def element(loops: Loops, index: Index) -> Number:
        return source(loops, (*index[:axis], index[-1], *index[axis:-1]))

    def first_keys(loops: Loops, index: Index) -> Number:
        return sort_key(element(loops, index), op.largest)

    readers: list[Reader] = [first_keys, lambda loops, index: loops.number_of(index[-1])]
    choose = _best_by_rounds if surely(op.k <= _SMALLEST_BLOCK) else _best_by_merging
    _, places = choose(readers, outer, length, op.k)

    def place(loops: Loops, index: Index) -> Number:
        return places(loops, (*index[:axis], *index[axis + 1 :], index[axis]))

    def value(loops: Loops, index: Index) -> Number:
        at = loops.place_among(length, place(loops, index))
        return element(loops, (*index[:axis], *index[axis + 1 :], at))

    return [value, lambda loops, index: place(loops, index).to_integer(64)]


def _best_by_rounds(
    readers: Sequence[Reader], outer: Sequence[int], length: int, k: int
) -> Sequence[Reader]:
    """The last round takes all that is left, however much an open length makes that."""
    kept, open_rounds = highest(k), 0
    block = max(4 * kept, _SMALLEST_BLOCK)
    while highest(length) > 2 * block and open_rounds < _MOST_OPEN_ROUNDS:
        readers = _best_of_each_block(readers, [*outer, length], block, kept)
        if is_open(length):  # A short last block keeps some padding, which loses every tie.
            length, open_rounds = ceil_div(length, block) * kept, open_rounds + 1
        else:
            length = Runs(length, block).keeping(kept).length
    return _best_of_each_block(readers, [*outer, length], length, k)


def _best_by_merging(
    readers: Sequence[Reader], outer: Sequence[int], length: int, k: int
) -> Sequence[Reader]:
    runs = Runs(length, _SMALLEST_BLOCK)
    readers = _best_of_each_block(readers, [*outer, length], runs.width, runs.width)
    with Loops([*outer, length]) as loops:
        readers = _stored(loops, [read(loops, loops.index) for read in readers])
    drops = not is_open(length, k)
    while runs.count > 1 if drops else runs.width < min(highest(length), LONGEST_OPEN_AXIS):
        merged = Runs(runs.length, 2 * runs.width)
        merged = merged.keeping(k) if drops else merged
        with Loops([*outer, merged.length]) as loops:
            source = (*loops.index[:-1], position_at(_merged_from(loops, readers[0], runs, merged)))
            readers = _stored(loops, [read(loops, source) for read in readers])
        runs = merged
    return readers


def _merged_from(loops: Loops, keys: Reader, runs: Runs, merged: Runs) -> Number:
    """Where an element of a merged run stands in its pair of runs, found by bisection."""

    def is_in_order(left: Number, right: Number) -> Number:
        last = length_like(left, runs.length - 1)
        inside = (position_at(x.maximum(0).minimum(last)) for x in (left, right))
        first, second = (keys(loops, (*loops.index[:-1], at)) for at in inside)
        return first <= second

    column = loops.number_of(loops.index[-1])
    pair = column / merged.width
    rank, start = column - pair * merged.width, pair * (2 * runs.width)
    length = length_like(start, runs.length)
    middle, end = ((start + n * runs.width).minimum(length) for n in (1, 2))
    taken, most = (rank - (end - middle)).maximum(0), rank.minimum(middle - start)
    for bit in reversed(range(runs.width.bit_length())):
        tried = (taken + (1 << bit)).minimum(most)
        taken = taken.where(is_in_order(start + tried - 1, middle + rank - tried), tried)
    left, right = start + taken, middle + rank - taken
    return right.where((right >= end) | (left < middle) & is_in_order(left, right), left)


def _stored(loops: Loops, numbers: Sequence[Number]) -> list[Held]:
    tensors = loops.collect([number.value for number in numbers])
    with loops.outside:
        return list(map(Held, map(apart, tensors), map(dtype_of, numbers)))


def _best_of_each_block(
    readers: Sequence[Reader], lens: Sequence[int], size: int, k: int
) -> list[Reader]:
    """From keys and places along the last axis, those of each block's k lowest keys, in order."""
    *outer, length = lens
    is_one_block = surely(length <= size)
    blocked = [*outer, 1 if is_one_block else ceil_div(length, size)]
    with Loops([*blocked, size]) as loops:
        *before, block, offset = loops.index
        wanted = offset if is_one_block else block * size + offset
        nearest = loops.nearest((*before, wanted), lens)
        key, place = (read(loops, nearest.index) for read in readers)
        key = nearest.or_else(key, (1 << key.width - 1) - 1)
        keys, places = _stored(loops, [key, place])

    def precedes(loops: Loops, index: Index) -> Number:
        *block, own, other = index
        mine, theirs = keys(loops, (*block, own)), keys(loops, (*block, other))
        is_earlier = loops.number_of(other) < loops.number_of(own)
        return ((theirs < mine) | theirs.equals(mine) & is_earlier).to_integer(32)

    ranks = fold(precedes, [*blocked, size, size], [len(blocked) + 1], "sum", 0, apart)

    def offset_if_ranked(loops: Loops, index: Index) -> Number:
        *block, rank, offset = index
        is_other = ranks(loops, (*block, offset)).differs(loops.number_of(rank))
        return loops.number_of(offset).where(is_other, 0)

    offsets = fold(offset_if_ranked, [*blocked, k, size], [len(blocked) + 1], "sum", 0, apart)

    def chosen(held: Held) -> Reader:
        def read(loops: Loops, index: Index) -> Number:
            block, rank = START, index[-1]
            if not is_one_block:
                number = loops.number_of(rank)
                block = loops.place_among(blocked[-1], number / k)
                rank = position_at(number - number / k * k)
            offset = loops.place_among(size, offsets(loops, (*index[:-1], block, rank)))
            return held(loops, (*index[:-1], block, offset))

        return read

    return [chosen(keys), chosen(places)]
