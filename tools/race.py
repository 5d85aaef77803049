"""Timing an executable and onnxruntime side by side, on the same inputs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.timing import time_calls
from dotfuse.tools.onnxruntime_peer import Peer
from dotfuse.tools.verification.compare import Comparison, compare
from dotfuse.tools.verification.tolerances import Tolerances

_ROUNDS = 3
_SETTLING_SECONDS = 0.1
"""The threads of each side spin for a while after a call, which would slow the other side."""


@dataclass(frozen=True)
class Race:
    ours: float
    theirs: float
    """Both are the median seconds of a call from host to host."""
    outputs: tuple[Comparison, ...]

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def agrees(self) -> bool:
        return all(output.passed for output in self.outputs)


def race(
    executable: Executable,
    peer: Peer,
    inputs: Mapping[str, Array],
    tolerances: Tolerances,
    seconds: float,
) -> Race:
    """The two take turns, so that other load on the machine falls on both."""
    got = dict(zip(executable.get_output_names(), executable.run(inputs), strict=True))
    outputs = tuple(
        compare(name, got[name], x, tolerances) for name, x in peer.outputs(inputs).items()
    )
    calls = partial(executable.run, inputs), partial(peer.session.run, None, peer.feed(inputs))
    ours, theirs = list[float](), list[float]()
    for _ in range(_ROUNDS):
        for call, medians in zip(calls, (ours, theirs), strict=True):
            time.sleep(min(_SETTLING_SECONDS, seconds))
            medians.append(time_calls(call, seconds / _ROUNDS / 2).median)
    return Race(statistics.median(ours), statistics.median(theirs), outputs)
