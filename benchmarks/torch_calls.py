"""What `torch.compile(backend="dotfuse")` adds to a call of the executable that it makes."""

from collections.abc import Callable

import torch

import dotfuse as df
from benchmarks.results import Result
from dotfuse.runtime import timing
from dotfuse.torch_backend import compile_graph

_SIDE = 16
_BURST = 50


def measure_chain(length: int, target: str, seconds: float) -> list[Result]:
    """Tiny layers, each with a weight of its own. The tensors are on the target's device.

    torch's own share, its guards and wrappers, is the time of a backend that does nothing.
    """
    case = f"{target}, torch, chain of {length}"
    if target == "cuda" and not torch.cuda.is_available():
        return [Result(case, "torch.compile", False, "skipped", "torch has no CUDA here")]
    layers = [torch.nn.Linear(_SIDE, _SIDE, bias=False) for _ in range(length)]
    for layer in layers:
        layer.weight.data = torch.eye(_SIDE).roll(1, 0)  # It moves the columns, so it is exact.
    model = torch.nn.Sequential(*layers).to(target).eval()
    x = torch.arange(float(_SIDE**2), device=target).reshape(_SIDE, _SIDE)
    programs: list[df.Program] = []
    options = {"target": target, "prepare": programs.append}
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, backend=compile_graph, options=options)
        is_right = bool(torch.equal(compiled(x), x.roll(length, 1)))
        executable = df.compile(programs[0], target)
        inputs = dict.fromkeys(executable.get_parameter_shapes(), executable.to_device(x.cpu()))
        ours = _timed(case, "torch.compile", lambda: compiled(x), executable, seconds)
        plain = _timed(case, "submit", lambda: executable.submit(inputs), executable, seconds)
        torch.compiler.reset()
        idle = torch.compile(model, backend=lambda *_: lambda *_: [x])
        floor = _timed(case, "torch.compile's own share", lambda: idle(x), executable, seconds)
    ours.error, ours.status = (0, "ok") if is_right else (None, "wrong")
    extra = {name: (time - plain.times[name]) * 1e6 for name, time in ours.times.items()}
    ours.reason = "{latency:.1f} us more than submit, and {pipelined:.1f} pipelined".format(**extra)
    return [ours, plain, floor]


def _timed(
    case: str, name: str, call: Callable[[], object], executable: df.Executable, seconds: float
) -> Result:
    def burst(calls: int) -> None:
        for _ in range(calls):
            call()
        executable.wait()

    result = Result(case, name, is_peer=False, device=executable.device.name)
    result.times = {
        "latency": timing.time_calls(lambda: burst(1), seconds).median,
        "pipelined": timing.time_calls(lambda: burst(_BURST), seconds).median / _BURST,
    }
    return result
