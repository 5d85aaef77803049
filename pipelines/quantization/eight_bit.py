"""Making dots and convolutions multiply int8 or fp8 values."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dtypes import Array, DType
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.module import Module
from dotfuse.dialects.ops.elementwise import DequantizeLinear
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.views import Slice
from dotfuse.pipelines.passes.cleanup import remove_dead_code
from dotfuse.pipelines.passes.matching import constant_of, replay, source_of, view_chain
from dotfuse.pipelines.passes.simplify_qdq import MAX_EXACT_DEPTH, depth_of, summed_axes
from dotfuse.pipelines.quantization.calibration import Statistics
from dotfuse.pipelines.quantization.layers import layer_roots

_SMALLEST_SCALE = 1e-18
"""The product of two scales, and the reciprocal of one, stay normal f32 numbers."""


@dataclass(frozen=True)
class _Read:
    """One input of one instruction."""

    user: Instruction
    position: int

    @property
    def value(self) -> Instruction:
        return self.user.inputs[self.position]

    @property
    def chain(self) -> list[Instruction]:
        """The views back to the tensor that is quantized: the last with all the same elements."""
        chain = view_chain(self.value)
        sliced = (i + 1 for i, view in enumerate(chain) if isinstance(view.op, Slice))
        return chain[: next(sliced, len(chain))]

    @property
    def pays_for_zero_point(self) -> bool:
        """Whether a zero point needs more than a constant for each channel to correct it."""
        op = self.user.op
        if self.user.name == "add":
            return False
        padded = isinstance(op, Convolution) and any(op.padding)
        return padded or constant_of(self.user.inputs[1 - self.position]) is None


def products(module: Module) -> list[Instruction]:
    """The dots and convolutions that 8 bits could serve."""
    return [
        found
        for found in module
        if found.name in ("dot", "convolution")
        and found.shape.dtype.is_float
        and found.shape.dtype.size > 1
        and depth_of(found) <= MAX_EXACT_DEPTH
        and not any(isinstance(source_of(x).op, DequantizeLinear) for x in found.inputs)
    ]


def _reads(module: Module, chosen: Collection[Instruction]) -> list[_Read]:
    """The operands, and each residual that passes from one chosen convolution to a later one."""
    roots = layer_roots(module)
    convolutions = {found for found in chosen if isinstance(found.op, Convolution)}
    residuals = [
        _Read(found, position)
        for found in module
        if found.name == "add" and found.shape.dtype.is_float and roots[found] in convolutions
        for position, x in enumerate(found.inputs)
        if roots[x] in convolutions and roots[x] is not roots[found] and source_of(x) is x
    ]
    return [_Read(found, position) for found in chosen for position in (0, 1)] + residuals


def activations(module: Module) -> set[Instruction]:
    """The values whose ranges `insert_pairs` may need."""
    reads = _reads(module, products(module))
    return {read.chain[-1] for read in reads if constant_of(read.value) is None}


def insert_pairs(
    module: Module,
    dtype: DType,
    statistics: Mapping[int, Statistics],
    exempt: Collection[Instruction],
) -> None:
    """Passes the operands through a quantization and back, for `simplify_qdq` to finish.

    Weights get a scale for each output channel, and activations one for the tensor.
    """
    ranges = {x: statistics[place].range() for place, x in enumerate(module) if place in statistics}
    reads = _reads(module, [found for found in products(module) if found not in exempt])
    symmetric = {read.chain[-1] for read in reads if read.pays_for_zero_point}
    for read in reads:
        build = Builder(module, read.user, read.user.origin)
        if (weights := constant_of(read.value)) is not None:
            rounded = _weights(build, weights, summed_axes(read.user, read.position), dtype)
            rounded = build.broadcast(rounded, read.value.shape.lens)
        else:
            *views, x = read.chain
            centred = x in symmetric or dtype.is_float
            rounded = replay(build, views, _activation(build, x, ranges[x], dtype, centred))
        inputs = list(read.user.inputs)
        inputs[read.position] = build.convert(rounded, read.value.shape.dtype)
        read.user.replace(read.user.op, *inputs)
    remove_dead_code(module)


def _scale(span: Array | float, steps: float) -> Array:
    return np.where(span == 0, 1, np.maximum(span / steps, _SMALLEST_SCALE)).astype(np.float32)


def _weights(build: Builder, weights: Array, summed: range, dtype: DType) -> Instruction:
    weights = weights.astype(np.float32, copy=False)
    scale = _scale(np.abs(weights).max(tuple(summed), keepdims=True), dtype.limits[1])
    rounded = weights / scale
    stored = (np.rint(rounded) if dtype.is_integer else rounded).astype(dtype.numpy)
    return build.elementwise("dequantizelinear", build.literal(stored), build.literal(scale))


def _activation(
    build: Builder, x: Instruction, bounds: tuple[float, float], dtype: DType, centred: bool
) -> Instruction:
    (low, high), (first, last) = bounds, dtype.limits
    if centred:
        scale, zero = _scale(max(-low, high), last), 0
    else:
        scale = _scale(high - low, last - first)
        zero = min(first + round(-low / float(scale)), last)
    parameters = [build.literal(scale), build.literal(np.array(zero).astype(dtype.numpy))]
    stored = build.elementwise("quantizelinear", build.convert(x, DType.F32), *parameters)
    return build.elementwise("dequantizelinear", stored, *parameters)
