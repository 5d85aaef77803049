"""Fused modules as one MLIR module: an entry function for each, over shared weights."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from iree.compiler import ir
from iree.compiler.dialects import func, scf, tensor

from dotfuse.dialects.device import Device
from dotfuse.dialects.errors import CompilerError, UnsupportedError
from dotfuse.dialects.ir.builtins import Literal, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.structure import structure_key
from dotfuse.dialects.ops.nested import GetTupleElem, If, Loop, MlirOp
from dotfuse.dialects.ops.views import Reshape
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels.gpu.tiling import Tuning
from dotfuse.lowering.kernels.library import KernelLibrary
from dotfuse.lowering.portable.function import emit_function
from dotfuse.lowering.tensors import apart, empty_like, location_of, parts_of, reshape
from dotfuse.lowering.types import storage_dtype, tensor_type
from dotfuse.lowering.weights import Weights


class Assembly:
    """Each `mlir_op` becomes a dispatch of a scheduled kernel, or a call of a portable function."""

    def __init__(
        self,
        device: Device,
        *,
        portable: bool = False,
        tuning: Tuning | None = None,
    ) -> None:
        self.device = device
        self.context = ir.Context()
        with self.context, ir.Location.unknown():
            self.module = ir.Module.create()
            self.weights = Weights(self.module)
            self._library = None if portable else KernelLibrary(self.module, device, tuning or {})
        self.kernels: dict[Instruction, Sequence[str]] = {}
        """The dispatches of each `mlir_op` that has a scheduled kernel."""
        self.functions: dict[Instruction, str] = {}
        """The function of each other one. Equal ones share it."""
        self.refusals = self._library.refusals if self._library else {}
        """By its submodule's name, why an `mlir_op` has no scheduled kernel."""
        self._by_structure: dict[Hashable, ir.OpView] = {}
        self._symbols: set[str] = set()

    @contextmanager
    def at_top_level(self) -> Iterator[None]:
        with self.context, ir.Location.unknown(), ir.InsertionPoint(self.module.body):
            yield

    def add_entry(self, name: str, main: Module) -> None:
        """A public function that takes the parameters in the order that they stand."""
        check_types(main, self.device)
        shapes = main.get_parameter_shapes()
        self._symbols.add(name)
        with self.at_top_level():
            sides = shapes.values(), main.get_output_shapes()
            entry = func.FuncOp(name, tuple(list(map(tensor_type, side)) for side in sides))
            with ir.InsertionPoint(entry.add_entry_block()):
                arguments = dict(zip(shapes, entry.arguments, strict=True))
                func.ReturnOp(self._emit(main, [arguments[name] for name in sorted(shapes)]))

    def _emit(self, module: Module, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        """A module's instructions at the insertion point. Literals appear when first used."""
        values = {
            x: [argument] for x, argument in zip(module.bound_parameters, arguments, strict=True)
        }

        def parts(value: Instruction) -> list[ir.Value]:
            if value not in values:
                assert isinstance(value.op, Literal)
                array = value.op.value
                values[value] = [
                    self.weights.load(array) if array.size else empty_like(value.shape)
                ]
            return values[value]

        for value in module:
            if value in values or isinstance(value.op, Literal | Return):
                continue
            with location_of(value.origin):
                values[value] = self._lower(value, parts)
        return [part for result in module.results for part in parts(result)]

    def _lower(
        self, value: Instruction, parts: Callable[[Instruction], list[ir.Value]]
    ) -> list[ir.Value]:
        def value_of(x: Instruction) -> ir.Value:
            return parts(x)[0]

        if not value.shape.bytes:
            return list(map(empty_like, parts_of(value.shape)))
        match value.op:
            case GetTupleElem(index):
                return [parts(value.inputs[0])[index]]
            case Reshape():
                return [reshape(value_of(value.inputs[0]), value.shape.lens)]
            case MlirOp():
                return self._dispatch(value, value_of)
            case If():
                return self._branch(value, *map(value_of, value.inputs))
            case Loop(carried):
                return self._loop(value, carried, *map(value_of, value.inputs))
        raise CompilerError(f"{value.describe()} is in no mlir_op; run the fusion passes first")

    def _dispatch(
        self, value: Instruction, value_of: Callable[[Instruction], ir.Value]
    ) -> list[ir.Value]:
        (body,) = value.modules
        if self._library is not None:
            results = self._library.dispatch(value, value_of, self.weights.load)
            if results is not None:
                self.kernels[value] = self._library.symbols[body.name]
                return results
        key = structure_key(body)
        if key not in self._by_structure:
            with self.at_top_level(), location_of(value.origin):
                function = emit_function(self._new_symbol(body.name), body, self.device)
                function.attributes["sym_visibility"] = ir.StringAttr.get("private")
                for mark in ("no_inline", "noinline"):  # MLIR's spelling, and IREE's.
                    function.attributes[mark] = ir.UnitAttr.get()
                self._by_structure[key] = function
        function = self._by_structure[key]
        self.functions[value] = function.name.value
        # IREE merges two arguments of a function if it sees any one call pass one value for both.
        return list(func.CallOp(function, [apart(value_of(x)) for x in value.inputs]).results)

    def _branch(self, value: Instruction, flag: ir.Value, *inputs: ir.Value) -> list[ir.Value]:
        kinds = list(map(tensor_type, value.shape.parts))
        branch = scf.IfOp(_holds(flag), kinds, has_else=True)
        for block, module in zip(
            (branch.then_block, branch.else_block), value.modules, strict=True
        ):
            with ir.InsertionPoint(block):
                scf.yield_(self._emit(module, inputs))
        return list(branch.results)

    def _loop(
        self, value: Instruction, carried: int, flag: ir.Value, *inputs: ir.Value
    ) -> list[ir.Value]:
        initial = [_holds(flag), *inputs[:carried]]
        kinds = [x.type for x in initial]
        loop = scf.WhileOp(kinds, initial)
        with ir.InsertionPoint(test := loop.before.blocks.append(*kinds)):
            scf.condition(test.arguments[0], list(test.arguments))
        with ir.InsertionPoint(body := loop.after.blocks.append(*kinds)):
            flag, *state = self._emit(value.modules[0], [*body.arguments[1:], *inputs[carried:]])
            scf.yield_([_holds(flag), *state])
        return list(loop.results[1:])

    def _new_symbol(self, name: str) -> str:
        symbol = symbol_for(name)
        if symbol in self._symbols:
            symbol = f"{symbol}_{len(self._symbols)}"
        self._symbols.add(symbol)
        return symbol


def standalone(body: Module, device: Device) -> ir.Module:
    """One `mlir_op` by the portable route, as a module of one public function."""
    assembly = Assembly(device, portable=True)
    with assembly.at_top_level():
        emit_function(symbol_for(body.name), body, device)
    return assembly.module


def symbol_for(name: str) -> str:
    """A name that is safe as an MLIR symbol, a linker's symbol and a file name."""
    return re.sub(r"[^A-Za-z0-9]+", "_", name)[:100]


def check_types(main: Module, device: Device) -> None:
    """Refuses a type that the device cannot store, since IREE would compile it to garbage."""
    for module in main.walk():
        for value in module:
            for dtype in (part.dtype for part in parts_of(value.shape)):
                if dtype is not DType.TUPLE and storage_dtype(dtype) not in device.types:
                    raise UnsupportedError(
                        f"{device.name} has no {dtype}, which {value.describe()} needs; "
                        "use another type there, or another target"
                    )


def _holds(flag: ir.Value) -> ir.Value:
    return scalar.widen(tensor.extract(flag, []), DType.BOOL)
