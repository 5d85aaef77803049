"""What a call and a dispatch cost when the kernels do next to nothing."""

import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from json import loads
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import dotfuse as df
from benchmarks import options
from benchmarks.report import Report
from benchmarks.results import Result
from dotfuse.runtime import timing

_DRIVERS = {"cuda": "cuda", "vulkan": "vulkan", "rocm": "hip", "cpu": "local-task"}
_SIDE = 16
_MATRIX = df.Shape("f32", (_SIDE, _SIDE))
_STOCK = "iree-benchmark-module"


def calls(
    targets: options.Targets = "cuda,vulkan",
    lengths: Annotated[str, typer.Option(help="Dispatches in each chain.")] = "1,101",
    seconds: options.Seconds = 0.5,
    json: options.Json = None,
) -> None:
    """Chains of tiny dots, and a branch, beside stock IREE calling `main` of the same file.

    With torch, also a chain through `torch.compile`, beside `submit` on the same executable.
    """
    names, counts = (
        options.names("--targets", targets, _DRIVERS),
        options.counts("--lengths", lengths),
    )

    def cases(folder: Path) -> Iterator[list[Result]]:
        for target in names:
            for length in counts:
                yield _measure(f"chain of {length}", *_chain(length), target, folder, seconds)
            yield _measure("one if", *_branch(), target, folder, seconds)
            if find_spec("torch") and target in ("cpu", "cuda"):
                from benchmarks.torch_calls import measure_chain

                yield from (measure_chain(length, target, seconds) for length in counts)

    with options.work_folder(None) as folder:
        try:
            results = Report(("latency", "pipelined", "host"), json).stream(cases(folder))
        except df.DotfuseError as error:
            sys.exit(str(error))
    raise options.exit_status(results)


def _shifted(build: df.Builder, value: df.Instruction, by: int) -> df.Instruction:
    """A dot that moves the columns along, so that its result is exact."""
    return build("dot", value, build.literal(np.roll(np.eye(_SIDE, dtype=np.float32), by, axis=1)))


def _chain(length: int) -> tuple[df.Program, int]:
    """A program, and how far it moves the columns."""
    program = df.Program()
    build = df.Builder(program.get_main_module())
    value = build.module.add_parameter("x", _MATRIX)
    for _ in range(length):
        value = _shifted(build, value, 1)
    build.module.add_return([value])
    return program, length


def _branch() -> tuple[df.Program, int]:
    """A kernel computes the condition, and each branch is one dot."""
    program, branches = df.Program(), [df.Module("positive"), df.Module("negative")]
    for module, by in zip(branches, (1, -1), strict=True):
        module.add_return([_shifted(df.Builder(module), module.add_parameter("x", _MATRIX), by)])
    build = df.Builder(program.get_main_module())
    x = build.module.add_parameter("x", _MATRIX)
    total = build.reshape(build("reduce_sum", x, axes=[0, 1]), ())
    chosen = build("if", build.elementwise("greater", total, 0), x, modules=branches)
    build.module.add_return(build.unpack(chosen))
    return program, 1


def _measure(
    name: str, program: df.Program, shift: int, target: str, folder: Path, seconds: float
) -> list[Result]:
    executable = df.compile(program, target, cache=False)
    executable.save(path := folder / "calls.vmfb")

    inputs = {"x": np.arange(_SIDE**2, dtype=np.float32).reshape(_SIDE, _SIDE)}
    expected = np.roll(inputs["x"], shift, axis=1)
    case = f"{target}, {name}"
    ours = Result(case, "dotfuse", is_peer=False, device=executable.device.name)
    ours.error = float(
        np.linalg.norm(executable.run(inputs)[0] - expected) / np.linalg.norm(expected)
    )
    ours.status = "ok" if ours.error == 0 else "wrong"
    ours.dispatches = len(timing.dispatches(executable) or ())
    ours.times = {
        "latency": timing.latency(executable, inputs, seconds).median,
        "pipelined": timing.throughput(executable, inputs, seconds).median,
        "host": timing.host_to_host(executable, inputs, seconds).median,
    }
    stock = _stock(case, path, target, seconds)
    if stock.times and ours.status == "ok":
        ours.ratios[_STOCK] = {"latency": ours.times["latency"] / stock.times["latency"]}
    return [ours, stock]


def _stock(case: str, path: Path, target: str, seconds: float) -> Result:
    command = [sys.executable, "-m", "iree._runtime.scripts.iree_benchmark_module"]
    command += [f"--module={path}", "--function=main", f"--device={_DRIVERS[target]}"]
    command += [f"--input={_SIDE}x{_SIDE}xf32=1", "--time_unit=us", "--benchmark_format=json"]
    command += [f"--benchmark_min_time={seconds}s"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        return Result(case, _STOCK, is_peer=True, status="failed", reason=done.stderr.strip())
    microseconds = loads(done.stdout)["benchmarks"][0]["real_time"]
    return Result(case, _STOCK, is_peer=True, times={"latency": microseconds * 1e-6})
