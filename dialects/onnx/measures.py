"""The dimensions that one import has measured: their names, their bounds, and their values."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count
from typing import TypeAlias

import numpy as np

from dotfuse.dialects.dims import MAX_LENGTH, Dim, dims_in, highest, typical
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import DType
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


class Measures:
    def __init__(self) -> None:
        self.bounds: dict[Dim, int | None] = {}
        """Each measured dimension, with a length that it is sure not to exceed if one is known."""
        self._lengths: dict[tuple[int, Hashable], int] = {}
        self._outer: dict[int, tuple[Module, Module]] = {}
        self._numbers: dict[Instruction, int] = {}
        self._computations: dict[Hashable, int] = {}

    def among(self, *lengths: int) -> frozenset[Dim]:
        """The measured dimensions that these lengths depend on."""
        return frozenset(dim for dim in dims_in(lengths) if dim in self.bounds)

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
        names = {*taken, *(dim.name for dim in self.bounds)}
        candidates = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        name = next(name for name in candidates if name not in names)
        limit = MAX_LENGTH if most is None else max(min(highest(most), MAX_LENGTH), least)
        if usual is None and most is not None:
            usual = max(typical(most) // 2, 1)
        usual = None if usual is None else min(max(typical(usual), least), limit)
        dim = Dim(least, limit, usual).named(name)
        if isinstance(dim, Dim):
            self.bounds[dim] = most
        return dim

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
        constants = []
        if isinstance(op, Gather) and sources[1].literal is not None:
            sources, constants = sources[:1], [sources[1].literal]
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


def _widens(source: DType, target: DType) -> bool:
    return source.is_integer and source is not DType.U64 and target is DType.I64
