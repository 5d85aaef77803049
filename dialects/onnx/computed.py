"""Arguments that decide a shape and are computed from data, such as a Range's limit.

A converter asks for them as `sizes`. What can be known of an entry now is worked out here, and the
rest are measured: each becomes a dimension of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from dotfuse.dialects.dims import Dim, Open, maximum, minimum, surely
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.onnx.constants import is_small
from dotfuse.dialects.onnx.entries import Unknown, as_entries, as_length, entries_of
from dotfuse.dialects.onnx.measures import Place, elements_counted_by, source_of_entry
from dotfuse.dialects.onnx.node import Ints, Node, Tensor
from dotfuse.dialects.ops.movement import Concat, Gather, Iota
from dotfuse.dialects.ops.reductions import ArgExtreme, Reduce
from dotfuse.dialects.ops.views import View

_MAX_DEPTH = 32
_COMPUTED = Unknown(())


class Limits(NamedTuple):
    """No element lies outside them. None stands for no known limit."""

    low: int | None = None
    high: int | None = None

    def is_at_least(self, bound: int) -> bool:
        return self.low is not None and surely(self.low >= bound)

    def is_at_most(self, bound: int) -> bool:
        return self.high is not None and surely(self.high <= bound)


def integers(node: Node, x: Tensor | Ints | None, role: str) -> list[int | Tensor]:
    """Each entry as a length if it is known now, and otherwise as an i64 scalar."""
    if not isinstance(x, Instruction) or x.shape.elements == 0 or not is_small(x):
        return [*node.ints(x, role)]
    found = _Entries(node).of(x)
    unknown = (source_of_entry(x, i)[0] for i, n in enumerate(found.flat) if isinstance(n, Unknown))
    if any(elements_counted_by(source) is None for source in unknown):  # A count can be padded.
        node.constants.ask_for_inputs(x, role)
    return [
        node.convert(node.at(node.reshape(x, [found.size]), 0, i), DType.I64)
        if isinstance(entry, Unknown)
        else as_length(entry)
        for i, entry in enumerate(found.flat)
    ]


def sizes(node: Node, x: Tensor | Ints | None, role: str) -> list[int]:
    """Each entry as a length. A call fails if one that is computed is negative."""
    return measured(node, integers(node, x, role))


def signed_sizes(node: Node, x: Tensor | Ints | None, role: str) -> list[int]:
    """`sizes` for entries that may be negative. Each is then a difference of two dimensions."""
    parts: list[int | Tensor] = []
    for n in integers(node, x, role):
        if isinstance(n, Instruction) and not limits_of(node, n).is_at_least(0):
            parts += [node("relu", n), node("relu", node("neg", n))]
        else:
            parts += [n, 0]
    lengths = measured(node, parts)
    return [above - below for above, below in zip(lengths[::2], lengths[1::2], strict=True)]


def measured(
    node: Node, values: Sequence[int | Tensor], most: Sequence[int | None] = ()
) -> list[int]:
    """Turns the scalars among them into lengths, with one wait. `most` may give their limits."""
    given = zip(values, most or [None] * len(values), strict=True)
    computed = [(x, limit) for x, limit in given if isinstance(x, Instruction)]
    highs = [limits_of(node, x).high if limit is None else limit for x, limit in computed]
    lengths = iter(node.lengths(*(x for x, _ in computed), most=highs))
    return [next(lengths) if isinstance(x, Instruction) else x for x in values]


def measured_zero(node: Node, capacity: int) -> int:
    """A measured length of 0, so that an axis which is now sure to be empty is still padded."""
    length = node.new_dim(most=1)
    assert isinstance(length, Dim)
    node.constants.measures.capacities[length] = capacity
    node("measure", node.constant([0]), lengths=[length])
    return length


def as_scalar(node: Node, x: int | Tensor) -> Tensor:
    return x if isinstance(x, Instruction) else node.constant(x)


def distance(node: Node, start: int | Tensor, end: int | Tensor) -> int | None:
    """`end - start`, if they differ only by what is known now."""
    (first, before), (last, after) = (_with_offset(node, x) for x in (start, end))
    return after - before if first == last else None


def _with_offset(node: Node, x: int | Tensor) -> tuple[Hashable, int]:
    """What stands for the computed part of an integer, and the length that is added to that."""
    if not isinstance(x, Instruction):
        return None, x
    (value, position), offset, entries = source_of_entry(x, 0), 0, _Entries(node)
    while value.name in ("add", "sub") and value.shape.dtype.is_integer and is_small(value):
        a, b = (entries.of(operand).flat[position] for operand in value.inputs)
        if not isinstance(b, Unknown):
            offset, rest = offset + (b if value.name == "add" else -b), value.inputs[0]
        elif not isinstance(a, Unknown) and value.name == "add":
            offset, rest = offset + a, value.inputs[1]
        else:
            break
        value, position = source_of_entry(rest, position)
    return node.constants.measures.key_of((value, position)), offset


class _Entries:
    """Follows shape arithmetic in which only some entries depend on data."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._found: dict[Instruction, Array] = {}

    def of(self, x: Tensor, depth: int = _MAX_DEPTH) -> Array:
        constants = self._node.constants
        if x not in self._found:
            found = None
            if constants.is_free_of_data(x):
                found = constants.entries(x, "value")
            elif depth and x.inputs and all(map(is_small, x.inputs)):
                found = entries_of(x, [self.of(operand, depth - 1) for operand in x.inputs])
            entries = [_COMPUTED] * x.shape.elements if found is None else found.flat
            recalled = (self._recalled((x, i), entry) for i, entry in enumerate(entries))
            self._found[x] = as_entries(recalled, x.shape.lens)
        return self._found[x]

    def _recalled(self, place: Place, entry: object) -> object:
        if not (isinstance(entry, Unknown) and place[0].shape.dtype.is_integer):
            return entry
        length = self._node.constants.measures.recall(place, self._node.module)
        return entry if length is None else length


def limits_of(node: Node, x: int | Tensor) -> Limits:
    """The limits of an integer tensor's elements, from the operators that compute it."""
    found: dict[Instruction, Limits] = {}

    def of(value: Instruction, depth: int) -> Limits:
        if value.shape.elements == 1:
            value, position = source_of_entry(value, 0)
            if node.constants.is_free_of_data(value) and is_small(value):
                return _spanning([node.constants.entries(value, "value").flat[position]])
        if value not in found:
            found[value] = _within_type(derived(value, depth), value.shape.dtype)
        return found[value]

    def derived(value: Instruction, depth: int) -> Limits:
        if node.constants.is_free_of_data(value) and is_small(value):
            return _spanning(list(node.constants.entries(value, "value").flat))
        if not (depth and value.shape.dtype.is_integer):
            return Limits()
        return _limits_after(value, lambda operand: of(operand, depth - 1))

    return of(x, _MAX_DEPTH) if isinstance(x, Instruction) else Limits(x, x)


def _spanning(entries: Sequence[object]) -> Limits:
    lengths = [n + 0 for n in entries if isinstance(n, int | Open)]
    is_known = lengths and len(lengths) == len(entries)
    return Limits(minimum(*lengths), maximum(*lengths)) if is_known else Limits()


def _within_type(limits: Limits, dtype: DType) -> Limits:
    """Arithmetic that may wrap has only the limits of its type. 32 bits are meant to hold it."""
    if dtype.is_float or dtype.size >= 4:
        return limits
    low, high = map(int, dtype.limits)
    return limits if limits.is_at_least(low) and limits.is_at_most(high) else Limits(low, high)


def _limits_after(value: Instruction, of: Callable[[Instruction], Limits]) -> Limits:
    op, inputs = value.op, value.inputs
    if isinstance(op, Iota):
        return Limits(op.start, op.start + op.length - 1)
    if isinstance(op, ArgExtreme):
        return Limits(0, inputs[0].shape.lens[op.axis] - 1)
    if isinstance(op, View | Gather) and op.has(Trait.KEEPS_VALUES | Trait.KEEPS_RANGE):
        return of(inputs[0])
    if isinstance(op, Concat) or op.name == "where":
        return _either([of(x) for x in inputs[op.name == "where" :]])
    if isinstance(op, Reduce) and op.kind == "sum":
        count = math.prod(inputs[0].shape.lens[axis] for axis in op.axes)
        return _scaled(of(inputs[0]), count)
    match op.name:
        case "convert":
            source, is_unsigned = of(inputs[0]), value.shape.dtype.is_unsigned
            return Limits() if is_unsigned and not source.is_at_least(0) else source
        case "reduce_min" | "reduce_max" if isinstance(inputs[0].op, Concat):
            return _extreme(op.name.removeprefix("reduce_"), [of(x) for x in inputs[0].inputs])
        case "reduce_min" | "reduce_max" if surely(inputs[0].shape.elements > 0):
            return of(inputs[0])
        case "min" | "max":
            return _extreme(op.name, [of(x) for x in inputs])
        case "relu":
            return _extreme("max", [of(inputs[0]), Limits(0, 0)])
        case "clip":
            x, low, high = map(of, inputs)
            return _extreme("min", [_extreme("max", [x, low]), high])
        case "neg":
            return _scaled(of(inputs[0]), -1)
        case "add" | "sub":
            a, b = of(inputs[0]), _scaled(of(inputs[1]), 1 if op.name == "add" else -1)
            pairs = zip(a, b, strict=True)
            return Limits(*(None if x is None or y is None else x + y for x, y in pairs))
        case "mul":
            a, b = map(of, inputs)
            a, b = (b, a) if a.low is not None and a.low == a.high else (a, b)
            return _scaled(a, b.low) if b.low is not None and b.low == b.high else Limits()
        case "mod" if (divisor := of(inputs[1])).is_at_least(1):
            return Limits(0, None if divisor.high is None else divisor.high - 1)
    return Limits()


def _scaled(limits: Limits, factor: int) -> Limits:
    low, high = (None if n is None else n * factor for n in limits)
    if surely(factor >= 0):
        return Limits(low, high)
    return Limits(high, low) if surely(factor <= 0) else Limits()


def _either(cases: Sequence[Limits]) -> Limits:
    return Limits(_extreme("min", cases).low, _extreme("max", cases).high)


def _extreme(name: str, operands: Sequence[Limits]) -> Limits:
    """A minimum is below each limit that is known, but above only all of them together."""
    pick = minimum if name == "min" else maximum
    lows, highs = ([n for n in side if n is not None] for side in zip(*operands, strict=True))
    needs_low, needs_high = (len(operands), 1) if name == "min" else (1, len(operands))
    return Limits(
        pick(*lows) if len(lows) >= needs_low else None,
        pick(*highs) if len(highs) >= needs_high else None,
    )
