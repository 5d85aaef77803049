"""Results that are padded, since their length depends on the data.

Such a result has its largest possible shape in the program, and a later result, an i64 scalar
named by `length_name`, says how much of one axis is real.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from dotfuse.dialects.ir.dtypes import Array

_LENGTH_NAME = re.compile(r"(.*):length-of-axis-(\d+)", re.DOTALL)


def length_name(result: str, axis: int) -> str:
    return f"{result}:length-of-axis-{axis}"


def trim_results(names: Sequence[str], results: Sequence[Array]) -> list[Array]:
    """The same results, each cut to its length if it has one. Trimming twice changes nothing."""
    trimmed = list(results)
    for name, length in zip(names, results, strict=True):
        if (found := _LENGTH_NAME.fullmatch(name)) and found[1] in names:
            position, axis = names.index(found[1]), int(found[2])
            real = (*[slice(None)] * axis, slice(int(length)))
            trimmed[position] = trimmed[position][real].copy()
    return trimmed
