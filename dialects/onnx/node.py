"""What a converter works with: a builder for one node, and the values that flow between nodes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.onnx.constants import Constants, check_folded_size
from dotfuse.dialects.ops.movement import Concat

Tensor: TypeAlias = Instruction
Ints: TypeAlias = Sequence[int]


@dataclass(frozen=True)
class Bounded:
    """A tensor whose length along one axis is known only at run time.

    `padded` has the largest length that it could have, and `length` is an i64 scalar.
    """

    padded: Tensor
    axis: int
    length: Tensor


# A sequence is a list, and an optional is its content or None. Neither outlives the import.
Value: TypeAlias = Tensor | Bounded | list[Tensor] | None


def supported(condition: object, complaint: str) -> None:
    """Refuses a valid node, unless the condition holds."""
    if not condition:
        raise UnsupportedError(complaint)


def one_of(name: str, value: object, *known: object) -> None:
    supported(value in known, f"{name}={value!r} is not one of {', '.join(map(repr, known))}")


class Node(Builder):
    """Adds the instructions of one ONNX node. `wanted` tells which of its outputs have a name."""

    def __init__(
        self,
        module: Module,
        constants: Constants,
        origin: Iterable[str],
        opset: int = 0,
        wanted: Sequence[bool] = (True,),
    ) -> None:
        super().__init__(module, origin=origin)
        self.constants, self.opset, self.wanted = constants, opset, wanted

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
        return Node(module, self.constants, self.origin, self.opset, self.wanted)

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def known(self, x: Tensor, role: str) -> Array:
        """The value of an input that must be known now, such as a shape."""
        return self.constants.value_of(x, role)

    def ints(self, x: Tensor | Ints | None, role: str) -> list[int]:
        """Integers that older opsets give as an attribute and newer ones as an input."""
        if isinstance(x, Instruction):
            return [int(n) for n in self.known(x, role).flat] if x.shape.elements else []
        return list(x or ())

    def integer(self, x: Tensor | int, role: str) -> int:
        return int(self.known(x, role).item()) if isinstance(x, Instruction) else x

    def is_always(self, x: Tensor, number: float) -> bool:
        """Whether every element is known now to be this number."""
        return x in self.constants and bool((self.known(x, "value") == number).all())

    def constant(self, value: Any, dtype: DType = DType.I64) -> Tensor:
        with np.errstate(all="ignore"):
            return self.literal(np.asarray(value).astype(dtype.numpy))

    def full(self, lens: Ints, value: float, dtype: DType) -> Tensor:
        return self.broadcast(self.constant(value, dtype), lens)

    def iota(self, length: int, trailing: int = 0, dtype: DType = DType.I64) -> Tensor:
        """0, 1, 2 and so on, followed by `trailing` axes of length 1."""
        check_folded_size(length * 8)
        return self.constant(np.arange(length).reshape(length, *[1] * trailing), dtype)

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
        axis = x.shape.axis(axis)
        if range(x.shape.lens[axis])[start:end:step] == range(x.shape.lens[axis]):
            return x
        if step == 1 and isinstance(x.op, Concat) and x.op.axis == axis:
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
        index = range(x.shape.lens[axis])[index]
        return self.squeeze(self.slice(x, axis, index, index + 1), axis)

    def flip(self, x: Tensor, axis: int) -> Tensor:
        return self.slice(x, axis, -1, -x.shape.lens[axis] - 1, -1)

    def split(self, x: Tensor, axis: int, sizes: Ints | int) -> list[Tensor]:
        """Pieces of these sizes, or this many equal pieces."""
        sizes = [x.shape.lens[axis] // sizes] * sizes if isinstance(sizes, int) else sizes
        ends = np.cumsum(sizes).tolist()
        return [self.slice(x, axis, end - n, end) for n, end in zip(sizes, ends, strict=True)]

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        kept = [x for x in parts if x.shape.lens[axis]] or parts[:1]
        return kept[0] if len(kept) == 1 else self("concat", *kept, axis=kept[0].shape.axis(axis))

    def stack(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return self.concat([self.unsqueeze(x, axis) for x in parts], axis)

    def pad(self, x: Tensor, axis: int, before: int, after: int, value: float = 0) -> Tensor:
        """Pads one axis. A negative width crops."""
        axis, pads = x.shape.axis(axis), [0] * (2 * x.shape.rank)
        pads[axis], pads[x.shape.rank + axis] = max(before, 0), max(after, 0)
        x = self("pad", x, pads=pads, value=value) if any(pads) else x
        return self.slice(x, axis, max(-before, 0), x.shape.lens[axis] + min(after, 0))

    def take(self, x: Tensor, axis: int, indices: Tensor | Array) -> Tensor:
        """Gathers along an axis. Known indices at even steps make a view instead."""
        axis = x.shape.axis(axis)
        if isinstance(indices, Instruction):
            return self("gather", x, indices, axis=axis)
        flat = indices.reshape(-1)
        step = int(flat[1] - flat[0]) if flat.size > 1 else 1
        inside = flat.size and flat.min() >= 0 and flat.max() < x.shape.lens[axis]
        if inside and step > 0 and (np.diff(flat) == step).all():
            taken = self.slice(x, axis, int(flat[0]), int(flat[-1]) + 1, step)
            return self.regroup(taken, axis, 1, indices.shape)
        return self("gather", x, self.constant(indices, index_type(x.shape.lens[axis])), axis=axis)

    def matmul(self, a: Tensor, b: Tensor, op: str = "dot") -> Tensor:
        """`numpy.matmul`. A batch of rows by one matrix is a single product."""
        if b.shape.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, 1), op), -1)
        if a.shape.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, 0), b, op), -2)
        if b.shape.rank == 2:
            product = self(op, self.regroup(a, 0, a.shape.rank - 1), b)
            return self.regroup(product, 0, 1, a.shape.lens[:-1])
        batch = np.broadcast_shapes(a.shape.lens[:-2], b.shape.lens[:-2])
        return self(op, *(self.broadcast(x, batch + x.shape.lens[-2:]) for x in (a, b)))


def index_type(count: int) -> DType:
    """The cheapest type that indexes this many elements."""
    return DType.I32 if count < 2**31 else DType.I64
