"""Prefix sums as plain reductions: within short blocks, and then over the blocks' totals.

IREE's own scan has every thread of a GPU's workgroup write the same row.
"""

from __future__ import annotations

from collections.abc import Sequence

from dotfuse.dialects.dims import ceil_div, surely
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.reductions import PrefixScanSum
from dotfuse.lowering.number import Number
from dotfuse.lowering.portable.group import Group, Held, Reader
from dotfuse.lowering.portable.loops import START, Index, Loops, position_at
from dotfuse.lowering.portable.reductions import as_type, dtype_of, fold, read_or
from dotfuse.lowering.tensors import apart

_BLOCK = 32


def lower_scan(group: Group, scan: Instruction) -> Reader:
    op, (x,) = scan.op, scan.inputs
    assert isinstance(op, PrefixScanSum)
    axis, lens = x.shape.axis(op.axis), x.shape.lens
    sign, first = (-1, lens[axis] - 1) if op.reverse else (1, 0)

    def term(loops: Loops, index: Index) -> Number:
        return group.read(loops, x, (*index[:axis], index[-1] * sign + first, *index[axis:-1]))

    sums = _running_sums(term, [*lens[:axis], *lens[axis + 1 :], lens[axis]], op.exclusive)

    def total(loops: Loops, index: Index) -> Number:
        return sums(loops, (*index[:axis], *index[axis + 1 :], index[axis] * sign + first))

    return as_type(x.shape.dtype, total)


def _running_sums(read: Reader, lens: Sequence[int], exclusive: bool) -> Reader:
    """Along the last axis."""
    *outer, length = lens
    is_short = surely(length <= 4 * _BLOCK)
    size = length if is_short else _BLOCK
    blocked = [*outer, 1 if is_short else ceil_div(length, size)]
    with Loops([*blocked, size]) as loops:
        *before, block, offset = loops.index
        wanted = offset if is_short else block * size + offset
        element = read_or(0, loops, read, (*before, wanted), lens)
        (tensor,) = loops.collect([element.value])
    terms = Held(apart(tensor), dtype_of(element))

    def term_if_counted(loops: Loops, index: Index) -> Number:
        *block, own, other = index
        end = loops.number_of(own) + int(not exclusive)
        return terms(loops, (*block, other)).where(loops.number_of(other) >= end, 0)

    within = fold(term_if_counted, [*blocked, size, size], [len(blocked) + 1], "sum", 0, apart)
    if is_short:
        return lambda loops, index: within(loops, (*index[:-1], START, index[-1]))
    totals = fold(terms, [*blocked, size], [len(blocked)], "sum", 0, apart)
    earlier = _running_sums(totals, blocked, exclusive=True)

    def total(loops: Loops, index: Index) -> Number:
        number = loops.number_of(index[-1])
        block = (*index[:-1], loops.place_among(blocked[-1], number / size))
        return earlier(loops, block) + within(loops, (*block, position_at(number & size - 1)))

    return total
