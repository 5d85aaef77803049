"""From lowered programs to a `.vmfb`, in a few runs of IREE with our own steps between them.

IREE forms the dispatches of each portable function alone, and translates every kernel. The plans
and the functions that follow them are ours. IREE never sees the weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from iree.compiler import ir

from dotfuse.lowering.context import new_context
from dotfuse.lowering.weights import Weight
from dotfuse.pipelines.backends.base import Edit
from dotfuse.pipelines.iree import variants
from dotfuse.pipelines.iree.edits import exports_of, top_level, variants_for
from dotfuse.pipelines.iree.embedding import embed, member_pieces, member_size
from dotfuse.pipelines.iree.faults import avoid_faults, keep_sound_divisors
from dotfuse.pipelines.iree.host import add_host_functions
from dotfuse.pipelines.iree.parameters import write_archive
from dotfuse.pipelines.iree.process import (
    IreeError,
    command_line,
    iree_compile,
    read_module,
    write_module,
)
from dotfuse.pipelines.iree.routines import pass_tables, take_routines
from dotfuse.pipelines.iree.tally import Tally, count_executables
from dotfuse.pipelines.lowered import Lowered
from dotfuse.pipelines.planning.file import FilePlan, plan_file
from dotfuse.pipelines.planning.graph import Translation
from dotfuse.pipelines.settings import Progress, Settings, silently
from dotfuse.runtime.archive import WEIGHTS_SUFFIX

_FLAGS = (
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-const-eval=false",  # The passes have folded every constant already.
    "--iree-opt-const-expr-hoisting=false",
    "--iree-global-opt-enable-attention-v-transpose=false",  # It breaks a generic of three results.
    "--iree-hal-link-executables=false",  # Apart, the kernels are compiled on all cores.
    "--iree-vm-bytecode-module-strip-source-map",
)
_SIMPLE_REDUCTIONS = "--iree-codegen-llvmgpu-use-reduction-vector-distribution=false"
"""For when IREE cannot spread a reduction of gathers over a subgroup."""
_BINDINGS_APART = "--iree-scheduling-optimize-bindings=false"
"""Binds each tensor by itself, so that a plan can split what IREE packs at open offsets."""
_UNVERIFIED = "--verify=false"
"""Verifying after each pass takes a quarter of the time. A module is still verified when read."""

WEIGHTLESS = "weightless.vmfb"
"""What the last run of IREE writes."""


def flags_for(settings: Settings) -> list[str]:
    return [*_FLAGS, *settings.backend.flags]


@dataclass(frozen=True)
class Snapshot:
    """A module in a file, at the end of one of IREE's phases."""

    path: Path
    phase: str


class Build:
    """Each step takes what the one before it left in a scratch folder."""

    def __init__(self, lowered: Lowered, folder: Path, progress: Progress = silently) -> None:
        self.lowered, self.folder, self._progress = lowered, folder, progress
        self.commands: dict[str, str] = {}
        """By the file that it read, each command that has run."""
        self.flags = flags_for(lowered.settings)
        self._has_open_functions = any(x.dims for x in lowered.assembly.functions.values())
        if self._has_open_functions:
            self.flags.append(_BINDINGS_APART)
        self.edits = lowered.settings.backend.edits(lowered.settings.device)
        self.flow: Snapshot | None = None
        self.planned: FilePlan | None = None
        self.code: Snapshot | None = None
        """These three are what the steps have made so far."""
        self._verifies = True
        self._executables = count_executables(lowered.assembly.module)
        self._tables: dict[str, list[Weight]] = {}
        self._architectures = len(lowered.settings.devices)

    def write_file(self, path: Path) -> None:
        """All of the steps, by the quickest way. Large weights go beside the file."""
        # Where IREE schedules, it has known faults, and its verifier turns some into errors.
        self._verifies = bool(self.lowered.assembly.functions)
        self._finish(self.generate_code() if self._architectures > 1 else self.plan(), path)

    def write_inspected_file(self, path: Path, *code_flags: str) -> None:
        """Writes the file, but keeps every step's result and verifies it after each pass."""
        self._finish(self.generate_code(*code_flags), path)

    def generate_code(self, *flags: str) -> Snapshot:
        """All but the last step: to the end of the phase `hal`, where each kernel is a binary."""
        self.code = self._run_to("hal", self.plan(), *flags, step="assembled")
        return self.code

    def plan(self) -> Snapshot:
        """Translates the kernels, a second time if a simpler schedule may help, and plans."""
        formed = self.form_dispatches()
        self._progress("generating code")
        try:
            return self._translate(formed)
        except IreeError as error:
            if "failed to distribute" not in error.log:
                raise
        self.flags.append(_SIMPLE_REDUCTIONS)
        return self._translate(formed)

    def form_dispatches(self) -> Snapshot:
        """Scheduled kernels need none of IREE's phases before `hal`, and skip them if they can."""
        module = self.lowered.assembly.module
        others = self.lowered.other_kernels
        whole = variants.gathered(module, others) if others else module
        source = write_module(whole, self.folder / "module.mlirbc")
        if not top_level(module, "func.func"):
            self.flow = self._edited(Snapshot(source, "flow"), [self.edits.get("flow")])
            return Snapshot(self.flow.path, "stream")
        self._progress("forming dispatches")

        def take_tables(module: ir.Module) -> None:
            self._tables = pass_tables(module, self.lowered.assembly.weights)

        edits = [take_tables, avoid_faults, self.edits.get("flow")]
        self.flow = self._edited(self._run_to("flow", Snapshot(source, "start")), edits)
        return self.flow

    def run(self, source: Snapshot, output: str, *flags: str, step: str | None = None) -> Path:
        """`step` names the slow one that this run takes, whose progress is then reported."""
        flags = (*self.flags, f"--compile-from={source.phase}", *flags)
        if not self._verifies:
            flags += (_UNVERIFIED,)
        self.commands[source.path.name] = command_line(source.path.name, flags, output)
        limit = self.lowered.settings.time_limit
        if step is None or self._progress is silently:
            return iree_compile(source.path, output, flags, limit)
        tally = Tally(step, self._executables, source.path.parent, self._progress)
        return iree_compile(source.path, output, (*flags, *tally.flags), limit, tally.report)

    def _finish(self, source: Snapshot, path: Path) -> None:
        assert self.planned is not None
        answer = variants.answer_conditions if self._architectures > 1 else None
        code = self.run(self._edited(source, [answer]), WEIGHTLESS, step="assembled")
        self._progress("writing the file")
        weights, layout = self.lowered.assembly.weights, self.planned.weights
        embed(code, member_size(layout), member_pieces(weights, layout), path)
        if self.planned.signature.external_weights:
            write_archive(path.with_suffix(WEIGHTS_SUFFIX), weights)

    def _translate(self, source: Snapshot) -> Snapshot:
        conditions = variants.add_conditions if self._architectures > 1 else None
        sort = partial(variants.keep_own_variants, architectures=self._architectures)
        sorting = sort if self.lowered.other_kernels else None
        divisors = keep_sound_divisors if self._has_open_functions else None
        edits: list[Edit | None] = [sorting, divisors, conditions]
        if any(edits):
            source = self._edited(self._run_to("executable-sources", source), edits)
        apart = variants.keep_binaries_apart if self._architectures > 1 else None
        edits = [self.edits.get("executable-targets"), apart, self._add_plans]
        return self._edited(self._run_to("executable-targets", source, step="lowered"), edits)

    def _add_plans(self, module: ir.Module) -> None:
        exports = [exports_of(module, number) for number in range(self._architectures)]
        found = take_routines(module, self.lowered.assembly.functions, exports)
        translations = [
            Translation({name: x.file for name, x in kernels.items()}, routines, self._tables)
            for kernels, routines in zip(exports, found, strict=True)
        ]
        settings, types = self.lowered.settings, self.lowered.types
        needs = [
            settings.backend.finish(variants_for(module, position), device, types)
            for position, device in enumerate(settings.devices)
        ]
        self.planned = plan_file(self.lowered, translations, needs)
        add_host_functions(module, self.planned.signature, self.planned.plans, exports)

    def _run_to(
        self, phase: str, source: Snapshot, *flags: str, step: str | None = None
    ) -> Snapshot:
        flags = (f"--compile-to={phase}", "--emit-mlir-bytecode", *flags)
        return Snapshot(self.run(source, f"{phase}-raw.mlirbc", *flags, step=step), phase)

    def _edited(self, raw: Snapshot, edits: Sequence[Edit | None]) -> Snapshot:
        if not any(edits):
            return raw
        with new_context(), ir.Location.unknown():
            module = read_module(raw.path)
            for edit in filter(None, edits):
                edit(module)
            self._executables = count_executables(module)
            return Snapshot(write_module(module, self.folder / f"{raw.phase}.mlirbc"), raw.phase)
