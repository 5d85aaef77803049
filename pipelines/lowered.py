"""Programs after the passes, with their kernels and weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from iree.compiler import ir

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.interface import add_size_parameters
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.nested import MlirOp
from dotfuse.dialects.program import Program
from dotfuse.lowering.assembly import Assembly, Portable, standalone
from dotfuse.lowering.tensors import parts_of
from dotfuse.lowering.whole import whole_module
from dotfuse.pipelines.iree.edits import set_target
from dotfuse.pipelines.settings import Settings
from dotfuse.runtime.signature import Specialization


class Lowered:
    """`program` is the fused graph, `mlir` its module, and `modules` each `mlir_op` alone."""

    def __init__(
        self, programs: Sequence[Program], entries: Sequence[Specialization], settings: Settings
    ) -> None:
        self.programs, self.entries, self.settings = list(programs), list(entries), settings
        # A state's sizes change at each step, and so must not be part of a recording.
        live = list({dim.name: None for entry in entries if entry.state for dim in entry.dims})
        self.assembly = Assembly(
            settings.device,
            portable=settings.portable,
            tuning=settings.tuning,
            live=live,
            kernels_for=settings.devices[0],
        )
        others = () if settings.portable else settings.devices[1:]
        beside = [self.assembly.beside(device, settings.tuning) for device in others]
        self.other_kernels = [kernels for _, kernels in beside]
        """A module for each device after the first, if kernels are scheduled."""
        distinct = [self.assembly, *(assembly for assembly, _ in beside)]
        self.assemblies = distinct if beside else distinct * len(settings.devices)
        """One for each device."""
        for assembly in distinct:
            for name, main in self.mains.items():
                assembly.add_entry(name, main)
        set_target(self.assembly.module, settings.devices)

    @property
    def program(self) -> Program:
        return self.programs[0]

    @property
    def mains(self) -> dict[str, Module]:
        """The graph of each of the file's functions."""
        pairs = zip(self.entries, self.programs, strict=True)
        return {entry.function: program.get_main_module() for entry, program in pairs}

    @property
    def types(self) -> set[DType]:
        """The element types of all the programs' values."""
        modules = (module for program in self.programs for module in program.modules)
        return {part.dtype for module in modules for x in module for part in parts_of(x.shape)}

    @property
    def mlir(self) -> str:
        """Weights appear as named parameters. Scheduled kernels are those of the first device."""
        module = whole_module(self.assembly, self.mains)
        if self.other_kernels:
            set_target(module, self.settings.devices[:1])
        return as_text(module)

    @property
    def fallbacks(self) -> dict[str, str]:
        """By its name, why an `mlir_op` has no scheduled kernel, where one was wanted."""
        code = (item for assembly in self.assemblies for item in assembly.code.items())
        portable = {op: x for op, x in code if isinstance(x, Portable)}
        return {op.modules[0].name: x.fallback for op, x in portable.items() if x.refusal}

    @cached_property
    def modules(self) -> dict[str, str]:
        """By name, each `mlir_op` of `program` as a standalone module of tosa and linalg."""
        return {op.modules[0].name: self.standalone(op) for op in mlir_ops(self.program)}

    def standalone(self, op: Instruction) -> str:
        module = standalone(op.modules[0], self.settings.device)
        set_target(module, self.settings.devices)
        return as_text(module)

    def find(self, name: str) -> Instruction:
        """The `mlir_op` whose module has this name, or that holds the node with this name."""
        ops = list(mlir_ops(self.program))
        named = [op for op in ops if op.modules[0].name == name]
        if found := named or [op for op in ops if name in op.origin]:
            return found[0]
        example = f", such as {ops[0].modules[0].name}" if ops else ""
        raise InputError(f"no mlir_op is named {name!r}; the stage 'fused' shows them{example}")

    def alone(self, op: Instruction) -> Lowered:
        """One `mlir_op` as a whole program. Its literal inputs stay literals.

        An open dimension that is the length of no input's axis gets an unused input to give it.
        """
        main = Module("main")
        inputs = [
            main.add_parameter(f"input_{position}", x.shape)
            if x.literal is None
            else main.add_instruction(x.op)
            for position, x in enumerate(op.inputs)
        ]
        main.add_instruction(op.op, *inputs, modules=op.modules, origin=op.origin)
        add_size_parameters(main)
        return Lowered([Program(main)], [Specialization.of(main)], self.settings)


def mlir_ops(program: Program) -> Iterator[Instruction]:
    return (x for module in program.modules for x in module if isinstance(x.op, MlirOp))


def as_text(module: ir.Module | ir.Operation) -> str:
    return str(module.operation.get_asm(large_elements_limit=64))
