"""Views and pads as maps between coordinates."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import dims_of
from dotfuse.dialects.ir.structure import dependency_order
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Convert, Elementwise
from dotfuse.dialects.ops.movement import Pad
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose
from dotfuse.lowering.kernels.index import (
    Coordinates,
    Guard,
    Index,
    Variable,
    flatten,
    guards,
    unflatten,
)


def read_by(view: Instruction, at: Coordinates) -> Coordinates:
    """The element of its input that a view, or a pad, shows at some coordinates."""
    source = view.inputs[0].shape
    match view.op:
        case Transpose(permutation):
            return tuple(at[permutation.index(axis)] for axis in range(len(at)))
        case MultiBroadcast():
            aligned = zip(at[len(at) - source.rank :], source.lens, strict=True)
            return tuple(Index() if length == 1 else index for index, length in aligned)
        case Slice():
            kept = view.op.ranges(source)
            return tuple(i * part.step + part.start for i, part in zip(at, kept, strict=True))
        case Pad(pads):
            return tuple(index - before for index, before in zip(at, pads, strict=False))
    return unflatten(flatten(at, view.shape.lens), source.lens)


def shown_by(view: Instruction, at: Coordinates) -> Coordinates | None:
    """Where a view that only rearranges its input puts one element of it."""
    source = view.inputs[0].shape
    if isinstance(view.op, Transpose):
        return tuple(at[axis] for axis in view.op.permutation)
    if isinstance(view.op, Reshape | MultiBroadcast) and source.elements == view.shape.elements:
        return unflatten(flatten(at, source.lens), view.shape.lens)
    return None


def position_in(value: Instruction, source: Instruction, at: Coordinates) -> Index | None:
    """Where an element of a source ends up in a value, by rearranging and elementwise steps."""
    places = {source: at}
    for found in dependency_order([value]):
        known = next((places[x] for x in found.inputs if x in places), None)
        if known is not None and found is not source:
            shown = known if isinstance(found.op, Elementwise) else shown_by(found, known)
            if shown is not None:
                places[found] = shown
    return flatten(places[value], value.shape.lens) if value in places else None


def innermost_axis(value: Instruction, source: Instruction) -> int | None:
    """The axis of a source whose neighbouring elements are neighbours in a value, if any is."""
    at = tuple(Index.of(Variable(n)) for n in source.shape.lens)
    steps = (position_in(value, source, at) or Index()).terms
    return next((axis for axis, i in enumerate(at) if list(map(steps.get, i.terms)) == [1]), None)


def stored_at(value: Instruction, at: Coordinates) -> tuple[Instruction, Coordinates]:
    """The value and the element that this one shows, through views and changes of type."""
    while value.op.has(Trait.VIEW) or isinstance(value.op, Convert):
        value, at = value.inputs[0], read_by(value, at) if value.op.has(Trait.VIEW) else at
    return value, at


def source_of(value: Instruction) -> Instruction:
    """What it is a view of, or else itself."""
    while value.op.has(Trait.VIEW):
        value = value.inputs[0]
    return value


def within(at: Coordinates, lens: tuple[int, ...]) -> tuple[Guard, ...]:
    return tuple(guard for index, n in zip(at, lens, strict=True) for guard in guards(index, n))


def confined(at: Coordinates, lens: tuple[int, ...]) -> Coordinates:
    return tuple(index.confined(length) for index, length in zip(at, lens, strict=True))


@dataclass(frozen=True)
class Chain:
    """A parameter seen through views and zero pads, listed from the parameter outward."""

    parameter: Instruction
    steps: tuple[Instruction, ...]

    @staticmethod
    def ending_at(value: Instruction) -> Chain | None:
        steps = []
        while value.op.has(Trait.VIEW) or _pads_with_zero(value):
            steps.append(value)
            value = value.inputs[0]
        return Chain(value, tuple(reversed(steps))) if isinstance(value.op, Parameter) else None

    @property
    def broadcasts(self) -> bool:
        return any(
            isinstance(step.op, MultiBroadcast)
            and step.shape.elements != step.inputs[0].shape.elements
            for step in self.steps
        )

    def locate(self, at: Coordinates) -> tuple[Index, tuple[Guard, ...]]:
        """The offset in the parameter, and the guards outside which the element is zero."""
        conditions: tuple[Guard, ...] = ()
        for step in reversed(self.steps):
            at = read_by(step, at)
            if isinstance(step.op, Pad):
                conditions += within(at, step.inputs[0].shape.lens)
        return flatten(at, self.parameter.shape.lens), conditions

    def apply(self, constant: Array) -> Array:
        for step in self.steps:
            constant = step.op.compute(constant)
        return constant


def constant_chain(value: Instruction, constants: Collection[Instruction]) -> Chain | None:
    """The chain to a value, if it starts at a constant and is worth applying at compile time."""
    chain = Chain.ending_at(value)
    if chain is None or chain.parameter not in constants or chain.broadcasts:
        return None
    return None if any(dims_of(step.op) for step in chain.steps) else chain


def _pads_with_zero(value: Instruction) -> bool:
    op = value.op
    return isinstance(op, Pad) and op.value == 0 and math.copysign(1, op.value) > 0
