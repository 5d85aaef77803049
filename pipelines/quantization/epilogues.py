"""Shortening the arithmetic between two 8-bit layers, which runs for every element.

These rules can round a tie the other way, so they serve only our own quantizer: a model that
arrives quantized keeps its exact steps.
"""

from __future__ import annotations

import numpy as np

from dotfuse.dialects.builder import Builder, broadcast_lens
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.elementwise import DequantizeLinear, QuantizeLinear
from dotfuse.dialects.ops.linear import QuantizedContraction
from dotfuse.pipelines.passes.magnitudes import are_normal, largest
from dotfuse.pipelines.passes.matching import (
    constant_of,
    either_order,
    is_constant,
    number_of,
    varying_lens,
)
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rebuild, rule
from dotfuse.pipelines.passes.simplify import SIMPLIFYING_RULES

_MAX_TERMS_DEPTH = 4


def _absorbs_factor(value: Instruction, depth: int = _MAX_TERMS_DEPTH) -> bool:
    """Whether a positive factor can go wholly into the constants that make a value."""
    if is_constant(value):
        return True
    if value.name in ("add", "relu") and value.user_count == 1 and depth:
        return all(_absorbs_factor(x, depth - 1) for x in value.inputs)
    return isinstance(value.op, DequantizeLinear) and is_constant(value.inputs[1])


def _scaled(build: Builder, value: Instruction, factor: Instruction) -> Instruction:
    if is_constant(value):
        return build.elementwise("mul", value, factor)
    if isinstance(value.op, DequantizeLinear):
        x, scale, *zero = value.inputs
        return rebuild(build, value, x, build.elementwise("mul", scale, factor), *zero)
    return rebuild(build, value, *(_scaled(build, x, factor) for x in value.inputs))


@rule(QuantizeLinear)
def multiply_by_reciprocal(root: Instruction, build: Builder) -> Replacement:
    """quantizelinear(x, s) -> quantizelinear(x * (1 / s), 1), folding the factor where it can"""
    x, scale, *zero = root.inputs
    steps = constant_of(scale)
    if steps is None or steps.min() <= 0 or number_of(scale) == 1 or steps.dtype != np.float32:
        return None
    if not are_normal(1 / steps.astype(np.float64), DType.F32):
        return None
    factor = build.literal(1 / steps)
    # Terms that overflowed apart could make NaN of a sum that does not.
    folds = _absorbs_factor(x) and largest(x) * largest(factor) < DType.F32.limits[1]
    scaled = _scaled(build, x, factor) if folds else build.elementwise("mul", x, factor)
    return build(root.op, scaled, build.splat(1, x), *zero)


@rule(QuantizeLinear)
def saturate_in_place_of_relu(root: Instruction, build: Builder) -> Replacement:
    """quantizelinear(relu(x)) -> quantizelinear(x), if the zero point is the lowest value"""
    match root.inputs:
        case [x, scale, zero] if x.name == "relu" and (number_of(scale) or 0) > 0:
            if root.shape.dtype.is_integer and number_of(zero) == root.shape.dtype.limits[0]:
                return build(root.op, x.inputs[0], scale, zero)
    return None


@rule("add")
def move_offset_into_bias(root: Instruction, build: Builder) -> Replacement:
    """dequantizelinear(sums - c, s) + b -> dequantizelinear(sums, s) + (b - c * s)"""
    for value, bias in either_order(root):
        match value:
            case Instruction(DequantizeLinear(), [centred, scale]) if centred.name == "sub":
                sums, offset = centred.inputs
                constants = (offset, scale, bias)
                if value.user_count > 1 or not all(map(is_constant, constants)):
                    return None
                # Another difference could wrap.
                if not isinstance(sums.op, QuantizedContraction) or largest(root) == np.inf:
                    return None
                if broadcast_lens(*map(varying_lens, constants)) == varying_lens(bias):
                    moved = build("sub", bias, build(value.op, offset, scale))
                    return build("add", rebuild(build, value, sums, scale), moved)
    return None


def shorten_epilogues() -> Rewrite:
    rules = (multiply_by_reciprocal, saturate_in_place_of_relu, move_offset_into_bias)
    return Rewrite("shorten_epilogues", (*SIMPLIFYING_RULES, *rules))
