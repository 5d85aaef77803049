"""Finding what IREE made of the portable functions, whose dispatches it forms itself."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import hal

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.tensors import nested_ops
from dotfuse.lowering.weights import Weight, Weights
from dotfuse.pipelines.iree.edits import Export, children, symbol_of, top_level
from dotfuse.pipelines.planning.graph import Routine
from dotfuse.runtime.plan import Command, Copy, Fill, Launch, Place

# What else a function may hold. None of these touches a tensor's data.
_BOOKKEEPING = re.compile(
    r"arith\.constant|hal\.(element_type|encoding_type|buffer_view\.assert)"
    r"|stream\.(timepoint\.(join|immediate)|resource\.dealloca|yield)"
)
_TABLE_TYPES = ("f16", "f32", "f64", "i8", "i16", "i32", "i64")


class _Irregular(Exception):
    """The function is not a fixed list of commands."""


def pass_tables(module: ir.Module, weights: Weights) -> dict[str, list[Weight]]:
    """Makes each function's constant tensors its last arguments, at the end of the phase `flow`.

    So they become weights like any other. Gives those of each function.
    """
    values = {
        symbol_of(op): op.attributes["initial_value"]
        for op in top_level(module, "util.global")
        if "initial_value" in op.attributes and "is_mutable" not in op.attributes
    }
    view, tables = ir.Type.parse("!hal.buffer_view"), {}
    for function in _public_functions(module):
        entry, passed = function.regions[0].blocks[0], []
        for load in (op for op in nested_ops(function) if op.name == "util.global.load"):
            value = values.get(load.attributes["global"].value)
            if isinstance(value, ir.DenseElementsAttr) and _is_storable(value.type):
                dtype = DType.of(str(value.type.element_type)).numpy
                passed.append(weights.add(np.asarray(value).view(dtype)))
                argument, kind = entry.add_argument(view, load.location), load.result.type
                with ir.InsertionPoint.at_block_begin(entry):
                    table = hal.TensorImportOp(kind, argument, ir.TypeAttr.get(kind), [])
                load.result.replace_all_uses_with(table.result)
                load.erase()
        results = function.attributes["function_type"].value.results
        kind = ir.FunctionType.get([argument.type for argument in entry.arguments], results)
        function.attributes["function_type"] = ir.TypeAttr.get(kind)
        tables[symbol_of(function)] = passed
    return tables


def take_routines(
    module: ir.Module, exports: Sequence[Mapping[str, Export]]
) -> list[dict[str, Routine]]:
    """Removes each function that is a fixed list of commands, and gives it for each architecture.

    The module is at the end of the phase `executable-targets`, where grids are known.
    """
    found: list[dict[str, Routine]] = [{} for _ in exports]
    for function in _public_functions(module):
        try:
            read = [_Reader(function, kernels).routine() for kernels in exports]
        except _Irregular:
            continue
        for routines, routine in zip(found, read, strict=True):
            routines[symbol_of(function)] = routine
        function.erase()
    return found


def _public_functions(module: ir.Module) -> list[ir.Operation]:
    return [op for op in top_level(module, "util.func") if "iree.abi.stub" in op.attributes]


def _is_storable(kind: ir.Type) -> bool:
    return str(kind.element_type) in _TABLE_TYPES


class _Reader:
    """Follows a function in IREE's `stream` dialect."""

    def __init__(self, function: ir.Operation, exports: Mapping[str, Export]) -> None:
        if len(function.regions[0].blocks) != 1:
            raise _Irregular
        self._function, self._exports = function, exports
        arguments = function.regions[0].blocks[0].arguments
        self._arguments = len(arguments)
        self._places = {value: Place(slot) for slot, value in enumerate(arguments)}
        self._blocks: list[int] = []
        self._stages: list[tuple[Command, ...]] = []

    def routine(self) -> Routine:
        *body, end = children(self._function)
        for op in body:
            self._follow(op)
        results = tuple(map(self._places.__getitem__, end.operands))
        return Routine(tuple(self._blocks), tuple(self._stages), results)

    def _follow(self, op: ir.Operation) -> None:
        places, view = self._places, op.opview
        match op.name.removeprefix("stream."):
            case "tensor.import" | "tensor.export":
                places[op.results[0]] = places[view.source]
            case "resource.alloca":
                places[op.results[0]] = Place(self._arguments + len(self._blocks))
                self._blocks.append(_integer(view.storage_size))
            case "resource.subview":
                places[op.results[0]] = self._at(view.source, view.source_offset)
            case "timepoint.await":
                places.update(
                    zip(op.results, map(places.__getitem__, view.resource_operands), strict=True)
                )
            case "util.optimization_barrier":
                pairs = zip(op.results, op.operands, strict=True)
                places.update((kept, places[given]) for kept, given in pairs if given in places)
            case "cmd.execute":
                captured = map(places.__getitem__, view.resource_operands)
                places.update(zip(op.regions[0].blocks[0].arguments, captured, strict=True))
                for inner in children(op):
                    self._follow(inner)
            case "cmd.concurrent":
                self._stages.append(tuple(map(self._command, children(op)[:-1])))
            case _ if not _BOOKKEEPING.fullmatch(op.name):
                self._stages.append((self._command(op),))

    def _command(self, op: ir.Operation) -> Command:
        view = op.opview
        match op.name:
            case "stream.cmd.dispatch":
                export = self._exports[op.attributes["entry_points"][0].value[-1]]
                return Launch(
                    file=export.file,
                    kernel=symbol_of(export.op),
                    grid=tuple(map(_integer, children(export.op)[-1].operands)),
                    buffers=tuple(map(self._at, view.resources, view.resource_offsets)),
                    sizes=tuple(map(_integer, view.resource_lengths)),
                    constants=tuple(_integer(x) % (1 << 32) for x in view.uniform_operands),
                )
            case "stream.cmd.fill":
                bits, size = view.value.type.width, _integer(view.target_length)
                pattern = _integer(view.value) % (1 << bits)
                return Fill(self._at(view.target, view.target_offset), size, pattern, bits // 8)
            case "stream.cmd.copy":
                source = self._at(view.source, view.source_offset)
                return Copy(
                    source, self._at(view.target, view.target_offset), _integer(view.length)
                )
        raise _Irregular

    def _at(self, resource: ir.Value, offset: ir.Value) -> Place:
        return self._places[resource].moved(_integer(offset))


def _integer(value: ir.Value) -> int:
    match getattr(value.owner, "name", None):
        case "arith.constant":
            return int(value.owner.attributes["value"].value)
        case "util.optimization_barrier":
            return _integer(value.owner.operands[value.result_number])
    raise _Irregular
