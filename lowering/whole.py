"""A whole model as one MLIR module on tensors: the form to read, which stock IREE also compiles.

A build takes only the kernels and functions, and calls them by its own plan.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from iree.compiler import ir
from iree.compiler.dialects import flow, func, scf, tensor, util

from dotfuse.dialects.ir.builtins import Literal, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.nested import GetTupleElem, If, Loop, MlirOp
from dotfuse.lowering import scalar
from dotfuse.lowering.assembly import Assembly, Portable, Scheduled
from dotfuse.lowering.kernels.bindings import Argument, Source, Tensor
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

    def entry(self, name: str, main: Module) -> None:
        """A function that takes the parameters in the order that they stand."""
        shapes = main.get_parameter_shapes()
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
                return self._dispatch(code, operand)
            case MlirOp(), Portable(function):
                kinds = list(map(tensor_type, parts_of(value.shape)))
                return list(func.CallOp(kinds, function, list(operands)).results)
            case If(), _:
                return self._branch(value, *operands)
            case Loop(carried), _:
                return self._loop(value, carried, *operands)
        return [reshape(operand(0), value.shape.lens)]

    def _dispatch(self, code: Scheduled, operand: Callable[[int], ir.Value]) -> list[ir.Value]:
        written: dict[Tensor, ir.Value] = {}

        def bound(source: Source) -> ir.Value:
            if not isinstance(source, Argument):
                return written[source]
            packed = code.repacked.get(source)
            return operand(source.position) if packed is None else self._load(packed)

        for launch in code.job.launches:
            updated = [found for found in launch.writes if found in written]
            operands = list(map(bound, [*launch.reads, *updated]))
            results = [tensor_type(found.shape) for found in launch.writes]
            export = ir.ArrayAttr.get([ir.SymbolRefAttr.get([launch.symbol, launch.symbol])])
            call = flow.DispatchOp(results, [], export, operands, [], [])
            if updated:
                assert len(results) == 1, "IREE would bind the updated tensor before the others"
                position = ir.IntegerAttr.get(ir.IndexType.get(), len(launch.reads))
                call.attributes["tied_operands"] = ir.ArrayAttr.get([position])
            written.update(zip(launch.writes, call.results, strict=True))
        return [written[found] for found in code.job.results]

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
