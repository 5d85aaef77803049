"""Sequences and optionals. They last only while importing, and leave plain tensors."""

from __future__ import annotations

from typing import TypeAlias

from dotfuse.dialects.dims import equal, is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx import packing
from dotfuse.dialects.onnx.graph import Subgraph
from dotfuse.dialects.onnx.node import Node, Packed, Tensor, Value, supported
from dotfuse.dialects.onnx.registry import converter

_Sequence: TypeAlias = list[Tensor] | Packed


def _listed(sequence: _Sequence) -> list[Tensor]:
    supported(isinstance(sequence, list), "the sequence's length must be known beforehand")
    assert isinstance(sequence, list)
    return sequence


def _position(node: Node, sequence: list[Tensor], given: Tensor | None, last: int) -> int:
    position = node.integer(given, "position") if given else last
    require(-len(sequence) <= position <= last, f"the sequence has no position {position}")
    return position + len(sequence) if position < 0 else position


@converter("SequenceEmpty")
def empty(node: Node, *, dtype: int = 1) -> Value:
    return []


@converter("SequenceConstruct")
def construct(node: Node, *elements: Tensor) -> Value:
    return list(elements)


@converter("SequenceLength", sequences=True)
def length(node: Node, sequence: _Sequence) -> Tensor:
    return node.constant(sequence.length if isinstance(sequence, Packed) else len(sequence))


@converter("SequenceAt", sequences=True)
def element(node: Node, sequence: _Sequence, position: Tensor) -> Tensor:
    if isinstance(sequence, list):
        if position in node.constants or not sequence:
            return sequence[_position(node, sequence, position, len(sequence) - 1)]
        if len({x.shape for x in sequence}) == 1:
            return node.take(node.stack(sequence, 0), 0, node.reshape(position, ()))
        sequence = packing.packed(node, sequence, packing.common_element([sequence]))
    return packing.element_at(node, sequence, position)


@converter("SequenceInsert", sequences=True)
def insert(node: Node, sequence: _Sequence, x: Tensor, position: Tensor | None = None) -> Value:
    if isinstance(sequence, Packed):
        is_last = position is None or node.integer(position, "position") == sequence.length
        supported(is_last, "a sequence whose length depends on data can only be appended to")
        return packing.appended(node, sequence, x)
    at = _position(node, sequence, position, len(sequence))
    return [*sequence[:at], x, *sequence[at:]]


@converter("SequenceErase", sequences=True)
def erase(node: Node, sequence: _Sequence, position: Tensor | None = None) -> Value:
    sequence = _listed(sequence)
    at = _position(node, sequence, position, len(sequence) - 1)
    return sequence[:at] + sequence[at + 1 :]


@converter("SplitToSequence")
def split_to_sequence(
    node: Node, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Value:
    total = x.shape.lens[x.shape.axis(axis)]
    if split and split.shape.rank:
        sizes = node.ints(split, "sizes")
    else:
        size = node.integer(split or 1, "size")
        if is_open(total) and size == 1:
            rows = node.move_axis(x, axis, 0)
            kept = [1 + x.shape.axis(axis)] if split or keepdims else []
            return packing.of_rows(node, node.unsqueeze(rows, *kept))
        sizes = [min(size, total - start) for start in range(0, total, size)]
    require(equal(sum(sizes), total), f"{sizes} do not add up to {total}")
    pieces = node.split(x, axis, sizes)
    return pieces if split or keepdims else [node.squeeze(piece, axis) for piece in pieces]


@converter("ConcatFromSequence", sequences=True)
def concat_from_sequence(
    node: Node, sequence: _Sequence, *, axis: int, new_axis: int = 0
) -> Tensor:
    if isinstance(sequence, Packed):
        if new_axis:
            return node.move_axis(packing.stacked(node, sequence), 0, axis)
        return packing.concatenated(node, sequence, axis)
    require(sequence, "the sequence is empty")
    return node.stack(sequence, axis) if new_axis else node.concat(sequence, axis)


@converter("SequenceMap", sequences=True)
def sequence_map(
    node: Node, sequence: _Sequence, *others: Value, body: Subgraph
) -> tuple[Value, ...]:
    others = tuple(_listed(x) if isinstance(x, Packed) else x for x in others)
    rows = [
        body(node, [x, *(other[i] if isinstance(other, list) else other for other in others)], i)
        for i, x in enumerate(_listed(sequence))
    ]
    return tuple([row[output] for row in rows] for output in range(len(node.wanted)))


@converter("Optional", sequences=True)
def optional(node: Node, x: Value = None, *, type: object = None) -> Value:
    return x


@converter("OptionalGetElement", sequences=True)
def optional_element(node: Node, x: Value = None) -> Value:
    require(x is not None, "the optional is empty")
    return x


@converter("OptionalHasElement", sequences=True)
def has_element(node: Node, x: Value = None) -> Tensor:
    return node.constant(x is not None, DType.BOOL)
