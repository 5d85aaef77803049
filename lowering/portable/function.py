"""The body of an `mlir_op` as a function on tensors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, func

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.composite import Composite
from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Contraction, Convolution, Dot
from dotfuse.dialects.ops.movement import Scatter
from dotfuse.dialects.ops.nested import GetTupleElem
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.ops.reductions import ArgExtreme, PrefixScanSum, Reduce, TopK
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Transpose
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.lowering import registry
from dotfuse.lowering.portable import attention, contractions, reductions, scan, scatter, topk, tosa
from dotfuse.lowering.portable.group import Group, Held, Reader, is_deferred
from dotfuse.lowering.tensors import empty_like, location_of, nested_ops, parts_of, reshape
from dotfuse.lowering.types import tensor_type
from dotfuse.lowering.weights import dense

ROOTS: dict[type[Operator], Callable[[Group, Instruction], Reader | list[Reader] | None]] = {
    Dot: contractions.lower_dot,
    Convolution: contractions.lower_convolution,
    Attention: attention.lower_attention,
    Reduce: reductions.lower_reduce,
    ArgExtreme: reductions.lower_arg_extreme,
    Pooling: reductions.lower_pooling,
    PrefixScanSum: scan.lower_scan,
    TopK: topk.lower_topk,
    Scatter: scatter.lower_scatter,
}


def emit_function(name: str, module: Module, device: Device) -> ir.OpView:
    """A `func.func` at the insertion point, taking the module's parameters as inputs bind them."""
    module = _simplified(module, device)
    inputs = [tensor_type(parameter.shape) for parameter in module.bound_parameters]
    function = func.FuncOp(name, (inputs, list(map(tensor_type, module.get_output_shapes()))))
    with ir.InsertionPoint(function.add_entry_block()):
        group = Group(device)
        for parameter, argument in zip(module.bound_parameters, function.arguments, strict=True):
            group.readers[parameter] = Held(argument, parameter.shape.dtype)
        _Body(group, module).emit()
        func.ReturnOp(_results(group, module.results))
    _check_lengths(module, function, device)
    return function


def _check_lengths(module: Module, function: ir.OpView, device: Device) -> None:
    """Refuses what would be counted in 32 bits and does not fit: in SPIR-V, any index."""
    most, narrow = DType.I32.limits[1], device.can(Ability.SPIRV)
    counted = [x for x in module if narrow or isinstance(x.op, ArgExtreme | TopK)]
    counts = [n for x in counted for source in x.inputs for n in source.shape.lens]
    if narrow:
        kinds = (x.type for op in nested_ops(function) for x in (*op.operands, *op.results))
        counts += [math.prod(x.shape) for x in kinds if isinstance(x, ir.RankedTensorType)]
    if (count := max(counts, default=0)) > most:
        origin = ", ".join(dict.fromkeys(name for x in module for name in x.origin))
        raise UnsupportedError(
            f"{module.name} (from {origin}) indexes {count:,} elements, and for {device.name} the "
            f"portable route reaches {most:,}; use smaller inputs, or the target cpu"
        )


class _Body:
    """Gives a reader to each instruction that cannot be computed where it is read."""

    def __init__(self, group: Group, module: Module) -> None:
        self.group, self.module = group, module
        self.tuples: dict[Instruction, list[Reader]] = {}
        self.reduces = any(isinstance(found.op, Reduce | ArgExtreme | Pooling) for found in module)
        self.is_chain = _is_chain(module)

    def emit(self) -> None:
        for value in self.module:
            if isinstance(value.op, Parameter | Return):
                continue
            with location_of(value.origin):
                lowered = self._lower(value)
            if isinstance(lowered, list):
                self.tuples[value] = lowered
            elif lowered is not None:
                self.group.readers[value] = lowered

    def _lower(self, value: Instruction) -> Reader | list[Reader] | None:
        group, dtype = self.group, value.shape.dtype
        if not value.shape.bytes:
            return _held(value.shape, [empty_like(part) for part in parts_of(value.shape)])
        if isinstance(value.op, GetTupleElem):
            return self.tuples[value.inputs[0]][value.op.index]
        if is_deferred(value):
            said = tosa.elementwise(group, value) if self.is_chain else None
            return None if said is None else Held(said, dtype)
        if isinstance(value.op, Literal):
            return Held(arith.ConstantOp(dense(value.op.value), None).result, dtype)
        if isinstance(value.op, Reshape):
            return self._reshape(value)
        if (custom := registry.lowering_of(value.op)) is not None:
            results = custom(value.op, *map(group.tensor, value.inputs))
            return _held(value.shape, _checked(value, results))
        for kind in type(value.op).__mro__:
            if kind in ROOTS:
                return ROOTS[kind](group, value)
        raise registry.missing(value.op)

    def _reshape(self, value: Instruction) -> Held:
        (x,), group = value.inputs, self.group
        held = group.readers.get(x)
        if not isinstance(held, Held):
            dtype = x.shape.dtype
            source = group.operand(x) if self.reduces else group.part(x, dtype) or group.tensor(x)
            held = Held(source, dtype)
        return Held(reshape(held.tensor, value.shape.lens), held.dtype)


def _is_chain(module: Module) -> bool:
    """Whether IREE would make one dispatch of it even if each instruction were a separate op."""
    plain = Parameter | Literal | Return | Contraction | MultiBroadcast | Reshape | Transpose
    return len(module.results) == 1 and all(
        x.user_count == 1 if isinstance(x.op, Elementwise) else isinstance(x.op, plain)
        for x in module
    )


def _simplified(module: Module, device: Device) -> Module:
    """A copy with composites expanded, tuple results unpacked and an explicit `@return`."""
    simple = Module(module.name)
    build = Builder(simple)
    inputs = [build(parameter.op) for parameter in module.bound_parameters]
    results = build.inline(module, inputs)
    simple.add_return(
        [part for x in results for part in (build.unpack(x) if x.shape.is_tuple else [x])]
    )
    while composites := [
        x for x in simple if isinstance(x.op, Composite) and not attention.is_one_op(x, device)
    ]:
        for found in composites:
            assert isinstance(found.op, Composite)
            expansion = found.op.expand(Builder(simple, found, found.origin), *found.inputs)
            simple.replace_instruction(found, expansion)
            simple.remove_instruction(found)
    return simple


def _results(group: Group, results: Sequence[Instruction]) -> list[ir.Value]:
    """Results of the same lengths share a loop nest."""
    tensors = {x: group.existing_tensor(x, x.shape.dtype) for x in results}
    wanted: dict[tuple[int, ...], list[Instruction]] = defaultdict(list)
    for value, found in tensors.items():
        if found is None:
            wanted[value.shape.lens].append(value)
    for values in wanted.values():
        with location_of([name for value in values for name in value.origin]):
            computed = group.compute(values, [value.shape.dtype for value in values])
        tensors.update(zip(values, computed, strict=True))
    return [tensors[value] for value in results]


def _held(shape: Shape, tensors: Sequence[ir.Value]) -> Reader | list[Reader]:
    readers: list[Reader] = list(map(Held, tensors, (part.dtype for part in parts_of(shape))))
    return readers if shape.is_tuple else readers[0]


def _checked(value: Instruction, results: ir.Value | Sequence[ir.Value]) -> list[ir.Value]:
    tensors = [results] if isinstance(results, ir.Value) else list(results)
    given, expected = [x.type for x in tensors], list(map(tensor_type, parts_of(value.shape)))
    if given != expected:
        listed = [", ".join(map(str, types)) for types in (given, expected)]
        raise UnsupportedError(
            f"the lowering of {value.describe()} gave {listed[0]}; it must give {listed[1]}"
        )
    return tensors
