"""dotfuse, loaded from a `.vmfb` in a process that never held the compiler."""

from dataclasses import replace
from pathlib import Path

from benchmarks.builds import Case
from benchmarks.contestants.base import Contestant, Timer, comparison_for
from benchmarks.results import Kernel, Measure
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime import timing
from dotfuse.runtime.executable import load

_PROFILE_SECONDS = 0.3


class Loaded(Contestant):
    def __init__(self, case: Case, path: Path, threads: int | None, will_profile: bool) -> None:
        self._inputs, self._compared = case.inputs(), comparison_for(case)
        super().__init__()
        self._executable = load(path, threads=threads)
        self._api, self.device = self._executable.device.api, self._executable.device.name
        dispatches = timing.dispatches(self._executable)
        self.dispatches = None if dispatches is None else len(dispatches)
        # CUPTI times the peers, but would count a kernel's wait for the one before it.
        self._uses_cupti = self._api == "cuda" and self.dispatches == 1
        if will_profile and self._uses_cupti:
            import benchmarks.contestants.cupti  # noqa: F401  (slow, so not left for our turn)

    def output(self) -> Array:
        return self._executable.run(self._inputs)[0]

    def checked(self) -> Array:
        return self._compared(self._executable.run(self._inputs))

    def timers(self) -> dict[Measure, Timer]:
        call = (self._executable, self._inputs)
        return {
            "latency": lambda seconds: timing.latency(*call, seconds).median,
            "pipelined": lambda seconds: timing.throughput(*call, seconds).median,
            **super().timers(),
        }

    def profile(self) -> list[Kernel]:
        (specialization,) = self._executable.signature.specializations
        nodes = {
            name: "".join(op.origin[:1])
            for op in reversed(specialization.mlir_ops)
            for name in op.dispatches
        }
        return [replace(k, node=nodes.get(k.name, "")) for k in self._time_kernels()]

    def _time_kernels(self) -> list[Kernel]:
        if self._uses_cupti:
            from benchmarks.contestants.cupti import profile_kernels

            inputs = {name: self._executable.to_device(x) for name, x in self._inputs.items()}

            def call() -> None:
                self._executable.submit(inputs)
                self._executable.wait()

            return profile_kernels(call)
        kernels = timing.kernel_times(self._executable, self._inputs, _PROFILE_SECONDS)
        return [Kernel(kernel.name, kernel.seconds) for kernel in kernels]
