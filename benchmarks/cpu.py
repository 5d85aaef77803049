"""Whole models on the CPU."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

import typer

from benchmarks import catalog, options
from benchmarks.builds import TOLERANCES, Build
from benchmarks.catalog import ModelCase
from benchmarks.contest import Contest, Entry, Schedule
from benchmarks.report import Report
from benchmarks.workers import Call

_PEER = "onnxruntime"
_MODELS = [*catalog.MODELS, *(f"{model}:int8" for model in catalog.MODELS)]


def cpu(
    models: options.Models = "resnet50,minilm,vit,mobilenet,minilm:int8",
    threads: Annotated[str, typer.Option(help="Thread counts.")] = "1,2",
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
    with options.work_folder(work) as folder, Contest(schedule) as contest:
        entries: list[Entry] = []
        for name in options.names("--models", models, _MODELS):
            model, _, quantized = name.partition(":")
            case = ModelCase(model, 1, folder, bool(quantized))
            for count in options.counts("--threads", threads):
                entries += _entries(case, Build("cpu", portable=portable), count, profile)
        results = Report(schedule.measures, json, top, memory=True).stream(contest.run(entries))
    raise options.exit_status(results)


def _entries(case: ModelCase, build: Build, threads: int, profile: bool) -> Iterator[Entry]:
    title = f"{case.name}, {threads} thread{'s' * (threads > 1)}"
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
