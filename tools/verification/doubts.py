"""The values that near ties allow for each element of a result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ops import numerics


@dataclass(frozen=True)
class Choice:
    """What the indices of an argmax or a top-k were chosen from."""

    scores: Array
    slack: Array
    """How far each score may be off on a target. Both are matrices with a row for each choice."""
    count: int
    """How many are chosen from a row."""
    places: Array
    """For each index, its row times `count`, plus its rank in that row."""

    def allows(self, got: Array, want: Array) -> Array:
        """Whether each index has a score that ties with the expected one, and is chosen once."""
        rows, length = self.places // self.count, self.scores.shape[1]
        mine, theirs = (np.clip(side.astype(np.int64), 0, length - 1) for side in (got, want))
        gap = np.abs(self.scores[rows, mine] - self.scores[rows, theirs])
        tied = gap < self.slack[rows, mine] + self.slack[rows, theirs]
        chosen = rows * length + mine
        once = np.unique(self.places, return_index=True)[1]  # A broadcast repeats places.
        seen, times = np.unique(chosen.flat[once], return_counts=True)
        return np.asarray(tied & ~np.isin(chosen, seen[times > 1]))


@dataclass(frozen=True)
class Doubt:
    """The lowest and the highest value that near ties allow for each element."""

    low: Array
    high: Array
    choice: Choice | None = None

    def explains(self, got: Array, want: Array) -> Array:
        """For each element, whether both its values lie within the range that the ties allow.

        `got` and `want` may be shorter than `low` and `high`, if their length depends on the data.
        """
        real = tuple(map(slice, want.shape))
        low, high = (numerics.for_arithmetic(end[real]) for end in (self.low, self.high))
        if low.shape != want.shape:
            return np.zeros(want.shape, bool)
        sides = numerics.for_arithmetic(got), numerics.for_arithmetic(want)
        if low.dtype.kind == "f":  # The arithmetic after the tie is rounded too.
            room = (high - low) / 16
            low, high = low - room, high + room
        inside = (low <= np.minimum(*sides)) & (np.maximum(*sides) <= high)
        if self.choice is None:
            return np.asarray(inside)
        return np.asarray(
            inside & replace(self.choice, places=self.choice.places[real]).allows(got, want)
        )


def hull(*arrays: Array) -> tuple[Array, Array]:
    dtype, wide = arrays[0].dtype, [numerics.for_arithmetic(array) for array in arrays]
    low, high = (np.asarray(reduce(pick, wide)).astype(dtype) for pick in (np.fmin, np.fmax))
    return low, high


def doubt_between(exact: Array, *others: Array) -> Doubt | None:
    low, high = hull(exact, *others)
    return Doubt(low, high) if np.any(low < high) else None
