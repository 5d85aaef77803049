"""The ways that dotfuse is asked to compile a case."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import dotfuse as df
from benchmarks.catalog import ModelCase
from benchmarks.contest import Artifact, Entry
from benchmarks.dot_cases import DotCase
from benchmarks.measured_cases import MeasuredCase
from benchmarks.sort_cases import SortCase
from benchmarks.workers import Call

Case = ModelCase | DotCase | SortCase | MeasuredCase

TARGETS = ("cuda", "vulkan", "rocm", "cpu")
TOLERANCES = {"f32": 1e-4, "f16": 1e-2, "int8": 1e-1}
"""The largest relative error that counts as right, by precision."""


@dataclass(frozen=True)
class Build:
    target: str
    precision: str = ""
    """What to quantize the program to. Empty and `f32` leave it as it is."""
    tuning: Path | None = None
    portable: bool = False

    @property
    def name(self) -> str:
        words = ("dotfuse", self.target, self.precision, "portable" * self.portable)
        return " ".join(filter(None, (*words, "tuned" if self.tuning else "")))

    def entry(
        self,
        case: Case,
        tolerance: float,
        peers: Sequence[str],
        *,
        profile: bool = False,
        threads: int | None = None,
    ) -> Entry:
        """Its rivals are the peers and, if it is tuned or not f16, the build that it improves."""
        path = case.file(self.name.replace(" ", "-") + ".vmfb")
        needs = (case.onnx,) if isinstance(case, ModelCase | MeasuredCase) else ()
        compiling = Call(f"{__name__}:compile_case", (case, self, path))
        plain = replace(self, tuning=None) if self.tuning else replace(self, precision="f16")
        return Entry(
            case.name,
            self.name,
            Call("benchmarks.contestants.vmfb:Loaded", (case, path, threads, profile)),
            case.reference,
            tolerance,
            needs=(Artifact(path, compiling, needs, reusable=False),),
            rivals=(*peers, plain.name) if plain != self else tuple(peers),
            profile=profile,
        )


def every_build(
    targets: Sequence[str], precisions: Sequence[str], tuning: Path | None, portable: bool
) -> list[Build]:
    """A tuning record adds a tuned build beside each untuned one."""
    tunings = (None, tuning) if tuning else (None,)
    return [Build(*choice, portable) for choice in product(targets, precisions, tunings)]


def compile_case(case: Case, build: Build, path: Path) -> None:
    program = case.program()
    if build.precision == "int8":
        df.quantize_int8(program, calibration=[case.inputs(seed=1)])
    if build.precision == "f16" or (build.precision == "int8" and build.target != "cpu"):
        df.quantize_fp16(program)
    df.compile(
        program, build.target, portable=build.portable, tuning=build.tuning, cache=False
    ).save(path)
