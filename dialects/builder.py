"""A concise way to add instructions at one place in a module."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import count, zip_longest
from typing import Any

import numpy as np

from dotfuse.dialects.dims import Dim, Open, is_open
from dotfuse.dialects.dims.pinning import lenient
from dotfuse.dialects.errors import ShapeError
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator, make_op


class Builder:
    """A short way to add instructions at one place in a module.

    It inserts ahead of the instruction `before`, or else at the end, and gives `origin` to all that
    it adds. `build("add", x, y)`, `build("softmax", x, axis=-1)` and `build(op, x)` each add one
    instruction and return it. The methods add nothing if their input already is what they would
    make.
    """

    def __init__(
        self, module: Module, before: Instruction | None = None, origin: Iterable[str] = ()
    ) -> None:
        self.module = module
        self.before = module.end if before is None else before
        self.origin = tuple(origin)

    def __call__(
        self,
        op: Operator | str,
        /,
        *inputs: Instruction,
        modules: Sequence[Module] = (),
        **attributes: Any,
    ) -> Instruction:
        operator = make_op(op, **attributes) if isinstance(op, str) else op
        return self.module.insert_instruction(
            self.before, operator, *inputs, modules=modules, origin=self.origin
        )

    def literal(self, value: Array) -> Instruction:
        """Adopts the array without copying it, so the caller must not change it afterwards."""
        return self(Literal(value))

    def splat(self, value: float, like: Instruction) -> Instruction:
        """One number, with the type and lengths of another value."""
        scalar = np.asarray(value).astype(like.shape.dtype.numpy)
        return self.broadcast(self.literal(scalar), like.shape.lens)

    @lenient
    def broadcast(self, x: Instruction, lens: Sequence[int]) -> Instruction:
        """Returns `x` repeated to these lengths, by numpy's rule. An open length never repeats."""
        return x if x.shape.lens == tuple(lens) else self("multibroadcast", x, out_lens=lens)

    def broadcast_at(self, x: Instruction, axis: int, lens: Sequence[int]) -> Instruction:
        """Broadcasts with the first axis of `x` aligned at `axis`."""
        trailing = (1,) * (len(lens) - axis - x.shape.rank)
        return self.broadcast(self.reshape(x, x.shape.lens + trailing), lens)

    @lenient
    def reshape(self, x: Instruction, lens: Sequence[int]) -> Instruction:
        """Returns `x` with these lengths. One may be -1, and 0 means an empty axis."""
        if x.shape.lens == tuple(lens):
            return x
        return self("reshape", x, dims=lens, allow_zero=is_open(*lens) or 0 in lens)

    def transpose(self, x: Instruction, permutation: Sequence[int]) -> Instruction:
        """Returns `x` with its axes in this order, as `numpy.transpose` does."""
        if list(permutation) == list(range(x.shape.rank)):
            return x
        return self("transpose", x, permutation=permutation)

    def convert(self, x: Instruction, dtype: DType) -> Instruction:
        """Returns `x` converted to a `DType`."""
        return x if x.shape.dtype is dtype else self("convert", x, target_type=dtype)

    def widen(self, x: Instruction) -> Instruction:
        """Converts a narrow float to f32."""
        return self.convert(x, DType.F32) if x.shape.dtype.is_narrow_float else x

    def elementwise(self, op: Operator | str, *inputs: Instruction | float) -> Instruction:
        """Broadcasts the inputs together first. Numbers take the last instruction's type."""
        values = [value for value in inputs if isinstance(value, Instruction)]
        lens = broadcast_lens(*(value.shape.lens for value in values))
        dtype = values[-1].shape.dtype.numpy
        operands = (
            value if isinstance(value, Instruction) else self.literal(np.array(value).astype(dtype))
            for value in inputs
        )
        return self(op, *[self.broadcast(operand, lens) for operand in operands])

    def unpack(self, x: Instruction) -> list[Instruction]:
        """The elements of a tuple."""
        return [self("get_tuple_elem", x, index=index) for index in range(len(x.shape.parts))]

    def inline(self, module: Module, inputs: Sequence[Instruction]) -> list[Instruction]:
        """Copies a module's instructions here, applied to the inputs, and gives its results.

        A dimension that it measures gets another name if its own is taken.
        """
        if measured := module.measured_dims:
            module = module.copy(dims=_renamed(measured, self.module))
        values = dict(zip(module.bound_parameters, inputs, strict=True))
        self.module.requirements.update(module.requirements | self.module.requirements)
        for old in module:
            if not isinstance(old.op, Parameter | Return):
                operands = (values[value] for value in old.inputs)
                values[old] = self(old.op, *operands, modules=old.modules)
                values[old].origin = old.origin or self.origin
        return [values[result] for result in module.results]


def _renamed(dims: Sequence[Dim], host: Module) -> dict[str, int]:
    taken, renamed = {dim.name for dim in (*host.dims, *host.measured_dims)}, {}
    names = taken | {dim.name for dim in dims}
    for dim in (dim for dim in dims if dim.name in taken):
        name = next(name for n in count(2) if (name := f"{dim.name}_{n}") not in names)
        names.add(name)
        renamed[dim.name] = dim.named(name)
    return renamed


@lenient
def broadcast_lens(*operands: Sequence[int]) -> tuple[int, ...]:
    """As `numpy.broadcast_shapes`. Of lengths that may be equal, it takes the simplest.

    Broadcasting each operand to the result then requires that they are.
    """
    lens = []
    for meeting in zip_longest(*map(reversed, operands), fillvalue=1):
        numbers = {n for n in meeting if not isinstance(n, Open)} - {1}
        if len(numbers) > 1:
            listed = " and ".join(str(list(x)) for x in operands)
            raise ShapeError(f"the lengths {listed} cannot be broadcast together")
        opened = sorted(
            (n for n in meeting if isinstance(n, Open)),
            key=lambda n: 0 if isinstance(n, Dim) else len(str(n)),
        )
        lens.append([*numbers, *opened, 1][0])
    return tuple(reversed(lens))
