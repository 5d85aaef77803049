"""Speech synthesis and detection on the CPU: whole models whose shapes depend on data."""

from typing import Annotated

import typer

from benchmarks import options
from benchmarks.builds import Build
from benchmarks.contest import Contest, Entry, Schedule
from benchmarks.measured_cases import MODELS, MeasuredCase
from benchmarks.report import Report
from benchmarks.workers import Call

_PEER = "onnxruntime"


def measured(
    models: options.Models = "piper,kokoro,faster_rcnn",
    threads: Annotated[int, typer.Option(min=1, help="Of each engine.")] = options.CORES,
    profile: Annotated[bool, typer.Option("--profile", help="Time dotfuse's kernels.")] = False,
    top: options.Top = 10,
    work: options.Work = None,
    json: options.Json = None,
    jobs: options.Jobs = 1,
    seconds: options.Seconds = 0.3,
    rounds: options.Rounds = 3,
    timeout: options.Timeout = 900,
    run_timeout: options.RunTimeout = 300,
) -> None:
    """Speech and detectors on the CPU against onnxruntime, from one open build each."""
    schedule = Schedule(("host",), jobs, seconds, rounds, timeout, run_timeout)
    with options.work_folder(work) as folder, Contest(schedule) as contest:
        entries: list[Entry] = []
        for name in options.names("--models", models, MODELS):
            case = MeasuredCase(name, folder)
            ours = Build("cpu").entry(
                case, case.tolerance, [_PEER], profile=profile, threads=threads
            )
            peer = Call("benchmarks.contestants.onnx_runtime:Cpu", (case, threads))
            entries += [
                ours,
                Entry(
                    name, _PEER, peer, case.reference, case.tolerance, (case.onnx,), is_peer=True
                ),
            ]
        results = Report(schedule.measures, json, top, memory=True).stream(contest.run(entries))
    raise options.exit_status(results)
