"""The range of a dimension, as `--dim` spells it."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # Parsing the flags must not load numpy.
    from dotfuse.dialects.dims import Dim

_FORM = re.compile(r"\s*([0-9]*)\s*\.\.\s*([0-9]*)\s*(?:@\s*([0-9]+)\s*)?")
_LONGEST = 2**31 - 1


class Range(NamedTuple):
    """`MIN..MAX@TYPICAL`. A part that is left out stays as the dimension has it."""

    min: int | None = None
    max: int | None = None
    typical: int | None = None

    @staticmethod
    def parse(text: str) -> Range:
        """Raises ValueError, with a message for the user."""
        if not (found := _FORM.fullmatch(text)):
            raise ValueError(
                f"{text!r} is not a range; write MIN..MAX or MIN..MAX@TYPICAL with whole numbers, "
                "such as 1..512@64, 1.. or ..512"
            )
        if any(float(part) > _LONGEST for part in found.groups() if part):
            raise ValueError(f"{text!r} goes above {_LONGEST}; for no limit, leave out the MAX")
        low, high, typical = (int(part) if part else None for part in found.groups())
        first, last = low or 0, _LONGEST if high is None else high
        if first > last:
            raise ValueError(f"the range {text!r} is empty; write {last}..{first}")
        if typical is not None and not first <= typical <= last:
            raise ValueError(f"the typical size in {text!r} is outside the range")
        return Range(low, high, typical)

    def narrow(self, dim: Dim) -> Dim:
        from dotfuse.dialects.dims import Dim
        from dotfuse.dialects.dims.binding import range_text
        from dotfuse.dialects.errors import InputError

        if not all(dim.min <= size <= dim.max for size in self if size is not None):
            raise InputError(f"the dimension {dim} must be {range_text(dim)}; narrow its --dim")
        low = dim.min if self.min is None else self.min
        high = dim.max if self.max is None else self.max
        typical = min(max(dim.typical, low), high) if self.typical is None else self.typical
        return Dim(low, high, typical, name=dim.name)
