"""A dot's 4-bit or 8-bit weights, and their decoding in vector registers."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import dims_of
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import DequantizeLinear
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu.panels import FIELD_BITS, FLOATS, Panels
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, Variable
from dotfuse.lowering.kernels.nibbles import field_value
from dotfuse.lowering.kernels.problem import Operand
from dotfuse.lowering.kernels.views import Chain
from dotfuse.lowering.number import Number

_MANTISSA_BITS, _EXPONENT, _HALF = 23, 0x7F800000, 16


@dataclass(frozen=True)
class Quantized:
    """An operand that is views of `dequantizelinear(stored, scale, zero point)`, all constant."""

    operand: Operand
    inputs: tuple[Chain | Instruction, ...]
    """Each as the operand's views show it, or else a literal of one number."""
    dtype: DType
    block: int
    """How many neighbours along the depth share a scale and a zero point. They fill whole words."""

    @staticmethod
    def of(operand: Operand, constants: Collection[Instruction]) -> Quantized | None:
        views: list[Instruction] = []
        decoded = operand.value
        while decoded.op.has(Trait.VIEW):
            views.insert(0, decoded)
            decoded = decoded.inputs[0]
        if not isinstance(decoded.op, DequantizeLinear) or operand.dtype not in FLOATS:
            return None
        found = [_constant(value, views, constants) for value in decoded.inputs]
        inputs, dtype = tuple(x for x in found if x is not None), decoded.inputs[0].shape.dtype
        if len(inputs) < len(found) or dtype not in FIELD_BITS or operand.value.shape.is_open:
            return None
        has_float_zero = dtype.is_float and len(inputs) > 2
        if not isinstance(inputs[0], Chain) or inputs[0].broadcasts or has_float_zero:
            return None
        chains, word = [x for x in inputs[1:] if isinstance(x, Chain)], 32 // FIELD_BITS[dtype]
        for block in range(operand.depth // word * word, 0, -word):
            if operand.depth % block == 0 and all(_is_shared(x, operand, block) for x in chains):
                return Quantized(operand, inputs, dtype, block)
        return None


def _constant(
    value: Instruction, views: list[Instruction], constants: Collection[Instruction]
) -> Chain | Instruction | None:
    steps = list(views)
    while value.op.has(Trait.VIEW):
        steps.insert(0, value)
        value = value.inputs[0]
    if any(dims_of(step.op) or is_open(*step.shape.lens) for step in steps):
        return None
    if value in constants:
        return Chain(value, tuple(steps))
    return value if value.literal is not None and value.shape.elements == 1 else None


def _is_shared(chain: Chain, operand: Operand, block: int) -> bool:
    """Whether all of a block reads the same element."""
    extents = (operand.batch, operand.rows, operand.depth // block, block)
    batch, column, number, within = (Index.of(Variable(extent)) for extent in extents)
    first, other = (operand.place(batch, column, number * block + k) for k in (Index(), within))
    return chain.locate(first) == chain.locate(other)


class Decoder:
    """Reads the weights of some columns of a panel, which lie in the lanes of `place`.

    A field is left where it lies, in a float whose exponent makes its lowest bit worth 1. So one
    mask and one subtraction give a weight less its zero point, exactly.
    """

    def __init__(self, elements: Elements, weights: Quantized) -> None:
        self.elements, self.weights = elements, weights
        self.bits = FIELD_BITS[weights.dtype]
        self.per_word = 32 // self.bits
        self.words_per_block = weights.block // self.per_word
        stored, scale, *zero = weights.inputs
        assert isinstance(stored, Chain)
        self.words = self._packed(stored, 1)
        self._scales, *self._zeros = (
            self._packed(x, weights.block) if isinstance(x, Chain) else x for x in (scale, *zero)
        )

    def _packed(self, chain: Chain, stride: int) -> Panels:
        b = self.weights.operand
        lens = (b.batch, b.depth // stride, b.rows)

        def matrices(array: Array) -> Array:
            return chain.apply(array).reshape(b.batch, b.depth, b.rows)[:, ::stride]

        shape = Shape(chain.parameter.shape.dtype, lens)
        return Panels.of_weights(self.elements.bindings, chain.parameter, chain, matrices, shape)

    def parameters(self, block: Index) -> Iterator[tuple[Panels, Index]]:
        """Where a block's scales and zero points lie: in which panels, and at which step."""
        if isinstance(self._scales, Panels):
            yield self._scales, block
        yield from ((x, block // self.per_word) for x in self._zeros if isinstance(x, Panels))

    def scale(self, batch: Index, panel: Index, block: Index, place: Index) -> Number:
        if isinstance(self._scales, Panels):
            return Number(self._scales.read(batch, panel, block, place))
        value = self.elements.value(self._scales, (Index(),) * self._scales.shape.rank)
        return Number(vectors.spread(value, place.lanes))

    def origins(self, batch: Index, panel: Index, block: Index, place: Index) -> list[Number]:
        """For each field of half a word, the float that stands for the zero point."""
        zero, single = next(iter(self._zeros), None), ir.F32Type.get()
        if isinstance(zero, Panels):
            distance = zero.field(self.bits, batch, panel, block, place).to_float(single)
        else:
            number = 0 if zero is None else int(zero.op.compute().item())
            nothing = Number(vectors.zeros(vectors.with_lanes(single, place.lanes)))
            distance = nothing.like(number - self.weights.dtype.limits[0])
        return [distance + _base(shift) for shift in range(0, _HALF, self.bits)]

    def centred(
        self, batch: Index, panel: Index, step: Index, place: Index, origins: list[Number]
    ) -> Iterator[Number]:
        """The weights of one word, in order, less their zero point."""
        word = Number(self.words.read(batch, panel, step, place)).unsigned
        if (dtype := self.weights.dtype).is_float:
            yield from (field_value(word >> n & 15, dtype) for n in range(0, 32, self.bits))
            return
        for half in (word, word >> _HALF):
            marked = half | _EXPONENT
            for shift, origin in zip(range(0, _HALF, self.bits), origins, strict=True):
                mask = (1 << self.bits) - 1 << shift | int(np.float32(_base(shift)).view(np.int32))
                yield (marked & mask).bitcast(origin.element) - origin


def _base(shift: int) -> float:
    """The power of two in whose mantissa the bit at `shift` is worth 1."""
    return 2.0 ** (_MANTISSA_BITS - shift)
