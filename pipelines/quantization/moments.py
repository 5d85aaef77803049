"""How the inputs of a dot vary together: measured on samples, or estimated from the weights.

Rounding uses this to put its error where the inputs are small, and where it cancels.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose
from dotfuse.pipelines.passes.matching import constant_along, is_constant, varying_lens
from dotfuse.pipelines.passes.tables import table_of

_WIDEST = 2048
"""The most channels in a window. Only those of one window are related, to bound time and memory."""
_MOST_TABLE_ROWS = 1 << 14
_DOUBT_OF_ESTIMATES, _LEAST_DOUBT, _DOUBT_OF_FEW_ROWS = 0.5, 0.05, 0.1


def windows_of(channels: int) -> list[slice]:
    count = -(-channels // _WIDEST)
    edges = (channels * number // count for number in range(count + 1))
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


@dataclass(frozen=True, eq=False)
class Moments:
    """The mean products of a tensor's channels, its last axis, within each of their windows."""

    squares: list[Array]
    doubt: float = _DOUBT_OF_ESTIMATES
    """The share of each channel's mean square to add to it as independent noise."""

    @staticmethod
    def unrelated(channels: int) -> Moments:
        return Moments([np.eye(x.stop - x.start, dtype=np.float32) for x in windows_of(channels)])

    @staticmethod
    def of_rows(rows: Array) -> Moments:
        parts = (rows[:, window].astype(np.float32) for window in windows_of(rows.shape[1]))
        return Moments([part.T @ part for part in parts])

    @property
    def diagonal(self) -> Array:
        return np.concatenate([square.diagonal() for square in self.squares])

    def windows(self) -> Iterator[tuple[slice, Array]]:
        return zip(windows_of(sum(map(len, self.squares))), self.squares, strict=True)

    def __add__(self, other: Moments) -> Moments:
        return Moments(list(map(np.add, self.squares, other.squares)))

    def __mul__(self, other: Moments) -> Moments:
        """The moments of the product of two independent tensors."""
        return Moments(list(map(np.multiply, self.squares, other.squares)))

    def normalized(self) -> Moments:
        """With a mean square of 1. Nothing is known of a tensor that is all 0, or overflows."""
        diagonal = self.diagonal
        size = np.float32(diagonal.mean(dtype=np.float64))
        if not np.finfo(np.float32).tiny < size < np.inf:
            return Moments.unrelated(len(diagonal))
        return Moments([square / size for square in self.squares], self.doubt)

    def scaled(self, gain: Array) -> Moments:
        gain = gain.astype(np.float32)
        return Moments([square * gain[at] * gain[at, None] for at, square in self.windows()])

    def after_dot(self, weights: Array) -> Moments:
        def square_of(columns: slice) -> Array:
            parts = ((np.asarray(weights[at, columns], np.float32), x) for at, x in self.windows())
            return reduce(np.add, (part.T @ (square @ part) for part, square in parts))

        return Moments(list(map(square_of, windows_of(weights.shape[1]))))


class Observed:
    """The rows that the left operand of a dot has had."""

    def __init__(self, value: Instruction) -> None:
        self.value = value
        self._sum: Moments | None = None
        self._rows = 0

    def observe(self, array: Array) -> None:
        with np.errstate(all="ignore"):
            found = Moments.of_rows(rows := array[np.isfinite(array).all(axis=1)])
            self._sum = found if self._sum is None else self._sum + found
        self._rows += len(rows)

    @property
    def moments(self) -> Moments | None:
        """None if no row was seen. Few rows overstate how channels relate, so doubt rises."""
        if self._sum is None or not self._rows:
            return None
        squares = self._sum.squares
        return Moments(squares, _LEAST_DOUBT + _DOUBT_OF_FEW_ROWS * len(squares[0]) / self._rows)


def estimate(
    module: Module, wanted: Collection[Instruction]
) -> Iterator[tuple[Instruction, Moments]]:
    """The moments of some values, in order, from the weights and gains that lead to each.

    How large one layer's result is beside another's takes data to know, so all count as equal.
    """
    sources: dict[Instruction, list[Instruction]] = {}
    readers: Counter[Instruction] = Counter()
    for value in reversed(module):
        if value in wanted or readers[value]:
            sources[value] = _sources(value)
            readers.update(sources[value])
    known: dict[Instruction, Moments] = {}
    for value, inputs in reversed(sources.items()):
        with np.errstate(all="ignore"):
            found = _propagated(value, (known[x] for x in inputs))
        if value in wanted:
            yield value, found
        if readers[value]:
            known[value] = found
        for source in inputs:
            readers[source] -= 1
            if not readers[source]:
                del known[source]


def _weights_of(value: Instruction) -> Array | None:
    return value.inputs[1].literal if value.name == "dot" and value.shape.rank == 2 else None


def _has_channels(value: Instruction) -> bool:
    return not is_constant(value) and varying_lens(value)[-1] != 1


def _sources(value: Instruction) -> list[Instruction]:
    """The inputs from whose moments its own follow."""
    match value.op:
        case Elementwise():
            return list(filter(_has_channels, value.inputs))
        case Transpose(permutation) if permutation[-1] != value.shape.rank - 1:
            return []
        case Reshape() | Transpose() | Slice() | MultiBroadcast():
            return [x for x in value.inputs if x.shape.lens[-1:] == value.shape.lens[-1:]]
    return [] if _weights_of(value) is None else [value.inputs[0]]


def _propagated(value: Instruction, sources: Iterable[Moments]) -> Moments:
    """Any function of one tensor, such as an activation, is taken to keep its moments."""
    distinct = list(dict.fromkeys(sources))
    if (table := table_of(value)) is not None:
        return Moments.of_rows(table[:: 1 + len(table) // _MOST_TABLE_ROWS]).normalized()
    if not distinct:
        return Moments.unrelated(value.shape.lens[-1])
    if (weights := _weights_of(value)) is not None:
        return distinct[0].after_dot(weights).normalized()
    if value.name not in ("mul", "div"):
        return reduce(Moments.__add__, distinct)
    found = reduce(Moments.__mul__, distinct)
    for factor in itertools.filterfalse(_has_channels, value.inputs):
        if not is_constant(factor):  # One number for each row, as in a norm.
            found = found.normalized()
        elif varying_lens(factor)[-1] != 1 and (gain := constant_along(factor, -1)) is not None:
            found = found.scaled(gain if value.name == "mul" else 1 / gain)
    return found
