"""Scheduled kernels beside IREE's own on AMD's chips, by their assembly, which needs no card."""

from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Annotated

import typer

import dotfuse as df
from benchmarks import catalog, options
from benchmarks.amd import stock
from benchmarks.amd.assembly import Kernel, kernels_of_roots, main_kernel, read_kernels
from benchmarks.catalog import ModelCase
from benchmarks.contest import Contest, Schedule
from benchmarks.report import save_json
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.pipelines.backends.rocm.chips import FAMILIES

_PRECISIONS = {
    "f32": df.Precision(),
    "fp16": df.Precision(fp16=True),
    "bf16": df.Precision(bf16=True),
    "int8": df.Precision(int8=True),
    "fp8": df.Precision(fp8=True),
}


class _Shallow(ModelCase):
    """A transformer's later layers have the kernels of its first two."""

    @property
    def architecture(self) -> catalog.Architecture:
        whole = catalog.MODELS[self.model]
        if isinstance(whole, catalog.Bert | catalog.VisionTransformer):
            return replace(whole, depth=min(whole.depth, 2))
        return whole


@dataclass(frozen=True)
class Comparison:
    root: str
    ours: Kernel
    theirs: Kernel | None
    """None if IREE cannot compile it."""

    @property
    def losses(self) -> list[str]:
        ours, theirs = self.ours, self.theirs or self.ours
        tests = {
            "spills": ours.spills > 0,
            "occupancy": ours.occupancy < theirs.occupancy,
            "instructions": ours.others > theirs.others,
        }
        return [name for name, loses in tests.items() if loses]

    def __str__(self) -> str:
        sides = (str(kernel or "does not compile") for kernel in (self.ours, self.theirs))
        return f"  {self.root:56} {' | '.join(sides)}  {', '.join(self.losses)}".rstrip()


def amd(
    models: options.Models = "resnet50,bert,vit",
    batches: Annotated[str, typer.Option(help="Batch sizes.")] = "1,32",
    archs: Annotated[str, typer.Option(help="AMD's chips.")] = "gfx942,gfx1100,gfx1201",
    precisions: Annotated[str, typer.Option(help=", ".join(_PRECISIONS))] = "fp16",
    work: options.Work = None,
    json: options.Json = None,
    timeout: options.Timeout = 600,
) -> None:
    """For each dot, convolution and attention on AMD: spills, occupancy and the main loop."""
    cases = product(
        options.names("--models", models, catalog.MODELS),
        options.counts("--batches", batches),
        options.names("--archs", archs, FAMILIES),
        options.names("--precisions", precisions, _PRECISIONS),
    )
    schedule, found = Schedule(measures=(), jobs=1, seconds=0, timeout=timeout), {}
    with options.work_folder(work) as shared, Contest(schedule) as contest:
        (folder := shared / "amd").mkdir(exist_ok=True)
        for model, batch, arch, precision in cases:
            contest.make((case := _Shallow(model, batch, folder)).onnx)
            program, name = case.program(), f"{case.name}, {precision}, {arch}"
            df.quantize(program, _PRECISIONS[precision], df.get_target(arch=arch))
            found[name] = compare(program, arch, folder)
            print(f"{name}: dotfuse | IREE", *found[name], sep="\n", flush=True)
            save_json(json, {key: list(map(asdict, own)) for key, own in found.items()})
    every = [comparison for own in found.values() for comparison in own]
    print(f"{sum(not x.losses for x in every)} of {len(every)} lose on no count")
    raise typer.Exit(int(any(comparison.ours.spills for comparison in every)))


def compare(program: df.Program, arch: str, work: Path) -> list[Comparison]:
    """For each distinct root. Ours is the model's own kernel, with its epilogue."""
    found = {}
    for root, ours in kernels_of_roots(program, arch).items():
        theirs = read_kernels(stock.assembly_for(arch, stock.source_of(root), work), arch)
        comparison = Comparison(_describe(root), ours, main_kernel(theirs.values()))
        if comparison.root not in found or comparison.losses:
            found[comparison.root] = comparison
    return list(found.values())


def _describe(root: Instruction) -> str:
    lens = [x.shape.lens for x in root.inputs[:2]] + [root.shape.lens]
    return " ".join([root.name, *("x".join(map(str, own)) for own in lens)])
