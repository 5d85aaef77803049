"""Which values are known while importing, and what they are."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.evaluate import compute
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.structure import dependency_order

MAX_FOLDED_BYTES = 1 << 28
MAX_SHAPE_INPUT_ELEMENTS = 64
"""An input with more elements is data, and is never specialized on."""


class NeedsValuesError(UnsupportedError):
    """A shape or an axis depends on the values of these small inputs of the model."""

    def __init__(self, message: str, inputs: Iterable[str]) -> None:
        super().__init__(message)
        self.inputs = tuple(inputs)


def check_folded_size(size: int) -> None:
    if size > MAX_FOLDED_BYTES:
        raise UnsupportedError(
            f"it needs a constant of {size:,} bytes; the limit is {MAX_FOLDED_BYTES:,}"
        )


class Constants:
    """Tracks the instructions that depend on no parameter, and computes them when asked."""

    def __init__(self) -> None:
        self.graph_inputs: dict[Instruction, str] = {}
        self._static: set[Instruction] = set()
        self._values: dict[Instruction, Any] = {}

    def note(self, added: Instruction) -> None:
        opaque = isinstance(added.op, Parameter) or added.modules  # A loop may never end.
        if not opaque and self._static.issuperset(added.inputs):
            self._static.add(added)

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
        """Whether the value is static, or would be if some small inputs of the model were fixed."""
        return value in self._static or all(
            x in self.graph_inputs and x.shape.elements <= MAX_SHAPE_INPUT_ELEMENTS
            for x in _sources(value)
        )

    def _not_static(self, value: Instruction, role: str) -> UnsupportedError:
        if not self.could_know(value):
            return UnsupportedError(
                f"its {role} is computed from data, but must be known beforehand"
            )
        names = [self.graph_inputs[x] for x in _sources(value)]
        return NeedsValuesError(
            f"its {role} depends on the value of input {', '.join(map(repr, names))}; "
            "fix that with --input (in Python, input_values or InferenceSession)",
            names,
        )


def _sources(value: Instruction) -> list[Instruction]:
    return [x for x in dependency_order([value]) if isinstance(x.op, Parameter) or x.modules]
