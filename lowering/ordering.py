"""What both routes know of sorting: the order of elements, and rows cut into sorted runs."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dotfuse.dialects.dims import minimum
from dotfuse.lowering.number import Number


def sort_key(x: Number, descending: bool) -> Number:
    """A signed integer of 32 or 64 bits that is lower the earlier an element comes.

    NaN is the largest, and the two zeros tie. It compares no floats, since a GPU may take subnormal
    ones for zero.
    """
    if x.is_float:
        bits = x.bits()
        magnitude, beyond = bits & (1 << x.width - 1) - 1, x.like(math.inf).bits() + 1
        key = magnitude.where(bits < 0, -magnitude).where(magnitude >= beyond, beyond)
    elif x.width < 32:
        key = x.to_integer(32)
    else:
        key = x if x.signed else Number((x ^ 1 << x.width - 1).value)
    return ~key if descending else key


@dataclass(frozen=True)
class Runs:
    """A row of `length` elements, cut into runs of `width`. The last run may be shorter."""

    length: int
    width: int

    @property
    def count(self) -> int:
        return -(-self.length // self.width)

    def keeping(self, most: int) -> Runs:
        """What is left when each run keeps only its first elements."""
        (whole, rest), width = divmod(self.length, self.width), minimum(self.width, most)
        return Runs(whole * width + minimum(rest, most), width)
