"""The arithmetic of attention that its kernels share, from products to results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.dims import divides
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering.kernels import quick, vectors
from dotfuse.lowering.kernels.cpu import functions as cpu_functions
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.index import Guard, Index, guards
from dotfuse.lowering.number import Number


class Span(NamedTuple):
    """The keys that some rows must visit, and those in which nothing is hidden or added."""

    first: Number
    stop: Number
    plain_first: Number
    plain_stop: Number

    def joined(self, other: Span) -> Span:
        edges = zip(SPAN_JOINS, self, other, strict=True)
        return Span(*(Number(join(a.value, b.value)) for join, a, b in edges))

    def is_plain(self, first: Number, count: Number | float) -> Number:
        return (first >= self.plain_first) & (first + count <= self.plain_stop)


SPAN_JOINS = (arith.minsi, arith.maxsi, arith.maxsi, arith.minsi)


@dataclass(frozen=True)
class Scoring:
    """All floats are f32."""

    elements: Elements
    heads: Heads

    @property
    def op(self) -> Attention:
        return self.heads.op

    @property
    def query_factor(self) -> float:
        """What the kernel must multiply the queries by as it loads them."""
        return self.op.split_scale(self.heads.q.dtype)[0]

    @property
    def scale(self) -> float:
        """What is left for the products."""
        return self.op.split_scale(self.heads.q.dtype)[1]

    def multiply_add(self, a: Number, b: Number, c: Number) -> Number:
        if self.elements.kernel.on_cpu:
            return cpu_functions.multiply_add(a, b, c)
        return a.fma(b, c)

    def decay(self, x: Number) -> Number:
        """exp(x), for x that is not positive."""
        kernel = self.elements.kernel
        return cpu_functions.decay(x) if kernel.on_cpu else quick.exp(kernel.device, x)

    def span(self, batch: Index, rows: Sequence[Index]) -> Span:
        """It lies within the keys whatever the inputs hold. Rows past the last repeat it."""
        kernel, heads = self.elements.kernel, self.heads
        zero, keys = kernel.numeric(0), kernel.numeric(heads.keys)
        if not self.op.spans:
            return Span(zero, keys, zero, zero)

        def of_row(row: Index) -> Span:
            at = heads.place(batch, row.confined(heads.rows), Index())
            first, stop, plain_stop = (
                Number(self.elements.value(edge, at))
                .to_integer(keys.width)
                .maximum(0)
                .minimum(keys)
                for edge in heads.root.inputs[-3:]
            )
            return Span(first, stop, first, plain_stop)

        return reduce(Span.joined, map(of_row, rows))

    def terms(self, batch: Index, row: Index, key: Index) -> list[ir.Value]:
        """The bias and then the mask at a place, of those that there are."""
        at, elements = self.heads.place(batch, row, key), self.elements
        pairs = zip(
            self.op.bias_and_mask(self.heads.root.inputs), (DType.F32, DType.BOOL), strict=True
        )
        return [
            elements.convert(elements.value(x, at), x.shape.dtype, dtype) for x, dtype in pairs if x
        ]

    def scores(self, products: ir.Value, batch: Index, row: Index, key: Index) -> ir.Value:
        return self.with_terms(products, self.terms(batch, row, key))

    def with_terms(self, products: ir.Value, terms: Sequence[ir.Value]) -> ir.Value:
        op, scores = self.op, Number(products)
        scale = scores.like(self.scale)
        bias, mask = op.bias_and_mask(self.heads.root.inputs)
        spread = [Number(vectors.spread(x, vectors.lanes_in(products))) for x in terms]
        added = None if bias is None else spread[0]
        scores = scores * scale if added is None else self.multiply_add(scores, scale, added)
        if mask is not None and op.fill is not None:
            fill = scores.like(op.fill)
            hidden = fill if added is None or op.bias_first else fill + added
            scores = hidden.where(spread[-1], scores)
        return self._floored(scores)

    def plain_scores(self, products: ir.Value) -> ir.Value:
        """The scores of keys that the mask neither hides nor adds anything to."""
        return self._floored(Number(products) * self.scale)

    def _floored(self, scores: Number) -> ir.Value:
        return (scores if self.op.floor is None else scores.at_least(self.op.floor)).value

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
        kernel = self.elements.kernel
        is_quick = self.heads.q.dtype.is_narrow_float and not kernel.on_cpu
        inverse = quick.divide(kernel.device, number.like(1), number) if is_quick else 1 / number
        if has_keys := guards(Index(), self.heads.keys):
            inverse = number.like(0).where(Number(kernel.holds(has_keys)), inverse)
        if self.op.zero_nan_rows:
            return number.like(0).where(number > 0, inverse).value
        return (inverse.where(number.equals(0), 0) if self.op.zero_masked_rows else inverse).value

    def conclude(
        self,
        batch: Index,
        row: Index,
        columns: Index,
        total: ir.Value,
        sums: ir.Value,
        conditions: tuple[Guard, ...] = (),
    ) -> None:
        """Writes some results of a row where the conditions hold. Columns may pass its end."""
        elements, heads, lanes = self.elements, self.heads, columns.lanes
        result = arith.mulf(sums, vectors.spread(self.normalizer(total), lanes))
        parts = [(columns, result)]
        if not (divides(lanes, heads.width) or columns.is_within(heads.width)):
            parts = [(columns.at_lane(i), vectors.lane_of(result, i)) for i in range(lanes)]
        for column, value in parts:
            with elements.kernel.when(conditions + guards(column, heads.width)):
                at = heads.place(batch, row, column.confined(heads.width))
                elements.write(elements.finish(heads.root, at, value))


def softmax_shift(highest: Number) -> Number:
    """While every score is -inf, subtracting the maximum would make NaN of them."""
    return highest.where(highest.equals(-math.inf), 0)
