"""Where a call's time goes."""

from __future__ import annotations

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.state import State
from dotfuse.runtime import timing
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.signature import MlirOpRecord, Specialization
from dotfuse.runtime.state import DeviceState


@dataclass(frozen=True)
class OpTime:
    op: MlirOpRecord
    """Its counts are numbers, for the sizes of the call."""
    seconds: float
    """Of all its runs together."""
    runs: float = 1
    """How often a call runs it, which in a loop's body is once for each trip."""

    @property
    def teraflops(self) -> float:
        return self.runs * self.op.operations / self.seconds / 1e12

    @property
    def gigabytes_per_second(self) -> float:
        return self.runs * self.op.bytes / self.seconds / 1e9


@dataclass(frozen=True)
class Memory:
    """The bytes that one call needs on its device, by its plan."""

    weights: int
    temporaries: int
    inputs_and_outputs: int
    state: int

    @staticmethod
    def of(executable: Executable, function: Specialization, sizes: Sizes) -> Memory:
        plan = executable._open().call_of(function).plan
        arguments = len(function.arguments)
        returned = {place.slot for place in plan.results}
        blocks = dict(enumerate(sizes.of(plan.blocks), arguments))
        results = sum(size for slot, size in blocks.items() if slot in returned)
        return Memory(
            sum(constant.size for constant in set(plan.constants or ())),
            sum(blocks.values()) - results,
            sum(sizes[x.shape.bytes] for x in function.inputs) + results,
            sum(sizes[x.after.bytes] for x in function.state),
        )


@dataclass(frozen=True)
class Profile:
    host_to_host: timing.Timing
    latency: timing.Timing
    """One call in flight, with its data on the device."""
    throughput: timing.Timing
    """The time for each call, with several in flight."""
    ops: tuple[OpTime, ...]
    dispatch_seconds: tuple[float, ...]
    """The time of every dispatch and transfer, whether an `mlir_op` accounts for it or not."""
    sizes: Mapping[str, int]
    """The size of each open dimension."""
    memory: Memory


def profile(
    executable: Executable, inputs: Mapping[str, Array], seconds: float, state: State | None = None
) -> Profile:
    """Spends half of the time on whole calls, and half on the kernels."""
    calls = [
        measure(executable, inputs, seconds / 6, state=state)
        for measure in (timing.host_to_host, timing.latency, timing.throughput)
    ]
    try:
        kernels = timing.kernel_times(executable, inputs, seconds / 2, state=state)
    except UnsupportedError as error:
        warnings.warn(str(error), stacklevel=2)
        kernels = []
    entry = executable._entries.select(inputs, cast("DeviceState | None", state))
    sizes = timing.final_sizes(executable, inputs, state=state)
    records = [
        replace(op, operations=sizes[op.operations], bytes=sizes[op.bytes])
        for op in entry.specialization.mlir_ops
    ]
    ops = tuple(op_times(records, kernels))
    each = tuple(kernel.seconds for kernel in kernels)
    memory = Memory.of(executable, entry.specialization, sizes)
    return Profile(calls[0], calls[1], calls[2], ops, each, entry.sizes.by_name, memory)


def op_times(ops: Sequence[MlirOpRecord], kernels: Sequence[timing.KernelTime]) -> Iterator[OpTime]:
    """Of those that ran. A launch names only its kernel, so ops that share one get equal parts."""
    users = Counter(name for op in ops for name in op.dispatches)
    launches: defaultdict[str, list[float]] = defaultdict(list)
    for kernel in kernels:
        launches[kernel.name].append(kernel.seconds)
    for op in ops:
        if names := [name for name in op.dispatches if name in launches]:
            seconds = sum(sum(launches[name]) / users[name] for name in names)
            yield OpTime(op, seconds, min(len(launches[name]) / users[name] for name in names))


def format_seconds(seconds: float) -> str:
    for unit, size in (("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s"
