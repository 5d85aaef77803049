"""Storing the weights of dots, and embeddings, in 4 bits."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.program import Program
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule
from dotfuse.pipelines.passes.tables import as_rows, table_of, tied_weights
from dotfuse.pipelines.quantization.calibration import calibrate
from dotfuse.pipelines.quantization.layers import (
    Exemptions,
    layer_name,
    made_from_sizes,
    starts_layer,
)
from dotfuse.pipelines.quantization.moments import Moments, Observed, estimate
from dotfuse.pipelines.quantization.rounding import Codes, Feedback, feedback_for, round_matrix

DEFAULT_BLOCK_SIZE = 32
_SMALLEST_BLOCK = 8
_SMALLEST_EMBEDDING = 1 << 20
_TYPES = (DType.F16, DType.BF16, DType.F32)

Calibration: TypeAlias = Mapping[Hashable, Moments]


def has_float_weights(instruction: Instruction) -> bool:
    """Whether this is a dot by a constant matrix, or a gather of embeddings."""
    return _is_projection(instruction) or _is_embedding(instruction)


def _fits(weights: Array | None) -> bool:
    """Whether it is a matrix of floats in which the range of a block cannot overflow."""
    if weights is None or weights.ndim != 2 or not weights.size:
        return False
    dtype = DType.of(weights.dtype)
    with np.errstate(invalid="ignore"):
        ends = (abs(float(find(weights))) for find in (np.min, np.max))
        return dtype in _TYPES and all(2 * end < dtype.limits[1] for end in ends)


def _is_projection(value: Instruction) -> bool:
    return value.name == "dot" and _fits(value.inputs[1].literal)


def _is_embedding(value: Instruction) -> bool:
    """Whether it gathers from a large table, and the rows lead to a dot by weights.

    The second condition leaves out tables of rotary angles.
    """
    table = table_of(value)
    if table is None or table.size < _SMALLEST_EMBEDDING:
        return False
    reached, pending = {value}, [value]
    while pending:
        for user in set(pending.pop().users) - reached:
            if user.name == "dot" and user.inputs[1].literal is not None:
                return _fits(table)
            reached.add(user)
            pending += [] if starts_layer(user) else [user]
    return False


def _key(dot: Instruction) -> Hashable:
    """What still names a dot in a copy of the program, or in a narrower type."""
    return layer_name(dot), dot.inputs[1].shape.lens


def measure(main: Module, samples: Iterable[dict[str, Array]]) -> Calibration:
    """The moments of what each dot's weights multiply, unless another dot has the same key."""
    dots: dict[Hashable, set[Instruction]] = {}
    for dot in filter(_is_projection, main):
        dots.setdefault(_key(dot), set()).add(dot.inputs[0])
    inputs = {key: found.pop() for key, found in dots.items() if len(found) == 1}
    observed = {value: Observed(value) for value in inputs.values()}
    calibrate(main, observed.values(), samples)
    return {key: found for key, x in inputs.items() if (found := observed[x].moments) is not None}


def shrink_weights(
    program: Program, block_size: int, exemptions: Exemptions, calibration: Calibration
) -> None:
    """Each column of a matrix, or row of a table, is cut into blocks with a scale and a zero point.

    Equal weights get equal codes in every module, so that they are still stored once.
    """
    chosen: list[Instruction] = []
    codes: dict[Operator, Codes] = {}
    for module in program.modules:
        exempt = exemptions.within(module) | made_from_sizes(module)
        chosen += (found := [value for value in module if value not in exempt])
        for dots, moments in _with_moments(module, filter(_is_projection, found), calibration):
            new = {dot.inputs[1].op for dot in dots if dot.inputs[1].op not in codes}
            feedback = feedback_for(moments) if new else []
            codes.update({x: _rounded(x.compute(), block_size, feedback) for x in new})
    multiplied = [x.inputs[1] for module in program.modules for x in module if x.name == "dot"]
    shrinks = set(chosen)

    @rule("dot")
    def decode_weights(root: Instruction, build: Builder) -> Replacement:
        x, weights = root.inputs
        if root not in shrinks or weights.literal is None or weights.op not in codes:
            return None
        decoded = build.elementwise("dequantizelinear", *map(build.literal, codes[weights.op]))
        return build(root.op, x, build.reshape(decoded, weights.shape.lens))

    tables: dict[Operator, Codes] = {}

    @rule("gather")
    def decode_rows(root: Instruction, build: Builder) -> Replacement:
        if root not in shrinks or (table := table_of(root)) is None:
            return None
        (data, indices), lens = root.inputs, root.shape.lens

        def gathered(parts: Codes, axis: int) -> Instruction:
            found = (build("gather", build.literal(x), indices, axis=axis) for x in parts)
            return build.elementwise("dequantizelinear", *found)

        if (tied := tied_weights(table, multiplied)) is not None:
            if tied.op not in codes:
                return None
            return as_rows(build, build.reshape(gathered(codes[tied.op], 2), lens[-1:] + lens[:-1]))
        if root not in embeddings:
            return None
        if data.op not in tables:
            tables[data.op] = Codes(*(np.moveaxis(x, 2, 0) for x in _rounded(table.T, block_size)))
        return build.reshape(gathered(tables[data.op], 0), lens)

    embeddings = set(filter(_is_embedding, chosen))
    program.apply([Rewrite("int4_weights", (decode_weights, decode_rows), revisit=False)])


def _with_moments(
    module: Module, dots: Iterable[Instruction], calibration: Calibration
) -> Iterator[tuple[list[Instruction], Moments]]:
    """Dots that share their left operand come together."""
    siblings: dict[Instruction, list[Instruction]] = {}
    for dot in dots:
        siblings.setdefault(dot.inputs[0], []).append(dot)
    for value, found in list(siblings.items()):
        if _key(found[0]) in calibration:
            yield siblings.pop(value), calibration[_key(found[0])]
    for value, moments in estimate(module, siblings):
        yield siblings[value], moments


def _rounded(weights: Array, block_size: int, feedback: Sequence[Feedback] = ()) -> Codes:
    block = math.gcd(depth := len(weights), block_size)
    return round_matrix(
        weights, block if block >= min(_SMALLEST_BLOCK, block_size) else depth, feedback
    )
