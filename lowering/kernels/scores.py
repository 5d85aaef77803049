"""The arithmetic of attention that its kernels share, from products to weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.index import Index, guards
from dotfuse.lowering.kernels.problem import matrix_operand
from dotfuse.lowering.number import Number


@dataclass(frozen=True)
class Scoring:
    """All values are f32. `multiply_add` gives a * b + c in the device's cheapest way."""

    elements: Elements
    root: Instruction
    multiply_add: Callable[[Number, Number, Number], Number]

    @property
    def op(self) -> Attention:
        assert isinstance(self.root.op, Attention)
        return self.root.op

    @property
    def query_factor(self) -> float:
        """What the kernel must multiply the queries by as it loads them."""
        return self.op.split_scale(self.root.shape.dtype)[0]

    def scores(self, products: ir.Value, batch: Index, query: Index, key: Index) -> ir.Value:
        op, scores = self.op, Number(products)
        scale = scores.like(op.split_scale(self.root.shape.dtype)[1])
        bias, mask = op.bias_and_mask(self.root.inputs)

        def read(value: Instruction, dtype: DType) -> Number:
            at = matrix_operand(value, depth_is_last=True).place(batch, query, key)
            found = self.elements.convert(self.elements.value(value, at), value.shape.dtype, dtype)
            return Number(vectors.spread(found, vectors.lanes_in(products)))

        added = None if bias is None else read(bias, DType.F32)
        scores = scores * scale if added is None else self.multiply_add(scores, scale, added)
        if mask is not None and op.fill is not None:
            fill = scores.like(op.fill)
            hidden = fill if added is None or op.bias_first else fill + added
            scores = hidden.where(read(mask, DType.BOOL), scores)
        return (scores if op.floor is None else scores.at_least(op.floor)).value

    def for_mixing(self, weight: ir.Value) -> ir.Value:
        """A weight, or the factor for earlier ones, as it goes into the sums of values.

        If a row of NaN is to have weights of 0, only its total keeps the NaN, for `normalizer`.
        """
        if not self.op.zero_nan_rows:
            return weight
        return arith.maxnumf(weight, Number(weight).like(0).value)

    def normalizer(self, total: ir.Value) -> ir.Value:
        """The factor for a row's sums, from the total of its weights. With no keys, it is 0."""
        number = Number(total)
        inverse = 1 / number
        if has_keys := guards(Index(), self.root.inputs[1].shape.lens[-2]):
            inverse = number.like(0).where(Number(self.elements.kernel.holds(has_keys)), inverse)
        if self.op.zero_nan_rows:
            return number.like(0).where(number > 0, inverse).value
        return (inverse.where(number.equals(0), 0) if self.op.zero_masked_rows else inverse).value


def softmax_shift(highest: Number) -> Number:
    """While every score is -inf, subtracting the maximum would make NaN of them."""
    return highest.where(highest.equals(-math.inf), 0)
