"""What is known of one contestant on one case."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Measure: TypeAlias = Literal["latency", "pipelined", "host", "kernel"]
Times: TypeAlias = dict[Measure, float]
"""Seconds a call. `latency` has one call in flight and `pipelined` several, both with the data on
the device; `host` goes from numpy to numpy; `kernel` is the sum of a profile's kernels."""

Status: TypeAlias = Literal["ok", "wrong", "failed", "skipped"]


@dataclass(frozen=True)
class Kernel:
    name: str
    seconds: float
    node: str = ""
    """For dotfuse, where the first `mlir_op` that runs this kernel begins in the model."""


@dataclass
class Result:
    case: str
    contestant: str
    is_peer: bool
    status: Status = "ok"
    reason: str = ""
    traceback: str = ""
    device: str = ""
    error: float | None = None
    """The L2 norm of the difference from the reference, over the reference's."""
    times: Times = field(default_factory=dict)
    ratios: dict[str, Times] = field(default_factory=dict)
    """By rival: this contestant's times over that one's, where both outputs were right."""
    flops: int | None = None
    dispatches: int | None = None
    peak_bytes: int | None = None
    preparation_seconds: float = 0
    kernels: list[Kernel] = field(default_factory=list)
    """One call's kernels, in order."""
