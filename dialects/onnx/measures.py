"""The dimensions that one import has measured: their names, their bounds, and their values."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count, zip_longest
from typing import TypeAlias

import numpy as np

from dotfuse.dialects.dims import (
    MAX_LENGTH,
    Dim,
    Sizes,
    dims_in,
    equal,
    highest,
    maximum,
    minimum,
    possibly,
    typical,
)
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import dims_of
from dotfuse.dialects.ir.structure import operator_key
from dotfuse.dialects.onnx.entries import MAX_ENTRIES
from dotfuse.dialects.ops.movement import Concat, Gather
from dotfuse.dialects.ops.views import View

Place: TypeAlias = tuple[Instruction, int]
"""A value, and the flat position of one of its entries."""

_LONGEST_NAME = 24
_SMALL_SIZES = 16
"""Two lengths in the same dimensions are compared at these, to see whether one may stretch."""


class Measures:
    def __init__(self) -> None:
        self.dims: set[Dim] = set()
        self.capacities: dict[Dim, int] = {}
        """For a dimension that counts things which were found, how many were looked at."""
        self.joined: dict[int, tuple[int, ...]] = {}
        """For each length that results from broadcasting measured lengths, those lengths."""
        self._lengths: dict[tuple[int, Hashable], int] = {}
        self._outer: dict[int, tuple[Module, Module]] = {}
        self._numbers: dict[Instruction, int] = {}
        self._computations: dict[Hashable, int] = {}

    def among(self, *lengths: int) -> frozenset[Dim]:
        """The measured dimensions that these lengths depend on."""
        return frozenset(dim for dim in dims_in(lengths) if dim in self.dims)

    def new_dim(
        self,
        origin: Sequence[str],
        taken: Iterable[str],
        least: int,
        most: int | None,
        usual: int | None,
    ) -> int:
        """It is named after the last part of its node's name."""
        stem = re.sub(r"\W+", "_", "".join(origin[:1]).rpartition("/")[2], flags=re.ASCII)
        stem = stem.lstrip("_0123456789")[:_LONGEST_NAME].rstrip("_").lower() or "length"
        names = {*taken, *(dim.name for dim in self.dims)}
        candidates = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        name = next(name for name in candidates if name not in names)
        limit = MAX_LENGTH if most is None else max(min(highest(most), MAX_LENGTH), least)
        if usual is None and most is not None:
            usual = max(typical(most) // 2, 1)
        usual = None if usual is None else min(max(typical(usual), least), limit)
        dim = Dim(least, limit, usual).named(name)
        if isinstance(dim, Dim):
            self.dims.add(dim)
        return dim

    def forget(self, dims: Iterable[Dim]) -> None:
        """Forgets the dimensions that were measured in a module that has been discarded."""
        for dim in dims:
            self.dims.discard(dim)
            self.capacities.pop(dim, None)

    def may_stretch(self, length: int, other: int) -> bool:
        """Whether a length is measured, and may be 1 where the other is not."""
        if length == other or other == 1 or not (dims := self.among(length)):
            return False
        if dims != self.among(other) or dims != set(dims_in([length, other])):
            return possibly(equal(length, 1))
        samples = (Sizes({dim.name: size for dim in dims}) for size in range(_SMALL_SIZES))
        return any(sizes[length] == 1 != sizes[other] for sizes in samples)

    def stretched(self, operands: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
        """The operands' lengths, once those that are measured have been broadcast."""
        if not self.among(*(length for lens in operands for length in lens)):
            return operands
        columns = zip_longest(*map(reversed, operands), fillvalue=1)
        return list(zip(*reversed([self._stretched(column) for column in columns]), strict=True))

    def _stretched(self, column: Sequence[int]) -> list[int]:
        rigid = [n != 1 and not any(self.may_stretch(n, other) for other in column) for n in column]
        if any(rigid) or all(n == 1 for n in column):
            return [n if stays else 1 for n, stays in zip(column, rigid, strict=True)]
        parts = {part for n in column if n != 1 for part in self.joined.get(n, [n])}
        ordered = tuple(sorted(parts, key=str))
        joint = maximum(*ordered) * minimum(1, *ordered)
        self.joined.setdefault(joint, ordered)
        return [joint] * len(column)

    def note_nesting(self, inner: Module, outer: Module) -> None:
        if inner is not outer:
            self._outer.setdefault(id(inner), (inner, outer))

    def remember(self, place: Place, module: Module, length: int) -> None:
        self._lengths[id(module), self.key_of(place)] = length

    def recall(self, place: Place, module: Module) -> int | None:
        """The length that an entry was measured as, in this module or in one around it."""
        keys = ((id(scope), self.key_of(place)) for scope in self._scopes(module))
        return next((self._lengths[key] for key in keys if key in self._lengths), None)

    def key_of(self, place: Place) -> Hashable:
        """Equal for entries that are computed in the same way from the same values."""
        pending = [place[0]]
        while pending:
            value = pending.pop()
            if value in self._numbers:
                continue
            if missing := [x for x in value.inputs if x not in self._numbers]:
                pending += [value, *missing]
                continue
            computation: Hashable = value
            if not (isinstance(value.op, Parameter) or value.modules):
                computation = operator_key(value.op), tuple(self._numbers[x] for x in value.inputs)
            number = self._computations.setdefault(computation, len(self._computations))
            self._numbers[value] = number
        return self._numbers[place[0]], place[1]

    def _scopes(self, module: Module) -> Iterator[Module]:
        yield module
        while id(module) in self._outer:
            module = self._outer[id(module)][1]
            yield module


def source_of_entry(value: Instruction, position: int) -> Place:
    """Follows an entry back through the operators that only move it or widen it."""
    while True:
        sources, op = value.inputs, value.op
        if value.name == "convert" and _widens(sources[0].shape.dtype, value.shape.dtype):
            value = sources[0]
            continue
        constants: list[Array] = []
        if isinstance(op, Gather) and (indices := sources[1].literal) is not None:
            sources, constants = sources[:1], [indices]
        elif not isinstance(op, View | Concat) or dims_of(op):
            return value, position
        if any(x.shape.is_open or x.shape.elements > MAX_ENTRIES for x in sources):
            return value, position
        numbered = [
            np.arange(x.shape.elements).reshape(x.shape.lens) + which * MAX_ENTRIES
            for which, x in enumerate(sources)
        ]
        number = np.asarray(op.compute(*numbered, *constants)).flat[position]
        which, position = divmod(int(number), MAX_ENTRIES)
        value = sources[which]


def elements_counted_by(value: Instruction) -> int | None:
    """If it is the number of true elements in a mask, the size of that."""
    while value.name in ("reshape", "convert") and value.shape.dtype.is_integer:
        value = value.inputs[0]
    if value.name != "reduce_sum" or value.inputs[0].name != "convert":
        return None
    mask = value.inputs[0].inputs[0].shape
    return mask.elements if mask.dtype is DType.BOOL else None


def _widens(source: DType, target: DType) -> bool:
    return source.is_integer and source is not DType.U64 and target is DType.I64
