"""The body of an `mlir_op` as a function on tensors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith, func, util

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.composite import Composite
from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import Condition, Dim, NeedsNumberError, dims_in, is_open
from dotfuse.dialects.errors import UnsupportedError
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator, dims_of
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Contraction, Convolution, Dot
from dotfuse.dialects.ops.movement import Scatter
from dotfuse.dialects.ops.nested import GetTupleElem
from dotfuse.dialects.ops.reductions import ArgExtreme, PrefixScanSum, Reduce, TopK
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Transpose
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.lowering import registry
from dotfuse.lowering.portable import contractions, reductions, scan, scatter, topk, tosa
from dotfuse.lowering.portable.group import Group, Held, Reader, is_deferred
from dotfuse.lowering.sizes import open_lens, sized_by
from dotfuse.lowering.tensors import empty_like, location_of, nested_ops, parts_of, reshape, tied
from dotfuse.lowering.types import tensor_type
from dotfuse.lowering.weights import dense

ROOTS: dict[type[Operator], Callable[[Group, Instruction], Reader | list[Reader] | None]] = {
    Dot: contractions.lower_dot,
    Convolution: contractions.lower_convolution,
    Reduce: reductions.lower_reduce,
    ArgExtreme: reductions.lower_arg_extreme,
    Pooling: reductions.lower_pooling,
    PrefixScanSum: scan.lower_scan,
    TopK: topk.lower_topk,
    Scatter: scatter.lower_scatter,
}


@dataclass(frozen=True)
class Function:
    """It takes a tensor for each of `inputs`, and then an index for each of `dims`."""

    name: str
    inputs: tuple[Shape, ...]
    dims: tuple[Dim, ...]
    limits: tuple[Condition, ...]
    """What a call's sizes must meet, so that what it counts in 32 bits fits them."""


def emit_function(name: str, module: Module, device: Device) -> Function:
    """A `func.func` at the insertion point, taking the module's parameters as inputs bind them."""
    module = _simplified(module)
    inputs = tuple(parameter.shape for parameter in module.bound_parameters)
    dims = dims_in(dim for value in module for dim in dims_of(value.op))
    taken = [*map(tensor_type, inputs), *[ir.IndexType.get()] * len(dims)]
    function = func.FuncOp(name, (taken, list(map(tensor_type, module.get_output_shapes()))))
    with ir.InsertionPoint(function.add_entry_block()):
        arguments, group = list(function.arguments), Group(device, is_open=bool(dims))
        with sized_by(lambda dim: _in_range(arguments[len(inputs) + dims.index(dim)], dim)):
            for x, argument in zip(module.bound_parameters, arguments, strict=False):
                group.readers[x] = Held(tied(argument, x.shape.lens), x.shape.dtype)
            _Body(group, module).emit()
            func.ReturnOp(_results(group, module.results))
            return Function(name, inputs, dims, _limits(module, function, device))


def _in_range(size: ir.Value, dim: Dim) -> ir.Value:
    """Knowing the range, IREE passes fewer words to a dispatch, and divides more simply."""
    bounds = ir.Attribute.parse(f"[[#util.int.assumption<umin = {dim.min}, umax = {dim.max}>]]")
    return util.assume_int([size.type], [size], bounds)


def _limits(module: Module, function: ir.OpView, device: Device) -> tuple[Condition, ...]:
    """Refuses what would be counted in 32 bits and does not fit: in SPIR-V, any index.

    Of open lengths, it gives the conditions on which they fit.
    """
    most, narrow = DType.I32.limits[1], device.can(Ability.SPIRV)
    counted = [x for x in module if narrow or isinstance(x.op, ArgExtreme | TopK)]
    counts = [n for x in counted for source in x.inputs for n in source.shape.lens]
    counts += [
        n for x in module if isinstance(x.op, PrefixScanSum) for n in x.shape.lens if is_open(n)
    ]
    if narrow:
        kinds = (x.type for op in nested_ops(function) for x in (*op.operands, *op.results))
        tensors = (x for x in kinds if isinstance(x, ir.RankedTensorType))
        counts += map(math.prod, [*(x.shape for x in tensors if x.has_static_shape), *open_lens()])
    if (count := max((n for n in counts if not is_open(n)), default=0)) > most:
        origin = ", ".join(dict.fromkeys(name for x in module for name in x.origin))
        raise UnsupportedError(
            f"{module.name} (from {origin}) indexes {count:,} elements, and for {device.name} the "
            f"portable route reaches {most:,}; use smaller inputs, or the target cpu"
        )
    limits: list[object] = [
        n <= topk.LONGEST_OPEN_AXIS for n in dict.fromkeys(counts) if is_open(n)
    ]
    return tuple(limit for limit in limits if isinstance(limit, Condition))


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
        if value.shape.bytes == 0:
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
            shapes = [*(x.shape for x in value.inputs), *parts_of(value.shape)]
            if dims := dims_in([*dims_of(value.op), *(n for x in shapes for n in x.lens)]):
                culprit = f"the lowering of {value.describe()}"
                raise NeedsNumberError((dim.name for dim in dims), culprit)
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


def _simplified(module: Module) -> Module:
    """A copy with composites expanded, tuple results unpacked and an explicit `@return`."""
    simple = Module(module.name)
    build = Builder(simple)
    inputs = [build(parameter.op) for parameter in module.bound_parameters]
    results = build.inline(module, inputs)
    simple.add_return(
        [part for x in results for part in (build.unpack(x) if x.shape.is_tuple else [x])]
    )
    while composites := [x for x in simple if isinstance(x.op, Composite)]:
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
