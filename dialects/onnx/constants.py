"""Which values are known while importing, and what they are."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from operator import index
from typing import Any

import numpy as np

from dotfuse.dialects.dims import Dim, NeedsNumberError, dims_in, possibly
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.evaluate import compute
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import Measuring, dims_of
from dotfuse.dialects.ir.structure import dependency_order
from dotfuse.dialects.onnx.entries import (
    MAX_ENTRIES,
    Unknown,
    as_entries,
    dims_behind,
    entries_of,
    is_number,
)
from dotfuse.dialects.onnx.measures import Measures

MAX_FOLDED_BYTES = 1 << 28
MAX_SHAPE_INPUT_ELEMENTS = 64
"""An input with more elements is data, and is never specialized on."""


class NeedsDataError(UnsupportedError):
    """What must be known while importing depends on data."""


class NeedsValuesError(NeedsDataError):
    """A shape or an axis depends on the values of these small inputs of the model."""

    def __init__(self, message: str, inputs: Iterable[str]) -> None:
        super().__init__(message)
        self.inputs = tuple(inputs)


def check_folded_size(size: int) -> None:
    """A constant has no open size, so such a size pins."""
    if index(size) > MAX_FOLDED_BYTES:
        raise UnsupportedError(
            f"it needs a constant of {size:,} bytes; the limit is {MAX_FOLDED_BYTES:,}"
        )


class Constants:
    """Tracks the instructions that depend on no parameter, and computes them when asked.

    It contains those that are numbers. Of those that depend on open dimensions, it follows the
    entries of the small ones. It asks for the values of the `offered` inputs, if they are small and
    decide a length, where it would otherwise let that be measured.
    """

    def __init__(self, offered: Collection[str] = ()) -> None:
        self._offered = frozenset(offered)
        self.graph_inputs: dict[Instruction, str] = {}
        self.measures = Measures()
        self._static: set[Instruction] = set()
        self._values: dict[Instruction, Any] = {}
        self._sized: dict[Instruction, Array | Unknown] = {}

    def note(self, added: Instruction) -> None:
        opaque = (
            isinstance(added.op, Parameter | Measuring) or added.modules
        )  # A loop may never end.
        if opaque or not all(map(self.is_free_of_data, added.inputs)):
            return
        is_fixed = added.literal is not None or not dims_of(added.op)
        if is_fixed and self._static.issuperset(added.inputs):
            self._static.add(added)
            return
        found = None
        if all(map(is_small, (added, *added.inputs))):
            found = entries_of(added, [self.entries(x, "value") for x in added.inputs])
        if found is None:
            behind = (dim for x in added.inputs for dim in self._dims_behind(x))
            self._sized[added] = Unknown(dims_in([*dims_of(added.op), *behind]))
        elif all(map(is_number, found.flat)):
            self._static.add(added)
            self._values[added] = found.astype(added.shape.dtype.numpy)
        else:
            self._sized[added] = found

    def learn(self, value: Instruction, entries: Iterable[int]) -> None:
        """Notes that a small value has been measured, so that arithmetic on it is followed."""
        if value not in self._static:
            self._sized[value] = as_entries(entries, value.shape.lens)

    def is_free_of_data(self, value: Instruction) -> bool:
        return value in self._static or value in self._sized

    def entries(self, value: Instruction, role: str) -> Array:
        """As `value_of`, but an array of objects, which may depend on open dimensions."""
        found = self._sized.get(value)
        if found is None or not is_small(value):
            return self.value_of(value, role).astype(object)
        if isinstance(found, Unknown):
            return as_entries([found] * value.shape.elements, value.shape.lens)
        return found

    def __contains__(self, value: Instruction) -> bool:
        return value in self._static

    def value_of(self, value: Instruction, role: str) -> Array:
        """Raises unless the value is static. `role` says what it is for, such as `shape`."""
        if value not in self._static:
            raise self._not_static(value, role)
        pending = [value]
        while pending:
            current = pending.pop()
            if current in self._values:
                continue
            if missing := [x for x in current.inputs if x not in self._values]:
                pending += [current, *missing]
                continue
            if current.literal is None:
                check_folded_size(current.shape.bytes)
            self._values[current] = compute(current, [self._values[x] for x in current.inputs])
        return np.asarray(self._values[value])

    def could_know(self, value: Instruction) -> bool:
        """Whether the value is static, or would be with some sizes and small inputs fixed."""
        if value not in self._static and self.measures.among(*self._dims_around(value)):
            return False
        return self.is_free_of_data(value) or all(
            x in self.graph_inputs and possibly(x.shape.elements <= MAX_SHAPE_INPUT_ELEMENTS)
            for x in _sources(value)
        )

    def ask_for_inputs(self, value: Instruction, role: str) -> None:
        """Raises if a value that is about to be measured should come from fixed inputs instead."""
        if self._offered and self.could_know(value):
            error = self._not_static(value, role)
            if isinstance(error, NeedsValuesError) and self._offered.issuperset(error.inputs):
                raise error

    def _dims_around(self, value: Instruction) -> tuple[Dim, ...]:
        if self.is_free_of_data(value):
            return self._dims_behind(value)
        return dims_in(dim for x in dependency_order([value]) for dim in dims_of(x.op))

    def _dims_behind(self, value: Instruction) -> tuple[Dim, ...]:
        found = self._sized.get(value, Unknown(()))
        return found.dims if isinstance(found, Unknown) else dims_behind(found.flat)

    def _not_static(self, value: Instruction, role: str) -> UnsupportedError:
        if not self.could_know(value):
            return NeedsDataError(f"its {role} is computed from data, but must be known beforehand")
        sources = (dim for x in _sources(value) for dim in x.shape.dims)
        if dims := self._dims_behind(value) or dims_in(sources):
            return NeedsNumberError(dim.name for dim in dims)
        names = [self.graph_inputs[x] for x in _sources(value)]
        return NeedsValuesError(
            f"its {role} depends on the value of input {', '.join(map(repr, names))}; "
            "fix that with --input (in Python, input_values or InferenceSession)",
            names,
        )


def is_small(value: Instruction) -> bool:
    shape = value.shape
    return not (shape.is_open or shape.is_tuple) and shape.elements <= MAX_ENTRIES


def _sources(value: Instruction) -> list[Instruction]:
    return [x for x in dependency_order([value]) if isinstance(x.op, Parameter) or x.modules]
