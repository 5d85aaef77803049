"""A whole model as one MLIR module on tensors: the form to read, which stock IREE also compiles.

A build takes only the kernels and functions, and calls them by its own plan. Only that checks
the sizes of open dimensions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, func, scf, tensor, util

from dotfuse.dialects.dims import Dim, is_open, maximum, substitute
from dotfuse.dialects.dims.binding import Binder
from dotfuse.dialects.ir.builtins import Literal, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import defined_by
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.movement import Append
from dotfuse.dialects.ops.nested import GetTupleElem, If, Loop, Measure, MlirOp
from dotfuse.lowering import scalar
from dotfuse.lowering.assembly import Assembly, Portable, Scheduled, is_idle
from dotfuse.lowering.kernels.bindings import Argument, Launch, LiveSizes, Source, Tensor
from dotfuse.lowering.sizes import as_index, dynamic_sizes, having, lens_of, sized_by
from dotfuse.lowering.tensors import empty_like, location_of, parts_of, reshape
from dotfuse.lowering.types import tensor_type, types_for
from dotfuse.lowering.weights import Weight


def whole_module(assembly: Assembly, entries: Mapping[str, Module]) -> ir.Operation:
    """A copy of the assembly's module, with a function for each entry. Weights are parameters."""
    with assembly.context, ir.Location.unknown(), types_for(assembly.device):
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
        self._sizes: dict[Dim, ir.Value] = {}
        self._grown: dict[Instruction, ir.Value] = {}

    def entry(self, name: str, main: Module) -> None:
        """A function that takes the parameters in the order that they stand."""
        shapes = main.get_parameter_shapes()
        sides = shapes.values(), main.get_output_shapes()
        entry = func.FuncOp(name, tuple(list(map(tensor_type, side)) for side in sides))
        self._dims = {dim.name: dim for dim in (*main.dims, *main.measured_dims)}
        binder = Binder({name: shape.lens for name, shape in shapes.items()}, main.dims)
        with ir.InsertionPoint(entry.add_entry_block()):
            arguments = dict(zip(shapes, entry.arguments, strict=True))
            for dim, name, axis, factor, rest in binder.sources:
                with sized_by(self._sizes.__getitem__):
                    size = tensor.dim(arguments[name], as_index(axis))
                    size = size if rest == 0 else arith.subi(size, as_index(rest))
                    self._sizes[dim] = size if factor == 1 else arith.divui(size, as_index(factor))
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

        with ExitStack() as scopes:
            scopes.enter_context(sized_by(self._sizes.__getitem__))
            for value in module:
                if value in values or isinstance(value.op, Return):
                    continue
                with location_of(value.origin):
                    if is_idle(value):
                        values[value] = list(map(empty_like, parts_of(value.shape)))
                    elif not isinstance(value.op, Literal):
                        values[value] = self._lower(value, parts)
                    if defined_by(value.op):  # Lengths in its dimensions are computed from here.
                        self._read_sizes(value, values[value])
                        scopes.enter_context(sized_by(self._sizes.__getitem__))
        return [part for result in module.results for part in parts(result)]

    def _read_sizes(self, definer: Instruction, tensors: Sequence[ir.Value]) -> None:
        """From tensors that have the shapes of its results."""
        for shape, found in zip(definer.shape.parts, tensors, strict=True):
            for axis, length in enumerate(shape.lens):
                if isinstance(length, Dim) and length in defined_by(definer.op):
                    self._sizes[length] = tensor.dim(found, as_index(axis))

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
                states = {i: (x, parts(x.inputs[0])[0]) for i, x in code.appends.items()}
                return self._dispatch(value, value.inputs, code, operand, states)
            case Append(), Scheduled() as code:
                states = {0: (value, operand(0))}
                self._dispatch(value, value.inputs[1:], code, lambda _: operand(1), states)
                return [self._grown[value]]
            case Append(), _:
                return [self._grown[value]]
            case Measure() as op, _:
                for dim, position in op.assigned().items():
                    count = tensor.extract(operand(0), [as_index(position)])
                    self._sizes[dim] = arith.index_cast(ir.IndexType.get(), count)
                return []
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
        self,
        value: Instruction,
        inputs: Sequence[Instruction],
        code: Scheduled,
        operand: Callable[[int], ir.Value],
        states: Mapping[int, tuple[Instruction, ir.Value]],
    ) -> list[ir.Value]:
        """`states` has, by a result's number, the `append` that takes it and the rows before it."""
        shapes = dict(zip(code.job.results, parts_of(value.shape), strict=True))
        written: dict[Tensor, ir.Value] = {}
        for number, (append, state) in states.items():
            shapes[code.job.results[number]] = append.shape
            written[code.job.results[number]] = _with_room(state, append)

        def shape_of(found: Tensor) -> Shape:
            scratch = found.shape.with_lens(map(self._at_any_size, found.shape.lens))
            return shapes.get(found, scratch)

        def bound(source: Source | LiveSizes) -> ir.Value:
            if isinstance(source, LiveSizes):
                words = [_word(self._dims.get(name, 0)) for name in self._assembly.live]
                return tensor.from_elements(tensor_type(Shape(DType.I32, [len(words)])), words)
            if not isinstance(source, Argument):
                return written.get(source) or empty_like(shape_of(source))
            if (packed := code.repacked.get(source)) is not None:
                return self._load(packed)
            return having(inputs[source.position].shape.lens, operand(source.position))

        for launch in code.job.launches:
            updates = any(found in written for found in launch.writes)
            operands = list(map(bound, [*launch.reads, *(launch.writes if updates else ())]))
            kinds = list(map(shape_of, launch.writes))
            if is_open(is_on := self._at_any_size(launch.is_on)):
                holds = arith.cmpi(arith.CmpIPredicate.ne, as_index(is_on), as_index(0))
                call = scf.IfOp(holds, list(map(tensor_type, kinds)), has_else=True)
                with ir.InsertionPoint(call.then_block):
                    scf.yield_(list(self._launch(launch, operands, kinds).results))
                with ir.InsertionPoint(call.else_block):
                    scf.yield_(list(map(bound, launch.writes)))
            elif is_on:
                call = self._launch(launch, operands, kinds)
            else:
                continue
            for found, shape, result in zip(launch.writes, kinds, call.results, strict=True):
                written[found] = having(shape.lens, result)
        results = list(map(bound, code.job.results))
        for number, (append, _) in states.items():
            self._grown[append] = results[number]
            results[number] = empty_like(parts_of(value.shape)[number])  # Nothing else reads it.
        return results

    def _launch(
        self, launch: Launch, operands: Sequence[ir.Value], results: Sequence[Shape]
    ) -> ir.OpView:
        """Any operands after those that it reads are what it updates in place."""
        workload = [as_index(self._at_any_size(n)) for n in launch.grid if is_open(*launch.grid)]
        words = [_word(self._at_any_size(length)) for length in launch.constants]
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
                scf.yield_(_cast(self._emit(module, inputs), kinds))
        return list(branch.results)

    def _loop(
        self, value: Instruction, carried: int, flag: ir.Value, *inputs: ir.Value
    ) -> list[ir.Value]:
        initial = [
            _holds(flag),
            *_cast(inputs[:carried], list(map(tensor_type, value.shape.parts))),
        ]
        kinds = [x.type for x in initial]
        loop = scf.WhileOp(kinds, initial)
        with ir.InsertionPoint(test := loop.before.blocks.append(*kinds)):
            scf.condition(test.arguments[0], list(test.arguments))
        with ir.InsertionPoint(body := loop.after.blocks.append(*kinds)):
            self._read_sizes(value, body.arguments[1:])
            flag, *state = self._emit(value.modules[0], [*body.arguments[1:], *inputs[carried:]])
            scf.yield_([_holds(flag), *_cast(state, kinds[1:])])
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


def _word(length: int) -> ir.Value:
    return arith.index_cast(ir.IntegerType.get_signless(32), as_index(length))


def _cast(values: Sequence[ir.Value], kinds: Sequence[ir.Type]) -> list[ir.Value]:
    pairs = zip(values, kinds, strict=True)
    return [value if value.type == kind else tensor.cast(kind, value) for value, kind in pairs]


def _with_room(state: ir.Value, append: Instruction) -> ir.Value:
    """The state's rows, and after them room for the new ones."""
    lens, dynamic = append.inputs[0].shape.lens, ir.ShapedType.get_dynamic_size()
    static = [0] * len(lens), [dynamic if is_open(n) else n for n in lens], [1] * len(lens)
    grown = tensor.insert_slice(
        state, empty_like(append.shape), [], dynamic_sizes(lens), [], *static
    )
    return having(append.shape.lens, grown)
