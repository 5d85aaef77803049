"""A model with open dimensions on one target: compiling it, and the trials of `shapes`."""

import math
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import psutil

import dotfuse as df
from benchmarks import catalog
from benchmarks.contest import Artifact
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime import timing

Size: TypeAlias = tuple[int, ...]
"""A batch and, for text, a number of tokens."""
Inputs: TypeAlias = Mapping[str, Array]

_LARGEST_BATCH = 64
_LARGEST_REQUEST = 32, 256
_CHECKED_REQUESTS = 20
_SHOWN_GROUPS = 4


@dataclass(frozen=True)
class OpenCase:
    model: str
    target: str
    work: Path

    @property
    def precision(self) -> str:
        return "f32" if self.target == "cpu" else "f16"

    @property
    def name(self) -> str:
        return f"{self.model}, {self.target} {self.precision}"

    @property
    def is_text(self) -> bool:
        return isinstance(catalog.MODELS[self.model], catalog.Bert)

    @property
    def onnx(self) -> Artifact:
        return catalog.ModelCase(self.model, 1, self.work).onnx

    def file(self, size: Size) -> Path:
        return self.work / f"{self.model}-{self.target}-{'x'.join(map(str, size)) or 'open'}.vmfb"

    def inputs(self, size: Size, seed: int = 0) -> Inputs:
        architecture = catalog.MODELS[self.model]
        if isinstance(architecture, catalog.Bert):
            architecture = replace(architecture, tokens=size[1])
        return catalog.make_inputs(architecture, size[0], seed)

    @staticmethod
    def largest(sizes: Sequence[Size]) -> Size:
        return max(sizes, key=math.prod)


@dataclass(frozen=True)
class Compiled:
    seconds: float
    """Of processor time, IREE's included, so that builds which share the machine compare."""
    bytes: int


def compile_case(case: OpenCase, size: Size) -> Compiled:
    """With no size, the dimensions are open, and their typical values are the defaults."""
    started = sum(os.times()[:4])
    lengths = size or (df.Dim(1, _LARGEST_BATCH), df.Dim(1, catalog.MOST_TOKENS))
    dims = dict(zip(["batch", "tokens"][: 1 + case.is_text], lengths, strict=False))
    program = df.parse_onnx(case.onnx.path, dims=dims)
    if case.precision == "f16":
        df.quantize_fp16(program)
    df.compile(program, case.target, cache=False).save(path := case.file(size))
    files = [found for found in (path, path.with_suffix(".irpa")) if found.exists()]
    seconds = sum(os.times()[:4]) - started
    df.load(path)  # A driver keeps what it compiles, and here many do so at once.
    return Compiled(seconds, sum(found.stat().st_size for found in files))


@dataclass(frozen=True)
class Timed:
    size: Size
    open: float
    fixed: float
    first: float
    """How much longer the open build's first call at this size took than its later ones."""
    error: float
    kernels: dict[str, tuple[float, float]] = field(default_factory=dict)
    """If asked for: the time of each kind of `mlir_op` in the open build and in the fixed one."""

    @property
    def ratio(self) -> float:
        return self.open / self.fixed

    def costliest(self) -> list[tuple[str, tuple[float, float]]]:
        """Those in which the open build loses the most."""
        return sorted(self.kernels.items(), key=lambda x: x[1][1] - x[1][0])[:_SHOWN_GROUPS]


@dataclass(frozen=True)
class Served:
    seconds: float
    peer: str
    peer_seconds: float
    error: float
    held_bytes: tuple[int, ...]
    """After the largest request alone, after half of all requests, and after all."""

    def __str__(self) -> str:
        held = ", ".join(f"{size / 1e6:,.0f}" for size in self.held_bytes)
        text = f"{self.seconds:.3f} s; MB held by the largest, half way and at the end: {held}"
        if not self.peer:
            return text
        return (
            f"{text}\n / {self.peer} {self.seconds / self.peer_seconds:.2f}, error {self.error:.1e}"
        )


class Trial:
    """It runs in a process of its own."""

    def __init__(self, case: OpenCase) -> None:
        self._case = case

    def against_fixed(self, sizes: Sequence[Size], seconds: float, profile: bool) -> list[Timed]:
        """One call in flight, with the data on the device. The largest size has been seen."""
        case, found = self._case, []
        ours = df.load(case.file(()))
        ours.run(case.inputs(case.largest(sizes)))
        for size in sizes:
            inputs, fixed = case.inputs(size), df.load(case.file(size))
            on_device = {name: ours.to_device(x) for name, x in inputs.items()}
            calls = [partial(_call, executable, on_device) for executable in (ours, fixed)]
            ours.wait()
            first = _seconds(calls[0])
            error = _error(ours.run(inputs)[0], fixed.run(inputs)[0])
            later, theirs = _in_turns(calls, seconds)
            kernels = _by_group(ours, fixed, inputs) if profile else {}
            found.append(Timed(size, later, theirs, first - later, error, kernels))
        return found

    def serve(self, count: int) -> Served:
        """From numpy to numpy, from the first call on. Batches and lengths are log-uniform."""
        case, random = self._case, np.random.default_rng(0)
        sizes = np.exp(random.uniform(np.log([1, 4]), np.log(_LARGEST_REQUEST), (count, 2)))
        requests = [case.inputs(tuple(size.round().astype(int).tolist())) for size in sizes]
        before, ours = self._held(), df.load(case.file(()))
        held, total = [], 0.0
        for half in (requests[: count // 2], requests[count // 2 :]):
            total += _seconds(partial(_serve, ours.run, half))
            held.append(self._held() - before)
        before, fresh = self._held(), df.load(case.file(()))
        fresh.run(case.inputs(_LARGEST_REQUEST))
        held.insert(0, self._held() - before)
        name, peer = self._peer(requests)
        if peer is None:
            return Served(total, "", 0, 0, tuple(held))
        theirs = _seconds(partial(_serve, peer, requests))
        error = max(_error(ours.run(x)[0], peer(x)) for x in requests[:_CHECKED_REQUESTS])
        return Served(total, name, theirs, error, tuple(held))

    def _held(self) -> int:
        """The process's resident bytes on a CPU, and otherwise those in use on the NVIDIA card."""
        if self._case.target == "cpu" or not _has_cuda():
            return int(psutil.Process().memory_info().rss)
        import torch

        free, total = torch.cuda.mem_get_info()
        return int(total - free)

    def _peer(self, requests: Sequence[Inputs]) -> tuple[str, Callable[[Inputs], Array] | None]:
        if self._case.target == "cpu":
            import onnxruntime

            session = onnxruntime.InferenceSession(self._case.onnx.path)
            return "onnxruntime", lambda inputs: session.run(None, inputs)[0]
        if not _has_cuda():
            return "", None
        from benchmarks.contestants.pytorch import compile_for_any_shape

        peer = compile_for_any_shape(catalog.MODELS[self._case.model], self._case.work)
        _serve(peer, requests)  # It compiles again for a batch of 1.
        return "torch.compile(dynamic=True), warm", peer


def _has_cuda() -> bool:
    import torch

    return bool(torch.cuda.is_available())


def _call(executable: df.Executable, inputs: Mapping[str, Any]) -> None:
    executable.submit(inputs)
    executable.wait()


def _serve(run: Callable[[Inputs], object], requests: Sequence[Inputs]) -> None:
    for inputs in requests:
        run(inputs)


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _in_turns(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """The median time of each."""
    times: list[list[float]] = [[] for _ in calls]
    while min(map(sum, times)) < seconds or len(times[0]) < 2:
        for call, own in zip(calls, times, strict=True):
            own.append(_seconds(call))
    return list(map(statistics.median, times))


def _by_group(
    ours: df.Executable, fixed: df.Executable, inputs: Inputs
) -> dict[str, tuple[float, float]]:
    """`mlir_op`s that share kernels in the open build are one group, named by its first node."""
    groups: dict[tuple[str, ...], str] = {}
    labels = {
        op.origin[:1]: groups.setdefault(op.dispatches, f"{op.root} {''.join(op.origin[:1])}")
        for op in ours.signature.specializations[0].mlir_ops
    }

    def times(executable: df.Executable) -> defaultdict[str, float]:
        ops = executable.signature.specializations[0].mlir_ops
        label = {x: labels.get(op.origin[:1], "others") for op in ops for x in op.dispatches}
        totals: defaultdict[str, float] = defaultdict(float)
        for kernel in timing.kernel_times(executable, inputs, 0.1):
            totals[label.get(kernel.name, "others")] += kernel.seconds
        return totals

    open_times, fixed_times = times(ours), times(fixed)
    return {name: (open_times[name], fixed_times[name]) for name in [*open_times, *fixed_times]}


def _error(got: Array, want: Array) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))
