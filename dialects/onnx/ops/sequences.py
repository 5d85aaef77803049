"""Sequences and optionals. Their structure is known while importing, so only tensors remain."""

from __future__ import annotations

from dotfuse.dialects.dims import equal
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.graph import Subgraph
from dotfuse.dialects.onnx.node import Node, Tensor, Value
from dotfuse.dialects.onnx.registry import converter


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
def length(node: Node, sequence: list[Tensor]) -> Tensor:
    return node.constant(len(sequence))


@converter("SequenceAt", sequences=True)
def element(node: Node, sequence: list[Tensor], position: Tensor) -> Tensor:
    if position not in node.constants and len({x.shape for x in sequence}) == 1:
        return node.take(node.stack(sequence, 0), 0, node.reshape(position, ()))
    return sequence[_position(node, sequence, position, len(sequence) - 1)]


@converter("SequenceInsert", sequences=True)
def insert(node: Node, sequence: list[Tensor], x: Tensor, position: Tensor | None = None) -> Value:
    at = _position(node, sequence, position, len(sequence))
    return [*sequence[:at], x, *sequence[at:]]


@converter("SequenceErase", sequences=True)
def erase(node: Node, sequence: list[Tensor], position: Tensor | None = None) -> Value:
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
        sizes = [min(size, total - start) for start in range(0, total, size)]
    require(equal(sum(sizes), total), f"{sizes} do not add up to {total}")
    pieces = node.split(x, axis, sizes)
    return pieces if split or keepdims else [node.squeeze(piece, axis) for piece in pieces]


@converter("ConcatFromSequence", sequences=True)
def concat_from_sequence(
    node: Node, sequence: list[Tensor], *, axis: int, new_axis: int = 0
) -> Tensor:
    require(sequence, "the sequence is empty")
    return node.stack(sequence, axis) if new_axis else node.concat(sequence, axis)


@converter("SequenceMap", sequences=True)
def sequence_map(
    node: Node, sequence: list[Tensor], *others: Value, body: Subgraph
) -> tuple[Value, ...]:
    rows = [
        body(node, [x, *(other[i] if isinstance(other, list) else other for other in others)], i)
        for i, x in enumerate(sequence)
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
