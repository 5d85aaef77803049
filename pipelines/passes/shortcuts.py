"""Making one convolution of a residual block's last one and the one on its shortcut.

The first one's result is then never stored, and the GPU's kernel reads both inputs in place.
"""

from __future__ import annotations

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import highest, is_open
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.lowering.kernels.limits import joins_words
from dotfuse.pipelines.passes.matching import either_order, is_constant
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

_FEWEST_ELEMENTS = 1 << 20
"""A smaller shortcut costs nothing, since it runs beside the block's other convolutions."""


def _pointwise_convolution(value: Instruction) -> tuple[Instruction, list[Instruction]] | None:
    """A 1x1 convolution by constant weights, and any constant that is added to give the value."""
    biases = []
    for x, other in either_order(value) if value.name == "add" and value.user_count == 1 else ():
        if is_constant(other):
            value, biases = x, [other]
    op = value.op
    if value.name != "convolution" or value.user_count > 1 or value.inputs[1].literal is None:
        return None
    assert isinstance(op, Convolution)
    is_dense = op.channels_last and op.group == 1 and not is_open(*op.stride)
    is_one_tap = set(value.inputs[1].shape.lens[1:-1]) == {1}
    return (value, biases) if is_dense and is_one_tap and set(op.padding) <= {0} else None


def _pixels_read(build: Builder, convolution: Instruction) -> Instruction:
    op, x = convolution.op, convolution.inputs[0]
    assert isinstance(op, Convolution)
    if set(op.stride) <= {1}:
        return x
    sides = x.shape.lens[1:-1]
    axes, starts = range(1, len(sides) + 1), [0] * len(sides)
    return build("slice", x, axes=list(axes), starts=starts, ends=sides, steps=op.stride)


@rule("add")
def join_convolutions(root: Instruction, build: Builder) -> Replacement:
    """convolution(x, v) + convolution(y, w) -> convolution(concat(x, y), concat(v, w)), for 1x1"""
    first, second = map(_pointwise_convolution, root.inputs)
    if first is None or second is None or highest(root.shape.elements) < _FEWEST_ELEMENTS:
        return None
    convolutions = first[0], second[0]
    images = [_pixels_read(build, x) for x in convolutions]
    if any(x.shape.lens[:-1] != root.shape.lens[:-1] for x in images):
        return None
    if not joins_words(joined := build("concat", *images, axis=root.shape.rank - 1)):
        return None
    weights = np.concatenate([x.inputs[1].op.compute() for x in convolutions], axis=-1)
    total = build(Convolution(channels_last=True), joined, build.literal(weights))
    total.origin = (*first[0].origin, *second[0].origin)
    for bias in (*first[1], *second[1]):
        total = build("add", total, bias)
    return total


def join_shortcuts() -> Rewrite:
    return Rewrite("join_shortcuts", (join_convolutions,), revisit=False)
