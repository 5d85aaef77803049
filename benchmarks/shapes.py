"""One build with open dimensions, beside builds that are fixed to each shape and beside peers."""

import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from itertools import product
from multiprocessing import get_context
from typing import Annotated, Any

import typer

from benchmarks import catalog, options
from benchmarks.builds import TARGETS, TOLERANCES
from benchmarks.contest import Contest, Schedule
from benchmarks.open_cases import Compiled, OpenCase, Size, Timed, compile_case
from benchmarks.report import save_json
from benchmarks.wide import WIDE
from benchmarks.workers import Call, Failed, Worker

_TOKEN_SHAPES = "1x1,1x7,1x32,1x128,1x512,3x77,8x20,8x128,16x300,32x64,64x33,64x512"
_BATCHES = "1,2,3,4,6,8,12,16,24,32,48,64"
_SERVED = ("minilm", "tiny-bert")
_PARTS = ("fixed", "requests")


def shapes(
    parts: Annotated[str, typer.Option(help="What to measure.")] = ",".join(_PARTS),
    models: options.Models = "minilm,bert,resnet50",
    targets: options.Targets = "cuda,vulkan,cpu",
    shapes: Annotated[str, typer.Option(help="BATCHxTOKENS, for text.")] = _TOKEN_SHAPES,
    batches: Annotated[str, typer.Option(help="Batch sizes, for images.")] = _BATCHES,
    requests: Annotated[int, typer.Option(min=2, help="Of mixed shapes.")] = 1000,
    profile: Annotated[bool, typer.Option("--profile", help="Time both builds' kernels.")] = False,
    work: options.Work = None,
    json: options.Json = None,
    jobs: options.Jobs = options.CORES,
    seconds: options.Seconds = 0.05,
    timeout: options.Timeout = 600,
) -> None:
    """One open build against fixed ones, and on mixed requests against a peer. GPUs use f16."""
    chosen = options.names("--parts", parts, _PARTS)
    of_text = list(map(_read_shape, shapes.split(",")))
    of_images: list[Size] = [(batch,) for batch in options.counts("--batches", batches)]
    names = options.names("--models", models, [x for x in catalog.MODELS if x not in WIDE])
    records: list[dict[str, Any]] = []
    with options.work_folder(work) as folder:
        cases = [
            OpenCase(*x, folder)
            for x in product(names, options.names("--targets", targets, TARGETS))
        ]
        sizes: dict[OpenCase, Sequence[Size]] = {
            x: (of_text if x.is_text else of_images) * ("fixed" in chosen) for x in cases
        }
        try:
            built = _compile_all(sizes, jobs, timeout)
            for case in cases:
                for record in _measure(
                    case, sizes[case], built, chosen, requests, seconds, profile, timeout
                ):
                    records.append({"case": case.name, **record})
                    save_json(json, records)
        except Failed as failure:
            sys.exit("\n".join([str(failure), *getattr(failure, "__notes__", ())]))
    wrong = [x for x in records if not x["error"] <= x["tolerance"]]
    for record in wrong:
        print(f"WRONG: {record['case']} has an error of {record['error']:.1e}")
    raise typer.Exit(int(bool(wrong)))


def _read_shape(text: str) -> Size:
    batch, _, tokens = text.partition("x")
    return tuple(options.counts("--shapes", part or "0")[0] for part in (batch, tokens))


def _compile_all(
    sizes: dict[OpenCase, Sequence[Size]], jobs: int, timeout: float
) -> dict[tuple[OpenCase, Size], Compiled]:
    """The open build of a case has the size `()`. Each has a fresh process, with nothing cached."""
    with Contest(Schedule((), jobs, 0, timeout=timeout)) as contest:
        for case in sizes:
            contest.make(case.onnx)
    wanted = [(case, ()) for case in sizes] + [(x, size) for x in sizes for size in sizes[x]]
    with ProcessPoolExecutor(jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        return dict(zip(wanted, pool.map(compile_case, *zip(*wanted, strict=True)), strict=True))


def _measure(
    case: OpenCase,
    sizes: Sequence[Size],
    built: dict[tuple[OpenCase, Size], Compiled],
    parts: Sequence[str],
    requests: int,
    seconds: float,
    profile: bool,
    timeout: float,
) -> Iterator[dict[str, Any]]:
    tolerance = TOLERANCES[case.precision]

    def in_worker(method: str, *arguments: object) -> Any:
        worker = Worker()
        try:
            worker.create(Call("benchmarks.open_cases:Trial", (case,)), timeout)
            return worker.call(method, *arguments, timeout=timeout)
        finally:
            worker.kill()

    if sizes:
        timed: list[Timed] = in_worker("against_fixed", sizes, seconds, profile)
        ours, largest = built[case, ()], built[case, case.largest(sizes)]
        _print_fixed(case, timed, ours, largest)
        costs = {"open": asdict(ours), "largest": asdict(largest), "tolerance": tolerance}
        yield costs | {"shapes": list(map(asdict, timed)), "error": max(x.error for x in timed)}
    if "requests" in parts and case.model in _SERVED:
        served = in_worker("serve", requests)
        print(f"\n{case.name}, {requests:,} requests: {served}", flush=True)
        yield asdict(served) | {"tolerance": tolerance}


def _print_fixed(case: OpenCase, timed: Sequence[Timed], ours: Compiled, largest: Compiled) -> None:
    headings = ("open us", "fixed us", "ratio", "first call +us", "error")
    print(f"\n{case.name:24}" + "".join(f"{heading:>15}" for heading in headings))
    for x in timed:
        cells = f"{x.open * 1e6:15,.0f}{x.fixed * 1e6:15,.0f}{x.ratio:15.2f}"
        print(f" {'x'.join(map(str, x.size)):23}{cells}{x.first * 1e6:15,.0f}{x.error:15.1e}")
        for name, (open_time, fixed_time) in x.costliest():
            print(f"    {name[:60]:60}{open_time * 1e6:10,.1f}{fixed_time * 1e6:10,.1f}")
    ratios = [x.ratio for x in timed]
    print(
        f" geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}; "
        f"over the largest fixed build, compiling {ours.seconds / largest.seconds:.2f} "
        f"and the file {ours.bytes / largest.bytes:.2f}",
        flush=True,
    )
