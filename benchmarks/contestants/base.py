"""What the contest asks of an engine. Constructing one does all of its preparation."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from benchmarks.measured_cases import MeasuredCase
from benchmarks.results import Kernel, Measure, Times
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.timing import time_calls

Timer: TypeAlias = Callable[[float], float]
"""From the seconds to spend to the seconds of one call."""


class Contestant(ABC):
    device = ""
    dispatches: int | None = None

    def __init__(self) -> None:
        self._baseline = _memory("VmRSS")

    @abstractmethod
    def output(self) -> Array:
        """One call, from numpy to numpy."""

    def checked(self) -> Array:
        """What is compared with the reference. An engine with several outputs joins them."""
        return self.output()

    def timers(self) -> dict[Measure, Timer]:
        return {"host": lambda seconds: time_calls(self.output, seconds).median}

    def measure(self, measures: Sequence[Measure], seconds: float) -> Times:
        """Those of the measures that apply to this engine."""
        return {name: timer(seconds) for name, timer in self.timers().items() if name in measures}

    def profile(self) -> list[Kernel]:
        raise NotImplementedError("this engine has no profiler")

    def facts(self) -> tuple[str, int | None, int]:
        """The device, the dispatches of a call, and peak memory beyond that of the imports."""
        return self.device, self.dispatches, _memory("VmHWM") - self._baseline


def joined(outputs: Sequence[Array]) -> Array:
    """Several outputs as one array, less the scalars in which dotfuse also gives their lengths."""
    if len(outputs) == 1:
        return outputs[0]
    return np.concatenate([x.ravel() for x in outputs if x.ndim])


def comparison_for(case: object) -> Callable[[Sequence[Array]], Array]:
    """From a call's outputs to what is compared with the case's reference."""
    return case.compared if isinstance(case, MeasuredCase) else joined


def _memory(field: str) -> int:
    # `getrusage` will not do: its peak starts from that of the parent process.
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
