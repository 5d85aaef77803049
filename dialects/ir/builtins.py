"""The three operators that give a module its inputs, its constants and its results."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dotfuse.dialects.ir.copying import contiguous
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait


@dataclass(frozen=True)
class Parameter(Operator, name="@param"):
    traits = Trait.NEEDS_NO_KERNEL
    parameter: str
    shape: Shape

    def infer(self) -> Shape:
        return self.shape


class Literal(Operator, name="@literal"):
    """A constant. It adopts the array, which may be mapped or strided, and never copies it."""

    traits = Trait.NEEDS_NO_KERNEL

    def __init__(self, value: Array) -> None:
        self.value: Array = np.asarray(value).view()
        self.value.flags.writeable = False
        self.shape = Shape.of(self.value)

    def infer(self) -> Shape:
        return self.shape

    def compute(self) -> Array:
        return self.value

    @cached_property
    def digest(self) -> bytes:
        """A hash of every byte."""
        flat = contiguous(self.value).reshape(-1)
        return hashlib.sha256(flat.view(np.uint8).data).digest()

    @cached_property
    def _sample(self) -> bytes:
        """Enough bytes to tell most weights apart without reading them whole."""
        return self.value.flat[:: max(1, self.value.size // 16)].tobytes()

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Literal)
            and (self.shape, self._sample) == (other.shape, other._sample)
            and self.digest == other.digest
        )

    def __hash__(self) -> int:
        return hash((self.shape, self._sample))

    def __repr__(self) -> str:
        return f"Literal({self.shape})"


@dataclass(frozen=True)
class Return(Operator, name="@return"):
    """Ends a module. `names` labels the results, and is empty if they have no names."""

    traits = Trait.NEEDS_NO_KERNEL
    names: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    """If any result is fed back as an input: for each, that input's name, or else no text."""
    flag: str = ""
    """A bool input that is to be true once that state holds anything."""

    def infer(self, *results: Shape) -> Shape:
        return Shape.tuple_of(results)

    def compute(self, *results: Array) -> tuple[Array, ...]:
        return results
