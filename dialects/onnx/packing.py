"""Sequences whose length is known only at run time, such as one that a loop appends to.

Their elements lie end to end in one vector, beside a table of their shapes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from dotfuse.dialects.dims import Dim, dims_in, maximum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.node import Element, Node, Packed, Tensor, Value, supported


def common_element(sequences: Sequence[Value], hidden: Collection[Dim] = ()) -> Element:
    """What all their elements share. A length that mentions a hidden dimension is left unknown."""
    elements = []
    for sequence in sequences:
        if isinstance(sequence, Packed):
            elements.append(sequence.element)
        else:
            supported(isinstance(sequence, list), "a value is a sequence only some of the time")
            assert isinstance(sequence, list)
            elements += [Element(x.shape.dtype, x.shape.lens) for x in sequence]
    kinds = {(element.dtype, len(element.lens)) for element in elements}
    supported(len(kinds) == 1, "the elements of a sequence that grows differ in type or rank")
    columns = zip(*(element.lens for element in elements), strict=True)
    lens = (column[0] if len(set(column)) == 1 else None for column in columns)
    kept = (None if any(dim in hidden for dim in dims_in([n])) else n for n in lens)
    return Element(elements[0].dtype, tuple(kept))


def packed(node: Node, sequence: Value, element: Element) -> Packed:
    if isinstance(sequence, Packed):
        return replace(sequence, element=element)
    assert isinstance(sequence, list)
    values = [node.regroup(x, 0, x.shape.rank) for x in sequence]
    shapes = [node.unsqueeze(node.constant(x.shape.lens), 0) for x in sequence]
    return Packed(
        node.concat([node.full([0], 0, element.dtype), *values], 0),
        node.concat([node.full([0, len(element.lens)], 0, DType.I64), *shapes], 0),
        element,
    )


def of_rows(node: Node, x: Tensor) -> Packed:
    """The sequence of a tensor's rows."""
    count, *lens = x.shape.lens
    shapes = node.broadcast(node.constant(lens), [count, len(lens)])
    return Packed(node.regroup(x, 0, x.shape.rank), shapes, Element(x.shape.dtype, tuple(lens)))


def flattened(values: Sequence[Value]) -> list[Tensor]:
    """The tensors that hold them, which is all that a branch or a loop can pass on."""
    found: list[Tensor] = []
    for x in values:
        if isinstance(x, Packed):
            found += [x.values, x.shapes]
        else:
            found += [x] if isinstance(x, Instruction) else x or []
    return found


def rebuilt(like: Sequence[Value], tensors: Sequence[Tensor]) -> list[Value]:
    """The inverse of `flattened`."""

    def one(x: Value, parts: Iterator[Tensor]) -> Value:
        if isinstance(x, Packed):
            return Packed(next(parts), next(parts), x.element)
        return [next(parts) for _ in x] if isinstance(x, list) else x and next(parts)

    remaining = iter(tensors)
    return [one(x, remaining) for x in like]


def shared_form(a: Value, b: Value, hidden: Collection[Dim]) -> Element | None:
    """What two values must be packed as to take each other's place, unless they can as they are."""
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return None
    if isinstance(a, list | Packed) or isinstance(b, list | Packed):
        return common_element([a, b], hidden)
    supported((a is None) == (b is None), "an optional is empty only some of the time")
    return None


def appended(node: Node, sequence: Packed, x: Tensor) -> Packed:
    last = packed(node, [x], common_element([sequence, [x]]))
    values = node.concat([sequence.values, last.values], 0)
    return Packed(values, node.concat([sequence.shapes, last.shapes], 0), last.element)


def element_at(node: Node, sequence: Packed, position: Tensor) -> Tensor:
    position = node.reshape(position, ())
    if None not in sequence.element.lens:
        return node.take(stacked(node, sequence), 0, position)
    lens = _lens_at(node, sequence, position)
    sizes = node.reduce("prod", sequence.shapes, [1], keep=False)
    start = node.take(node("prefix_scan_sum", sizes, exclusive=True), 0, position)
    places = node.add(node.iota(math.prod(lens)), start)
    return node.reshape(node.take(sequence.values, 0, places), lens)


def stacked(node: Node, sequence: Packed) -> Tensor:
    """The elements, which must all have one shape, along a new first axis."""
    lens = _lens_at(node, sequence, node.constant(0))
    return node.reshape(sequence.values, [sequence.length, *lens])


def concatenated(node: Node, sequence: Packed, axis: int) -> Tensor:
    rank = len(sequence.element.lens)
    require(-rank <= axis < rank, f"the elements have no axis {axis}")
    axis %= rank
    if sequence.element.lens[axis] is not None:
        return node.regroup(node.move_axis(stacked(node, sequence), 0, axis), axis, 2)
    widths = node.at(sequence.shapes, 1, axis)
    lens = _lens_at(node, sequence, node.constant(0), (axis, node.reduce("sum", widths, [0])))
    outer, total, inner = math.prod(lens[:axis]), lens[axis], math.prod(lens[axis + 1 :])
    if outer == 1:
        return node.reshape(sequence.values, lens)
    # Each column's element is the number of elements that end at or before it.
    ends, count = node("prefix_scan_sum", widths), sequence.length
    blank, ones = (node.full([n], value, DType.I64) for n, value in ((total + 1, 0), (count, 1)))
    marks = node.slice(node("scatter", blank, ends, ones, reduction="add"), 0, 0, total)
    owners = node("prefix_scan_sum", marks)
    starts, own_widths = (node.take(x, 0, owners) for x in (node.sub(ends, widths), widths))
    rows = node.add(
        node.mul(starts, maximum(outer - 1, 0)),
        node.mul(node.iota(outer, 1), own_widths),
        node.iota(total),
    )
    table = node.reshape(sequence.values, [outer * total, inner])
    return node.reshape(node.take(table, 0, rows), lens)


def _lens_at(
    node: Node, sequence: Packed, position: Tensor, *replaced: tuple[int, Tensor]
) -> list[int]:
    """The lengths of one element of a sequence, with one wait for all that are unknown."""
    lens = sequence.element.lens
    if None not in lens:
        return [n for n in lens if n is not None]
    row, given = node.take(sequence.shapes, 0, position), dict(replaced)
    unknown = [given.get(i) or node.at(row, 0, i) for i, n in enumerate(lens) if n is None]
    found = node.lengths(*unknown)
    return [found.pop(0) if n is None else n for n in lens]
