"""`dotfuse perf --against onnxruntime`."""

from __future__ import annotations

import math
from collections.abc import Mapping

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.pipelines.targets import uses_tf32
from dotfuse.runtime.executable import Executable
from dotfuse.tools.cli.console import table
from dotfuse.tools.cli.request import Request
from dotfuse.tools.onnxruntime_peer import Peer
from dotfuse.tools.profile import format_seconds
from dotfuse.tools.race import Race, race
from dotfuse.tools.verification.tolerances import default_tolerances

_ADVICE = "leave out --against"


class Rival:
    """It opens the peer at once, so that one that cannot run is refused before the compile."""

    def __init__(self, request: Request) -> None:
        options = request.options
        if options.state or options.trim:
            raise InputError("onnxruntime runs only the whole model; leave out --state and --trim")
        if request.is_compiled or (source := request.programs[0].source) is None:
            raise InputError(
                f"onnxruntime cannot run {options.model}; give the ONNX model that it is from"
            )
        program, self._console = request.programs[0], request.console
        tf32 = uses_tf32(request.target)
        self._tolerances = default_tolerances(program, request.precision(program), tf32=tf32)
        target, threads = request.target.name, request.threads
        self._peer = Peer(source, _ADVICE, optimizes=True, target=target, threads=threads)
        self._races: dict[str, Race] = {}

    def race(
        self, executable: Executable, inputs: Mapping[str, Array], label: str, seconds: float
    ) -> dict[str, object]:
        """Gives the record for JSON, and keeps the result for `verdict`."""
        result = self._races[label] = race(
            executable, self._peer, inputs, self._tolerances, seconds
        )
        for output in (output for output in result.outputs if not output.passed):
            self._console.warn(
                f"{output.name} differs from onnxruntime's{f' at {label}' if label else ''}: "
                f"{output.problems[0]}; `dotfuse verify --against onnxruntime` looks closer"
            )
        return {
            "peer": self._peer.label,
            "seconds": result.ours,
            "peer_seconds": result.theirs,
            "ratio": result.ratio,
            "agrees": result.agrees,
        }

    def verdict(self) -> str:
        heading = ("host to host", "dotfuse", "onnxruntime", "ratio", "relative error")
        rows = [
            (
                label or "a call",
                *map(format_seconds, (x.ours, x.theirs)),
                f"{x.ratio:.2f}",
                _error(x),
            )
            for label, x in self._races.items()
        ]
        ratios = sorted(x.ratio for x in self._races.values())
        span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (ratios[0], ratios[-1])))
        word = "faster" if ratios[-1] < 1 else "slower" if ratios[0] > 1 else "faster at some sizes"
        summary = f"dotfuse is {word}: it takes {span} times as long as {self._peer.label}"
        if not all(x.agrees for x in self._races.values()):
            summary += ", but their results differ"
        return f"{table([heading, *rows], right=range(1, 5))}\n{summary}"


def _error(result: Race) -> str:
    if not result.agrees:
        return "differs"
    errors = (x.relative_error for x in result.outputs if not math.isnan(x.relative_error))
    return f"{max(errors, default=0):.1e}"
