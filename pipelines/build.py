"""From MLIR to a `.vmfb`, in three runs of IREE.

The first forms dispatches while each portable `mlir_op` is a function of its own, and the weights
are only names. So IREE fuses nothing across `mlir_op`s, equal ones are formed once, and each
dispatch is named after its `mlir_op`. The second gets those functions inlined and the weights,
and generates code. The third gets the replay functions too, and writes the file.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from dotfuse.dialects.costs import byte_count, operation_count
from dotfuse.dialects.instruction import Instruction
from dotfuse.lowering.tensors import parts_of
from dotfuse.pipelines.iree import command_line, iree_compile, write_module
from dotfuse.pipelines.iree_faults import avoid_faults, nested_ops
from dotfuse.pipelines.iree_target import flags_for
from dotfuse.pipelines.lowered import Lowered, mlir_ops
from dotfuse.pipelines.parameters import write_archive
from dotfuse.pipelines.replay import add_replays
from dotfuse.pipelines.variants import add_conditions, answer_conditions
from dotfuse.runtime.signature import MlirOpRecord, Signature, needs_of

Progress: TypeAlias = Callable[[str], None]

EMBEDDED_WEIGHTS_LIMIT = 400 * 2**20
"""More bytes of weights go beside the file, since IREE needs thrice their size to embed them."""
_INLINE = "builtin.module(inline{default-pipeline=},symbol-dce)"
_VARIANTS = "executable-sources"
_BYTECODE = "--emit-mlir-bytecode"


class Build:
    """The steps, in order. Each leaves its file in a scratch folder."""

    def __init__(self, lowered: Lowered, folder: Path) -> None:
        self.lowered, self.folder = lowered, folder
        self.commands: dict[str, str] = {}
        """By the file that it read, each command that has run."""

    def form_dispatches(self) -> ir.Module:
        """The module at the end of IREE's flow phase, in a context of its own."""
        source = write_module(self.lowered.assembly.module, self.folder / "module.mlirbc")
        formed = self.run(source, "formed.mlirbc", "--compile-to=flow", _BYTECODE)
        with ir.Context(), ir.Location.unknown():
            module = ir.Module.parse(formed.read_bytes())
            portable = set(self.lowered.assembly.functions.values())
            dispatched = {
                name: _open_up(op) for name, op in _functions(module).items() if name in portable
            }
            PassManager.parse(_INLINE).run(module.operation)
            avoid_faults(module, self.lowered.settings.device)
            _reflect(module, "main", _signature(self.lowered, dispatched).reflection())
        return module

    def add_weights(self, module: ir.Module, archive: Path) -> Path:
        """Embeds them in the module, or if they are large writes them to the archive."""
        weights = self.lowered.assembly.weights
        if _has_large_weights(self.lowered):
            write_archive(archive, weights)
        else:
            with module.context, ir.Location.unknown():
                weights.embed(module)
        return self.write_flow(module)

    def write_flow(self, module: ir.Module) -> Path:
        return write_module(module, self.folder / "flow.mlirbc")

    def generate_code(self, source: Path, *flags: str) -> Path:
        start = "--compile-from=flow"
        if len(self.lowered.settings.devices) > 1:
            source = self.run(
                source, "variants.mlirbc", start, f"--compile-to={_VARIANTS}", _BYTECODE
            )
            source = add_conditions(source, self.folder / "conditions.mlirbc")
            start = f"--compile-from={_VARIANTS}"
        return self.run(source, "hal.mlirbc", start, "--compile-to=hal", _BYTECODE, *flags)

    def write_file(self, hal: Path) -> Path:
        if len(self.lowered.settings.devices) > 1:
            hal = answer_conditions(hal, self.folder / "answers.mlirbc")
        add_replays(hal, replays := self.folder / "replays.mlirbc")
        return self.run(replays, "model.vmfb", "--compile-from=hal")

    def run(self, source: Path, output: str, *flags: str) -> Path:
        settings = self.lowered.settings
        flags = (*flags_for(settings.device), *flags)
        self.commands[source.name] = command_line(source.name, flags, output)
        return iree_compile(source, output, flags, settings.time_limit)


def _has_large_weights(lowered: Lowered) -> bool:
    return lowered.assembly.weights.size > EMBEDDED_WEIGHTS_LIMIT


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
    return Signature(entries, needs, _has_large_weights(lowered))


def _functions(module: ir.Module) -> dict[str, ir.OpView]:
    found = (op for op in module.body.operations if op.operation.name == "util.func")
    return {op.attributes["sym_name"].value: op for op in found}


def _open_up(function: ir.OpView) -> list[str]:
    """Removes what kept a portable function's dispatches apart, and gives their names."""
    del function.attributes["inlining_policy"]
    names = []
    for op in nested_ops(function):
        if op.name == "flow.dispatch":
            names.append(op.attributes["entry_points"][0].value[-1])
        elif op.name == "util.optimization_barrier":
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
    return names


def _reflect(module: ir.Module, function: str, entries: Mapping[str, str]) -> None:
    attributes = _functions(module)[function].attributes
    merged = {entry.name: entry.attr for entry in attributes["iree.reflection"]}
    merged |= {key: ir.StringAttr.get(text) for key, text in entries.items()}
    attributes["iree.reflection"] = ir.DictAttr.get(merged)
