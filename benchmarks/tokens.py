"""A published language model that generates text on the CPU."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import options
from benchmarks.builds import TOLERANCES
from benchmarks.contest import Artifact, Contest, Entry, Schedule
from benchmarks.report import Report
from benchmarks.token_cases import PRECISIONS, TokenCase
from benchmarks.workers import Call

_CASES, _CONTESTANTS = "benchmarks.token_cases", "benchmarks.contestants.generators"


def tokens(
    model: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="An f32 ONNX decoder with a past.")
    ],
    peer_model: Annotated[
        Path | None,
        typer.Option(exists=True, help="Another export of the same weights, for onnxruntime too."),
    ] = None,
    precisions: Annotated[str, typer.Option(help="Of dotfuse's weights.")] = ",".join(PRECISIONS),
    threads: Annotated[str, typer.Option(help="Thread counts.")] = "2",
    prompt: Annotated[int, typer.Option(min=4, help="Tokens in the prompt.")] = 64,
    new: Annotated[int, typer.Option(min=4, help="Tokens to generate in each round.")] = 32,
    work: options.Work = None,
    json: options.Json = None,
    jobs: options.Jobs = options.CORES,
    rounds: options.Rounds = 7,
    timeout: options.Timeout = 900,
    run_timeout: options.RunTimeout = 120,
) -> None:
    """The time of a greedy token at batch 1, against onnxruntime in f32, interleaved."""
    chosen = options.names("--precisions", precisions, PRECISIONS)
    schedule = Schedule(("host",), jobs, 0, rounds, timeout, run_timeout)
    peers = {"onnxruntime": model} | ({"onnxruntime, peer model": peer_model} if peer_model else {})
    with options.work_folder(work) as folder, Contest(schedule) as contest:
        case = TokenCase(model, prompt, new, folder)
        counts = options.counts("--threads", threads)
        entries = [entry for count in counts for entry in _entries(case, chosen, peers, count)]
        results = Report(schedule.measures, json, memory=True).stream(contest.run(entries))
    raise options.exit_status(results)


def _entries(
    case: TokenCase, precisions: list[str], peers: dict[str, Path], threads: int
) -> Iterator[Entry]:
    title, tolerance = f"a token, {threads} thread{'s' * (threads > 1)}", TOLERANCES["f32"]

    def made(writer: str, precision: str, suffix: str) -> Artifact:
        """A build and its reference both start from one program, and so have the same weights."""
        path, source = (case.folder / f"tokens-{precision}{x}" for x in (suffix, ".dfp"))
        importing = Call(f"{_CASES}:write_program", (case, precision, source))
        program = Artifact(source, importing, reusable=False)
        return Artifact(path, Call(f"{_CASES}:{writer}", (case, source, path)), (program,), False)

    for precision in precisions:
        build = made("write_build", precision, ".vmfb")
        call = Call(f"{_CONTESTANTS}:Dotfuse", (case, build.path, threads))
        reference = made("write_reference", precision, ".npy")
        yield Entry(
            title, f"dotfuse {precision}", call, reference, tolerance, (build,), rivals=(*peers,)
        )
    for name, path in peers.items():
        call = Call(f"{_CONTESTANTS}:OnnxRuntime", (case, path, threads))
        reference = made("write_reference", "f32", ".npy")
        yield Entry(
            title, name, call, reference, tolerance, packages=("onnxruntime",), is_peer=True
        )
