"""torch.compile, cuBLASLt and torch's sorts, each replayed from a CUDA graph."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from benchmarks.catalog import Architecture, ModelCase
from benchmarks.contestants.base import Contestant, Timer, joined
from benchmarks.contestants.cupti import profile_kernels
from benchmarks.dot_cases import DotCase
from benchmarks.networks import seeded
from benchmarks.results import Kernel, Measure
from benchmarks.sort_cases import SortCase
from benchmarks.workers import Unavailable
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.runtime.timing import time_calls

_IN_FLIGHT = 16


class _Graph(Contestant):
    def __init__(self) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            raise Unavailable("torch finds no GPU")
        self.device = torch.cuda.get_device_name()

    def _capture(self, function: Callable[..., Tensor], inputs: Sequence[Array]) -> None:
        self._host_inputs = [torch.from_numpy(x) for x in inputs]
        self._inputs = [x.cuda() for x in self._host_inputs]
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.no_grad():
            with torch.cuda.stream(stream):
                for _ in range(3):  # Compiling and tuning cannot be captured.
                    function(*self._inputs)
            with torch.cuda.graph(self._graph, stream=stream):
                self._output = function(*self._inputs)
        self._function = function  # The graph holds no reference to the weights that it reads.

    def output(self) -> Array:
        for on_device, on_host in zip(self._inputs, self._host_inputs, strict=True):
            on_device.copy_(on_host)
        self._graph.replay()
        output: Array = self._output.cpu().numpy()
        return output

    def timers(self) -> dict[Measure, Timer]:
        burst = partial(self._replay, _IN_FLIGHT)
        return {
            "latency": lambda seconds: time_calls(self._replay, seconds).median,
            "pipelined": lambda seconds: time_calls(burst, seconds).median / _IN_FLIGHT,
            **super().timers(),
        }

    def profile(self) -> list[Kernel]:
        return profile_kernels(self._replay)

    def _replay(self, count: int = 1) -> None:
        for _ in range(count):
            self._graph.replay()
        torch.cuda.synchronize()


class Compiled(_Graph):
    """Takes and gives f32 as dotfuse does, with any conversions inside the graph.

    The mode `max` is f16 with freezing and max-autotune, and `f32` has TF32 off.
    """

    def __init__(self, case: ModelCase, mode: Literal["", "max", "f32"] = "") -> None:
        super().__init__()
        if mode == "max":
            os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        dtype = torch.float32 if mode == "f32" else torch.float16
        forward = _on_card(case.architecture, case.work, dtype)
        inductor: Any = import_module("torch._inductor.config")  # Once its cache has been set.
        inductor.freezing = inductor.max_autotune = mode == "max"
        self._capture(torch.compile(forward, dynamic=False), list(case.inputs().values()))


class CublasLt(_Graph):
    """Always f16, on the values that a quantized case's operands stand for."""

    def __init__(self, case: DotCase) -> None:
        super().__init__()
        real_a, real_b, real_bias = case.real_operands()
        # Sharing the scale keeps both of the int8 case's operands within f16's normal range.
        share = 128 if case.kind == "int8" else 1
        bias = torch.from_numpy(real_bias).cuda().half()
        weights = torch.from_numpy(real_b * share).cuda().half().t().contiguous()  # As nn.Linear.
        self._capture(
            lambda a: torch._addmm_activation(bias, a, weights.t()),
            [(real_a / share).astype("float16")],
        )


class Sorting(_Graph):
    """`torch.unique` waits for its length, so no graph can hold it, and it runs eagerly."""

    def __init__(self, case: SortCase, deterministic: bool) -> None:
        super().__init__()
        torch.use_deterministic_algorithms(deterministic)
        self._case, inputs = case, list(case.inputs().values())
        if case.kind == "unique":
            self._inputs = [torch.from_numpy(x).cuda() for x in inputs]
        else:
            self._capture(self._compute, inputs)

    def checked(self) -> Array:
        self._replay()
        return joined([x.cpu().numpy() for x in self._results])

    def timers(self) -> dict[Measure, Timer]:
        """Only with the data on the device."""
        return {name: timer for name, timer in super().timers().items() if name != "host"}

    def _replay(self, count: int = 1) -> None:
        if self._case.kind == "unique":
            for _ in range(count):
                self._compute(*self._inputs)
        super()._replay(0 if self._case.kind == "unique" else count)

    def _compute(self, x: Tensor, *scattered: Tensor) -> Tensor:
        self._results: Sequence[Tensor]
        match self._case.kind:
            case "sort":
                self._results = torch.sort(x, descending=True)
            case "top50":
                self._results = torch.topk(x, self._case.k)
            case "unique":
                self._results = torch.unique(x, return_inverse=True, return_counts=True)
            case "cumsum":
                self._results = [torch.cumsum(x, 1)]
            case kind:
                scatter = torch.index_add if kind == "scatter-add" else torch.index_copy
                self._results = [scatter(x, 0, scattered[0][:, 0], scattered[1])]
        return self._results[0]


def compile_for_any_shape(
    architecture: Architecture, work: Path
) -> Callable[[Mapping[str, Array]], Array]:
    """From numpy to numpy, in f16 inside. No CUDA graph serves shapes that keep changing."""
    compiled = torch.compile(_on_card(architecture, work, torch.float16), dynamic=True)

    def run(inputs: Mapping[str, Array]) -> Array:
        with torch.no_grad():
            result = compiled(*(torch.from_numpy(x).cuda() for x in inputs.values()))
        output: Array = result.cpu().numpy()
        return output

    return run


def _on_card(architecture: Architecture, work: Path, dtype: torch.dtype) -> Callable[..., Tensor]:
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(work.resolve() / "inductor"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # Others need the cores too.
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # Matrix products have it off already.
    network = seeded.build(architecture)
    network.to("cuda", dtype, memory_format=torch.channels_last)

    def forward(*inputs: Tensor) -> Tensor:
        return network(*(_prepare_input(x, dtype) for x in inputs)).float()

    return forward


def _prepare_input(x: Tensor, dtype: torch.dtype) -> Tensor:
    layout = torch.channels_last if x.dim() == 4 else torch.contiguous_format
    return x.to(dtype, memory_format=layout) if x.is_floating_point() else x
