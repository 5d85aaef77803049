"""What compiling costs, in time and memory."""

import contextlib
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Annotated

import psutil
import typer

import dotfuse as df
from benchmarks import catalog, options
from benchmarks.catalog import ModelCase
from benchmarks.contest import Artifact, Contest, Schedule
from benchmarks.report import save_json
from benchmarks.workers import Call, Failed, kill_tree

_PARTS = ("help", "passes", "compile", "cache", "temporaries", "weights")
_TARGETS = "cpu,vulkan:rdna3,cuda:sm_90,rocm:gfx942,rocm:gfx1100"
_DOTFUSE = (sys.executable, "-m", "dotfuse")
_SAMPLING_SECONDS = 0.02


@dataclass(frozen=True)
class Cost:
    name: str
    seconds: float
    peak_bytes: int | None = None
    """Resident in all of the command's processes together, mapped files included."""
    peak_private_bytes: int | None = None
    """Likewise without mapped files, which the system can drop when memory is short."""
    note: str = ""
    failed: bool = False

    def __str__(self) -> str:
        text = f"{self.name:44}{self.seconds:9.2f} s"
        if self.peak_bytes and self.peak_private_bytes:
            text += (
                f"{self.peak_bytes / 1e6:8,.0f} MB ({self.peak_private_bytes / 1e6:,.0f} private)"
            )
        return f"{text}  {'FAILED ' * self.failed}{self.note}".rstrip()


def scale(
    parts: Annotated[str, typer.Option(help="What to measure.")] = ",".join(_PARTS),
    nodes: Annotated[str, typer.Option(help="Program sizes for `passes`.")] = "2000,20000",
    models: options.Models = "resnet50,minilm",
    targets: Annotated[str, typer.Option(help="TARGET or TARGET:ARCH, for `compile`.")] = _TARGETS,
    megabytes: Annotated[int, typer.Option(min=1, help="Of weights, for `weights`.")] = 4096,
    work: options.Work = None,
    json: options.Json = None,
    timeout: options.Timeout = 600,
) -> None:
    """Start-up, pass time, compile time and memory, the cache, temporaries, and 4 GB of weights."""
    chosen = options.names("--parts", parts, _PARTS)
    sizes = options.counts("--nodes", nodes)
    model_names = options.names("--models", models, catalog.MODELS)
    schedule = Schedule(measures=(), jobs=1, seconds=0, timeout=timeout)

    def measure(folder: Path, contest: Contest) -> Iterator[Cost]:
        def compiles(model: Artifact, target: str, *flags: str) -> Iterator[Cost]:
            contest.make(model)
            return _compile_twice(model.path, target, flags, timeout)

        if "help" in chosen:
            runs = (_run("--help", ["--help"], folder, timeout) for _ in range(5))
            yield min(runs, key=lambda cost: cost.seconds)
        if "passes" in chosen:
            yield from map(_time_passes, sizes)
        for name in model_names:
            onnx, dims = (case := ModelCase(name, 1, folder)).onnx, case.dims.items()
            pins = [f"--dim={dim}={size}" for dim, size in dims]
            if "compile" in chosen:
                for target in targets.split(","):
                    yield next(compiles(onnx, target, *pins))
            if "cache" in chosen:
                yield from compiles(onnx, "cpu", *pins)
            if "temporaries" in chosen:
                contest.make(onnx)
                for target, batch in product(targets.split(","), (1, 32)):
                    yield _temporaries(ModelCase(name, batch, folder), target)
        if "weights" in chosen:
            path = folder / f"weights-{megabytes}MiB.onnx"
            writing = Call("benchmarks.big_programs:write_heavy_model", (megabytes, path))
            yield next(compiles(Artifact(path, writing), "cpu"))

    costs = []
    with options.work_folder(work) as folder, Contest(schedule) as contest:
        try:
            for cost in measure(folder, contest):
                costs.append(cost)
                save_json(json, [asdict(cost) for cost in costs])
                print(cost, flush=True)
        except Failed as failure:
            sys.exit(f"cannot write a model to compile: {failure}")
    raise typer.Exit(int(any(cost.failed for cost in costs)))


def _time_passes(nodes: int) -> Cost:
    from benchmarks.big_programs import long_program
    from dotfuse.pipelines.backends import BACKENDS
    from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
    from dotfuse.runtime import devices

    device = BACKENDS["cpu"].completed(devices.best("cpu"))
    program = long_program(nodes)
    by_pass: defaultdict[str, float] = defaultdict(float)
    last = time.perf_counter()

    def observe(finished: df.Pass, _: df.Program) -> None:
        nonlocal last
        previous, last = last, time.perf_counter()
        by_pass[finished.name] += last - previous

    program.apply([*optimization_passes(device), *fusion_passes(device)], observe)
    total = sum(by_pass.values())
    slowest = max(by_pass, key=by_pass.__getitem__)
    note = f"{total / nodes * 1e6:.0f} us a node; {by_pass[slowest] / total:.0%} is {slowest}"
    return Cost(f"passes, {nodes:,} nodes", total, note=note)


def _temporaries(case: ModelCase, target: str) -> Cost:
    """The plan's temporaries, over the most bytes that are live while one launch runs."""
    from dotfuse.dialects.files import scratch_folder
    from dotfuse.pipelines.iree.build import Build
    from dotfuse.pipelines.planning.blocks import most_live
    from dotfuse.pipelines.planning.stages import one_at_a_time

    api, _, arch = target.partition(":")
    started = time.perf_counter()
    lowered = df.lower(case.program(), api, arch=arch or None)
    with scratch_folder() as folder:
        (build := Build(lowered, folder)).plan()
    assert build.planned is not None
    (plan,), (draft,) = build.planned.plans["main"], build.planned.drafts["main"]
    live = most_live(one_at_a_time(draft.steps))
    returned = {place.slot for place in plan.results}
    blocks = enumerate(plan.blocks, len(lowered.entries[0].inputs))
    taken = sum(size for slot, size in blocks if slot not in returned)
    note = f"{taken / 1e6:.1f} MB, {taken / live:.2f} of the most that is live"
    name = f"temporaries, {case.name}, {target}"
    return Cost(name, time.perf_counter() - started, note=note)


def _compile_twice(
    model: Path, target: str, flags: Sequence[str], timeout: float
) -> Iterator[Cost]:
    """First with an empty cache, and then, if the caller asks for more, from that cache."""
    api, _, arch = target.partition(":")
    with tempfile.TemporaryDirectory(dir=model.parent) as scratch:
        arguments = ["compile", str(model), "-o", f"{scratch}/model.vmfb", "--target", api, *flags]
        arguments += ["--arch", arch] if arch else []
        for suffix in ("", ", cached"):
            yield _run(f"compile {model.stem}, {target}{suffix}", arguments, Path(scratch), timeout)


def _run(name: str, arguments: Sequence[str], cache: Path, timeout: float) -> Cost:
    """Runs the dotfuse command, sampling the memory of its process and of the compiler's."""
    environment = {**os.environ, "DOTFUSE_CACHE_DIR": str(cache / "cache")}
    peak = private = 0
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = psutil.Popen([*_DOTFUSE, *arguments], stdout=log, stderr=log, env=environment)
        while process.poll() is None:
            if time.perf_counter() - started > timeout:
                kill_tree(process)
                return Cost(name, timeout, note="it ran out of time", failed=True)
            with contextlib.suppress(psutil.NoSuchProcess):
                uses = [p.memory_info() for p in (process, *process.children(recursive=True))]
                peak = max(peak, sum(use.rss for use in uses))
                private = max(private, sum(use.rss - use.shared for use in uses))
            time.sleep(_SAMPLING_SECONDS)
        seconds = time.perf_counter() - started
        if process.returncode:
            log.seek(0)
            return Cost(name, seconds, note=log.read()[-400:].strip(), failed=True)
    return Cost(name, seconds, peak, private)
