"""Making dots and convolutions multiply int8 or fp8 values."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import surely
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.elementwise import DequantizeLinear, QuantizeLinear
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.views import Slice
from dotfuse.pipelines.passes.cleanup import remove_dead_code
from dotfuse.pipelines.passes.convolutions import channel_axis
from dotfuse.pipelines.passes.magnitudes import largest
from dotfuse.pipelines.passes.matching import (
    constant_of,
    either_order,
    is_constant,
    replay,
    source_of,
    view_chain,
)
from dotfuse.pipelines.passes.simplify_qdq import depth_of, summed_axes, sums_exactly
from dotfuse.pipelines.quantization.calibration import Statistics, calibrate
from dotfuse.pipelines.quantization.layers import layer_name, layer_roots, made_from_sizes

_SMALLEST_SCALE = 1e-18
"""The product of two scales, and the reciprocal of one, stay normal f32 numbers."""

Calibration: TypeAlias = Mapping[tuple[int, int], Statistics]
"""Keyed by an instruction's place in its module, which a copy keeps, and an input's position."""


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
        """The views from this input back to the tensor to quantize. They stop at any slice."""
        chain = view_chain(self.value)
        sliced = (i + 1 for i, view in enumerate(chain) if isinstance(view.op, Slice))
        return chain[: next(sliced, len(chain))]

    @property
    def channel_axis(self) -> int | None:
        """The axis that meets the weights, if there are any."""
        if self.weights is None:
            return None
        return channel_axis(self.user) if isinstance(self.user.op, Convolution) else -1

    @property
    def weights(self) -> Array | None:
        """The product's constant second operand, if this is its first operand and it has one."""
        is_first = self.user.name != "add" and not self.position
        return self.user.inputs[1].literal if is_first else None

    @property
    def pays_for_zero_point(self) -> bool:
        """Whether a zero point needs more than a constant for each channel to correct it."""
        op = self.user.op
        if self.user.name == "add":
            return False
        padded = isinstance(op, Convolution) and any(width != 0 for width in op.padding)
        return padded or constant_of(self.user.inputs[1 - self.position]) is None


def products(module: Module) -> list[Instruction]:
    """The dots and convolutions that 8 bits could serve. No scale suits an infinite weight."""
    exact = made_from_sizes(module)
    return [
        found
        for found in module
        if found.name in ("dot", "convolution")
        and found.shape.dtype.is_float
        and found.shape.dtype.size > 1
        and found not in exact
        and surely(depth_of(found) > 0)
        and sums_exactly(found)
        and not any(isinstance(source_of(x).op, DequantizeLinear) for x in found.inputs)
        and all(largest(x) < np.inf for x in found.inputs if is_constant(x))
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


def measure(
    module: Module, samples: Iterable[dict[str, Array]], percentile: float | None
) -> Calibration:
    """The statistics of every value that `insert_pairs` may quantize."""
    places = {found: place for place, found in enumerate(module)}
    calibration = {
        (places[read.user], read.position): Statistics(read.value, read.channel_axis, percentile)
        for read in _reads(module, products(module))
        if constant_of(read.value) is None
    }
    calibrate(module, calibration.values(), samples)
    for found in _never_filled(module, calibration):
        warnings.warn(
            f"{layer_name(found)} stays in floats, since its input is empty in every calibration "
            "sample; add a larger one",
            stacklevel=3,
        )
    return calibration


def _never_filled(module: Module, calibration: Calibration) -> list[Instruction]:
    """The products of which calibration saw nothing."""
    places = {place for (place, _), seen in calibration.items() if not seen.count}
    return [found for place, found in enumerate(module) if place in places and found.name != "add"]


def insert_pairs(
    module: Module, dtype: DType, calibration: Calibration, exempt: Collection[Instruction]
) -> None:
    """Passes the operands through a quantization and back, for `simplify_qdq` to finish.

    Weights get a scale for each output channel, and activations one for the tensor.
    """
    places = {found: place for place, found in enumerate(module)}
    exempt = {*exempt, *_never_filled(module, calibration)}
    reads = _reads(module, [found for found in products(module) if found not in exempt])
    statistics = {read: calibration.get((places[read.user], read.position)) for read in reads}
    by_tensor: dict[Instruction, list[_Read]] = {}
    for read in reads:
        by_tensor.setdefault(read.chain[-1], []).append(read)

    rounded: dict[_Read, Instruction] = {}
    drifts: dict[Instruction, Array] = {}
    for sharing in by_tensor.values():
        centred = dtype.is_float or any(read.pays_for_zero_point for read in sharing)
        divisors = _smoothing(sharing, statistics[sharing[0]]) if dtype.is_integer else None
        for read in sharing:
            build, seen = Builder(module, read.user, read.user.origin), statistics[read]
            if seen is None:
                continue
            rounded[read] = _activation(build, read, seen, dtype, centred, divisors)
            if read.weights is not None:
                factors = 1 if divisors is None else divisors[:, None]
                weights = _Read(read.user, 1)
                rounded[weights], error = _weights(build, weights, read.weights * factors, dtype)
                drifts[read.user] = _drift(read.user, seen.mean, error / factors)
    for read in reads:
        build = Builder(module, read.user, read.user.origin)
        if read not in rounded and (constant := constant_of(read.value)) is not None:
            rounded[read] = _weights(build, read, constant, dtype)[0]
        inputs = list(read.user.inputs)
        inputs[read.position] = build.convert(rounded[read], read.value.shape.dtype)
        read.user.replace(read.user.op, *inputs)
    for product, drift in drifts.items():
        _subtract(module, product, drift)
    remove_dead_code(module)


def _smoothing(sharing: Sequence[_Read], seen: Statistics | None) -> Array | None:
    """What to divide each column of a dot's input by, and multiply that row of its weights by.

    A few columns of a transformer's activations dwarf the rest, which one scale would then round
    to nothing. This moves half of that spread, in logarithms, into the weights.
    """
    by_matrices = (
        read.weights is not None and read.weights.ndim == 2 and read.value is sharing[0].value
        for read in sharing
    )
    if seen is None or seen.percentile is not None or not all(by_matrices):
        return None
    columns = np.maximum(-seen.lowest, seen.highest)
    typical = np.median(columns)
    # A column that was quiet during calibration may not stay so, and is never amplified for it.
    return np.sqrt(np.maximum(columns / typical, 1)).astype(np.float32) if typical else None


def _scale(span: Array | float, steps: float) -> Array:
    return np.where(span == 0, 1, np.maximum(span / steps, _SMALLEST_SCALE)).astype(np.float32)


def _weights(
    build: Builder, read: _Read, weights: Array, dtype: DType
) -> tuple[Instruction, Array]:
    """The rounded weights, and by how much they exceed the true ones."""
    weights, summed = weights.astype(np.float32, copy=False), summed_axes(read.user, read.position)
    scale = _scale(np.abs(weights).max(tuple(summed), keepdims=True), dtype.limits[1])
    stored = QuantizeLinear(dtype).compute(weights, scale)
    real = build.elementwise("dequantizelinear", build.literal(stored), build.literal(scale))
    return build.broadcast(real, read.value.shape.lens), stored.astype(np.float32) * scale - weights


def _activation(
    build: Builder,
    read: _Read,
    seen: Statistics,
    dtype: DType,
    centred: bool,
    divisors: Array | None,
) -> Instruction:
    (low, high), (first, last) = seen.range(1.0 if divisors is None else divisors), dtype.limits
    if centred:
        scale, offset = _scale(max(-low, high), last), 0
    else:
        scale = _scale(high - low, last - first)
        offset = min(first + round(-low / float(scale)), last)
    *views, x = read.chain if divisors is None else [read.value]
    zero = build.literal(np.array(offset).astype(dtype.numpy))
    steps = build.literal(scale if divisors is None else scale * divisors)
    stored = build.elementwise("quantizelinear", build.convert(x, DType.F32), steps, zero)
    real = build.elementwise("dequantizelinear", stored, build.literal(scale), zero)
    return replay(build, views, real)


def _drift(product: Instruction, mean: Array, error: Array) -> Array:
    """How far the rounding of the weights moves the mean of each output channel."""
    if not isinstance(product.op, Convolution):
        return np.asarray(mean @ error)[..., None, :]
    by_channel = np.moveaxis(error, channel_axis(product), 1)
    groups = product.op.group
    taps_summed = by_channel.reshape(groups, len(error) // groups, len(mean) // groups, -1).sum(-1)
    by_filter = (taps_summed @ mean.reshape(groups, -1, 1)).reshape(-1)
    return np.asarray(
        by_filter.reshape(-1, *[1] * (product.shape.rank - 1 - channel_axis(product)))
    )


def _subtract(module: Module, product: Instruction, drift: Array) -> None:
    """Subtracts the drift from the product's bias, if it has one. Adding one would not pay."""
    if product.user_count > 1 or product.users[0].name != "add":
        return
    (biased,) = product.users
    for x, bias in either_order(biased):
        if x is product and is_constant(bias):
            build = Builder(module, biased, biased.origin)
            correction = build.literal(drift.astype(product.shape.dtype.numpy))
            biased.replace(biased.op, product, build.elementwise("sub", bias, correction))
