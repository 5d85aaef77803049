"""Measuring an executable. Every figure is in seconds, and `seconds` is the time to spend.

A state keeps its length, but not its values.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, cast

import numpy as np

from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.state import State
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.plan import Command, Invoke, Launch, Stage, each_step
from dotfuse.runtime.queues import Queue
from dotfuse.runtime.replay import Replay
from dotfuse.runtime.runner import Excerpt
from dotfuse.runtime.state import DeviceState
from dotfuse.runtime.steps import Call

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


def host_to_host(
    executable: Executable,
    inputs: Mapping[str, Any],
    seconds: float = 1.0,
    *,
    state: State | None = None,
) -> Timing:
    """Times `Executable.run`, from numpy arrays to numpy arrays, for about `seconds`.

    The result has the `median`, the `fastest` and the 99th percentile, `tail`, all in seconds.
    `state` is for a model that keeps one.
    """
    return time_calls(_repeatable(executable.run, inputs, state), seconds)


def latency(
    executable: Executable,
    inputs: Mapping[str, Any],
    seconds: float = 1.0,
    *,
    state: State | None = None,
) -> Timing:
    """Times one call at a time, with the inputs and outputs already on the device.

    `seconds`, `state` and the result are as for `host_to_host`.
    """
    return time_calls(
        partial(_burst, executable, _on_device(executable, inputs, state), 1), seconds
    )


def throughput(
    executable: Executable,
    inputs: Mapping[str, Any],
    seconds: float = 1.0,
    *,
    state: State | None = None,
) -> Timing:
    """Times each call when many are queued without waiting, with their data on the device.

    `seconds`, `state` and the result are as for `host_to_host`.
    """
    burst = partial(_burst, executable, _on_device(executable, inputs, state))
    one = time_calls(partial(burst, 1), seconds / 20).median
    calls = max(2, round(min(_BURST_SECONDS, seconds / 10) / one))
    whole = time_calls(partial(burst, calls), seconds)
    return Timing(whole.median / calls, whole.tail / calls, whole.fastest / calls, whole.samples)


def dispatches(
    executable: Executable, specialization: int = 0, inputs: Mapping[str, Any] | None = None
) -> list[str] | None:
    """The kernels that a call launches, in order. None if the data decides that.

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


def final_sizes(
    executable: Executable, inputs: Mapping[str, Any], *, state: State | None = None
) -> Sizes:
    """Those that a call ends with. If it measures any, this makes a call to see."""
    inputs, own = executable._completed(inputs), cast("DeviceState | None", state)
    entry, loaded = executable._entries.select(inputs, own), executable._open()
    if not entry.specialization.inner_dims:
        return entry.sizes
    with loaded.queue:
        replay, call = loaded.begin(entry, inputs, own)
        replay.finish(call)
    return call.sizes


def kernel_times(
    executable: Executable,
    inputs: Mapping[str, Any],
    seconds: float = 1.0,
    only: Callable[[str], bool] = lambda name: True,
    *,
    state: State | None = None,
) -> list[KernelTime]:
    """Returns the `name` and the `seconds` of each launch, fill and copy of a call, in order.

    Each is timed on its real inputs, in a chain of copies of itself. That leaves out the cost of a
    call, and counts the gap between two dependent launches. Caches are warmer than in a whole call.
    `only` picks them by name. `seconds` and `state` are as for `host_to_host`.
    """
    inputs, own = executable._completed(inputs), cast("DeviceState | None", state)
    entry, loaded = executable._entries.select(inputs, own), executable._open()
    with (queue := loaded.queue):
        replay, call = loaded.begin(entry, inputs, own)
        if any(isinstance(step, Invoke) for step in each_step(replay.plan.steps)):
            raise UnsupportedError("a program that IREE's runtime calls is only timed as a whole")
        timer = _Timer(queue, replay, call, only, seconds)
        call.before_run = timer.time_run
        replay.finish(call)
    return timer.times


class _Timer:
    """Times each run's commands as a call comes to it, and then puts back what they changed."""

    def __init__(
        self, queue: Queue, replay: Replay, call: Call, only: Callable[[str], bool], seconds: float
    ) -> None:
        self.times: list[KernelTime] = []
        self._queue, self._replay, self._call, self._only = queue, replay, call, only
        self._measured: dict[object, float] = {}
        known = (x for x in replay.plan.commands if only(_name_of(x)))
        self._share = seconds / max(1, len({getattr(x, "kernel", x) for x in known}))

    def time_run(self, run: Excerpt) -> None:
        sizes, commands = self._call.sizes, run.commands
        keys = {
            position: (x.kernel, sizes.of(x.constants))
            if isinstance(x, Launch)
            else (_name_of(x), x)
            for position, command in enumerate(commands, run.first)
            for x in Stage.of([command]).working(sizes).commands
        }
        wanted = [key for key in keys.values() if self._only(key[0])]
        if not self._measured.keys() >= set(wanted):
            saved = self._queue.copies_of(self._call.slots)
            for position, key in keys.items():
                self._chain(position, 1)(1)
                if self._only(key[0]) and key not in self._measured:
                    self._measured[key] = _time_link(partial(self._chain, position), self._share)
            self._queue.copy(saved, self._call.slots)
        self.times += (KernelTime(key[0], self._measured[key]) for key in wanted)

    def _chain(self, position: int, length: int) -> Callable[[int], None]:
        launch = self._replay.repeated(position, length, self._call)

        def run(times: int) -> None:
            for _ in range(times):
                launch(self._call.slots)
            self._queue.finish()

        return run


def _name_of(command: Command) -> str:
    return command.kernel if isinstance(command, Launch) else type(command).__name__.lower()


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


def _repeatable(
    call: Callable[..., object], inputs: Mapping[str, Any], state: State | None
) -> Callable[[], object]:
    """Each call finds the state at the length that it has now."""
    if not isinstance(state, DeviceState):
        return partial(call, inputs)
    lens = state.lens

    def rewound() -> None:
        call(inputs, state=state)
        state.lens = lens

    return rewound


def _on_device(
    executable: Executable, inputs: Mapping[str, Any], state: State | None
) -> Callable[[], object]:
    """What submits a call whose inputs are there already."""
    entry = executable._entries.select(inputs, cast("DeviceState | None", state))
    arrays = bind_arguments(entry.input_shapes, inputs)
    placed = {name: executable.to_device(array) for name, array in arrays.items()}
    return _repeatable(executable.submit, placed, state)


def _burst(executable: Executable, submit: Callable[[], object], calls: int) -> None:
    for _ in range(calls):
        submit()
    executable.wait()
