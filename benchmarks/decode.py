"""A language model's time for a token, and for a prompt."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from json import dumps
from typing import Annotated

import numpy as np
import typer

from benchmarks import options
from benchmarks.builds import TARGETS, TOLERANCES
from benchmarks.decode_cases import MODELS, DecodeCase, Figures
from benchmarks.workers import Call, Failed, Worker

_PEERS = {"torch.compile": False, "torch.compile-tuned": True}
_NETWORK = "benchmarks.networks.llama"


def decode(
    model: Annotated[str, typer.Option(help="`1b`, shaped like Llama 3.2 1B, or `tiny`.")] = "1b",
    layers: Annotated[int | None, typer.Option(min=1, help="Instead of the model's own.")] = None,
    context: Annotated[int, typer.Option(min=2, help="Tokens in the prompt.")] = 2048,
    capacities: Annotated[str, typer.Option(help="Of the cache, in tokens.")] = "4096,65536",
    targets: options.Targets = "cuda,vulkan",
    precisions: Annotated[str, typer.Option(help="Of the weights.")] = "f16,int4",
    peers: Annotated[str, typer.Option(help="Or `none`.")] = ",".join(_PEERS),
    profile: Annotated[bool, typer.Option("--profile", help="Time each of our kernels.")] = False,
    json: options.Json = None,
    timeout: options.Timeout = 300,
) -> None:
    """A seeded Llama through `df.generate`, against torch.compile in a CUDA graph."""
    sizes = MODELS[options.names("--model", model, MODELS)[0]]
    sizes, rooms = (
        replace(sizes, layers=layers or sizes.layers),
        options.counts("--capacities", capacities),
    )
    if min(rooms) < context + 64:
        raise typer.BadParameter("each must exceed --context by 64", param_hint="--capacities")
    with options.work_folder(None) as folder:
        case = DecodeCase(sizes, context, tuple(rooms), folder)
        calls = {
            name: Call("benchmarks.contestants.pytorch_decoding:Decoding", (case, _PEERS[name]))
            for name in options.names("--peers", peers, _PEERS)
        } | {
            f"dotfuse {target} {kind}": Call(
                "benchmarks.contestants.generating:Generating", (case, target, kind)
            )
            for target in options.names("--targets", targets, TARGETS)
            for kind in options.names("--precisions", precisions, ("f16", "int4"))
        }
        results: dict[str, Figures] = {}
        for name, figures in _contest(case, calls, profile, timeout):
            results[name] = figures
            _print(name, case, results)
            if json:
                json.write_text(
                    dumps({"results": [{"name": n, **asdict(x)} for n, x in results.items()]})
                )
    raise typer.Exit(int(any(x.failure for name, x in results.items() if name not in _PEERS)))


def _contest(
    case: DecodeCase, calls: dict[str, Call], profile: bool, timeout: float
) -> Iterator[tuple[str, Figures]]:
    """All prepare at once, each in its own process, and are then checked and timed in turn."""
    with ThreadPoolExecutor(len(calls) + 2) as pool, contextlib.ExitStack() as stack:

        def started(call: Call, needs: Callable[[], object] = tuple) -> tuple[Worker, float]:
            stack.callback((worker := Worker()).kill)
            needs()
            start = time.perf_counter()
            worker.create(call, timeout)
            return worker, time.perf_counter() - start

        export = pool.submit(started, Call(f"{_NETWORK}:export", (case,)))
        reference = pool.submit(started, Call(f"{_NETWORK}:Reference", (case,)))
        starts = {
            name: pool.submit(started, call, tuple if name in _PEERS else export.result)
            for name, call in calls.items()
        }
        for start in starts.values():
            start.exception()
        want = reference.result()[0].call("logits", timeout=timeout)
        for name, start in starts.items():
            try:
                worker, seconds = start.result()
                got = worker.call("logits", timeout=timeout).astype(np.float32)
                figures = replace(worker.call("measure", profile, timeout=timeout), prepare=seconds)
            except Failed as failure:
                yield (
                    name,
                    Figures(failure="\n".join([str(failure), *getattr(failure, "__notes__", [])])),
                )
                continue
            figures.error = float(
                (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()
            )
            figures.failure = "" if figures.error <= TOLERANCES["f16"] else "its logits are wrong"
            yield name, figures


def _print(name: str, case: DecodeCase, results: dict[str, Figures]) -> None:
    """Times are in microseconds. In brackets, dotfuse's are over each peer's."""
    figures = results[name]
    is_compared = name not in _PEERS and not figures.failure
    rivals = [x for peer, x in results.items() if peer in _PEERS and is_compared and not x.failure]

    def line(label: str, seconds: float, theirs: list[float | None]) -> None:
        ratios = ", ".join(f"{seconds / x:.2f}" for x in theirs if x)
        print(f"  {label:28}{seconds * 1e6:10,.0f} us" + f"  ({ratios})" * bool(ratios))

    checked = f"{figures.device}, error {figures.error:.1e}, prepared in {figures.prepare:.0f} s"
    print(f"{name}: {'; '.join(filter(None, [checked * bool(figures.tokens), figures.failure]))}")
    for capacity, seconds in zip(case.capacities, figures.tokens, strict=False):
        line(f"a token, capacity {capacity:,}", seconds, [x.tokens[0] for x in rivals])
    if figures.prefill:
        line(f"prefill of {case.context:,}", figures.prefill, [x.prefill for x in rivals])
    for phase, launches in figures.kernels.items():
        times = defaultdict(list)
        for kernel, seconds in launches:
            times[kernel].append(seconds)
        print(f"  {phase}: {len(launches)} launches")
        for kernel, each in times.items():
            print(f"    {kernel:42}{len(each):4} x {each[0] * 1e6:6.1f} us")
