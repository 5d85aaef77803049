"""Watching the values of a program on sample inputs, one sample in memory at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from dotfuse.dialects.arguments import bind_arguments
from dotfuse.dialects.dtypes import Array
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.evaluate import evaluate
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.module import Module

Sample: TypeAlias = Mapping[str, Any]

# The top bits of an f32 number its bin, so bins are under 1% wide and need no range in advance.
_DROPPED_BITS = 16
_BINS = 1 << (31 - _DROPPED_BITS)


class Statistics:
    """The finite values that one tensor has taken."""

    def __init__(self, percentile: float | None) -> None:
        self._percentile = percentile
        self._lowest = self._highest = 0.0
        self._magnitudes = None if percentile is None else np.zeros(_BINS, np.int64)

    def observe(self, value: Array) -> None:
        value = value.astype(np.float32, copy=False)
        finite = value[np.isfinite(value)]
        self._lowest = float(finite.min(initial=self._lowest))
        self._highest = float(finite.max(initial=self._highest))
        if self._magnitudes is not None:
            bins = np.abs(finite).view(np.uint32) >> _DROPPED_BITS
            self._magnitudes += np.bincount(bins, minlength=_BINS)

    def range(self) -> tuple[float, float]:
        """The lowest and highest values to represent. The range always includes 0."""
        if self._magnitudes is None or self._percentile is None:
            return self._lowest, self._highest
        counts = np.cumsum(self._magnitudes)
        last = int(np.searchsorted(counts, counts[-1] * self._percentile / 100))
        if not last:  # The tensor is nearly all zeros, so the few others are what matters.
            return self._lowest, self._highest
        bound = float(np.uint32((last + 1) << _DROPPED_BITS).view(np.float32))
        return max(self._lowest, -bound), min(self._highest, bound)


def checked_samples(main: Module, samples: Iterable[Sample]) -> Iterator[dict[str, Array]]:
    shapes, number = main.get_parameter_shapes(), 0
    for number, sample in enumerate(samples, 1):
        if not isinstance(sample, Mapping):
            raise InputError(
                f"calibration sample {number} is a {type(sample).__name__}; "
                "give an iterable of dicts, each with an array for every input"
            )
        try:
            yield bind_arguments(shapes, sample)
        except InputError as error:
            raise InputError(f"calibration sample {number}: {error}") from error
    if not number:
        raise InputError("the calibration data holds no samples; was the iterator used up?")


def calibrate(
    main: Module,
    watched: Collection[Instruction],
    samples: Iterable[dict[str, Array]],
    percentile: float | None,
) -> dict[int, Statistics]:
    """Runs the reference. Values are keyed by their place in the module, which a copy keeps."""
    found = {value: Statistics(percentile) for value in watched}

    def observe(instruction: Instruction, value: Any) -> None:
        if instruction in found:
            found[instruction].observe(value)

    for arguments in samples:
        evaluate(main, arguments, observe=observe)
    return {place: found[value] for place, value in enumerate(main) if value in found}
