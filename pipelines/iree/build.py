"""From MLIR to a `.vmfb`: IREE's pipeline in a few runs, with edits between them.

Dispatches are formed while each portable `mlir_op` is a function of its own. So IREE fuses nothing
across `mlir_op`s, equal ones are formed once, and each dispatch is named after its `mlir_op`.
Weights are only names until the last run.
"""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import get_args

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from dotfuse.dialects.costs import byte_count, operation_count
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.lowering.tensors import nested_ops, parts_of
from dotfuse.pipelines.backends.base import Phase
from dotfuse.pipelines.iree.faults import avoid_faults
from dotfuse.pipelines.iree.parameters import write_archive
from dotfuse.pipelines.iree.process import IreeError, command_line, iree_compile, write_module
from dotfuse.pipelines.iree.variants import add_conditions, answer_conditions
from dotfuse.pipelines.lowered import Lowered, mlir_ops
from dotfuse.pipelines.replay import add_replays
from dotfuse.pipelines.settings import Settings
from dotfuse.runtime.archive import WEIGHTS_SUFFIX
from dotfuse.runtime.signature import MlirOpRecord, Signature, needs_of

EMBEDDED_WEIGHTS_LIMIT = 400 * 2**20
"""More bytes of weights go beside the file, since IREE needs thrice their size to embed them."""
_BYTECODE = "--emit-mlir-bytecode"
_FLAGS = (
    "--iree-input-demote-f64-to-f32=false",
    "--iree-opt-const-eval=false",  # The passes have folded every constant already.
    "--iree-opt-const-expr-hoisting=false",
    "--iree-global-opt-enable-attention-v-transpose=false",  # It breaks a generic of three results.
    "--iree-vm-bytecode-module-strip-source-map",
)
_SIMPLE_REDUCTIONS = ["--iree-codegen-llvmgpu-use-reduction-vector-distribution=false"]
"""For when IREE cannot spread a reduction of gathers over a subgroup."""


def flags_for(settings: Settings) -> list[str]:
    return [*_FLAGS, *settings.backend.flags]


class Build:
    """The steps, in order. Each takes the file that the one before left in a scratch folder."""

    def __init__(self, lowered: Lowered, folder: Path) -> None:
        self.lowered, self.folder = lowered, folder
        self.commands: dict[str, str] = {}
        """By the file that it read, each command that has run."""
        self.flags = flags_for(lowered.settings)
        self.edits = _codegen_edits(lowered.settings)
        """By the phase of IREE that each follows, in order."""

    def form_dispatches(self) -> Path:
        """Runs to the end of IREE's flow phase, and inlines the portable functions."""
        assembly = self.lowered.assembly
        source = write_module(assembly.module, self.folder / "module.mlirbc")
        formed = self.run(source, "flow-raw.mlirbc", "--compile-to=flow", _BYTECODE)
        with _editing(formed, flow := self.folder / "flow.mlirbc") as module:
            dispatched = _inline(module, set(assembly.functions.values()))
            avoid_faults(module)
            if edit := self.edits.get("flow"):
                edit(module)
            self.signature = _signature(self.lowered, dispatched)
            _reflect(module, "main", self.signature.reflection())
            if not self.signature.external_weights:
                assembly.weights.reserve(module)
        return flow

    def generate_code(self, source: Path, *flags: str) -> Path:
        """Runs to the end of the hal phase, a second time if a simpler schedule may help."""
        try:
            return self._generate_code(source, flags)
        except IreeError as error:
            if "failed to distribute" not in error.log:
                raise
        self.flags += _SIMPLE_REDUCTIONS
        return self._generate_code(source, flags)

    def _generate_code(self, source: Path, flags: Sequence[str]) -> Path:
        start = "--compile-from=flow"
        for phase, edit in self.edits.items():
            if phase == "flow":
                continue
            raw = self.run(source, f"{phase}-raw.mlirbc", start, f"--compile-to={phase}", _BYTECODE)
            with _editing(raw, source := self.folder / f"{phase}.mlirbc") as module:
                edit(module)
            start = f"--compile-from={phase}"
        return self.run(source, "hal-raw.mlirbc", start, "--compile-to=hal", _BYTECODE, *flags)

    def write_file(self, raw: Path, path: Path) -> None:
        """Adds the replay functions and the weights. Large weights go beside the file."""
        weights = self.lowered.assembly.weights
        add_replays(raw, hal := self.folder / "hal.mlirbc")
        with _editing(hal, hal) as module:
            weights.fill(module)
            if len(self.lowered.settings.devices) > 1:
                answer_conditions(module)
        del module  # It holds a copy of the weights.
        shutil.move(self.run(hal, "model.vmfb", "--compile-from=hal"), path)
        if self.signature.external_weights:
            write_archive(path.with_suffix(WEIGHTS_SUFFIX), weights)

    def run(self, source: Path, output: str, *flags: str) -> Path:
        flags = (*self.flags, *flags)
        self.commands[source.name] = command_line(source.name, flags, output)
        return iree_compile(source, output, flags, self.lowered.settings.time_limit)


def _codegen_edits(settings: Settings) -> dict[str, Callable[[ir.Module], None]]:
    edits = settings.backend.edits(settings.device)
    if len(settings.devices) > 1:
        first = edits.get("executable-sources", lambda module: None)

        def prepare_variants(module: ir.Module) -> None:
            first(module)
            add_conditions(module)

        edits["executable-sources"] = prepare_variants
    return {phase: edits[phase] for phase in get_args(Phase) if phase in edits}


@contextmanager
def _editing(source: Path, target: Path) -> Iterator[ir.Module]:
    with ir.Context(), ir.Location.unknown():
        yield (module := ir.Module.parse(source.read_bytes()))
        write_module(module, target)


def _signature(lowered: Lowered, dispatched: Mapping[str, list[str]]) -> Signature:
    modules = (module for program in lowered.programs for module in program.modules)
    types = {part.dtype for module in modules for x in module for part in parts_of(x.shape)}
    needs = tuple(needs_of(device, types) for device in lowered.settings.devices)

    def record(op: Instruction) -> MlirOpRecord:
        function = lowered.assembly.functions.get(op, "")
        names = lowered.assembly.kernels.get(op) or dispatched.get(function, ())
        root, costs = op.op.attributes()["op"].name, (operation_count(op), byte_count(op))
        return MlirOpRecord(op.modules[0].name, root, op.origin, tuple(names), *costs)

    entries = tuple(
        replace(entry, mlir_ops=tuple(map(record, mlir_ops(program))))
        for entry, program in zip(lowered.entries, lowered.programs, strict=True)
    )
    return Signature(entries, needs, lowered.assembly.weights.size > EMBEDDED_WEIGHTS_LIMIT)


def _functions(module: ir.Module) -> dict[str, ir.OpView]:
    found = (op for op in module.body.operations if op.operation.name == "util.func")
    return {op.attributes["sym_name"].value: op for op in found}


def _inline(module: ir.Module, portable: Collection[str]) -> dict[str, list[str]]:
    """Removes all that kept dispatches apart. Gives those of each portable function."""
    dispatched: dict[str, list[str]] = defaultdict(list)
    for name, function in _functions(module).items():
        if name in portable:
            del function.attributes["inlining_policy"]
        for op in nested_ops(function):
            if op.name == "flow.dispatch":
                dispatched[name].append(op.attributes["entry_points"][0].value[-1])
            elif op.name == "util.optimization_barrier":
                op.result.replace_all_uses_with(op.operands[0])
                op.erase()
    PassManager.parse("builtin.module(inline{default-pipeline=},symbol-dce)").run(module.operation)
    return dispatched


def _reflect(module: ir.Module, function: str, entries: Mapping[str, str]) -> None:
    attributes = _functions(module)[function].attributes
    merged = {entry.name: entry.attr for entry in attributes["iree.reflection"]}
    merged |= {key: ir.StringAttr.get(text) for key, text in entries.items()}
    attributes["iree.reflection"] = ir.DictAttr.get(merged)
