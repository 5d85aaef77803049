"""Carrying measured lengths as padding, so that a call need not wait for them.

Each tensor gets room for the most that it can hold, and its measured length becomes a value. The
start of each axis holds the true elements, and the rest may hold anything, so a rule makes that
harmless wherever it could reach a true element or be used as an index.

A program is rewritten whole or not at all.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from dotfuse.dialects.composite import Composite
from dotfuse.dialects.dims import (
    Condition,
    Dim,
    NeedsNumberError,
    count_of,
    divides,
    maximum,
    substitute,
    surely,
)
from dotfuse.dialects.dims.algebra import operation_of
from dotfuse.dialects.dims.lengths import OPERATIONS
from dotfuse.dialects.dims.requirements import Recording
from dotfuse.dialects.errors import ShapeError
from dotfuse.dialects.ir.builtins import Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.lengths import length_name
from dotfuse.dialects.ir.module import Module, parameter_name
from dotfuse.dialects.ir.operator import defined_by
from dotfuse.dialects.ir.shape import Shape, standard_strides
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.onnx.constants import Constants
from dotfuse.dialects.onnx.measures import Measures
from dotfuse.dialects.onnx.node import Node, Tensor
from dotfuse.dialects.onnx.submodules import remove_unused
from dotfuse.dialects.ops.elementwise import Elementwise, Position
from dotfuse.dialects.ops.linear import Dot
from dotfuse.dialects.ops.movement import Concat, Gather, Iota, Pad, Scatter
from dotfuse.dialects.ops.nested import GetTupleElem, If, Loop, Measure
from dotfuse.dialects.ops.numerics import identity_of
from dotfuse.dialects.ops.reductions import ArgExtreme, PrefixScanSum, Reduce, TopK
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose

_ELEMENTWISE = {"+": "add", "*": "mul", "min": "min", "max": "max"}
_LONG = (1 << 20, (1 << 20) + 1)


class _NotPaddableError(Exception):
    pass


def padded(main: Module, measures: Measures) -> Module:
    """A padded copy with no measured dimension, or `main` itself if it cannot be padded.

    The copy gives the real length of each padded result as one more result.
    """
    if not main.measured_dims:
        return main
    padder = _Padder(Module(main.name), measures, {})
    try:
        results, lengths = padder.copy(main, {}), {}
        for name, exact in zip(main.result_names, main.results, strict=True):
            if (axis := padder.measured_axis(exact.shape)) is not None:
                lengths[length_name(name, axis)] = padder.value_of(exact.shape.lens[axis])
    except (_NotPaddableError, NeedsNumberError, ShapeError):
        return main
    padder.module.add_return([*results, *lengths.values()], [*main.result_names, *lengths])
    remove_unused(padder.module)
    return padder.module


def _needs(condition: object) -> None:
    if not condition:
        raise _NotPaddableError


class _Padder:
    """Builds the padded form of one module."""

    def __init__(self, module: Module, measures: Measures, rooms: Mapping[int, int]) -> None:
        self.module, self._measures = module, measures
        self._node = Node(module, Constants(), ())
        self._rooms = dict(rooms)
        """For a measured length, the padded length of the first tensor that had it."""
        self._values: dict[int, Tensor] = {}

    def copy(self, module: Module, arguments: Mapping[Instruction, Tensor]) -> list[Tensor]:
        """Adds a module's instructions, and gives its results."""
        for condition, origin in module.requirements.items():
            if not self._is_measured(condition.length):
                self.module.requirements.setdefault(condition, origin)
            _needs(not self._fixes_a_length(condition))
        values = dict(arguments)
        for old in module:
            if old in values or isinstance(old.op, Return):
                continue
            self._node.origin = old.origin or self._node.origin
            inputs = [values[x] for x in old.inputs]
            if isinstance(old.op, Measure):
                for dim, position in old.op.assigned().items():
                    self._values[dim] = self._node.at(inputs[0], 0, position)
                continue
            with Recording(self.module.requirements, old.origin):
                values[old] = new = self._cropped(self._padded(old, inputs), old.shape)
            if (axis := self.measured_axis(old.shape)) is not None:
                self._rooms.setdefault(old.shape.lens[axis], new.shape.lens[axis])
        return [values[result] for result in module.results]

    def measured_axis(self, shape: Shape) -> int | None:
        """Padding two axes of a tensor would waste too much."""
        axes = [axis for axis, length in enumerate(shape.lens) if self._is_measured(length)]
        _needs(len(axes) <= 1)
        return axes[0] if axes else None

    def value_of(self, length: int) -> Tensor:
        """A length as an i64 scalar."""
        node = self._node
        if not self._is_measured(length):
            return node.constant(length)
        if length not in self._values:
            parts = operation_of(length)
            assert parts is not None
            operation, left, right = parts[0], self.value_of(parts[1]), self.value_of(parts[2])
            if operation == "//":  # `div` would round a negative quotient up.
                found = node.div(node.sub(left, node("mod", left, right)), right)
            else:
                found = node(_ELEMENTWISE[operation], left, right)
            self._values[length] = found
        return self._values[length]

    def _is_measured(self, *lengths: int) -> bool:
        return bool(self._measures.among(*lengths))

    def _fixes_a_length(self, condition: Condition) -> bool:
        """Whether it is like `n == 5`. Only a call that knows the length could refuse another.

        That two measured lengths agree, or that one is long enough, is taken on trust.
        """
        dims = self._measures.among(condition.length)

        def holds_at(size: int) -> bool:
            return substitute(condition.length, {dim.name: size for dim in dims}) == 0

        if not (dims and condition.is_equality):
            return False
        long = [1] if all(dim.max == 1 for dim in dims) else _LONG
        return not (all(map(holds_at, long)) or (len(dims) > 1 and holds_at(0)))

    def _room(self, length: int) -> int:
        return maximum(self._bound(length, True), 0)

    def _bound(self, length: int, is_upper: bool) -> int:
        """A length with no measured dimension that is at least, or at most, this one."""
        if not self._is_measured(length):
            return length
        if is_upper and length in self._rooms:
            return self._rooms[length]
        if is_upper and len(joined := self._measures.joined.get(length, ())) > 1:
            return maximum(*map(self._room, joined))
        if isinstance(length, Dim):
            _needs(not is_upper or length in self._measures.capacities)
            return self._room(self._measures.capacities[length]) if is_upper else length.min
        parts = operation_of(length)
        assert parts is not None
        operation, left, right = parts
        if operation == "*" and surely(right < 0) and not self._is_measured(right):
            return self._bound(left, not is_upper) * right
        if operation == "//":
            return self._bound(left, is_upper) // maximum(self._bound(right, not is_upper), 1)
        _needs(operation != "*" or (surely(left >= 0) and surely(right >= 0)))
        return OPERATIONS[operation](self._bound(left, is_upper), self._bound(right, is_upper))

    def _fitted(self, x: Tensor, lens: Sequence[int]) -> Tensor:
        """With more or less padding."""
        for axis, (have, want) in enumerate(zip(x.shape.lens, lens, strict=True)):
            x = x if have == want else self._node.pad(x, axis, 0, want - have)
        return x

    def _cropped(self, x: Tensor, exact: Shape) -> Tensor:
        """Nothing would trim the padding of an axis whose length has stopped being measured."""
        if exact.is_tuple:
            return x
        pairs = zip(x.shape.lens, exact.lens, strict=True)
        return self._fitted(x, [room if self._is_measured(n) else n for room, n in pairs])

    def _aligned(self, inputs: Sequence[Tensor], axes: Sequence[int]) -> list[Tensor]:
        """With one length on each of these axes."""
        rooms = {axis: maximum(*(x.shape.lens[axis] for x in inputs)) for axis in axes}
        return [
            self._fitted(x, [rooms.get(axis, n) for axis, n in enumerate(x.shape.lens)])
            for x in inputs
        ]

    def _filled(self, x: Tensor, exact: Shape, value: float) -> Tensor:
        if (axis := self.measured_axis(exact)) is None:
            return x
        places = self._node.iota(x.shape.lens[axis], exact.rank - 1 - axis)
        return self._node.where(self._node.less(places, self.value_of(exact.lens[axis])), x, value)

    def _from_front(self, indices: Tensor, length: int) -> Tensor:
        node = self._node
        wide = node.convert(indices, DType.I64)
        return node.where(node.less(wide, 0), node.add(wide, self.value_of(length)), wide)

    def _padded(self, old: Instruction, inputs: list[Tensor]) -> Tensor:
        node, op, shapes = self._node, old.op, [x.shape for x in old.inputs]
        if isinstance(op, If | Loop):
            return self._nested(old, inputs)
        if not self._is_measured(*old.dims, *(dim for shape in shapes for dim in shape.dims)):
            return node(op, *inputs, modules=old.modules)
        axis = self.measured_axis(shapes[0]) if shapes else None
        match op:
            case GetTupleElem() | Transpose():
                return node(op, *inputs)
            case Iota(length, start, dtype):
                places = node.iota(self._room(length), 0, dtype)
                return node.add(places, node.convert(self.value_of(start), dtype))
            case Position(length):
                indices = self._filled(inputs[0], shapes[0], 0)
                if not self._is_measured(length):
                    return node(op, indices)
                return node.convert(self._from_front(indices, length), old.shape.dtype)
            case Elementwise() if not self._is_measured(*old.dims):
                return node(op, *self._aligned(inputs, range(old.shape.rank)))
            case MultiBroadcast(lens):
                return self._broadcast(inputs[0], shapes[0], lens)
            case Reshape():
                return self._reshaped(inputs[0], shapes[0], old.shape)
            case Slice():
                return self._sliced(op, inputs[0], shapes[0])
            case Concat(along) if not any(self._is_measured(x.lens[along]) for x in shapes):
                others = [a for a in range(old.shape.rank) if a != old.shape.axis(along)]
                return node(op, *self._aligned(inputs, others))
            case Pad() if axis is not None and op.widths()[axis] == (0, 0) and not old.dims:
                return node(op, *inputs)
            case Gather(along):
                table, indices = inputs[0], self._filled(inputs[1], shapes[1], 0)
                if axis == shapes[0].axis(along):
                    indices = self._from_front(indices, shapes[0].lens[axis])
                    table = node.pad(table, axis, 0, int(table.shape.lens[axis] == 0))
                return node(op, table, indices)
            case Scatter() if axis is None:
                return self._scattered(op, *inputs, exact=shapes[1])
            case Reduce():
                return self._reduced(op, inputs[0], shapes[0])
            case ArgExtreme() | PrefixScanSum() | TopK() if axis != shapes[0].axis(op.axis):
                _needs(not self._is_measured(*old.dims))
                return node(op, *inputs)
            case Dot() if not self._is_measured(shapes[0].lens[-1]):
                return node(op, *self._aligned(inputs, range(old.shape.rank - 2)))
            case Composite() if not op.has(Trait.ROOT):
                expansion = op.expansion(shapes)
                arguments = dict(zip(expansion.bound_parameters, inputs, strict=True))
                return self.copy(expansion, arguments)[0]
        raise _NotPaddableError

    def _broadcast(self, x: Tensor, exact: Shape, lens: Sequence[int]) -> Tensor:
        """An axis that does not stretch is only given another spelling of its length."""
        added = len(lens) - exact.rank
        rooms = list(map(self._room, lens[:added]))
        for have, room, want in zip(exact.lens, x.shape.lens, lens[added:], strict=True):
            rooms.append(room if have != 1 and self._is_measured(want) else self._room(want))
        kept = [1 if have == 1 else n for have, n in zip(exact.lens, rooms[added:], strict=True)]
        return self._node.broadcast(self._fitted(x, kept), rooms)

    def _reshaped(self, x: Tensor, exact: Shape, result: Shape) -> Tensor:
        node, old, new = self._node, list(exact.lens), list(result.lens)
        source, target = self.measured_axis(exact), self.measured_axis(result)
        if source is None:
            raise _NotPaddableError
        if target is not None and math.prod(old[:source]) == math.prod(new[:target]):
            after, unit = math.prod(x.shape.lens[source:]), math.prod(new[target + 1 :])
            if unit != 0 and divides(unit, after):  # The padding stays at the end of the axis.
                return node.reshape(x, [*new[:target], after // unit, *new[target + 1 :]])
        rooms = list(map(self._room, new))
        while old and new and old[-1] == new[-1] and not self._is_measured(old[-1]):
            del old[-1], new[-1]
        if math.prod(rooms) == 0:
            return node.full(rooms, 0, exact.dtype)
        terms = [
            node.mul(node.iota(rooms[axis], len(new) - 1 - axis), self.value_of(stride))
            for axis, stride in enumerate(standard_strides(new))
        ]
        flat = node.add(node.constant(0), *terms)
        # Each run of true elements is followed by its padding.
        run, room = (math.prod(lens[source : len(old)]) for lens in (old, x.shape.lens))
        runs = node.div(flat, self.value_of(maximum(run, 1)))
        rows = node.add(flat, node.mul(runs, self.value_of(room - run)))
        table = node.regroup(x, 0, len(old))
        return node.take(table, 0, node.elementwise("min", rows, table.shape.lens[0] - 1))

    def _sliced(self, op: Slice, x: Tensor, exact: Shape) -> Tensor:
        node, kept = self._node, op.ranges(exact)
        steps = op.steps or (1,) * len(op.axes)
        for axis, start, end, step in zip(op.axes, op.starts, op.ends, steps, strict=True):
            length, room = exact.lens[axis], x.shape.lens[axis]
            if not self._is_measured(length, start, end):
                x = node.slice(x, axis, start, end, step)
            elif step > 0 and surely(start >= 0) and not self._is_measured(start):
                if not self._is_measured(length):
                    end = self._room(end) if surely(end >= 0) else room
                elif self._is_measured(end) or not surely(end >= 0):
                    end = room
                x = node.slice(x, axis, start, end, step)
            else:
                offsets = node.mul(node.iota(self._room(count_of(kept[axis]))), step)
                places = node.add(offsets, self.value_of(kept[axis].start))
                x = node.take(x, axis, node.clip(places, 0, room - 1))
        return x

    def _scattered(
        self, op: Scatter, data: Tensor, indices: Tensor, updates: Tensor, *, exact: Shape
    ) -> Tensor:
        """The padding is written to a spare row, which is then dropped."""
        node, rows = self._node, data.shape.lens[0]
        indices, updates = self._aligned([indices, updates], [0])
        places = node.iota(indices.shape.lens[0])
        is_true = node.less(places, self.value_of(exact.lens[0]))
        targets = node.where(is_true, self._from_front(indices, rows), rows)
        return node.slice(node(op, node.pad(data, 0, 0, 1), targets, updates), 0, 0, rows)

    def _reduced(self, op: Reduce, x: Tensor, exact: Shape) -> Tensor:
        node, axes = self._node, exact.axes(op.axes)
        if self.measured_axis(exact) not in axes:
            return node(op, x)
        x = self._filled(x, exact, identity_of(op.kind, exact.dtype))
        if op.kind != "mean":
            return node(op, x)
        total = node.reduce("sum", node.widen(x), axes)
        count = self.value_of(math.prod(exact.lens[axis] for axis in axes))
        return node.convert(node.div(total, node.convert(count, total.shape.dtype)), exact.dtype)

    def _nested(self, old: Instruction, inputs: list[Tensor]) -> Tensor:
        """The lengths that a branch or a body mentions become further inputs."""
        _needs(not defined_by(old.op))
        _needs(isinstance(old.op, Loop) or not self._is_measured(*old.shape.dims))
        dims = [dim for dim in old.dims if self._is_measured(dim)]
        condition, *inputs = [*inputs, *map(self.value_of, dims)]
        modules = []
        for module in old.modules:
            inner = _Padder(Module(module.name), self._measures, self._rooms)
            names = [parameter_name("x", position) for position in range(len(inputs))]
            own = [
                inner._node(Parameter(name, x.shape.standard()))
                for name, x in zip(names, inputs, strict=True)
            ]
            inner._values = dict(zip(dims, own[len(own) - len(dims) :], strict=True))
            results = inner.copy(module, dict(zip(module.bound_parameters, own, strict=False)))
            if isinstance(old.op, Loop):
                pairs = zip(results[1:], own, strict=False)
                results[1:] = [inner._fitted(new, x.shape.lens) for new, x in pairs]
            inner.module.add_return(results)
            remove_unused(inner.module)
            modules.append(inner.module)
        return self._node(old.op, condition, *inputs, modules=modules)
