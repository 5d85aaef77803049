"""Measuring an executable. Every figure is in seconds, and `seconds` is the time to spend."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.runtime.arrays import DeviceArray
from dotfuse.runtime.binding import bind_inputs
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.plan import Launch, Stage

_MIN_CALLS = 3
_BURST_SECONDS = 0.05
_CHAIN_SECONDS = 4e-4
_MAX_CHAIN = 200


@dataclass(frozen=True)
class Timing:
    median: float
    tail: float
    """The 99th percentile."""
    fastest: float
    samples: int

    @staticmethod
    def of(times: Sequence[float]) -> Timing:
        tail = float(np.percentile(times, 99))
        return Timing(statistics.median(times), tail, min(times), len(times))


@dataclass(frozen=True)
class KernelTime:
    name: str
    """The dispatch's symbol, or `fill` or `copy` for a transfer."""
    seconds: float


def time_calls(call: Callable[[], object], seconds: float = 1.0) -> Timing:
    """Times any function. The first tenth of the time, and at least one call, is a warm-up."""
    _sample(call, seconds / 10, 1)
    return Timing.of(_sample(call, seconds * 0.9, _MIN_CALLS))


def host_to_host(executable: Executable, inputs: Mapping[str, Any], seconds: float = 1.0) -> Timing:
    """`run`, from numpy arrays to numpy arrays."""
    return time_calls(partial(executable.run, inputs), seconds)


def latency(executable: Executable, inputs: Mapping[str, Any], seconds: float = 1.0) -> Timing:
    """One call in flight, with the inputs and outputs on the device."""
    return time_calls(partial(_burst, executable, _on_device(executable, inputs), 1), seconds)


def throughput(executable: Executable, inputs: Mapping[str, Any], seconds: float = 1.0) -> Timing:
    """The time for each call when calls are queued without waiting, data on the device."""
    burst = partial(_burst, executable, _on_device(executable, inputs))
    one = time_calls(partial(burst, 1), seconds / 20).median
    calls = max(2, round(min(_BURST_SECONDS, seconds / 10) / one))
    whole = time_calls(partial(burst, calls), seconds)
    return Timing(whole.median / calls, whole.tail / calls, whole.fastest / calls, whole.samples)


def dispatches(
    executable: Executable, specialization: int = 0, inputs: Mapping[str, Any] | None = None
) -> list[str] | None:
    """The kernels that a call launches, in order. None if control flow decides that.

    The call has these `inputs`, or else that specialization's typical sizes.
    """
    if inputs is None:
        function = executable.signature.specializations[specialization]
        sizes = function.binder().sample({})
    else:
        entry = executable._entries.select(inputs)
        function, sizes = entry.specialization, entry.sizes
    plan = executable._archive.plan(function.function)
    if plan is None or not plan.is_straight:
        return None
    return [x.kernel for x in plan.commands if isinstance(x, Launch) and all(sizes.of(x.grid))]


def kernel_times(
    executable: Executable,
    inputs: Mapping[str, Any],
    seconds: float = 1.0,
    only: Callable[[str], bool] = lambda name: True,
) -> list[KernelTime]:
    """Each command of a call, in order, timed in a chain of copies of itself on its real inputs.

    That leaves out the cost of a call, and counts the gap between two dependent dispatches. Caches
    are warmer than in a whole call. `only` picks commands by name.
    """
    entry, loaded = executable._entries.select(inputs), executable._open()
    queue = loaded.queue
    with queue:
        call = loaded.call_of(entry.specialization)
    if not call.plan.is_straight:
        raise UnsupportedError("a program with control flow can only be timed as a whole")
    numbered = (Stage.of([command]).working(entry.sizes).commands for command in call.plan.commands)
    working = {position: found[0] for position, found in enumerate(numbered) if found}
    commands = list(working.values())
    names = [c.kernel if isinstance(c, Launch) else type(c).__name__.lower() for c in commands]
    keys = [c.kernel if isinstance(c, Launch) else c for c in commands]
    share = seconds / max(1, len({k for k, name in zip(keys, names, strict=True) if only(name)}))
    measured: dict[object, float] = {}
    with queue:
        slots = call.slots(bind_inputs(entry, inputs, queue), entry.sizes)

        def chain(index: int, length: int) -> Callable[[int], None]:
            launch = call.repeated(index, length, slots, entry.sizes)

            def run(times: int) -> None:
                for _ in range(times):
                    launch(slots)
                queue.finish()

            return run

        for index, key, name in zip(working, keys, names, strict=True):
            if key in measured or not only(name):
                chain(index, 1)(1)
            else:
                measured[key] = _time_link(partial(chain, index), share)
    return [KernelTime(n, measured[key]) for key, n in zip(keys, names, strict=True) if only(n)]


def _time_link(chain: Callable[[int], Callable[[int], None]], seconds: float) -> float:
    """The difference between five chains and one leaves out what it costs to start and to wait.

    The fastest samples count, since other processes may take turns on the device.
    """
    length, run = 1, chain(1)
    run(1)
    for _ in range(2):
        whole = min(_sample(partial(run, 1), 0, 2))
        longer = min(_MAX_CHAIN, int(length * _CHAIN_SECONDS / whole))
        if longer > length:
            length, run = longer, chain(longer)
            run(1)
    if whole > 25 * _CHAIN_SECONDS:
        return min(_sample(partial(run, 1), seconds, 1))
    short = min(_sample(partial(run, 1), seconds / 4, _MIN_CALLS))
    long = min(_sample(partial(run, 5), seconds * 3 / 4, _MIN_CALLS))
    return (long - short if long > 2 * short else long * 4 / 5) / (4 * length)


def _sample(call: Callable[[], object], seconds: float, at_least: int) -> list[float]:
    times: list[float] = []
    deadline = perf_counter() + seconds
    while len(times) < at_least or perf_counter() < deadline:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return times


def _on_device(executable: Executable, inputs: Mapping[str, Any]) -> dict[str, DeviceArray]:
    arrays = bind_arguments(executable._entries.select(inputs).input_shapes, inputs)
    return {name: executable.to_device(array) for name, array in arrays.items()}


def _burst(executable: Executable, inputs: Mapping[str, DeviceArray], calls: int) -> None:
    for _ in range(calls):
        executable.submit(inputs)
    executable.wait()
