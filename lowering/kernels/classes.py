"""Size classes: a few variants of one kernel, each launched over part of an open length's range.

Any variant must be able to serve any size, so that the classes decide only the speed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np

from dotfuse.dialects.device import Ability
from dotfuse.dialects.dims import (
    Sizes,
    dims_in,
    divides,
    highest,
    is_open,
    lowest,
    maximum,
    preferring,
    substitute,
    typical,
)
from dotfuse.dialects.errors import ShapeError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.job import Job

Variant = TypeVar("Variant", bound=Hashable)

_LADDER = sorted({factor << power for factor in (1, 3, 5, 7) for power in range(31)})
"""The sizes at which a dimension is sampled: 1 to 8, and then four to each doubling."""
_REACH, _LEAST_REACH = 64, 1 << 15
"""Samples go up to this many times the typical sizes, and at least up to this length."""
PRICE, _EMULATED_PRICE = 0.6, 10
"""What one more kernel must save, in fractions of the best time, summed over the samples."""
_BEYOND = 8
"""How many samples the largest counts for, since it stands for all that lie beyond it."""
_LEAST_ALIGNED = 64
"""A shorter length is not worth a kernel for its multiples."""


@dataclass(frozen=True)
class SizeClass(Generic[Variant]):
    variant: Variant
    sample: Mapping[str, int]
    """A size for each dimension, which is representative of the class."""
    most: int | None
    """The greatest length that it takes. The last class takes all that remain."""


def by_alignment(
    job: Job, root: Instruction, lengths: Iterable[int], unit: int
) -> list[tuple[Job, Instruction]]:
    """Splits a job in two by its sizes, if one of the two could then move whole vectors.

    In the first one's module, the open ones of these lengths are multiples of the unit.
    """
    ragged = [length for length in lengths if is_open(length) and not divides(unit, length)]
    dims = dims_in(ragged)
    if not dims or any(dim.max <= _LEAST_ALIGNED for dim in dims):
        return [(job, root)]
    rounded = {x.name: x.within(max(x.min, _LEAST_ALIGNED), x.max) // unit * unit for x in dims}
    if any(len(dims_in([n])) > 1 or not divides(unit, substitute(n, rounded)) for n in ragged):
        return [(job, root)]
    try:
        module = job.module.copy(dims=rounded)
    except ShapeError:  # The model takes no such size.
        return [(job, root)]
    twins = dict(zip(job.module, module, strict=True))
    misfit = sum(dim % unit + maximum(_LEAST_ALIGNED - dim, 0) for dim in dims)
    aligned = replace(
        job,
        module=module,
        sources={twins[parameter]: source for parameter, source in job.sources.items()},
        constants={twins[parameter] for parameter in job.constants},
        name=f"{job.name}_aligned",
        only_if=[*job.only_if, misfit < 1],
    )
    return [(aligned, twins[root]), (replace(job, only_if=[*job.only_if, misfit > 0]), root)]


def emit_classes(
    job: Job,
    length: int,
    favourite: Variant,
    costs: Callable[[], Mapping[Variant, float]],
    emit: Callable[[Elements, Variant], None],
    price: float = PRICE,
) -> list[SizeClass[Variant]]:
    """Adds a launch for each of `size_classes`, of which one runs at any size."""
    price = _EMULATED_PRICE if job.device.can(Ability.EMULATED) else price
    classes = size_classes(length, favourite, costs, price)
    least = None
    for each in classes:
        only_if = [] if least is None else [length >= least]
        if each.most is not None:
            only_if.append(length <= each.most)
        role = "" if not only_if else f"from{least}" if each.most is None else f"to{each.most}"
        with preferring(each.sample), job.kernel(role, only_if) as elements:
            emit(elements, each.variant)
        job.launches[-1] = replace(job.launches[-1], is_class=True)
        least = None if each.most is None else each.most + 1
    return classes


def size_classes(
    length: int,
    favourite: Variant,
    costs: Callable[[], Mapping[Variant, float]],
    price: float = PRICE,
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

    def costs_at(sample: Mapping[str, int]) -> Mapping[Variant, float]:
        with preferring(sample):
            return {favourite: 1.0} if sample == home else costs()

    def edge(last: int, below: Variant, above: Variant) -> int:
        """The length, from one sample's to the next one's, up to which a variant is the better."""
        low, high = samples[last], samples[last + 1]
        while (middle := {name: (low[name] + high[name]) // 2 for name in home}) not in (low, high):
            times = costs_at(middle)
            keeps = times.get(below, math.inf) < times.get(above, math.inf)
            low, high = (middle, high) if keeps else (low, middle)
        return min(max(Sizes(low)[length], reached[last]), reached[last + 1] - 1)

    tables, reached = list(map(costs_at, samples)), [Sizes(x)[length] for x in samples]
    columns: dict[Variant, int] = {}
    places = [[columns.setdefault(variant, len(columns)) for variant in table] for table in tables]
    variants, times = list(columns), np.full((len(tables), len(columns)), math.inf)
    for row, own, table in zip(times, places, tables, strict=True):
        row[own] = list(table.values())
    losses = times / times.min(axis=1, keepdims=True) - 1
    losses[-1] *= _BEYOND
    runs = [(run, variants[column]) for run, column in _cheapest_runs(losses, price)]
    edges = [edge(run[-1], below, above) for (run, below), (_, above) in itertools.pairwise(runs)]
    return [
        SizeClass(variant, home if len(smaller) in run else samples[run[len(run) // 2]], most)
        for (run, variant), most in zip(runs, [*edges, None], strict=True)
    ]


def _samples(length: int, start: Mapping[str, int], sign: int) -> Iterator[dict[str, int]]:
    """Sizes that make a length ever greater, or ever less, within its range.

    The largest dimension moves first, since its steps are finest, and those near it in size move
    along. They may leave their own ranges.
    """
    sizes, reached, waiting = dict(start), Sizes(start)[length], dict(start)
    end = highest(length) if sign > 0 else lowest(length)
    while waiting:
        top = max(*waiting.values(), 1)
        moving = {name: max(size, 1) for name, size in waiting.items() if 2 * max(size, 1) >= top}
        waiting = {name: size for name, size in waiting.items() if name not in moving}
        for step in (n for n in _LADDER[::sign] if (n - top) * sign > 0):
            is_far = step > _REACH * top and reached >= _LEAST_REACH
            if is_far or (reached - end) * sign >= 0:
                return
            moved = sizes | {name: max(size * step // top, 1) for name, size in moving.items()}
            if (found := Sizes(moved)[length]) > 0 and (found - reached) * sign > 0:
                sizes, reached = moved, found
                yield sizes


def _cheapest_runs(losses: Array, price: float) -> Sequence[tuple[range, int]]:
    """Runs of rows, each with one column, whose losses and prices have the least sum."""
    best: list[tuple[float, list[tuple[range, int]]]] = [(0, [])]
    for stop in range(1, len(losses) + 1):
        totals = losses[:stop].copy()
        for row in reversed(range(stop - 1)):  # `cumsum` is slow across rows.
            totals[row] += totals[row + 1]
        start = int((np.array([total for total, _ in best]) + totals.min(axis=1)).argmin())
        (before, runs), column = best[start], int(totals[start].argmin())
        best.append((before + totals[start, column] + price, [*runs, (range(start, stop), column)]))
    return best[-1][1]
