"""Small helpers on values that are scalars or one-dimensional vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from iree.compiler import ir
from iree.compiler.dialects import arith, vector


def lanes_in(value: ir.Value) -> int:
    return int(value.type.shape[0]) if isinstance(value.type, ir.VectorType) else 1


def with_lanes(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType.get([lanes], element)


def spread(value: ir.Value, lanes: int) -> ir.Value:
    """A scalar in every lane; a vector as it is."""
    if lanes_in(value) == lanes:
        return value
    return vector.broadcast(with_lanes(value.type, lanes), value)


def spread_together(values: Sequence[ir.Value]) -> list[ir.Value]:
    lanes = max(map(lanes_in, values))
    return [spread(value, lanes) for value in values]


def lane_of(value: ir.Value, lane: int) -> ir.Value:
    return vector.extract(value, [], [lane]) if isinstance(value.type, ir.VectorType) else value


def pack(scalars: Sequence[ir.Value]) -> ir.Value:
    if len(scalars) == 1:
        return scalars[0]
    return vector.from_elements(with_lanes(scalars[0].type, len(scalars)), list(scalars))


def by_lane(lanes: int, scalar: Callable[[int], ir.Value]) -> ir.Value:
    return pack([scalar(lane) for lane in range(lanes)])


def fold(value: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    """Combines all lanes into a scalar. A CPU's long vectors are halved first."""
    while (lanes := lanes_in(value)) > 4 and lanes % 2 == 0:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        value = combine(*(vector.shuffle(value, value, list(half)) for half in halves))
    return reduce(combine, (lane_of(value, lane) for lane in range(lanes_in(value))))


def zeros(kind: ir.Type) -> ir.Value:
    element = kind.element_type if isinstance(kind, ir.VectorType) else kind
    zero = arith.constant(element, 0 if isinstance(element, ir.IntegerType) else 0.0)
    return vector.broadcast(kind, zero) if isinstance(kind, ir.VectorType) else zero


def reinterpret(value: ir.Value, element: ir.Type) -> ir.Value:
    """The bits of a vector, as a vector of another element type."""
    if value.type.element_type == element:
        return value
    lanes = lanes_in(value) * value.type.element_type.width // element.width
    return vector.bitcast(ir.VectorType.get([lanes], element), value)


def half_of(word: ir.Value, half: int, element: ir.Type) -> ir.Value:
    """The first or the second two of a word's four i32, as a vector of another element type."""
    return reinterpret(vector.shuffle(word, word, [2 * half, 2 * half + 1]), element)


def joined(stored: Sequence[ir.Value]) -> ir.Value:
    """A word of four i32, from the one, two or four vectors that fill it."""
    parts = [reinterpret(part, ir.IntegerType.get_signless(32)) for part in stored]
    if len(parts) == 1:
        return parts[0]
    return pack([lane_of(part, i) for part in parts for i in range(4 // len(parts))])
