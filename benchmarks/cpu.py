"""Whole models on the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import typer

from benchmarks import catalog, options
from benchmarks.builds import TOLERANCES, Build
from benchmarks.catalog import ModelCase
from benchmarks.contest import Contest, Entry, Schedule
from benchmarks.report import Report, print_geometric_means
from benchmarks.workers import Call
from dotfuse.runtime import devices

_PEER = "onnxruntime"
_MODELS = [*catalog.MODELS, *(f"{model}:int8" for model in catalog.MODELS)]


def cpu(
    models: options.Models = "resnet50,minilm,vit,mobilenet,minilm:int8,minilm-short",
    threads: Annotated[str, typer.Option(help="Thread counts. By default, 1 and all cores.")] = "",
    portable: options.Portable = False,
    profile: Annotated[bool, typer.Option("--profile", help="Time dotfuse's kernels.")] = False,
    top: options.Top = 10,
    work: options.Work = None,
    json: options.Json = None,
    jobs: options.Jobs = options.CORES,
    seconds: options.Seconds = 0.3,
    rounds: options.Rounds = 7,
    timeout: options.Timeout = 600,
    run_timeout: options.RunTimeout = 120,
) -> None:
    """Batch 1 against onnxruntime, interleaved: time from numpy to numpy, and peak memory."""
    schedule = Schedule(("host",), jobs, seconds, rounds, timeout, run_timeout)
    counts = options.counts("--threads", threads or f"1,{devices.best('cpu').compute_units}")
    titles: dict[int, list[str]] = {count: [] for count in counts}
    with options.work_folder(work) as folder, Contest(schedule) as contest:
        entries: list[Entry] = []
        for name in options.names("--models", models, _MODELS):
            model, _, quantized = name.partition(":")
            case = ModelCase(model, 1, folder, bool(quantized))
            for count in counts:
                entries += _entries(case, Build("cpu", portable=portable), count, profile)
                titles[count].append(entries[-1].case)
        results = Report(schedule.measures, json, top, memory=True).stream(contest.run(entries))
    for count, cases in titles.items():
        print(f"on {_threads(count)}:")
        print_geometric_means(results, "host", cases)
    raise options.exit_status(results)


def _threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def _entries(case: ModelCase, build: Build, threads: int, profile: bool) -> Iterator[Entry]:
    title = f"{case.name}, {_threads(threads)}"
    tolerance = TOLERANCES["int8" if case.quantized else "f32"]
    entry = build.entry(case, tolerance, [_PEER], profile=profile, threads=threads)
    yield replace(entry, case=title)
    yield Entry(
        title,
        _PEER,
        Call("benchmarks.contestants.onnx_runtime:Cpu", (case, threads)),
        case.reference,
        tolerance,
        needs=(case.onnx,),
        packages=("onnxruntime",),
        is_peer=True,
    )
