"""Size classes: a few variants of one kernel, each launched over part of an open length's range.

Every variant must be right at every size, so that the classes decide only the speed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from dotfuse.dialects.dims import Sizes, dims_in, highest, is_open, lowest, preferring, typical
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.job import Job

Variant = TypeVar("Variant", bound=Hashable)

_LADDER = sorted({factor << power for factor in (1, 3, 5, 7) for power in range(31)})
"""The sizes at which a dimension is sampled: 1 to 8, and then four to each doubling."""
_REACH, _LEAST_REACH = 64, 1 << 15
"""Samples go up to this many times the typical length, and at least up to this length."""
_PRICE = 0.6
"""What one more kernel must save, in fractions of the best time, summed over the samples."""


@dataclass(frozen=True)
class SizeClass(Generic[Variant]):
    variant: Variant
    sample: Mapping[str, int]
    """Sizes of the dimensions that stand for it."""
    most: int | None
    """The greatest length that it takes. The last class takes all that remain."""


def emit_classes(
    job: Job,
    length: int,
    favourite: Variant,
    costs: Callable[[], Mapping[Variant, float]],
    emit: Callable[[Elements, Variant], None],
) -> None:
    """Adds a launch for each of `size_classes`, of which one runs at any size."""
    classes = size_classes(length, favourite, costs)
    least = None
    for each in classes:
        only_if = [] if least is None else [length >= least]
        if each.most is not None:
            only_if.append(length <= each.most)
        role = "" if not only_if else f"from{least}" if each.most is None else f"to{each.most}"
        with preferring(each.sample), job.kernel(role, only_if) as elements:
            emit(elements, each.variant)
        least = None if each.most is None else each.most + 1


def size_classes(
    length: int, favourite: Variant, costs: Callable[[], Mapping[Variant, float]]
) -> list[SizeClass[Variant]]:
    """Cuts a length's range so as to lose least time with few variants. A number has one class.

    The favourite serves the typical size. `costs` is asked at each sample, as if that were typical,
    for the time of every variant that may serve there.
    """
    if not is_open(length):
        return [SizeClass(favourite, {}, None)]
    home = {dim.name: typical(dim) for dim in dims_in([length])}
    smaller, larger = list(_samples(length, home, -1)), list(_samples(length, home, 1))
    samples = [*reversed(smaller), home, *larger]
    tables: list[Mapping[Variant, float]] = []
    for sample in samples:
        with preferring(sample):
            tables.append({favourite: 1.0} if sample is home else costs())
    variants = list(dict.fromkeys(itertools.chain(*tables)))
    times = np.array([[table.get(variant, math.inf) for variant in variants] for table in tables])
    return [
        SizeClass(
            variants[chosen],
            home if len(smaller) in run else samples[run[len(run) // 2]],
            None if run.stop == len(samples) else Sizes(samples[run[-1]])[length],
        )
        for run, chosen in _cheapest_runs(times / times.min(axis=1, keepdims=True) - 1)
    ]


def _samples(length: int, start: Mapping[str, int], sign: int) -> Iterator[dict[str, int]]:
    """Sizes that make a length ever greater, or ever less, within its range.

    The largest dimension moves first, since its steps are finest, and may leave its own range.
    """
    sizes, reached = dict(start), Sizes(start)[length]
    most = min(max(_REACH * reached, _LEAST_REACH), highest(length))
    for name in sorted(start, key=start.__getitem__, reverse=True):
        for size in (n for n in _LADDER[::sign] if (n - start[name]) * sign > 0):
            if reached >= most if sign > 0 else reached <= max(lowest(length), 1):
                return
            moved = Sizes(sizes | {name: size})[length]
            if (moved - reached) * sign > 0 and moved > 0:
                sizes[name], reached = size, moved
                yield dict(sizes)


def _cheapest_runs(losses: np.ndarray) -> Sequence[tuple[range, int]]:
    """Runs of rows, each with one column, whose losses and prices have the least sum."""
    best: list[tuple[float, list[tuple[range, int]]]] = [(0, [])]
    for stop in range(1, len(losses) + 1):
        totals = np.cumsum(losses[:stop][::-1], axis=0)[::-1]
        _, start = min((best[i][0] + totals[i].min(), i) for i in range(stop))
        (before, runs), column = best[start], int(totals[start].argmin())
        best.append(
            (before + totals[start, column] + _PRICE, [*runs, (range(start, stop), column)])
        )
    return best[-1][1]
