"""The operators that order, select or scatter elements."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import options
from benchmarks.builds import TARGETS, Build
from benchmarks.contest import Contest, Entry, Schedule
from benchmarks.report import Report
from benchmarks.sort_cases import KINDS, SortCase
from benchmarks.workers import Call

_CASES = (
    "sort:1x150000,top50:1x150000,unique:1x150000,cumsum:1x1000000,"
    "scatter:1000000x1,scatter:1000000x16,scatter-add:1000000x16"
)
_PEERS = ("onnxruntime", "torch")


def sorts(
    cases: Annotated[str, typer.Option(help=f"KIND:ROWSxCOLUMNS, of {', '.join(KINDS)}.")] = _CASES,
    targets: options.Targets = "cpu,cuda,vulkan",
    peers: Annotated[str, typer.Option(help="onnxruntime, torch or none.")] = ",".join(_PEERS),
    portable: options.Portable = False,
    profile: Annotated[bool, typer.Option("--profile", help="Time dotfuse's kernels.")] = False,
    top: options.Top = 10,
    work: options.Work = None,
    json: options.Json = None,
    jobs: options.Jobs = options.CORES,
    seconds: options.Seconds = 0.1,
    rounds: options.Rounds = 3,
    timeout: options.Timeout = 300,
    run_timeout: options.RunTimeout = 60,
) -> None:
    """Sort, top-k, Unique, prefix sums and scatter, against onnxruntime's CPU and torch's CUDA."""
    builds = [
        Build(name, portable=portable) for name in options.names("--targets", targets, TARGETS)
    ]
    rivals = options.names("--peers", peers, _PEERS)
    schedule = Schedule(
        ("latency", "pipelined", "host"), jobs, seconds, rounds, timeout, run_timeout
    )
    with options.work_folder(work) as folder, Contest(schedule) as contest:
        chosen = [_case(text, folder) for text in cases.split(",")]
        entries = [entry for case in chosen for entry in _entries(case, builds, rivals, profile)]
        results = Report(schedule.measures, json, top).stream(contest.run(entries))
    raise options.exit_status(results)


def _case(text: str, work: Path) -> SortCase:
    match = re.fullmatch(rf"({'|'.join(KINDS)}):([1-9]\d*)x([1-9]\d*)", text.strip())
    if match is None:
        raise typer.BadParameter(f"'{text}' is not like sort:1x150000", param_hint="--cases")
    return SortCase(match[1], int(match[2]), int(match[3]), work)


def _entries(
    case: SortCase, builds: list[Build], peers: list[str], profile: bool
) -> Iterator[Entry]:
    """Every result must be exact."""

    def peer(name: str, package: str, target: str, *arguments: object) -> Entry:
        call = Call(f"benchmarks.contestants.{target}", (case, *arguments))
        needs = (case.onnx,) if package == "onnxruntime" else ()
        return Entry(case.name, name, call, case.reference, 0, needs, (package,), is_peer=True)

    on_cpu, on_gpu = [], []
    if "onnxruntime" in peers and any(build.target == "cpu" for build in builds):
        # With several threads, onnxruntime loses some of the updates that are added to one row.
        threads = 1 if case.kind == "scatter-add" else 0
        on_cpu.append(peer("onnxruntime", "onnxruntime", "onnx_runtime:Cpu", threads))
    if "torch" in peers and any(build.target != "cpu" for build in builds):
        on_gpu.append(peer("torch", "torch", "pytorch:Sorting", False))
        if case.kind == "scatter-add":
            on_gpu.append(peer("torch, deterministic", "torch", "pytorch:Sorting", True))
    for build in builds:
        rivals = on_cpu if build.target == "cpu" else on_gpu
        yield build.entry(case, 0, [rival.name for rival in rivals], profile=profile)
    yield from on_cpu + on_gpu
