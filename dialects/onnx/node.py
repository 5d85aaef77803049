"""What a converter works with: a builder for one node, and the values that flow between nodes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any, TypeAlias, cast

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import (
    Dim,
    Open,
    equal,
    is_open,
    maximum,
    possibly,
    stepping,
    surely,
)
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator, require
from dotfuse.dialects.onnx.constants import Constants, check_folded_size, is_small
from dotfuse.dialects.onnx.entries import Unknown, as_length
from dotfuse.dialects.onnx.lengths import (
    common_lens,
    joint_lens,
    require_equal,
    require_inside,
    signed_bound,
    stretches,
)
from dotfuse.dialects.onnx.measures import Place, elements_counted_by, source_of_entry
from dotfuse.dialects.onnx.sites import Site
from dotfuse.dialects.onnx.tensors import UnknownValueError
from dotfuse.dialects.ops.movement import Concat
from dotfuse.dialects.ops.views import kept_by

Tensor: TypeAlias = Instruction
Ints: TypeAlias = Sequence[int]


@dataclass(frozen=True)
class Element:
    """What the elements of a sequence share. A length is None if it may differ among them."""

    dtype: DType
    lens: tuple[int | None, ...]


@dataclass(frozen=True)
class Packed:
    """A sequence whose length may be known only at run time. See `packing`."""

    values: Tensor
    shapes: Tensor
    element: Element

    @property
    def length(self) -> int:
        return self.shapes.shape.lens[0]


# Any other sequence is a list, and an optional is its content or None. None outlives the import.
Value: TypeAlias = Tensor | list[Tensor] | Packed | None


def supported(condition: object, complaint: str) -> None:
    """Refuses a valid node, unless the condition holds."""
    if not condition:
        raise UnsupportedError(complaint)


def one_of(name: str, value: object, *known: object) -> None:
    if value not in known:
        raise UnknownValueError(f"{name}={value!r} is not one of {', '.join(map(repr, known))}")


class Node(Builder):
    """Adds the instructions of one ONNX node. `wanted` tells which of its outputs have a name."""

    def __init__(
        self,
        module: Module,
        constants: Constants,
        origin: Iterable[str],
        opset: int = 0,
        wanted: Sequence[bool] = (True,),
        site: Site | None = None,
    ) -> None:
        super().__init__(module, origin=origin)
        self.constants, self.opset, self.wanted = constants, opset, wanted
        self.site = site or Site()

    def __call__(
        self,
        op: Operator | str,
        /,
        *inputs: Instruction,
        modules: Sequence[Module] = (),
        **attributes: Any,
    ) -> Tensor:
        added = super().__call__(op, *inputs, modules=modules, **attributes)
        self.constants.note(added)
        return added

    def within(self, module: Module) -> Node:
        """A builder for the same node in another module."""
        self.constants.measures.note_nesting(module, self.module)
        return Node(module, self.constants, self.origin, self.opset, self.wanted, self.site)

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def known(self, x: Tensor, role: str) -> Array:
        """The value of an input that must be known now, such as a shape."""
        return self.constants.value_of(x, role)

    def ints(self, x: Tensor | Ints | None, role: str) -> list[int]:
        """Integers that older opsets give as an attribute and newer ones as an input.

        Those that the model computes from shapes may be open.
        """
        if not isinstance(x, Instruction):
            return list(x or ())
        if x.shape.elements == 0:
            return []
        return [as_length(entry) for entry in self.constants.entries(x, role).flat]

    def integer(self, x: Tensor | int, role: str) -> int:
        if not isinstance(x, Instruction):
            return x
        return as_length(self.constants.entries(x, role).item())

    def lengths(
        self,
        *values: Tensor,
        least: int = 0,
        most: int | Sequence[int | None] | None = None,
        usual: int | None = None,
    ) -> list[int]:
        """Every entry of these small integer tensors as a length, in order.

        An entry that is known stays as it is, whatever its sign. The others are measured, with one
        wait for all, and a call fails unless they are at least `least`, which may be negative.
        `most` is what they are sure not to exceed, for all or for each, and `usual` their typical
        size. A value that was measured before gives the same length again.
        """
        measures = self.constants.measures
        places = [source_of_entry(x, i) for x in values for i in range(x.shape.elements)]
        bounds = most if isinstance(most, Sequence) else [most] * len(places)
        unknown = {
            measures.key_of(place): (place, bound)
            for place, bound in zip(places, bounds, strict=True)
            if self._known_length(place) is None
        }
        counts, dims = [], []
        for (source, position), bound in unknown.values():
            counted = elements_counted_by(source)
            bound = counted if bound is None else bound
            typical = None if usual is None else usual - least
            dim = self.new_dim(None if bound is None else bound - least, typical)
            measures.remember((source, position), self.module, dim + least)
            if isinstance(dim, Dim):
                count = self.part(self.reshape(source, [source.shape.elements]), 0, position, 1)
                count = self.convert(count, DType.I64)
                counts.append(self.sub(count, least) if least else count)
                dims.append(dim)
                if bound is not None and (counted is not None or measures.among(bound)):
                    measures.capacities[dim] = bound - least
        if dims:
            self("measure", self.concat(counts, 0), lengths=dims)
        for x in (*values, *(source for source, _ in places)):
            if x.module is self.module and is_small(x):
                own = [self._known_length(source_of_entry(x, i)) for i in range(x.shape.elements)]
                if None not in own:
                    self.constants.learn(x, cast(list[int], own))
        return cast(list[int], [self._known_length(place) for place in places])

    def counted(self, count: Tensor, capacity: int) -> int:
        """A number of things that were found among `capacity` of them, as a length."""
        (length,) = self.lengths(count, most=capacity)
        if isinstance(length, Dim) and self.constants.measures.among(length):
            self.constants.measures.capacities.setdefault(length, capacity)
        return length

    def new_dim(self, most: int | None = None, usual: int | None = None, least: int = 0) -> int:
        """A dimension for this node to define, or a number if it could have only one size."""
        taken = (dim.name for x in self.constants.graph_inputs for dim in x.shape.dims)
        return self.constants.measures.new_dim(self.origin, taken, least, most, usual)

    def _known_length(self, place: Place) -> int | None:
        source, position = place
        if self.constants.is_free_of_data(source) and is_small(source):
            entry = self.constants.entries(source, "length").flat[position]
            if not isinstance(entry, Unknown):
                return as_length(entry)
        return self.constants.measures.recall(place, self.module)

    def folded(self, x: Tensor) -> Tensor:
        """A table as a literal, unless it depends on open dimensions."""
        return (
            self.literal(np.array(self.known(x, "value"), order="C")) if x in self.constants else x
        )

    def is_always(self, x: Tensor, number: float) -> bool:
        """Whether every element is known now to be this number."""
        return x in self.constants and bool((self.known(x, "value") == number).all())

    def constant(self, value: Any, dtype: DType = DType.I64) -> Tensor:
        """A number or an array. A length, or a list of them, may be open."""
        if isinstance(value, Open):
            return self.reshape(self.constant([value], dtype), ())
        if isinstance(value, list | tuple) and is_open(*value):
            parts = [self.count(n, 1, dtype) for n in value]
            return self.concat(parts, 0)
        with np.errstate(all="ignore"):
            return self.literal(np.asarray(value).astype(dtype.numpy))

    def count(self, start: int, length: int, dtype: DType = DType.I64) -> Tensor:
        """The `length` integers from `start`."""
        if not is_open(start, length):
            check_folded_size(length * 8)
            return self.constant(start + np.arange(length), dtype)
        narrow = dtype is not DType.I64 and surely(abs(start) + length <= 2**31)
        counted = DType.I32 if narrow else DType.I64
        return self.convert(self("iota", length=length, start=start, target_type=counted), dtype)

    def full(self, lens: Ints, value: float, dtype: DType) -> Tensor:
        return self.broadcast(self.constant(value, dtype), lens)

    def iota(self, length: int, trailing: int = 0, dtype: DType = DType.I64) -> Tensor:
        """0, 1, 2 and so on, followed by `trailing` axes of length 1."""
        if is_open(length):
            return self.reshape(self.count(0, length, dtype), [length, *[1] * trailing])
        check_folded_size(length * 8)
        return self.constant(np.arange(length).reshape(length, *[1] * trailing), dtype)

    def conform(self, x: Tensor, lens: Ints) -> Tensor:
        """Requires that it has these lengths, and gives it them in place of others as long."""
        require_equal(x.shape.lens, lens, f"{x.shape} must have the lengths {list(lens)}")
        return super().broadcast(x, lens)

    def conform_axis(self, x: Tensor, axis: int, length: int) -> Tensor:
        lens = list(x.shape.lens)
        lens[axis] = length
        return self.conform(x, lens)

    def elementwise(self, op: Operator | str, *inputs: Tensor | float) -> Tensor:
        """An open length may stand for a number."""
        tensors = [x for x in inputs if isinstance(x, Instruction)]
        if not any(x.shape.is_open if isinstance(x, Instruction) else is_open(x) for x in inputs):
            return super().elementwise(op, *inputs)
        lens, dtype = self.joint_lens(*(x.shape.lens for x in tensors)), tensors[-1].shape.dtype
        operands = (self.constant(x, dtype) if is_open(x) else x for x in inputs)
        return super().elementwise(
            op, *(self._stretchable(x, lens) if isinstance(x, Instruction) else x for x in operands)
        )

    def broadcast(self, x: Tensor, lens: Ints) -> Tensor:
        return super().broadcast(self._stretchable(x, lens), lens)

    def _stretchable(self, x: Tensor, lens: Ints) -> Tensor:
        for axis in range(-min(x.shape.rank, len(lens)), 0) if x.shape.is_open else ():
            have, want = x.shape.lens[axis], lens[axis]
            if self.constants.measures.may_stretch(have, want):
                require(equal((have - 1) * (want - have), 0), f"{x.shape} does not fit {lens}")
                places = self.iota(want, 0, DType.I32)
                x = self.take(x, axis, self.elementwise("min", places, have - 1))
            elif stretches(have, want):
                x = self.conform_axis(x, axis, 1)
        return x

    def joint_lens(self, *operands: Ints) -> tuple[int, ...]:
        """What the operands broadcast to. A measured length may turn out to be 1, and stretch."""
        return joint_lens(*self.constants.measures.stretched(operands))

    def add(self, *terms: Tensor | float) -> Tensor:
        return self.fold("add", terms)

    def mul(self, *factors: Tensor | float) -> Tensor:
        return self.fold("mul", factors)

    def sub(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return self.elementwise("sub", a, b)

    def div(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return self.elementwise("div", a, b)

    def less(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return self.elementwise("less", a, b)

    def equal(self, a: Tensor | float, b: Tensor | float) -> Tensor:
        return self.elementwise("equal", a, b)

    def both(self, *conditions: Tensor) -> Tensor:
        return self.fold("logical_and", conditions)

    def where(self, condition: Tensor, a: Tensor | float, b: Tensor | float) -> Tensor:
        return self.elementwise("where", condition, a, b)

    def clip(self, x: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
        return self.elementwise("clip", x, low, high)

    def fold(self, op: str, operands: Iterable[Tensor | float]) -> Tensor:
        """Applies a binary operator from left to right."""
        result = reduce(lambda a, b: self.elementwise(op, a, b), operands)
        assert isinstance(result, Instruction)
        return result

    def reduce(self, kind: str, x: Tensor, axes: Iterable[int], keep: bool = True) -> Tensor:
        resolved = sorted(x.shape.axes(axes))
        reduced = self(f"reduce_{kind}", x, axes=resolved) if resolved else x
        return reduced if keep else self.squeeze(reduced, *resolved)

    def squeeze(self, x: Tensor, *axes: int) -> Tensor:
        dropped = x.shape.axes(axes)
        return self.reshape(x, [n for axis, n in enumerate(x.shape.lens) if axis not in dropped])

    def unsqueeze(self, x: Tensor, *axes: int) -> Tensor:
        lens = list(x.shape.lens)
        for axis in sorted(x.shape.with_lens(lens + [1] * len(axes)).axes(axes)):
            lens.insert(axis, 1)
        return self.reshape(x, lens)

    def along(self, vector: Tensor, axis: int, rank: int) -> Tensor:
        """Reshapes a vector, or a scalar, to broadcast along one axis of a tensor of that rank."""
        if vector.shape.elements == 1:
            return self.reshape(vector, ())
        return self.reshape(vector, [vector.shape.elements] + [1] * (rank - 1 - axis % rank))

    def regroup(self, x: Tensor, axis: int, count: int, lens: Ints | None = None) -> Tensor:
        """Gives `count` axes, from `axis` on, these lengths. By default it merges them."""
        old = x.shape.lens
        axis += len(old) if axis < 0 else 0
        new = [math.prod(old[axis : axis + count])] if lens is None else lens
        return self.reshape(x, [*old[:axis], *new, *old[axis + count :]])

    def move_axis(self, x: Tensor, source: int, destination: int) -> Tensor:
        order = list(range(x.shape.rank))
        order.insert(x.shape.axis(destination), order.pop(x.shape.axis(source)))
        return self.transpose(x, order)

    def slice(self, x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
        """`x[start:end:step]` along an axis, by Python's rules."""
        axis = x.shape.axis(axis)
        length = x.shape.lens[axis]
        start, end = (signed_bound(bound, length, step) for bound in (start, end))
        if kept_by(slice(start, end, step), length) == stepping(0, length):
            return x
        is_joined = isinstance(x.op, Concat) and x.op.axis == axis
        if step == 1 and is_joined and not is_open(start, end, length):
            # A known entry of a partly known shape stays known.
            start, end, _ = slice(start, end).indices(x.shape.lens[axis])
            offset = 0
            for part in x.inputs:
                if offset <= start < end <= offset + part.shape.lens[axis]:
                    return self.slice(part, axis, start - offset, end - offset)
                offset += part.shape.lens[axis]
        steps = () if step == 1 else [step]
        return self("slice", x, axes=[axis], starts=[start], ends=[end], steps=steps)

    def at(self, x: Tensor, axis: int, index: int) -> Tensor:
        """One position along an axis, without that axis."""
        length = x.shape.lens[axis]
        require_inside(index, -length, length)
        return self.squeeze(self.part(x, axis, index + length * (index < 0), 1), axis)

    def part(self, x: Tensor, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        """`count` positions from `start`, which must all exist."""
        end = start + (count - 1) * step + 1
        return self.conform_axis(
            self.slice(x, axis, maximum(start, 0), maximum(end, 0), step), axis, count
        )

    def leading(self, x: Tensor, count: int) -> Tensor:
        """The first rows. There are that many, though the ranges may not prove it."""
        if surely(count <= x.shape.lens[0]):
            return self.slice(x, 0, 0, count)
        return self.take(x, 0, self.iota(count, 0, DType.I32))

    def flip(self, x: Tensor, axis: int) -> Tensor:
        return self.slice(x, axis, -1, -x.shape.lens[axis] - 1, -1)

    def split(self, x: Tensor, axis: int, sizes: Ints | int) -> list[Tensor]:
        """Pieces of these sizes, or this many equal pieces."""
        sizes = [x.shape.lens[axis] // sizes] * sizes if isinstance(sizes, int) else sizes
        ends = accumulate(sizes)
        return [self.part(x, axis, end - n, n) for n, end in zip(sizes, ends, strict=True)]

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        kept = [x for x in parts if x.shape.lens[axis] != 0] or parts[:1]
        if len(kept) == 1:
            return kept[0]
        axis = kept[0].shape.axis(axis)
        if any(x.shape.is_open for x in kept):
            lens = common_lens(*(x.shape.lens[:axis] + x.shape.lens[axis + 1 :] for x in kept))
            kept = [self.conform(x, [*lens[:axis], x.shape.lens[axis], *lens[axis:]]) for x in kept]
        return self("concat", *kept, axis=axis)

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.concat([self.unsqueeze(x, axis) for x in parts], axis)

    def pad(self, x: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
        """Pads one axis. A negative width crops."""
        axis, pads = x.shape.axis(axis), [0] * (2 * x.shape.rank)
        length = x.shape.lens[axis] + before + after
        pads[axis], pads[x.shape.rank + axis] = maximum(before, 0), maximum(after, 0)
        x = self("pad", x, pads=pads, value=value) if any(n != 0 for n in pads) else x
        if is_open(length, before, after):
            return self.part(x, axis, maximum(-before, 0), length)
        return self.slice(x, axis, max(-before, 0), x.shape.lens[axis] + min(after, 0))

    def take(self, x: Tensor, axis: int, indices: Tensor | Array) -> Tensor:
        """Gathers along an axis. Known indices at even steps make a view instead."""
        axis = x.shape.axis(axis)
        if isinstance(indices, Instruction):
            return self("gather", x, indices, axis=axis)
        flat = indices.reshape(-1)
        step = int(flat[1] - flat[0]) if flat.size > 1 else 1
        inside = flat.size and flat.min() >= 0 and possibly(int(flat.max()) < x.shape.lens[axis])
        if inside and step > 0 and (np.diff(flat) == step).all():
            taken = self.part(x, axis, int(flat[0]), flat.size, step)
            return self.regroup(taken, axis, 1, indices.shape)
        return self("gather", x, self.constant(indices, index_type(x.shape.lens[axis])), axis=axis)

    def factors(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Two matrices, with one inner length."""
        if not is_open(a.shape.lens[-1], b.shape.lens[-2]):
            return a, b
        (inner,) = common_lens(a.shape.lens[-1:], b.shape.lens[-2:-1])
        return self.conform_axis(a, -1, inner), self.conform_axis(b, -2, inner)

    def matmul(self, a: Tensor, b: Tensor, op: str = "dot") -> Tensor:
        """`numpy.matmul`. A batch of rows by one matrix is a single product."""
        if b.shape.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, 1), op), -1)
        if a.shape.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, 0), b, op), -2)
        a, b = self.factors(a, b)
        if b.shape.rank == 2:
            product = self(op, self.regroup(a, 0, a.shape.rank - 1), b)
            return self.regroup(product, 0, 1, a.shape.lens[:-1])
        batch = self.joint_lens(a.shape.lens[:-2], b.shape.lens[:-2])
        return self(op, *(self.broadcast(x, batch + x.shape.lens[-2:]) for x in (a, b)))


def index_type(count: int) -> DType:
    """The cheapest type that indexes this many elements."""
    return DType.I32 if surely(count < 2**31) else DType.I64
