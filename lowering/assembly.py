"""The code and the weights of fused modules: a kernel or a function for each `mlir_op`."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field

from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import Condition, blaming
from dotfuse.dialects.dims.requirements import Requirements
from dotfuse.dialects.errors import CompilerError, UnsupportedError
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import defined_by
from dotfuse.dialects.ir.structure import structure_key
from dotfuse.dialects.ops.movement import Append
from dotfuse.dialects.ops.nested import GetTupleElem, If, Loop, Measure, MlirOp
from dotfuse.dialects.ops.views import Reshape
from dotfuse.lowering.appends import appends_by_producer, copier_of
from dotfuse.lowering.context import new_context
from dotfuse.lowering.kernels.bindings import Argument
from dotfuse.lowering.kernels.buffers import MAX_SHORT_ELEMENTS
from dotfuse.lowering.kernels.gpu.tiling import Tuning
from dotfuse.lowering.kernels.job import Job, is_never_addressed
from dotfuse.lowering.kernels.library import KernelLibrary
from dotfuse.lowering.portable.function import Function, emit_function
from dotfuse.lowering.tensors import location_of, parts_of
from dotfuse.lowering.types import storage_dtype, types_for
from dotfuse.lowering.weights import Weight, Weights


@dataclass(frozen=True)
class Scheduled:
    """An `mlir_op` that is launches of our own kernels."""

    job: Job
    repacked: Mapping[Argument, Weight]
    """What the launches read in place of some literal inputs."""
    appends: Mapping[int, Instruction] = field(default_factory=dict)
    """By a result's number, the `append` in whose state the launches store it."""

    @property
    def kernels(self) -> list[str]:
        return [launch.symbol for launch in self.job.launches]


@dataclass(frozen=True)
class Portable:
    """An `mlir_op` that is a call of a function on tensors, whose dispatches IREE forms."""

    function: Function
    refusal: str = ""
    """Why it has no scheduled kernel, if one was wanted."""

    @property
    def fallback(self) -> str:
        """The refusal, in the words that users are told."""
        return self.refusal and f"it takes the portable route, because {self.refusal}"


class Assembly:
    """`module` holds the kernels and functions. What calls them is made from the graph."""

    def __init__(
        self,
        device: Device,
        *,
        portable: bool = False,
        tuning: Tuning | None = None,
        live: Sequence[str] = (),
        kernels_for: Device | None = None,
    ) -> None:
        """Kernels load the sizes of the `live` dimensions from a buffer, in that order.

        Where `device` stands for several, the kernels are for one of those.
        """
        self.device, self.live = device, live
        self.context = new_context()
        with self.context, ir.Location.unknown():
            self.module = ir.Module.create()
        self.weights = Weights()
        self.code: dict[Instruction, Scheduled | Portable] = {}
        """The code of each `mlir_op` that has a result, and of each `append` that needs a copy."""
        own = kernels_for or device
        self._library = None if portable else KernelLibrary(self.module, own, tuning or {}, live)
        self._functions: dict[Hashable, Function] = {}
        self._literals: dict[Instruction, Weight] = {}
        self._symbols: set[str] = set()

    def beside(self, device: Device, tuning: Tuning) -> tuple[Assembly, ir.Module]:
        """One that shares its functions and weights, and the module of that one's own kernels."""
        other = copy(self)
        with self.context, ir.Location.unknown():
            kernels = ir.Module.create()
        other.code, other._library = {}, KernelLibrary(kernels, device, tuning, self.live)
        return other, kernels

    @property
    def functions(self) -> dict[str, Function]:
        """The portable ones, by name."""
        return {function.name: function for function in self._functions.values()}

    @contextmanager
    def at_top_level(self) -> Iterator[None]:
        top = ir.InsertionPoint(self.module.body)
        with self.context, ir.Location.unknown(), top, types_for(self.device):
            yield

    def add_entry(self, name: str, main: Module) -> None:
        """Lowers every `mlir_op` under a module. No function will take the entry's name."""
        check_types(main, self.device)
        self._symbols.add(name)
        if self._library is not None:
            self._library.note_measured(main.measured_dims)
        with self.at_top_level():
            self._add(main)

    def weight_of(self, literal: Instruction) -> Weight:
        """A literal as it is. It joins the weights only if this asks for it."""
        if literal not in self._literals:
            assert isinstance(literal.op, Literal)
            self._literals[literal] = self.weights.add(literal.op.value)
        return self._literals[literal]

    def _add(self, module: Module) -> None:
        appends = appends_by_producer(module)
        stored: set[Instruction] = set()
        for value in module:
            if is_idle(value) or value in self.code or value in stored:
                continue
            match value.op:
                case MlirOp():
                    with location_of(value.origin), blaming(f"the kernel for {value.describe()}"):
                        self.code[value] = code = self._lower(value, appends.get(value, {}))
                    stored.update(code.appends.values() if isinstance(code, Scheduled) else ())
                case Append():
                    with location_of(value.origin):
                        self.code[value] = self._append(value)
                case If() | Loop():
                    for submodule in value.modules:
                        self._add(submodule)
                case Parameter() | Literal() | Return() | GetTupleElem() | Reshape() | Measure():
                    pass
                case _:
                    raise CompilerError(
                        f"{value.describe()} is in no mlir_op; run the fusion passes first"
                    )

    def _append(self, value: Instruction) -> Scheduled:
        code = self._lower(copier_of(value), {0: value})
        if not (isinstance(code, Scheduled) and code.appends and value.inputs[0].name == "@param"):
            raise UnsupportedError(f"{value.describe()} is only for a state; use concat")
        return code

    def _lower(
        self, value: Instruction, appends: Mapping[int, Instruction]
    ) -> Scheduled | Portable:
        numbers = range(len(parts_of(value.shape)) if appends else 0)
        starts = [appends[i].inputs[0].shape.elements if i in appends else 0 for i in numbers]
        job: Job | str = ""
        if self._library is not None:
            with types_for(self._library.device):
                job = self._library.job_for(value, starts)
        if isinstance(job, str) and appends:
            return self._lower(value, {})
        if isinstance(job, str):
            return Portable(self._function_for(value.modules[0]), job)
        repacked = {}
        for source in dict.fromkeys(source for launch in job.launches for source in launch.reads):
            if isinstance(source, Argument) and source.repack is not None:
                array = value.inputs[source.position].literal
                assert array is not None
                repacked[source] = self.weights.add(source.repack(array))
        return Scheduled(job, repacked, appends)

    def _function_for(self, body: Module) -> Function:
        """Equal bodies share one."""
        key = structure_key(body)
        if key not in self._functions:
            symbol = symbol_for(body.name)
            if symbol in self._symbols:
                symbol = f"{symbol}_{len(self._symbols)}"
            self._symbols.add(symbol)
            self._functions[key] = emit_function(symbol, body, self.device)
        return self._functions[key]


def standalone(body: Module, device: Device) -> ir.Module:
    """One `mlir_op` by the portable route, as a module of one public function."""
    assembly = Assembly(device, portable=True)
    with assembly.at_top_level():
        emit_function(symbol_for(body.name), body, device)
    return assembly.module


def is_idle(value: Instruction) -> bool:
    """Whether running it would give nothing: no element, and no size."""
    return value.shape.bytes == 0 and not defined_by(value.op)


def index_limits(module: Module, assembly: Assembly) -> Requirements:
    """What keeps its open tensors within reach of a GPU's indices, and a portable function's.

    A branch's or a loop's body has its own.
    """
    limits: Requirements = {}
    groups = (group for value in module for group in value.modules if group.bypass)
    exempt = {
        x
        for value in module
        if isinstance(code := assembly.code.get(value), Scheduled) and not code.job.is_staged
        for body in value.modules  # An `append` has code, but no module.
        for x in filter(is_never_addressed, body)
    }
    for value in (*module, *(x for group in groups for inner in group.walk() for x in inner)):
        if isinstance(code := assembly.code.get(value), Portable):
            limits = dict.fromkeys(code.function.limits, value.origin) | limits
        is_free = assembly.device.can(Ability.HOST_CODE) or value in exempt
        for shape in () if is_free else parts_of(value.shape):
            if isinstance(limit := shape.elements <= MAX_SHORT_ELEMENTS, Condition):
                limits.setdefault(limit, value.origin)
    return limits


def symbol_for(name: str) -> str:
    """A name that is safe as an MLIR symbol, a linker's symbol and a file name."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name)[:100]


def check_types(main: Module, device: Device) -> None:
    """Refuses a type that the device cannot store, since IREE would compile it to garbage."""
    held = device.types | {DType.F16} if DType.I16 in device.types else device.types
    for module in main.walk():
        for value in module:
            for dtype in (part.dtype for part in parts_of(value.shape)):
                if dtype is not DType.TUPLE and storage_dtype(dtype) not in held:
                    raise UnsupportedError(
                        f"{device.name} has no {dtype}, which {value.describe()} needs; "
                        "use another type there, or another target"
                    )
