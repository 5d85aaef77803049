"""Choosing the fewest layers to keep in a higher precision, so that the error meets a budget."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.evaluate import evaluate
from dotfuse.dialects.program import Program

_RANKING_SAMPLES = 2


class Change(NamedTuple):
    """Lowering one layer to one precision."""

    precision: str
    layer: str


@dataclass(frozen=True)
class KeptLayer:
    layer: str
    precision: str
    """The precision that the layer was spared."""
    error: float
    """The relative error of the outputs when only this layer has that precision."""

    def __str__(self) -> str:
        effect = f"gives an error of {self.error:.2g}" if math.isfinite(self.error) else "overflows"
        return f"{self.layer} stays above {self.precision}, where it alone {effect}"


@dataclass(frozen=True)
class Report:
    """What an error budget decided. Without a budget it is empty."""

    max_error: float | None = None
    error: float | None = None
    """The largest relative error of any output on any sample."""
    lowered: int = 0
    """How many layers were lowered, counting a layer once for each precision."""
    kept: tuple[KeptLayer, ...] = ()

    def __str__(self) -> str:
        if self.error is None:
            return ""
        summary = (
            f"Relative error {self.error:.2g} (at most {self.max_error:g}) with {self.lowered} of "
            f"{self.lowered + len(self.kept)} layers lowered"
        )
        return "\n  ".join([summary, *map(str, self.kept)])


def relative_error(got: Array, want: Array) -> float:
    """The L2 norm of the difference over that of `want`; infinite if only one side is finite."""
    got, want = got.astype(np.float64), want.astype(np.float64)
    finite = np.isfinite(want)
    if not np.array_equal(np.isfinite(got), finite):
        return math.inf
    difference, size = np.linalg.norm(got[finite] - want[finite]), np.linalg.norm(want[finite])
    return float(difference / size if size else difference)


def meet_budget(
    program: Program,
    changes: Sequence[Change],
    without: Callable[[Collection[Change]], Program],
    samples: Sequence[dict[str, Array]],
    max_error: float,
) -> Report:
    """`without` makes a copy of the program with all the changes but those that it is given.

    Changes are ranked by the error that each causes alone. The shortest run of the worst that meets
    the budget is found by bisection, and then each of those is tried again in the lower precision.
    """
    wanted = [evaluate(program.get_main_module(), sample) for sample in samples]
    variant = lru_cache(maxsize=1)(without)

    @cache
    def error(kept: frozenset[Change], sample: int) -> float:
        results = evaluate(variant(kept).get_main_module(), samples[sample])
        return max(map(relative_error, results, wanted[sample]), default=0.0)

    hardest_first = sorted(range(len(samples)), key=lambda sample: -error(frozenset(), sample))

    def passes(kept: Collection[Change]) -> bool:
        return all(error(frozenset(kept), sample) <= max_error for sample in hardest_first)

    kept: dict[Change, float] = {}
    if not passes(()):
        hardest, every = hardest_first[:_RANKING_SAMPLES], frozenset(changes)
        alone = {c: max(error(every - {c}, sample) for sample in hardest) for c in changes}
        ranked = sorted(changes, key=lambda change: -alone[change])
        count = bisect.bisect_left(range(len(ranked)), True, key=lambda n: passes(ranked[:n]))
        kept = {change: alone[change] for change in ranked[:count]}
        for change in reversed(ranked[: count - 1]):
            if passes(kept.keys() - {change}):
                del kept[change]
    layers = tuple(KeptLayer(c.layer, c.precision, caused) for c, caused in kept.items())
    reached = max(error(frozenset(kept), sample) for sample in hardest_first)
    return Report(max_error, reached, len(changes) - len(kept), layers)
