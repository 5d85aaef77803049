"""Ranges of indices whose ends may be open."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NoReturn, cast

from dotfuse.dialects.dims.algebra import dims_in, is_open
from dotfuse.dialects.dims.pinning import NeedsNumberError


@dataclass(frozen=True)
class _OpenRange:
    """It passes for a `range`, as an open length does for an `int`. Listing it pins."""

    start: int
    stop: int
    step: int

    def _pin(self, *_: object) -> NoReturn:
        raise NeedsNumberError(dim.name for dim in dims_in([self.start, self.stop]))

    __len__ = __iter__ = __getitem__ = __contains__ = _pin


def stepping(start: int, count: int, step: int = 1) -> range:
    """`count` indices from `start`."""
    kind = _OpenRange if is_open(start, count) else range
    return cast(range, kind(start, start + count * step, step))


def count_of(indices: range) -> int:
    """`len`, which may be open."""
    if isinstance(indices, range):
        return len(indices)
    return (indices.stop - indices.start) // indices.step
