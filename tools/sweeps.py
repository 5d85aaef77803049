"""The sizes at which a compiled function is run and timed.

A setting gives each of the function's open dimensions either a number or a range, as a `Dim`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from dotfuse.dialects.dims import Dim, Sizes
from dotfuse.dialects.dims.binding import SizeError
from dotfuse.tools.sizes import Estimates, farthest

if TYPE_CHECKING:
    from dotfuse.runtime.signature import Specialization

_STEP = 4
# In multiples of the typical call's work: the most for an end of a range, and where a sweep stops
# if the end is beyond that.
_MOST_FOR_AN_END = 256
_MOST_SHORT_OF_THE_END = 16


def sizes_near(entry: Specialization, setting: Mapping[str, int]) -> Sizes:
    """Each range at its typical size, or as near to that as the requirements allow."""
    ranges = {name: x for name, x in setting.items() if isinstance(x, Dim)}
    pinned = {name: size for name, size in setting.items() if name not in ranges}
    with suppress(SizeError):
        return entry.binder().complete({}, pinned | {name: x.typical for name, x in ranges.items()})
    return entry.binder().complete({}, pinned)


def sweep(entry: Specialization, setting: Mapping[str, int]) -> list[dict[str, int]]:
    """Steps through each range in turn, with the others at their typical sizes."""
    base = sizes_near(entry, setting).by_name
    found = [
        sizes
        for dim in setting.values()
        if isinstance(dim, Dim)
        for sizes in _along(entry, dim, base)
    ]
    return list({tuple(sizes.values()): sizes for sizes in found}.values()) or [base]


def _along(entry: Specialization, dim: Dim, base: Mapping[str, int]) -> Iterator[dict[str, int]]:
    work = [x.shape.bytes for x in entry.inputs] + [x.operations + x.bytes for x in entry.mlir_ops]
    middle, typical_work = base[dim.name], sum(Estimates(base, base).of(work))

    def at(size: int) -> Sizes:
        return Estimates({**base, dim.name: size}, base)

    def meets_bounds(size: int) -> bool:
        conditions = (x.condition for x in entry.requirements if not x.condition.is_equality)
        return all(map(at(size).meet, conditions))

    def is_cheap(size: int, times: int) -> bool:
        return sum(at(size).of(work)) <= times * max(typical_work, 1)

    low, high = (farthest(middle, end, meets_bounds) for end in (max(dim.min, 1), dim.max))
    ends = {low, middle, high}
    if not is_cheap(high, _MOST_FOR_AN_END):
        high = farthest(middle, high, lambda size: is_cheap(size, _MOST_SHORT_OF_THE_END))
        ends = {low, middle}
    powers = (_STEP**power for power in range(16))
    steps = (n for unit in powers for n in (middle // unit, max(middle, 1) * unit))
    for size in sorted(ends | {n for n in steps if low <= n <= high}):
        with suppress(SizeError):
            yield entry.binder().complete({}, at(size).by_name).by_name
