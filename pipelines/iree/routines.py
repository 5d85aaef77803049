"""Finding what IREE made of the portable functions, whose dispatches it forms itself."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import hal

from dotfuse.dialects.dims import is_open, maximum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.portable.function import Function
from dotfuse.lowering.tensors import nested_ops
from dotfuse.lowering.weights import Weight, Weights
from dotfuse.pipelines.iree.arithmetic import Integers, Unreadable, is_arithmetic
from dotfuse.pipelines.iree.edits import Export, children, symbol_of, top_level
from dotfuse.pipelines.planning.graph import Routine
from dotfuse.runtime.plan import Command, Copy, Fill, Launch, Place

# What else a function may hold. None of these touches a tensor's data.
_BOOKKEEPING = re.compile(
    r"hal\.(element_type|encoding_type|buffer_view\.assert)"
    r"|stream\.(timepoint\.(join|immediate)|resource\.dealloca|yield)"
)
_WRITE_ACCESS = 2
_TABLE_TYPES = ("f16", "f32", "f64", "i8", "i16", "i32", "i64")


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
    module: ir.Module, functions: Mapping[str, Function], exports: Sequence[Mapping[str, Export]]
) -> list[dict[str, Routine]]:
    """Removes each function that is a fixed list of commands, and gives it for each architecture.

    The module is at the end of the phase `executable-targets`, where grids are known.
    """
    found: list[dict[str, Routine]] = [{} for _ in exports]
    for function in _public_functions(module):
        emitted = functions[symbol_of(function)]
        try:
            read = [_Reader(function, emitted, kernels).routine() for kernels in exports]
        except Unreadable:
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
    """Follows a function in IREE's `stream` dialect, or raises Unreadable."""

    def __init__(
        self, function: ir.Operation, emitted: Function, exports: Mapping[str, Export]
    ) -> None:
        if len(function.regions[0].blocks) != 1:
            raise Unreadable
        self._function, self._exports = function, exports
        arguments = list(function.regions[0].blocks[0].arguments)
        sizes = slice(len(emitted.inputs), len(emitted.inputs) + len(emitted.dims))
        self._integers = Integers(zip(arguments[sizes], emitted.dims, strict=True))
        del arguments[sizes]
        self._shapes = dict(zip(arguments, emitted.inputs, strict=False))  # Tables follow.
        self._arguments = len(arguments)
        self._places = {value: Place(slot) for slot, value in enumerate(arguments)}
        self._blocks: list[int] = []
        self._growing: set[int] = set()
        self._pieces: dict[Place, Place] = {}
        """The block of its own that stands for each place at an open offset."""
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
            case "tensor.import":
                places[op.results[0]] = places[view.source]
            case "tensor.export":
                size = self._size(view.source_size)
                places[op.results[0]] = self._used(places[view.source], size)
            case "hal.buffer_view.dim":
                lens = self._shapes[view.buffer_view].lens
                self._integers[op.results[0]] = lens[op.attributes["index"].value]
            case "resource.alloca":
                size = self._size(view.storage_size)
                places[op.results[0]] = self._new_block(None if is_open(size) else size)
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
            case _ if not (is_arithmetic(op) or _BOOKKEEPING.fullmatch(op.name)):
                self._stages.append((self._command(op),))

    def _command(self, op: ir.Operation) -> Command:
        view = op.opview
        match op.name:
            case "stream.cmd.dispatch":
                return self._launch(op)
            case "stream.cmd.fill":
                bits, size = view.value.type.width, self._size(view.target_length)
                if is_open(pattern := self._integers[view.value]):
                    raise Unreadable
                target = self._used(self._at(view.target, view.target_offset), size, True)
                return Fill(target, size, pattern % (1 << bits), bits // 8)
            case "stream.cmd.copy":
                size = self._size(view.length)
                source = self._used(self._at(view.source, view.source_offset), size)
                target = self._used(self._at(view.target, view.target_offset), size, True)
                return Copy(source, target, size)
        raise Unreadable

    def _launch(self, op: ir.Operation) -> Launch:
        view, export = op.opview, self._exports[op.attributes["entry_points"][0].value[-1]]
        _device, *workload = export.op.regions[0].blocks[0].arguments
        counts = Integers(
            zip(workload, map(self._integers.__getitem__, view.workload), strict=True)
        )
        words = map(self._integers.__getitem__, view.uniform_operands)
        places = map(self._at, view.resources, view.resource_offsets)
        sizes = tuple(map(self._size, view.resource_lengths))
        writes = (bool(access.value & _WRITE_ACCESS) for access in view.resource_accesses)
        return Launch(
            file=export.file,
            kernel=symbol_of(export.op),
            grid=tuple(maximum(counts[x], 0) for x in children(export.op)[-1].operands),
            buffers=tuple(map(self._used, places, sizes, writes)),
            sizes=sizes,
            constants=tuple(word if is_open(word) else word % (1 << 32) for word in words),
        )

    def _new_block(self, size: int | None) -> Place:
        """With no size, it grows to hold what is used of it."""
        slot = self._arguments + len(self._blocks)
        self._blocks.append(size or 0)
        if size is None:
            self._growing.add(slot)
        return Place(slot)

    def _used(self, place: Place, size: int, is_written: bool = False) -> Place:
        """Where the plan keeps these bytes. A tensor at an open offset moves to a new block."""
        if is_open(place.offset):
            if place not in self._pieces:
                if not (is_written and place.slot in self._growing):
                    raise Unreadable  # It is a part of some other tensor.
                self._pieces[place] = self._new_block(None)
            place = self._pieces[place]
        if place.slot in self._growing:
            block = place.slot - self._arguments
            self._blocks[block] = maximum(self._blocks[block], place.offset + size)
        return place

    def _at(self, resource: ir.Value, offset: ir.Value) -> Place:
        return self._places[resource].moved(self._size(offset))

    def _size(self, value: ir.Value) -> int:
        """In a branch that is not taken, a length may be negative."""
        return maximum(self._integers[value], 0)
