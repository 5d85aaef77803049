"""What a user says of dimensions: a number pins one, and a `Dim` gives its range."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral

from dotfuse.dialects.dims.lengths import Dim
from dotfuse.dialects.errors import InputError


def chosen_dims(given: Mapping[str, int | Dim], known: Mapping[str, Dim]) -> dict[str, int]:
    """Checks the names and the values, and completes each `Dim` from the known one."""
    chosen: dict[str, int] = {}
    for name, value in given.items():
        if name not in known:
            listed = f"its dimensions are {', '.join(known)}" if known else "all are fixed"
            raise InputError(f"no input has a dimension named '{name}'; {listed}")
        if isinstance(value, Dim):
            chosen[name] = value.over(known[name])
        elif isinstance(value, Integral) and value >= 0:
            chosen[name] = int(value)
        else:
            raise InputError(f"dimension '{name}' needs a whole number or a Dim, not {value!r}")
    return chosen
