"""Top-k by counting: an element's rank is how many others precede it.

That takes only plain reductions. IREE's own topk has a GPU's threads race over each row. A long
axis is cut into blocks, and the k best of each go on to the next round.
"""

from __future__ import annotations

from collections.abc import Sequence

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.reductions import TopK
from dotfuse.lowering.number import Number
from dotfuse.lowering.portable.group import Group, Held, Reader, nearest_inside
from dotfuse.lowering.portable.loops import START, Index, Loops, position_at
from dotfuse.lowering.portable.reductions import fold, for_summing, in_order
from dotfuse.lowering.tensors import apart

_SMALLEST_BLOCK = 64


def lower_topk(group: Group, topk: Instruction) -> list[Reader]:
    op, (x,) = topk.op, topk.inputs
    assert isinstance(op, TopK)
    axis, source = x.shape.axis(op.axis), Held(group.operand(x), x.shape.dtype)
    outer, length = x.shape.lens[:axis] + x.shape.lens[axis + 1 :], x.shape.lens[axis]

    def element(loops: Loops, index: Index) -> Number:
        return source(loops, (*index[:axis], index[-1], *index[axis:-1]))

    def first_keys(loops: Loops, index: Index) -> Number:
        key = _key(element(loops, index))
        return ~key if op.largest else key

    readers: list[Reader] = [first_keys, lambda loops, index: loops.number_of(index[-1])]
    block = max(4 * op.k, _SMALLEST_BLOCK)
    while length > 2 * block:
        readers = _best_of_each_block(readers, [*outer, length], block, op.k)
        length = length // block * op.k + min(length % block, op.k)
    _, places = _best_of_each_block(readers, [*outer, length], length, op.k)

    def place(loops: Loops, index: Index) -> Number:
        return places(loops, (*index[:axis], *index[axis + 1 :], index[axis]))

    def value(loops: Loops, index: Index) -> Number:
        return element(loops, (*index[:axis], *index[axis + 1 :], position_at(place(loops, index))))

    return [value, lambda loops, index: place(loops, index).to_integer(64)]


def _key(x: Number) -> Number:
    """A signed integer that sorts as the element does, NaN last and the two zeros together."""
    x = for_summing(x)
    if x.is_float:
        return in_order(x.bits()).where(x.equals(0), 0).where(x.is_nan(), (1 << x.width - 1) - 1)
    return x if x.signed else Number((x ^ 1 << x.width - 1).value)


def _best_of_each_block(
    readers: Sequence[Reader], lens: Sequence[int], size: int, k: int
) -> list[Reader]:
    """From keys and places along the last axis, those of each block's k lowest keys, in order."""
    *outer, length = lens
    blocked = [*outer, -(-length // size)]
    with Loops([*blocked, size]) as loops:
        *before, block, offset = loops.index
        wanted = block * size + offset if length > size else offset
        index, inside = nearest_inside(loops, (*before, wanted), lens)
        key, place = (read(loops, index) for read in readers)
        key = key if inside is None else key.where(~inside, (1 << key.width - 1) - 1)
        tensors = loops.collect([key.value, place.value])
    keys = Held(apart(tensors[0]), DType.I64 if key.width == 64 else DType.I32)
    places = Held(apart(tensors[1]), DType.I32)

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
            if length > size:
                number = loops.number_of(rank)
                block, rank = position_at(number / k), position_at(number - number / k * k)
            offset = position_at(offsets(loops, (*index[:-1], block, rank)))
            return held(loops, (*index[:-1], block, offset))

        return read

    return [chosen(keys), chosen(places)]
