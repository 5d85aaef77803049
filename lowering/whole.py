"""A whole model as one MLIR module on tensors: the form to read, which stock IREE also compiles.

A build takes only the kernels and functions, and calls them by its own plan. Only that checks
the sizes of open dimensions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func, scf, tensor, util

from dotfuse.dialects.dims import Dim, is_open, maximum, substitute
from dotfuse.dialects.dims.binding import Binder
from dotfuse.dialects.ir.builtins import Literal, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.nested import GetTupleElem, If, Loop, MlirOp
from dotfuse.lowering import scalar
from dotfuse.lowering.assembly import Assembly, Portable, Scheduled
from dotfuse.lowering.kernels.bindings import Argument, Launch, Source, Tensor
from dotfuse.lowering.sizes import as_index, dynamic_sizes, having, lens_of, sized_by
from dotfuse.lowering.tensors import empty_like, location_of, parts_of, reshape
from dotfuse.lowering.types import tensor_type
from dotfuse.lowering.weights import Weight


def whole_module(assembly: Assembly, entries: Mapping[str, Module]) -> ir.Operation:
    """A copy of the assembly's module, with a function for each entry. Weights are parameters."""
    with assembly.context, ir.Location.unknown():
        module = assembly.module.operation.clone(ip=False)
        body = module.regions[0].blocks[0]
        for op in body:
            op.attributes["sym_visibility"] = ir.StringAttr.get("private")
        with ir.InsertionPoint(body):
            emitter = _Emitter(assembly, body)
            for name, main in entries.items():
                emitter.entry(name, main)
    return module


class _Emitter:
    def __init__(self, assembly: Assembly, body: ir.Block) -> None:
        self._assembly, self._body = assembly, body
        self._globals: dict[str, tuple[str, ir.Type]] = {}
        self._dims: dict[str, int] = {}

    def entry(self, name: str, main: Module) -> None:
        """A function that takes the parameters in the order that they stand."""
        shapes = main.get_parameter_shapes()
        sides = shapes.values(), main.get_output_shapes()
        entry = func.FuncOp(name, tuple(list(map(tensor_type, side)) for side in sides))
        self._dims = {dim.name: dim for dim in main.dims}
        binder = Binder({name: shape.lens for name, shape in shapes.items()}, main.dims)
        sources = {source.dim: source for source in binder.sources}

        def size_of(dim: Dim) -> ir.Value:
            _, name, axis, factor, rest = sources[dim]
            size = tensor.dim(arguments[name], as_index(axis))
            size = size if rest == 0 else arith.subi(size, as_index(rest))
            return size if factor == 1 else arith.divui(size, as_index(factor))

        with ir.InsertionPoint(entry.add_entry_block()), sized_by(size_of):
            arguments = dict(zip(shapes, entry.arguments, strict=True))
            func.ReturnOp(self._emit(main, [arguments[name] for name in sorted(shapes)]))

    def _emit(self, module: Module, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        """A module's instructions at the insertion point. Literals appear when first used."""
        values = {
            x: [argument] for x, argument in zip(module.bound_parameters, arguments, strict=True)
        }

        def parts(value: Instruction) -> list[ir.Value]:
            if value not in values:
                values[value] = [self._load(self._assembly.weight_of(value))]
            return values[value]

        for value in module:
            if value in values or isinstance(value.op, Return):
                continue
            with location_of(value.origin):
                if value.shape.bytes == 0:
                    values[value] = list(map(empty_like, parts_of(value.shape)))
                elif not isinstance(value.op, Literal):
                    values[value] = self._lower(value, parts)
        return [part for result in module.results for part in parts(result)]

    def _lower(
        self, value: Instruction, parts: Callable[[Instruction], list[ir.Value]]
    ) -> list[ir.Value]:
        def operand(position: int) -> ir.Value:
            return parts(value.inputs[position])[0]

        operands = map(operand, range(len(value.inputs)))
        match value.op, self._assembly.code.get(value):
            case GetTupleElem(index), _:
                return [parts(value.inputs[0])[index]]
            case MlirOp(), Scheduled() as code:
                return self._dispatch(value, code, operand)
            case MlirOp(), Portable(function):
                kinds = list(map(tensor_type, parts_of(value.shape)))
                arguments = [*operands, *map(as_index, function.dims)]
                return list(func.CallOp(kinds, function.name, arguments).results)
            case If(), _:
                return self._branch(value, *operands)
            case Loop(carried), _:
                return self._loop(value, carried, *operands)
        return [reshape(having(value.inputs[0].shape.lens, operand(0)), value.shape.lens)]

    def _dispatch(
        self, value: Instruction, code: Scheduled, operand: Callable[[int], ir.Value]
    ) -> list[ir.Value]:
        shapes = dict(zip(code.job.results, parts_of(value.shape), strict=True))
        written: dict[Tensor, ir.Value] = {}

        def shape_of(found: Tensor) -> Shape:
            scratch = found.shape.with_lens(map(self._at_any_size, found.shape.lens))
            return shapes.get(found, scratch)

        def bound(source: Source) -> ir.Value:
            if not isinstance(source, Argument):
                return written.get(source) or empty_like(shape_of(source))
            if (packed := code.repacked.get(source)) is not None:
                return self._load(packed)
            return having(value.inputs[source.position].shape.lens, operand(source.position))

        for launch in code.job.launches:
            updates = any(found in written for found in launch.writes)
            operands = list(map(bound, [*launch.reads, *(launch.writes if updates else ())]))
            results = list(map(shape_of, launch.writes))
            if is_open(is_on := self._at_any_size(launch.is_on)):
                holds = arith.cmpi(arith.CmpIPredicate.ne, as_index(is_on), as_index(0))
                call = scf.IfOp(holds, list(map(tensor_type, results)), has_else=True)
                with ir.InsertionPoint(call.then_block):
                    scf.yield_(list(self._launch(launch, operands, results).results))
                with ir.InsertionPoint(call.else_block):
                    scf.yield_(list(map(bound, launch.writes)))
            elif is_on:
                call = self._launch(launch, operands, results)
            else:
                continue
            for found, shape, result in zip(launch.writes, results, call.results, strict=True):
                written[found] = having(shape.lens, result)
        return list(map(bound, code.job.results))

    def _launch(
        self, launch: Launch, operands: Sequence[ir.Value], results: Sequence[Shape]
    ) -> ir.OpView:
        """Any operands after those that it reads are what it updates in place."""
        workload, sizes = (
            [as_index(self._at_any_size(length)) for length in lengths]
            for lengths in (launch.grid if is_open(*launch.grid) else (), launch.constants)
        )
        words = [arith.index_cast(ir.IntegerType.get_signless(32), size) for size in sizes]
        call = flow.DispatchOp(
            list(map(tensor_type, results)),
            workload,
            ir.ArrayAttr.get([ir.SymbolRefAttr.get([launch.symbol, launch.symbol])]),
            [*words, *operands],
            dynamic_sizes([n for operand in operands for n in lens_of(operand)]),
            dynamic_sizes([n for shape in results for n in shape.lens]),
        )
        if updated := range(len(words) + len(launch.reads), len(words) + len(operands)):
            positions = [ir.IntegerAttr.get(ir.IndexType.get(), position) for position in updated]
            call.attributes["tied_operands"] = ir.ArrayAttr.get(positions)
        return call

    def _at_any_size(self, length: int) -> int:
        """A kernel's length, which assumed narrower ranges, and outside them may be negative."""
        return maximum(substitute(length, self._dims), 0)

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

    def _load(self, weight: Weight) -> ir.Value:
        if weight.key not in self._globals:
            symbol, kind = f"weight_{len(self._globals)}", tensor_type(weight.shape)
            self._globals[weight.key] = symbol, kind
            named = f'#flow.parameter.named<"weights"::"{weight.key}"> : {kind}'
            util.global_(
                symbol,
                kind,
                sym_visibility="private",
                initial_value=ir.Attribute.parse(named),
                ip=ir.InsertionPoint.at_block_begin(self._body),
            )
        symbol, kind = self._globals[weight.key]
        return reshape(util.global_load(kind, symbol, is_immutable=True), weight.shape.lens)


def _holds(flag: ir.Value) -> ir.Value:
    return scalar.widen(tensor.extract(flag, []), DType.BOOL)
