"""How far one result is from the expected one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.program import Program
from dotfuse.pipelines.quantization import Precision
from dotfuse.tools.sizes import pinned_to
from dotfuse.tools.verification.excuses import Excuse, find_excuses
from dotfuse.tools.verification.tolerances import (
    FEW,
    Tolerances,
    bands,
    element_bounds,
    rounding_bounds,
)

_NO_FINITE_VALUE = (
    "every value is NaN or infinite on both sides, so nothing was compared; "
    "give real inputs with --input"
)


@dataclass(frozen=True)
class Comparison:
    """One output against the reference.

    The figures cover the elements that are finite on both sides, and that no near tie excuses.
    """

    name: str
    shape: Shape
    problems: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    rms: float = math.nan
    relative_error: float = math.nan
    largest_difference: float = math.nan
    excused: int = 0
    """How many elements differ only by a near tie in the reference."""

    @property
    def passed(self) -> bool:
        return not self.problems

    @property
    def differs(self) -> bool:
        """Whether the target's values were wrong, as opposed to there being none to compare."""
        return any(problem != _NO_FINITE_VALUE for problem in self.problems)


def compare_results(
    program: Program,
    inputs: Mapping[str, Any],
    got: Sequence[Array],
    want: Sequence[Array],
    tolerances: Tolerances,
    precision: Precision,
    quantized: Callable[[], Program],
    *,
    intermediate: bool = False,
) -> list[Comparison]:
    """Compares each of a program's results. `quantized` gives the program as the target had it.

    To learn what rounding explains takes further runs of the reference, so they are made only if
    a result fails without them.
    """
    sides = list(zip(program.get_output_names(), got, want, strict=True))
    strict = [compare(*side, tolerances, intermediate=intermediate) for side in sides]
    if not any(found.differs and not math.isnan(found.rms) for found in strict):
        return strict
    excuses = find_excuses(
        pinned_to(program, inputs),
        inputs,
        tolerances,
        precision,
        functools.cache(lambda: pinned_to(quantized(), inputs)),
    )
    return [
        compare(*side, tolerances, excuse, intermediate=intermediate)
        for side, excuse in zip(sides, excuses, strict=True)
    ]


def compare(
    name: str,
    got: Array,
    want: Array,
    tolerances: Tolerances,
    excuse: Excuse | None = None,
    *,
    intermediate: bool = False,
) -> Comparison:
    """An `intermediate` value may have no finite element, as a mask may."""
    shape, excuse = Shape.of(want), excuse or Excuse()
    if Shape.of(got) != shape:
        return Comparison(name, shape, (f"it is {Shape.of(got)}, and should be {shape}",))
    with np.errstate(all="ignore"):
        pair = _Pair(got, want, tolerances)
        outside, doubt = pair.outside_bounds(), excuse.doubt
        coarse = outside & pair.within_rounding(excuse)
        outside = outside & ~coarse
        tied = doubt is not None and doubt.explains(got, want).ravel()
        excused = tied & (outside | pair.beyond_relative_limit())
        # Where most elements are near ties, rounding is an error like any other.
        is_rare = excused.sum() <= max(FEW, want.size / 4) or (doubt and doubt.choice)
        counted = pair.finite & ~excused if is_rare else pair.finite
        rms, _, largest = _figures(pair.got[counted], pair.want[counted])
        relative, label = pair.relative_error(counted)
        problems = [
            *pair.elements_off(outside & ~excused),
            *pair.one_way(excused),
            *_above("rms", rms, tolerances.rms),
            *_above(label, relative, tolerances.relative),
        ]
        problems += [pair.worst(outside & ~excused, counted)] if problems else []
        problems += pair.one_sided()
    warnings = list(pair.warnings())
    if want.size and not (problems or pair.finite.any() or intermediate):
        problems, warnings = [_NO_FINITE_VALUE], []
    if coarse.any():
        warnings.append(
            f"{coarse.sum()} of {want.size} values are outside their bound, "
            "but no further than this precision moves the reference"
        )
    if count := int(excused.sum()):
        warnings.append(f"{count} of {want.size} values differ by a near tie in the reference")
    return Comparison(name, shape, tuple(problems), tuple(warnings), rms, relative, largest, count)


class _Pair:
    """The two sides as f64 vectors, with zeros wherever either is NaN or infinite."""

    def __init__(self, got: Array, want: Array, tolerances: Tolerances) -> None:
        self._given, self._tolerances = (got, want), tolerances
        self._dtype = DType.of(want.dtype)
        a, b = (side.astype(np.float64).ravel() for side in (got, want))
        self.finite: Array = np.isfinite(a) & np.isfinite(b)
        self._one_sided = ~self.finite & (a != b) & ~(np.isnan(a) & np.isnan(b))
        self.got, self.want = np.where(self.finite, a, 0), np.where(self.finite, b, 0)
        self._errors = np.abs(self.got - self.want)
        self._bands = bands(self.want) if self._dtype.is_float else [self.finite]

    def outside_bounds(self) -> Array:
        got, want = self._given
        if not self._dtype.is_float:  # Not by `_errors` alone, since f64 cannot hold every i64.
            given = self._tolerances.elementwise and self._dtype.is_integer
            allowed = self._tolerances.atol if given else 0
            return np.asarray(np.ravel(got != want) & (np.maximum(self._errors, 1) > allowed))
        outside = np.zeros(want.size, bool)
        for band in self._bands:
            errors = self._errors[band]
            bounds = element_bounds(self.want[band], errors, self._dtype, self._tolerances)
            outside[band] = errors > bounds
        return outside

    def within_rounding(self, excuse: Excuse) -> Array:
        """Rounding excuses only floats, and not where the user gave their bound."""
        within, rounding = np.zeros(self.want.size, bool), excuse.rounding
        applies = self._dtype.is_float and not self._tolerances.elementwise
        if applies and rounding is not None and rounding.shape == self._given[1].shape:
            for band in self._bands:
                known = (rounding.ravel() * self.finite)[band]
                within[band] = self._errors[band] <= rounding_bounds(self.want[band], known)
            within &= self._errors <= np.broadcast_to(excuse.ceiling, rounding.shape).ravel()
        return within

    def beyond_relative_limit(self) -> Array:
        return np.asarray(self._errors > self._tolerances.relative * np.abs(self.want))

    def elements_off(self, wrong: Array) -> Iterator[str]:
        if wrong.any():
            bound = "atol + rtol * |expected|" if self._tolerances.elementwise else "their bound"
            how = f"are outside {bound}" if self._dtype.is_float else "differ"
            yield f"{wrong.sum()} of {wrong.size} value(s) {how}"

    def one_way(self, excused: Array) -> Iterator[str]:
        """Complains if nearly every integer is off the same way, since ties fall both ways."""
        shifted = abs(int(np.sign(self.got - self.want)[excused].sum()))
        if self._dtype.is_integer and shifted > max(FEW, 0.75 * excused.size):
            yield f"{shifted} of {excused.size} values are off the same way, which is no rounding"

    def relative_error(self, counted: Array) -> tuple[float, str]:
        """The relative error of the worst band of magnitudes, and its label for a message."""
        errors = [_figures(self.got[x & counted], self.want[x & counted])[1] for x in self._bands]
        worst = int(np.argmax(errors))
        if worst == len(errors) - 1:
            return errors[worst], "relative error"
        sizes = np.abs(self.want[self._bands[worst] & self.finite])
        among = f"among the {sizes.size} values up to {sizes.max():.3g}"
        return errors[worst], f"{among}, relative error"

    def worst(self, wrong: Array, counted: Array) -> str:
        if not self.got.any():
            return "it is all zeros"
        among = wrong if wrong.any() else counted
        return f"worst is {self._element(np.where(among, self._errors, -1).argmax())}"

    def one_sided(self) -> Iterator[str]:
        if count := self._one_sided.sum():
            first = self._element(self._one_sided.argmax())
            yield f"{count} value(s) are NaN or infinite on one side: {first}"

    def warnings(self) -> Iterator[str]:
        size = self.want.size
        if shared := (~self.finite & ~self._one_sided).sum():
            yield f"{shared} of {size} values are NaN or infinite on both sides"
        elif size and self.finite.all() and not self.got.any() and not self.want.any():
            yield "it is all zeros on both sides"

    def _element(self, index: int | np.integer) -> str:
        got, want = self._given
        place = [int(i) for i in np.unravel_index(index, want.shape)]
        return f"{got.flat[index]!s} for {want.flat[index]!s} at {place}"


def _figures(got: Array, want: Array) -> tuple[float, float, float]:
    """The rms, the relative error and the largest difference."""
    # Dividing by the largest value first keeps the squares from overflowing.
    scale = max(np.abs(got).max(initial=0), np.abs(want).max(initial=0), np.finfo(np.float64).tiny)
    difference = np.abs(got / scale - want / scale)
    distance, size = np.linalg.norm(difference), np.linalg.norm(want / scale)
    rms = float(distance / math.sqrt(max(1, want.size)))
    relative = float(distance / size) if distance else 0.0
    return rms, relative, float(difference.max(initial=0) * scale)


def _above(label: str, value: float, limit: float) -> Iterator[str]:
    if value > limit:
        yield f"{label} {value:.3g} is above {limit:g}"
