"""What the cost models of products share. They price thousands of tilings at once, as arrays."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields
from operator import attrgetter

import numpy as np

from dotfuse.dialects.device import Device
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.lowering.kernels.gpu.plans import UNITS, Plan, fragment_of
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.tiling import Tiling

_numbers_of = attrgetter(*(field.name for field in fields(Tiling) if field.name != "unit"))


def stacked(tilings: Sequence[Tiling]) -> Tiling:
    """Tilings on one unit as one, whose numbers are arrays."""
    return Tiling(tilings[0].unit, *np.array(list(map(_numbers_of, tilings))).T.copy())


def stacked_plan(problem: Problem, device: Device, tilings: Sequence[Tiling]) -> Plan:
    """Those of its properties that lay out no memory are arrays, with a number for each tiling."""
    fragment = fragment_of(UNITS[tilings[0].unit], problem, device)
    assert fragment is not None
    return Plan(problem, device, stacked(tilings), fragment)


def ranking(tilings: Sequence[Tiling], times: Array, within: float) -> dict[Tiling, float]:
    """Those with a finite time, best first, each with that over the first one's, up to a limit."""
    if (best := times.min(initial=math.inf)) == math.inf:
        return {}
    ratios = times / best
    close = np.flatnonzero(np.isfinite(ratios) & (ratios <= within))
    close = close[np.argsort(times[close], kind="stable")]
    return dict(zip(map(tilings.__getitem__, close.tolist()), ratios[close].tolist(), strict=True))


def streamed_bytes(problem: Problem) -> int:
    """What the epilogue moves, and A. Windows overlap, so they count for nothing."""
    row = problem.n * problem.epilogue_bytes + (not problem.windowed) * problem.k * problem.a.size
    return problem.batch * problem.m * row


def in_waves(workgroups: Array, resident: Array) -> tuple[Array, Array]:
    """The busiest multiprocessor's full waves and what is left, if the mean one has so many."""
    most = np.ceil(workgroups)
    waves = np.floor(most / resident)  # On floats, `divmod` takes many times as long.
    return waves, most - waves * resident


def slowest(*times: Array | float) -> Array:
    """A little more than the largest, since things never overlap perfectly."""
    return np.asarray(np.cbrt(sum(time * time * time for time in times)))
