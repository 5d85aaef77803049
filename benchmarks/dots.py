"""Single fused dots, in kernel time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import options
from benchmarks.builds import TARGETS, Build, every_build
from benchmarks.contest import Contest, Entry, Schedule
from benchmarks.dot_cases import INT4_BLOCK, DotCase
from benchmarks.report import Report, print_geometric_means
from benchmarks.workers import Call

_SHAPES = (
    "4096x4096x4096,4096x3072x768,128x768x3072,128x1536x384,4096x4096x4096:int8,1x8192x8192:int4"
)
_PEER = "cublaslt"
_TOLERANCE = 2e-3
"""The reference has the same quantized operands, so only f16's rounding is allowed for."""


def dots(
    shapes: Annotated[str, typer.Option(help="MxNxK, each may end in :int8 or :int4.")] = _SHAPES,
    targets: options.Targets = "cuda,vulkan",
    peers: Annotated[str, typer.Option(help="Or `none`.")] = _PEER,
    tuning: options.Tuning = None,
    portable: options.Portable = False,
    top: options.Top = 0,
    work: options.Work = None,
    json: options.Json = None,
    jobs: options.Jobs = options.CORES,
    seconds: options.Seconds = 0.1,
    rounds: options.Rounds = 1,
    timeout: options.Timeout = 120,
    run_timeout: options.RunTimeout = 45,
) -> None:
    """relu(A B + bias) against cuBLASLt's f16."""
    builds = every_build(options.names("--targets", targets, TARGETS), [""], tuning, portable)
    with_peer = bool(options.names("--peers", peers, [_PEER]))
    schedule = Schedule(("pipelined", "kernel"), jobs, seconds, rounds, timeout, run_timeout)
    with options.work_folder(work) as folder, Contest(schedule) as contest:
        cases = dict.fromkeys(_parse(shape, folder) for shape in shapes.split(","))
        entries = [
            replace(entry, flops=2 * case.m * case.n * case.k)
            for case in cases
            for entry in _entries(case, builds, with_peer)
        ]
        results = Report(schedule.measures, json, top).stream(contest.run(entries))
    print_geometric_means(results, "kernel", [case.name for case in cases if case.kind == "f16"])
    raise options.exit_status(results)


def _entries(case: DotCase, builds: Sequence[Build], with_peer: bool) -> Iterator[Entry]:
    for build in builds:
        yield build.entry(case, _TOLERANCE, [_PEER], profile=True)
    if with_peer:
        yield Entry(
            case.name,
            _PEER,
            Call("benchmarks.contestants.pytorch:CublasLt", (case,)),
            case.reference,
            _TOLERANCE,
            packages=("torch",),
            is_peer=True,
            profile=True,
        )


def _parse(shape: str, work: Path) -> DotCase:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)(?::(f16|int8|int4))?", shape.strip())
    if match is None:
        raise typer.BadParameter(f"'{shape}' is not like 128x768x64:int8", param_hint="--shapes")
    kind: Any = match[4] or "f16"
    case = DotCase(int(match[1]), int(match[2]), int(match[3]), kind, work)
    if kind == "int4" and case.k % INT4_BLOCK:
        message = f"the K of '{shape}' is not a multiple of {INT4_BLOCK}"
        raise typer.BadParameter(message, param_hint="--shapes")
    return case
