"""Whole models on a GPU."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated

import typer

from benchmarks import catalog, options
from benchmarks.builds import TARGETS, TOLERANCES, Build, every_build
from benchmarks.catalog import ModelCase
from benchmarks.contest import Contest, Entry, Schedule
from benchmarks.report import Report, print_geometric_means
from benchmarks.results import Measure
from benchmarks.wide import WIDE
from benchmarks.workers import Call

_TORCH_MODES = {"torch.compile-max": "max", "torch.compile": "", "torch.compile-f32": "f32"}
_VULKAN_PEERS = ("ncnn", "webgpu", "webgpu-f32")
_PEERS = (*_TORCH_MODES, *_VULKAN_PEERS)
_PEER_TOLERANCE = 5e-2
"""Looser than dotfuse's, since a peer that sums in f16 is still a peer to beat."""


def models(
    models: options.Models = "resnet50,bert,vit",
    batches: Annotated[str, typer.Option(help="Batch sizes.")] = "1,32",
    targets: options.Targets = "cuda,vulkan",
    precisions: Annotated[str, typer.Option(help="dotfuse's: f16, int8, f32.")] = "f16",
    peers: Annotated[str, typer.Option(help="Or `none`.")] = ",".join(
        ("torch.compile-max", *_VULKAN_PEERS)
    ),
    tuning: options.Tuning = None,
    portable: options.Portable = False,
    profile: Annotated[bool, typer.Option("--profile", help="Time dotfuse's kernels.")] = False,
    profile_peer: Annotated[
        bool, typer.Option("--profile-peer", help="Time torch.compile's kernels.")
    ] = False,
    top: options.Top = 10,
    work: options.Work = None,
    json: options.Json = None,
    jobs: options.Jobs = options.CORES,
    seconds: options.Seconds = 0.15,
    rounds: options.Rounds = 1,
    timeout: options.Timeout = 600,
    run_timeout: options.RunTimeout = 45,
) -> None:
    """Whole models against torch.compile, ncnn and ONNX Runtime's WebGPU provider."""
    builds = every_build(
        options.names("--targets", targets, TARGETS),
        options.names("--precisions", precisions, TOLERANCES),
        tuning,
        portable,
    )
    names = list(WIDE) if models == "wide" else options.names("--models", models, catalog.MODELS)
    peer_names = options.names("--peers", peers, _PEERS)
    measures: tuple[Measure, ...] = ("latency", "pipelined", "host")
    if profile or profile_peer:
        measures += ("kernel",)
    schedule = Schedule(measures, jobs, seconds, rounds, timeout, run_timeout)
    with options.work_folder(work) as folder, Contest(schedule) as contest:
        entries: list[Entry] = []
        for model in names:
            for batch in options.counts("--batches", batches):
                case = ModelCase(model, batch, folder)
                entries += _dotfuse_entries(case, builds, profile)
                entries += (e for e in _peer_entries(case, profile_peer) if e.name in peer_names)
        results = Report(measures, json, top).stream(contest.run(entries))
    print_geometric_means(results, "latency", list(dict.fromkeys(x.case for x in entries)))
    raise options.exit_status(results)


def _dotfuse_entries(case: ModelCase, builds: Sequence[Build], profile: bool) -> Iterator[Entry]:
    for build in builds:
        is_f32 = build.precision == "f32"
        rivals = [name for name, mode in _TORCH_MODES.items() if (mode == "f32") == is_f32]
        rivals += _VULKAN_PEERS if build.target == "vulkan" else ()
        yield build.entry(case, TOLERANCES[build.precision], rivals, profile=profile)


def _peer_entries(case: ModelCase, profile: bool) -> Iterator[Entry]:
    peer = partial(
        Entry, case.name, reference=case.reference, tolerance=_PEER_TOLERANCE, is_peer=True
    )
    for name, mode in _TORCH_MODES.items():
        call = Call("benchmarks.contestants.pytorch:Compiled", (case, mode))
        yield peer(name, call, packages=("triton",), profile=profile)
    if isinstance(case.architecture, catalog.ResNet | catalog.MobileNet):
        module = "benchmarks.contestants.ncnn_vulkan"
        param = case.onnx.converted(f"{module}:convert", "ncnn.param")
        call = Call(f"{module}:Vulkan", (case, param.path))
        yield peer("ncnn", call, needs=(param,), packages=("ncnn",))
    module = "benchmarks.contestants.onnx_runtime"
    f16 = case.onnx.converted(f"{module}:convert_to_f16", "f16.onnx")
    for name, onnx in (("webgpu", f16), ("webgpu-f32", case.onnx)):
        call = Call(f"{module}:WebGpu", (case, onnx.path))
        yield peer(name, call, needs=(onnx,), packages=("onnxruntime", "onnxruntime_ep_webgpu"))
