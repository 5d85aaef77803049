"""Code for any element of any value in an `mlir_op`.

This one evaluator serves as operand loader, prologue and epilogue for every kernel. Views cost
only index arithmetic, and coordinates with lanes give vector code wherever memory allows it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from dotfuse.dialects.dims import divides, is_open, possibly, surely
from dotfuse.dialects.dims.lengths import terms_of
from dotfuse.dialects.ir.builtins import Literal, Parameter
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator, make_op
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Convert, DequantizeLinear, Elementwise, Position
from dotfuse.dialects.ops.movement import Concat, Gather, Iota, Pad
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import quick, serial, vectors, views
from dotfuse.lowering.kernels.bindings import Bindings
from dotfuse.lowering.kernels.cpu import functions as cpu_functions
from dotfuse.lowering.kernels.cpu import panels
from dotfuse.lowering.kernels.emitter import Unschedulable, Values
from dotfuse.lowering.kernels.index import (
    Coordinates,
    Guard,
    Index,
    Variable,
    flatten,
    guards,
    lanes_of,
    unflatten,
)
from dotfuse.lowering.kernels.nibbles import NibbleBuffer
from dotfuse.lowering.number import Number
from dotfuse.lowering.types import register_type

_MOST_UNROLLED_PARTS = 4


class Elements:
    """Values are in their register type, and are scalars unless they differ between lanes."""

    def __init__(self, module: Module, bindings: Bindings) -> None:
        self.module = module
        self.bindings = bindings
        self.kernel = bindings.kernel
        self.supplied: set[Instruction] = set()
        """Values that the kernel computes cooperatively, and hands over through `supply`."""
        self._positive: list[int] = []
        self._tolerant = set() if self.kernel.on_cpu else quick.tolerant_values(module)
        self._sources: dict[tuple[Instruction, Coordinates], Coordinates] = {}

    def value(self, instruction: Instruction, at: Coordinates) -> ir.Value:
        return self.kernel.once((instruction, at), lambda: self._unless_empty(instruction, at))

    def supply(self, instruction: Instruction, at: Coordinates, value: ir.Value) -> None:
        self.supplied.add(instruction)
        self.kernel.once((instruction, at), lambda: value)

    def value_or(
        self, instruction: Instruction, at: Coordinates, fill: float, *conditions: Guard
    ) -> ir.Value:
        """The element if the coordinates are in range and the conditions hold, else `fill`."""
        lens, dtype = instruction.shape.lens, instruction.shape.dtype
        inside = self.value(instruction, views.confined(at, lens))
        return self.masked(inside, conditions + views.within(at, lens), fill, dtype)

    def masked(
        self, inside: ir.Value, conditions: Sequence[Guard], fill: float, dtype: DType
    ) -> ir.Value:
        """A value in the lanes where the conditions hold, and `fill` in the others."""
        if not conditions:
            return inside
        lanes = lanes_of(guard.index for guard in conditions)
        keep = vectors.by_lane(
            lanes,
            lambda lane: self.kernel.holds(
                [Guard(g.index.at_lane(lane), g.extent) for g in conditions]
            ),
        )
        return arith.select(*vectors.spread_together([keep, inside, scalar.constant(fill, dtype)]))

    def apply(self, op: Operator | str, dtype: DType, *operands: ir.Value) -> ir.Value:
        """An elementwise operator on operands of one type, giving that type."""
        op = make_op(op) if isinstance(op, str) else op
        return self._elementwise(op, operands, [dtype] * len(operands), dtype)

    def constant(self, length: int, dtype: DType) -> ir.Value:
        """An integer, which may be an open length, in a type's register type."""
        if not is_open(length):
            return scalar.constant(length, dtype)
        return self.convert(
            self.kernel.constant(length), DType.of(f"i{self.kernel.integer.width}"), dtype
        )

    def convert(self, value: ir.Value, source: DType, target: DType) -> ir.Value:
        if source is target:
            return value
        return self._elementwise(Convert(target), [value], [source], target)

    def follow(self, seeds: Mapping[Instruction, Coordinates]) -> dict[Instruction, Coordinates]:
        """Where the seeds' elements end up in the values that are computed from them."""
        places = dict(seeds)
        for instruction in self.module:
            known = [places[value] for value in instruction.inputs if value in places]
            if not known or instruction in places:
                continue
            if isinstance(instruction.op, Elementwise):
                places[instruction] = known[0]
            elif (shown := views.shown_by(instruction, known[0])) is not None:
                places[instruction] = shown
                self._sources[instruction, shown] = known[0]
        return places

    def finish(self, root: Instruction, at: Coordinates, value: ir.Value) -> list[Store]:
        """The epilogue of one element of the root: the stores to make."""
        self.supply(root, at, value)
        if any(result.shape.elements != root.shape.elements for result in self.module.results):
            raise Unschedulable("a result has another size than the root")
        return self.stores(
            flatten(at, root.shape.lens), root.shape.elements, self.follow({root: at})
        )

    def stores(
        self, position: Index, count: int, places: Mapping[Instruction, Coordinates]
    ) -> list[Store]:
        """One element of each result that has `count`: at its place, else at the flat position.

        The caller writes them once it has emitted all its loads, which can then overlap.
        """
        stores = []
        for number, result in enumerate(self.module.results):
            if result.shape.elements == count:
                at = places[result] if result in places else unflatten(position, result.shape.lens)
                stores.append(self.store_of(number, at))
        return stores

    def store_of(self, number: int, at: Coordinates) -> Store:
        result = self.module.results[number]
        stored = scalar.narrow(self.value(result, at), result.shape.dtype)
        return number, flatten(at, result.shape.lens), stored

    def write(self, stores: Sequence[Store]) -> None:
        for number, own in itertools.groupby(stores, key=lambda store: store[0]):
            self.bindings.results[number].store_all([store[1:] for store in own])

    def by_lane(self, instruction: Instruction, at: Coordinates) -> ir.Value:
        return vectors.by_lane(
            lanes_of(at), lambda lane: self.value(instruction, tuple(i.at_lane(lane) for i in at))
        )

    def _lane_loop(self, instruction: Instruction, at: Coordinates, kind: ir.Type) -> ir.Value:
        """As `by_lane`, but as a loop, for an element whose code is too long to repeat."""

        def insert(lane: Index, filled: Values) -> Values:
            element = self.value(instruction, tuple(i.at_lane(lane) for i in at))
            dynamic = ir.ShapedType.get_dynamic_size()
            return [vector.insert(element, filled[0], [self.kernel.subscript(lane)], [dynamic])]

        return self.kernel.loop(lanes_of(at), insert, [vectors.zeros(kind)])[0]

    def _unless_empty(self, instruction: Instruction, at: Coordinates) -> ir.Value:
        """Confining an index cannot keep it in a tensor that is empty, so such a read gives 0."""
        count, kernel = instruction.shape.elements, self.kernel
        if not is_open(count) or kernel.knows(("has elements", count)) or self._is_filled(count):
            return self._emit(instruction, at)
        kind = vectors.with_lanes(register_type(instruction.shape.dtype), lanes_of(at))

        def emit() -> list[ir.Value]:
            kernel.once(("has elements", count), lambda: True)
            return [vectors.spread(self._emit(instruction, at), lanes_of(at))]

        return kernel.choose([Guard(Index(), count)], [kind], emit, lambda: [vectors.zeros(kind)])[
            0
        ]

    def unless_zero(self, length: int, emit: Callable[[], Values], otherwise: Values) -> Values:
        """What `emit` gives if a length is positive. Its reads need not test that again."""
        if surely(length > 0):
            return emit()
        self._positive.append(length)
        types = [value.type for value in otherwise]
        values = self.kernel.choose([Guard(Index(), length)], types, emit, otherwise.copy)
        self._positive.pop()
        return values

    def _is_filled(self, count: int) -> bool:
        """Whether it is positive whenever the kernel runs, which is only if it has a result."""
        known = math.prod(self._positive, start=math.gcd(*terms_of(count).values()))
        results = [result.shape.elements * known for result in self.module.results]
        return surely(count > 0) or all(divides(count, result) for result in results)

    def _emit(self, instruction: Instruction, at: Coordinates) -> ir.Value:
        op, inputs, shape = instruction.op, instruction.inputs, instruction.shape
        if instruction in self.supplied:
            raise Unschedulable(f"{op.name} is read at more than one place")
        match op:
            case Parameter():
                return self.bindings.input(instruction).read(flatten(at, shape.lens))
            case Literal() if shape.elements == 1:
                return scalar.constant(op.value.item(), shape.dtype)
            case Iota():
                return self._counted(op, at[0])
            case Position() if is_open(op.length):
                length = Number(self.kernel.length(op.length, 8 * shape.dtype.size))
                index, length = map(
                    Number, vectors.spread_together([self.value(inputs[0], at), length.value])
                )
                return scalar.position(index, length, op.from_end).value
            case _ if op.has(Trait.VIEW):
                source = self._sources.get((instruction, at))
                return self.value(
                    inputs[0], views.read_by(instruction, at) if source is None else source
                )
            case DequantizeLinear() if (
                less := self.nibbles_less_zero(instruction, at)
            ) is not None:
                return self.apply("mul", DType.F32, less, self.value(inputs[1], at))
            case Elementwise() if instruction in self._tolerant and (
                gelu := quick.Gelu.of(instruction)
            ):
                return gelu.at(self.kernel.device, Number(self.value(gelu.x, at))).value
            case Elementwise():
                operands = [self.value(value, at) for value in inputs]
                if instruction in self._tolerant and op.name in quick.FUNCTIONS:
                    numbers = map(Number, vectors.spread_together(operands))
                    return quick.FUNCTIONS[op.name](self.kernel.device, *numbers).value
                return self._elementwise(op, operands, [x.shape.dtype for x in inputs], shape.dtype)
            case Pad():
                return self.value_or(inputs[0], views.read_by(instruction, at), op.value)
            case Concat():
                return self._concat(instruction, shape.axis(op.axis), at)
            case Gather():
                return self._gather(instruction, inputs[0].shape.axis(op.axis), at)
        return serial.element(self, instruction, at)

    def _elementwise(
        self, op: Operator, operands: Sequence[ir.Value], types: list[DType], result: DType
    ) -> ir.Value:
        operands = vectors.spread_together(operands)
        if self.kernel.on_cpu and (cheaper := cpu_functions.replacement(op, result)):
            return cheaper(*map(Number, operands)).value
        return scalar.emit(op, operands, types, result)

    def _counted(self, op: Iota, index: Index) -> ir.Value:
        width = 8 * op.target_type.size
        start = Number(self.kernel.length(op.start, width))
        return vectors.by_lane(
            index.lanes,
            lambda lane: (self.kernel.numeric(index.at_lane(lane)).to_integer(width) + start).value,
        )

    def nibbles_less_zero(self, dequantize: Instruction, at: Coordinates) -> ir.Value | None:
        """A GPU's cheaper way to dequantize, all but the scale, if this is a 4-bit constant."""
        stored, scale, *zero_point = dequantize.inputs
        chain = views.Chain.ending_at(stored)
        if self.kernel.on_cpu or chain is None or scale.shape.dtype is DType.F64:
            return None
        buffer, (offset, pads) = self.bindings.input(chain.parameter), chain.locate(at)
        if pads or not isinstance(buffer, NibbleBuffer):
            return None
        zero = scalar.constant(0, DType.F32)
        if zero_point:
            zero = self.convert(self.value(zero_point[0], at), stored.shape.dtype, DType.F32)
        if vectors.lanes_in(zero) > offset.lanes:
            return None
        return buffer.read_less(offset, zero)

    def _concat(self, concat: Instruction, axis: int, at: Coordinates) -> ir.Value:
        lanes, parts = lanes_of(at), concat.inputs
        kind = vectors.with_lanes(register_type(concat.shape.dtype), lanes)
        if at[axis].lanes > 1 and (
            at[axis].vector_number() is None
            or not all(divides(lanes, part.shape.lens[axis]) for part in parts)
        ):
            few = len(parts) <= _MOST_UNROLLED_PARTS
            return self.by_lane(concat, at) if few else self._lane_loop(concat, at, kind)

        def within(part: Instruction, index: Index) -> list[ir.Value]:
            inside = index.confined(part.shape.lens[axis])
            return [vectors.spread(self.value(part, (*at[:axis], inside, *at[axis + 1 :])), lanes)]

        # Each branch has one arm: MLIR merges two that are alike, into SPIR-V that takes only one.
        chosen, index = [vectors.zeros(kind)], at[axis]
        for part in parts:
            if possibly(index.high >= 0) and possibly(index.low < part.shape.lens[axis]):
                conditions = guards(index, part.shape.lens[axis])
                chosen = self.kernel.choose(
                    conditions, [kind], partial(within, part, index), chosen.copy
                )
            index -= part.shape.lens[axis]
        return chosen[0]

    def _gather(self, gather: Instruction, axis: int, at: Coordinates) -> ir.Value:
        data, indices = gather.inputs
        end = axis + indices.shape.rank
        if lanes_of(at[axis:end]) > 1:
            return self.by_lane(gather, at)
        chosen = self.kernel.once(
            (gather, "row", at[axis:end]),
            lambda: self.row_at(indices, at[axis:end], data.shape.lens[axis]),
        )
        if self.kernel.on_cpu and panels.is_gathered_by_column(self.bindings, data, axis):
            return panels.read_table(self.bindings, data, (*at[:axis], chosen))
        return self.value(data, (*at[:axis], chosen, *at[end:]))

    def row_at(self, indices: Instruction, at: Coordinates, length: int) -> Index:
        """A gathered index, counted from the end if negative, and clamped so that it is safe."""
        dtype = indices.shape.dtype
        least = DType.I32 if self.kernel.is_short(length) else DType.I64
        wide = dtype if dtype.size >= least.size else least
        index = self.convert(self.value(indices, at), dtype, wide)
        zero, count, last = (self.constant(n, wide) for n in (0, length, length - 1))
        if not wide.is_unsigned:
            negative = arith.cmpi(arith.CmpIPredicate.slt, index, zero)
            index = arith.maxsi(arith.select(negative, arith.addi(index, count), index), zero)
        native = DType.of(f"i{self.kernel.integer.width}")
        return Index.of(Variable(length, self.convert(arith.minui(index, last), wide, native)))


Store = tuple[int, Index, ir.Value]
"""The number of a result, an offset in it, and a value in its storage type."""
