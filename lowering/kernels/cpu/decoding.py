"""Attention for one or two queries, as in a decoder's step, where lanes of queries would idle.

Scores are inner products along the depth, the softmax has keys in its lanes, and the result is a
weighted sum of rows of the values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.dims import ceil_div, clamped, indicator
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu.functions import decay, multiply_add
from dotfuse.lowering.kernels.cpu.registers import Multiplier
from dotfuse.lowering.kernels.cpu.scratch import STACK_BYTES, Scratch, each_vector
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.cpu.thin import inner_product
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.index import Index, lane_index
from dotfuse.lowering.kernels.problem import Operand, matrix_operand
from dotfuse.lowering.kernels.scores import Scoring, softmax_shift
from dotfuse.lowering.number import Number

F32 = DType.F32
_MOST_QUERIES = 2
_MOST_KEYS = STACK_BYTES // F32.size
"""All of a query's scores must fit on the stack."""
_VECTORS_OF_SUMS = 8


def suits(root: Instruction) -> int:
    """1 at the sizes that it suits, and 0 at the others."""
    queries, keys = (x.shape.lens[-2] for x in root.inputs[:2])
    return indicator(queries <= _MOST_QUERIES) * indicator(keys <= _MOST_KEYS)


def emit_attention(elements: Elements, root: Instruction) -> None:
    kernel, scoring = elements.kernel, Scoring(elements, root, multiply_add)
    q, k, v, result = (matrix_operand(x, depth_is_last=True) for x in (*root.inputs[:3], root))
    multiplier, lowest = Multiplier.of(kernel.device, F32, F32), scalar.constant(-math.inf, F32)
    lanes = multiplier.lanes
    vector_count = clamped(ceil_div(k.rows, lanes), 1, _MOST_KEYS // lanes)
    scores = Scratch(kernel, F32, (vector_count * lanes,))

    with each_task(kernel, q.batch * q.rows) as task:
        batch, query = divmod(task, q.rows)

        def read(operand: Operand, row: Index, column: Index) -> ir.Value:
            return elements.value(operand.value, operand.place(batch, row, column))

        def each_key(body: Callable[[Index, Values], Values], start: ir.Value) -> ir.Value:
            walk = partial(kernel.loop, k.rows, body, [start])
            return elements.unless_zero(k.rows, walk, [start])[0]

        def factors(key: Index, depth: Index) -> tuple[ir.Value, ir.Value]:
            return (Number(read(q, query, depth)) * scoring.query_factor).value, read(k, key, depth)

        def score(key: Index, highest: Values) -> Values:
            product = inner_product(elements, multiplier, q.depth, partial(factors, key))
            value = scoring.scores(product, batch, query, key)
            scores.store(value, key)
            return [Number(highest[0]).at_least(Number(value)).value]

        def weigh(number: Index, total: Values) -> Values:
            keys = number * lanes + lane_index(lanes)
            weights = decay(Number(scores.load(keys)) - shift).value
            scores.store(scoring.for_mixing(weights), keys)
            return [arith.addf(total[0], weights)]

        def mix(columns: Index) -> None:
            def add(key: Index, sums: Values) -> Values:
                row = vectors.spread(read(v, key, columns), columns.lanes)
                return [multiplier.accumulate(scores.load(key), row, sums[0])]

            sums = each_key(add, multiplier.zeros(columns.lanes))
            value = arith.mulf(sums, vectors.spread(inverse, columns.lanes))
            elements.write(elements.finish(root, result.place(batch, query, columns), value))

        scores.store(lowest, lane_index(lanes) + (vector_count - 1) * lanes)
        highest = Number(vectors.spread(each_key(score, lowest), lanes))
        shift = softmax_shift(highest)
        (totals,) = kernel.loop(vector_count, weigh, [multiplier.zeros(lanes)])
        inverse = scoring.normalizer(vectors.fold(totals, arith.addf))
        each_vector(kernel, v.depth, _VECTORS_OF_SUMS * lanes, mix)
