"""Finding and changing the parts of a module between two runs of IREE."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iree.compiler import ir

from dotfuse.dialects.device import Device
from dotfuse.pipelines.backends import BACKENDS


def top_level(module: ir.Module, name: str) -> list[ir.Operation]:
    """The ops of one kind in the module's body."""
    return [op for op in children(module.operation) if op.name == name]


def children(op: ir.Operation) -> list[ir.Operation]:
    """The ops in the first block of an op."""
    return [view.operation for view in op.regions[0].blocks[0]]


def symbol_of(op: ir.Operation) -> str:
    return str(op.attributes["sym_name"].value)


def variants_of(module: ir.Module) -> Iterator[ir.Operation]:
    """The code of each executable for each architecture, from the phase `executable-sources` on."""
    for executable in top_level(module, "hal.executable"):
        yield from (op for op in children(executable) if op.name == "hal.executable.variant")


def variants_for(module: ir.Module, architecture: int) -> list[ir.Operation]:
    """The variants for one architecture, which is a position in the module's target."""
    return [children(x)[architecture] for x in top_level(module, "hal.executable")]


@dataclass(frozen=True)
class Export:
    """One kernel, for one architecture."""

    executable: str
    variant: str
    op: ir.Operation

    @property
    def file(self) -> str:
        """The member of the `.vmfb` in which IREE will store it."""
        suffix = ".so" if self.variant.startswith("embedded_elf") else ".fb"
        return re.sub(r"\W", "_", f"{self.executable}_{self.variant}", flags=re.ASCII) + suffix


def exports_of(module: ir.Module, architecture: int) -> dict[str, Export]:
    """Each kernel by its name. The architecture is a position in the module's target."""
    exports = {}
    for executable in top_level(module, "hal.executable"):
        variant = children(executable)[architecture]
        for op in children(variant):
            if op.name == "hal.executable.export":
                exports[symbol_of(op)] = Export(symbol_of(executable), symbol_of(variant), op)
    return exports


def set_target(module: ir.Module | ir.Operation, devices: Sequence[Device]) -> None:
    """Names the devices in the module, which then needs no target flag."""
    backend = BACKENDS[devices[0].api]
    variants = ", ".join(map(backend.executable_target, devices))
    text = f'[#hal.device.target<"{backend.driver}", [{variants}]> : !hal.device]'
    module.operation.attributes["hal.device.targets"] = ir.Attribute.parse(text, module.context)


def set_schedule(
    root: ir.Operation, *, tiles: str, pipeline: str, threads: int, subgroup_size: int | None = None
) -> None:
    """Tells IREE how to compile the dispatch around an op, in place of its own choice."""
    subgroups = "" if subgroup_size is None else f" subgroup_size = {subgroup_size}"
    root.attributes["compilation_info"] = ir.Attribute.parse(
        f"#iree_codegen.compilation_info<lowering_config = {tiles}, "
        "translation_info = #iree_codegen.translation_info<"
        f"pipeline = {pipeline} workgroup_size = [{threads}, 1, 1]{subgroups}>>"
    )
