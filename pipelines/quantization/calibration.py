"""Watching the values of a program on sample inputs, one sample in memory at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.evaluate import evaluate
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.interface import binder_of
from dotfuse.dialects.ir.module import Module

Sample: TypeAlias = Mapping[str, Any]

# The top bits of an f32 number its bin, so bins are under 1% wide and need no range in advance.
_DROPPED_BITS = 16
_BINS = 1 << (31 - _DROPPED_BITS)


class Watcher(Protocol):
    value: Instruction

    def observe(self, array: Array) -> None: ...


class Statistics:
    """The finite values that one tensor has taken, for each place along a channel axis.

    Samples may differ in shape, but not along that axis. With no axis, there is one channel.
    """

    def __init__(self, value: Instruction, axis: int | None, percentile: float | None) -> None:
        self.value, self.percentile = value, percentile
        channels = set() if axis is None else {value.shape.axis(axis)}
        self._others = tuple(set(range(value.shape.rank)) - channels)
        self.lowest, self.highest, self._total = np.zeros((3, 1))
        self.count = 0
        """How many values each channel has had."""
        self._magnitudes = np.zeros(0 if percentile is None else _BINS, np.int64)

    def observe(self, array: Array) -> None:
        if not array.size:
            return
        array = np.nan_to_num(array.astype(np.float32), copy=False, posinf=0, neginf=0)
        self.lowest = np.minimum(self.lowest, array.min(self._others))
        self.highest = np.maximum(self.highest, array.max(self._others))
        self._total = self._total + array.sum(self._others, np.float64)
        self.count += array.size // self._total.size
        if self.percentile is not None:
            bins = np.abs(array).view(np.uint32) >> _DROPPED_BITS
            self._magnitudes += np.bincount(bins.reshape(-1), minlength=_BINS)

    @property
    def mean(self) -> Array:
        return np.asarray(self._total / self.count)

    def range(self, divisors: Array | float = 1.0) -> tuple[float, float]:
        """The lowest and highest values to represent, 0 included, once each channel is divided."""
        low, high = float((self.lowest / divisors).min()), float((self.highest / divisors).max())
        if self.percentile is None:
            return low, high
        counts = np.cumsum(self._magnitudes)
        last = int(np.searchsorted(counts, counts[-1] * self.percentile / 100))
        if not last:  # The tensor is nearly all zeros, so the few others are what matters.
            return low, high
        bound = float(np.uint32((last + 1) << _DROPPED_BITS).view(np.float32))
        return max(low, -bound), min(high, bound)


def checked_samples(main: Module, samples: Iterable[Sample]) -> Iterator[dict[str, Array]]:
    shapes, binder, number = main.get_parameter_shapes(), binder_of(main), 0
    for number, sample in enumerate(samples, 1):
        if not isinstance(sample, Mapping):
            raise InputError(
                f"calibration sample {number} is a {type(sample).__name__}; "
                "give an iterable of dicts, each with an array for every input"
            )
        try:
            arguments = bind_arguments(shapes, sample)
            binder.bind({name: array.shape for name, array in arguments.items()})
            yield arguments
        except InputError as error:
            raise InputError(f"calibration sample {number}: {error}") from error
    if not number:
        raise InputError("the calibration data holds no samples; was the iterator used up?")


def calibrate(
    main: Module, statistics: Iterable[Watcher], samples: Iterable[dict[str, Array]]
) -> None:
    """Runs the reference on each sample, and shows each of the statistics its value."""
    watchers: dict[Instruction, list[Watcher]] = {}
    for found in statistics:
        watchers.setdefault(found.value, []).append(found)

    def observe(instruction: Instruction, array: Any) -> None:
        for found in watchers.get(instruction, ()):
            found.observe(array)

    for arguments in samples:
        evaluate(main, arguments, observe=observe)
