"""A kernel's bindings: the flat buffers that it reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, hal, memref, vector

from dotfuse.dialects.builtins import Parameter
from dotfuse.dialects.dtypes import Array, DType
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.module import Module
from dotfuse.dialects.shape import Shape
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Kernel, assembly
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.kernels.views import constant_chain
from dotfuse.lowering.number import Number, splat
from dotfuse.lowering.types import storage_type

WORD = 16
"""Bytes in the widest access of a GPU thread."""

Repack: TypeAlias = Callable[[Array], Array]


def word_type() -> ir.Type:
    return ir.VectorType.get([4], ir.IntegerType.get_signless(32))


class Buffer:
    """Loads and stores take an offset in elements, and are vectors if the offset has lanes."""

    def __init__(self, kernel: Kernel, shape: Shape, *, writable: bool) -> None:
        self.kernel = kernel
        self.dtype: DType = shape.dtype
        self.elements = shape.elements
        self.writable = writable
        self.subspans: dict[ir.Type, ir.OpView] = {}

    def read(self, offset: Index) -> ir.Value:
        """A load, widened to the register type."""
        return scalar.widen(self.load(offset), self.dtype)

    def load(self, offset: Index) -> ir.Value:
        lanes = offset.lanes
        if (place := self._place(offset)) is None:
            return vectors.by_lane(lanes, lambda lane: self.load(offset.at_lane(lane)))
        if lanes > 1 and self.kernel.on_cpu:
            return vector.load(vectors.with_lanes(storage_type(self.dtype), lanes), *place)
        return memref.load(*place)

    def store(self, offset: Index, value: ir.Value) -> None:
        lanes = offset.lanes
        if (place := self._place(offset)) is None:
            for lane in range(lanes):
                self.store(offset.at_lane(lane), vectors.lane_of(value, lane))
        elif lanes > 1 and self.kernel.on_cpu:
            vector.store(vectors.spread(value, lanes), *place)
        else:
            memref.store(vectors.spread(value, lanes), *place)

    def load_word(self, number: Index) -> ir.Value:
        words = self._view(word_type(), WORD // self.dtype.size)
        return memref.load(words, [self.kernel.subscript(number)])

    def scalars(self) -> ir.Value:
        """The buffer as a memref of its elements."""
        return self._view(storage_type(self.dtype), 1)

    def keep_coherent(self) -> None:
        """Lets the address escape, so that its loads are ordinary ones, which stay in order.

        LLVM would mark them as loads of memory that never changes, free to run before the wait for
        the kernel that writes it.
        """
        scalars = self.scalars()
        with ir.InsertionPoint.after(scalars.owner):
            pointer = memref.extract_aligned_pointer_as_index(scalars)
            assembly("", ["l"], [arith.index_cast(ir.IntegerType.get_signless(64), pointer)])

    def _place(self, offset: Index) -> tuple[ir.Value, list[ir.Value]] | None:
        """The memref and subscript of an access that one instruction can make."""
        if offset.lanes == 1 or self.kernel.on_cpu:
            first = offset.first_of_run()
            return None if first is None else (self.scalars(), [self.kernel.subscript(first)])
        if (number := offset.vector_number()) is None:
            return None
        element = vectors.with_lanes(storage_type(self.dtype), offset.lanes)
        return self._view(element, offset.lanes), [self.kernel.subscript(number)]

    def _view(self, element: ir.Type, width: int) -> ir.Value:
        if element not in self.subspans:
            index = ir.IndexType.get()
            with ir.InsertionPoint.at_block_begin(self.kernel.entry):
                # The layout and the binding's number are filled in once all bindings are known.
                self.subspans[element] = hal.InterfaceBindingSubspanOp(
                    ir.MemRefType.get([self.elements // width], element),
                    _layout([]),
                    ir.IntegerAttr.get(index, 0),
                    [],
                    alignment=ir.IntegerAttr.get(index, 64),
                )
        return self.subspans[element].result


class NibbleBuffer(Buffer):
    """A constant of a 4-bit type, packed eight to a 32-bit word.

    Each holds its distance from the type's lowest value, so none needs its sign extended.
    """

    def __init__(self, kernel: Kernel, shape: Shape) -> None:
        super().__init__(kernel, Shape(DType.I32, [-(-shape.elements // 8)]), writable=False)
        self._lowest = shape.dtype.limits[0]

    def read(self, offset: Index) -> ir.Value:
        if self.kernel.on_cpu and offset.lanes % 8 == 0 and offset.vector_number() is not None:
            shifted = self._whole_words(offset)
        else:
            shifted = vectors.by_lane(offset.lanes, lambda lane: self._nibble(offset.at_lane(lane)))
        return ((Number(shifted) & 15) + self._lowest).to_integer(8).value

    def _whole_words(self, offset: Index) -> ir.Value:
        lanes = offset.lanes
        words = [self.load(offset.at_lane(first) // 8) for first in range(0, lanes, 8)]
        shifts = vectors.by_lane(lanes, lambda lane: splat(lane % 8 * 4, words[0].type))
        copies = vectors.by_lane(lanes, lambda lane: words[lane // 8])
        return (Number(copies) >> Number(shifts)).value

    def _nibble(self, offset: Index) -> ir.Value:
        kernel, (number, place) = self.kernel, divmod(offset, 8)
        word = Number(kernel.once((self, number), partial(self.load, number)))
        shift = Number(kernel.number(place * 4)).to_integer(32)
        return (word >> shift).value

    @staticmethod
    def pack(values: Array) -> Array:
        distances = values.astype(np.int8) - DType.of(values.dtype).limits[0]
        nibbles = np.pad(distances.view(np.uint8).reshape(-1), (0, -values.size % 8))
        return np.asarray(nibbles[::2] | nibbles[1::2] << 4).view("<i4")


@dataclass(frozen=True)
class Argument:
    """One of the `mlir_op`'s inputs, to be repacked at compile time if `repack` is given."""

    position: int
    repack: Repack | None = None


class Bindings:
    """Binds a buffer when the kernel first asks for it. Results come after the arguments."""

    def __init__(self, kernel: Kernel, module: Module, constants: Collection[Instruction]) -> None:
        self.kernel = kernel
        self.results = [Buffer(kernel, value.shape, writable=True) for value in module.results]
        self.workspaces: list[tuple[Shape, Buffer]] = []
        self._arguments = {value: Argument(i) for i, value in enumerate(module.bound_parameters)}
        self._constants = constants
        self._inputs: dict[Instruction, Buffer] = {}
        self._repacked: dict[Hashable, Instruction] = {}

    def input(self, parameter: Instruction) -> Buffer:
        if parameter not in self._inputs:
            self._inputs[parameter] = self._bind(parameter)
        return self._inputs[parameter]

    def _bind(self, parameter: Instruction) -> Buffer:
        if parameter in self._constants and parameter.shape.dtype in (DType.I4, DType.U4):
            self._arguments[parameter] = replace(
                self._arguments[parameter], repack=NibbleBuffer.pack
            )
            return NibbleBuffer(self.kernel, parameter.shape)
        buffer = Buffer(self.kernel, parameter.shape, writable=False)
        if self.kernel.starts_early and not self.is_constant(parameter):
            buffer.keep_coherent()
        return buffer

    def workspace(self, shape: Shape) -> Buffer:
        """Memory for the kernel's own use: one more result, which nothing reads."""
        self.workspaces.append((shape, Buffer(self.kernel, shape, writable=True)))
        return self.workspaces[-1][1]

    def is_constant(self, parameter: Instruction) -> bool:
        return parameter in self._constants or parameter in self._repacked.values()

    def can_repack(self, value: Instruction) -> bool:
        return constant_chain(value, self._constants) is not None

    def repack(
        self, value: Instruction, lens: Sequence[int], arrange: Repack
    ) -> Instruction | None:
        """For a constant seen through views, a new parameter that holds `arrange` of it."""
        chain = constant_chain(value, self._constants)
        if chain is None:
            return None
        key = (value, tuple(lens))
        if key not in self._repacked:
            parameter = Instruction(Parameter("repacked", value.shape.with_lens(lens)))
            self._arguments[parameter] = Argument(
                self._arguments[chain.parameter].position, lambda array: arrange(chain.apply(array))
            )
            self._repacked[key] = parameter
        return self._repacked[key]

    def finish(self) -> list[Argument]:
        """Completes the kernel, and gives the arguments that a dispatch must pass."""
        used = [
            (self._arguments[p], buffer) for p, buffer in self._inputs.items() if buffer.subspans
        ]
        buffers = [buffer for _, buffer in used] + self.results
        buffers += [buffer for _, buffer in self.workspaces]
        layout = _layout([buffer.writable for buffer in buffers])
        for binding, buffer in enumerate(buffers):
            for subspan in buffer.subspans.values():
                subspan.attributes["layout"] = layout
                subspan.attributes["binding"] = ir.IntegerAttr.get(ir.IndexType.get(), binding)
        self.kernel.finish(layout)
        return [argument for argument, _ in used]


def _layout(writable: list[bool]) -> ir.Attribute:
    """Indirect bindings let IREE record a model's dispatches once, and replay them."""
    flags = ("Indirect" if flag else '"ReadOnly|Indirect"' for flag in writable or [True])
    bindings = ", ".join(f"#hal.pipeline.binding<storage_buffer, {flag}>" for flag in flags)
    return ir.Attribute.parse(f"#hal.pipeline.layout<bindings = [{bindings}], flags = Indirect>")
