"""Finding whether a loop's body is a recurrence that one kernel can compute. It needs no MLIR.

The dot's columns are a few *gates* of equal width, and a unit of the state needs a column of each.
"""

from __future__ import annotations

from dataclasses import dataclass

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import is_open, typical
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.movement import Gather, Iota, Scatter
from dotfuse.dialects.ops.views import Reshape, Slice

_MOST_GATES, _MOST_PRODUCTS = 8, 1 << 27
"""With typically more multiplications, the tiled kernel saves more than its launches cost."""


@dataclass(frozen=True)
class Trip:
    dot: Instruction
    width: int
    """Of a gate."""
    after: frozenset[Instruction]
    """The dot, and all that is computed from it."""

    @staticmethod
    def of(body: Module) -> Trip | None:
        """The trip that a module is, if it is one.

        It has one dot and gives a condition. Each result is a scalar that does not need the dot,
        or has an element for each row and unit, or is a parameter with one such row replaced.
        """
        dots = [x for x in body if x.name == "dot"]
        if len(dots) != 1 or Shape(DType.BOOL) not in body.get_output_shapes():
            return None
        (dot,), others = dots, (x for x in body if x is not dots[0])
        if dot.shape.rank != 2 or not dot.shape.dtype.is_float or dot.shape.dtype is DType.F64:
            return None
        (rows, columns), after = dot.shape.lens, {dot}
        for value in others:
            if not _can_take(value):
                return None
            if not after.isdisjoint(value.inputs) and not isinstance(value.op, Return):
                after.add(value)
        given = [written(x) for x in body.results if x.shape.rank or x in after]
        width = given[0].shape.lens[-1] if given and given[0].shape.rank else 1
        if is_open(width, columns) or width < 2 or columns % width:
            return None
        trip = Trip(dot, width, frozenset(after))
        products = typical(rows * dot.inputs[1].shape.elements)
        is_small = trip.gates <= _MOST_GATES and products <= _MOST_PRODUCTS
        is_aligned = all(map(trip._keeps_units, after - {dot}))
        has_units = all(x.shape.elements == rows * width for x in given)
        return trip if is_small and is_aligned and has_units else None

    @property
    def gates(self) -> int:
        return self.dot.shape.lens[1] // self.width

    def _keeps_units(self, value: Instruction) -> bool:
        """Whether each element needs the dot only in its own row and unit."""
        match value.op:
            case Slice(axes, starts):
                is_whole = value.shape.lens[-1] % self.width == 0 and value.shape.rank == 2
                is_plain = value.op == Slice(axes, starts, value.op.ends) and axes == (1,)
                return is_whole and is_plain and starts[0] >= 0 and starts[0] % self.width == 0
            case Reshape():
                return value.shape.lens[-1:] == value.inputs[0].shape.lens[-1:]
            case Scatter():
                return self.after.isdisjoint(value.inputs[:2])
        return isinstance(value.op, Elementwise)


def _can_take(value: Instruction) -> bool:
    if isinstance(value.op, Scatter):
        data, indices, _ = value.inputs
        is_final = all(isinstance(user.op, Return) for user in value.users)
        is_row = value.op.reduction == "none" and indices.shape.elements == 1
        return is_final and is_row and isinstance(data.op, Parameter)
    plain = Parameter | Literal | Return | Elementwise | Gather | Iota
    return isinstance(value.op, plain) or value.op.has(Trait.VIEW)


def written(result: Instruction) -> Instruction:
    return result.inputs[2] if isinstance(result.op, Scatter) else result


def has_trip_kernels(device: Device) -> bool:
    return "subgroup_shuffle" in device.features
