"""Fourier transforms, as products with a matrix, and the windows that go with them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import index

import numpy as np

from dotfuse.dialects.dims import maximum
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.constants import check_folded_size
from dotfuse.dialects.onnx.node import Node, Tensor
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.tensors import element_type

_NOTE = "a product with a dense f64 matrix"


def _transform(node: Node, x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Along axis -2. It sums in f64: a direct sum loses more digits than an FFT does."""
    to_real, (given, parts) = inverse and onesided, map(index, x.shape.lens[-2:])
    require(length > 0 and parts in (1, 2), "it needs a positive length, and real or complex data")
    inputs = min(given, length // 2 + 1 if to_real else length)
    outputs = length // 2 + 1 if onesided and not inverse else length
    check_folded_size(inputs * outputs * 32)
    turns = np.outer(np.arange(inputs), np.arange(outputs)) % length / length
    factors = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    if to_real:
        factors[1 : (length + 1) // 2] *= 2  # These bins stand for their mirror images too.
    by_part = np.stack([factors, 1j * factors][:parts], 1)
    matrix = np.stack([by_part.real] if to_real else [by_part.real, by_part.imag], -1)
    rows = node.convert(node.regroup(node.slice(x, -2, 0, inputs), -2, 2), DType.F64)
    product = node.matmul(rows, node.constant(matrix.reshape(inputs * parts, -1), DType.F64))
    return node.convert(node.regroup(product, -1, 1, matrix.shape[2:]), x.shape.dtype)


@converter("DFT", note=_NOTE)
def fourier_transform(
    node: Node,
    x: Tensor,
    length: Tensor | None = None,
    given_axis: Tensor | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    default = -2 if node.opset >= 20 else 1
    axis = node.integer(given_axis or (default if axis is None else axis), "axis")
    natural = 2 * (x.shape.lens[axis] - 1) if inverse and onesided else x.shape.lens[axis]
    size = node.integer(length or natural, "length")
    result = _transform(node, node.move_axis(x, axis, -2), size, bool(inverse), bool(onesided))
    return node.move_axis(result, -2, axis)


@converter("STFT", note=_NOTE)
def short_time_transform(
    node: Node,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    x = node.unsqueeze(x, 2) if x.shape.rank == 2 else x
    size = node.integer(length or (window.shape.elements if window else x.shape.lens[1]), "length")
    hop = node.integer(step, "step")
    require(hop > 0, "the step must be positive")
    starts = node.mul(node.iota(maximum((x.shape.lens[1] - size) // hop + 1, 0), 1), hop)
    places = node.add(starts, node.iota(size))
    frames = node.take(x, 1, node.known(places, "frames") if places in node.constants else places)
    if window:
        frames = node.mul(frames, node.unsqueeze(window, 1))
    return _transform(node, frames, size, False, bool(onesided))


def _window(
    coefficients: Sequence[float],
    node: Node,
    size: Tensor,
    *,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Tensor:
    """A polynomial in sin(pi n / N)^2. Unlike a sum of cosines, it does not cancel at the ends."""
    length = node.integer(size, "size")
    check_folded_size(length * 8)
    with np.errstate(invalid="ignore"):
        turns = np.arange(length) / (length if periodic else length - 1)
    values = np.polynomial.polynomial.polyval(np.sin(np.pi * turns) ** 2, coefficients)
    return node.constant(values, element_type(output_datatype))


converter("BlackmanWindow")(partial(_window, (0, 0.36, 0.64)))
converter("HammingWindow")(partial(_window, (2 / 23, 21 / 23)))
converter("HannWindow")(partial(_window, (0, 1)))


@converter("HammingWindow", since=29)
def hamming_window(
    node: Node,
    size: Tensor,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Tensor:
    coefficients = (alpha - beta, 2 * beta)
    return _window(coefficients, node, size, output_datatype=output_datatype, periodic=periodic)


@converter("MelWeightMatrix")
def mel_weight_matrix(
    node: Node,
    bands: Tensor,
    dft_length: Tensor,
    sample_rate: Tensor,
    lowest: Tensor,
    highest: Tensor,
    *,
    output_datatype: int = 1,
) -> Tensor:
    """Triangles whose corners are whole bins, evenly spaced in mels."""
    given = (bands, dft_length, sample_rate, lowest, highest)
    count, length, rate, *edges = (node.known(x, "filter bank").item() for x in given)
    require(count >= 0 and length > 0 and rate > 0, "the sizes and the rate must be positive")
    check_folded_size(8 * (count + 2) * (length // 2 + 1))
    low, high = np.log1p(np.array(edges) / 700)
    corners = (
        (length + 1) * 700 * np.expm1(np.linspace(low, high, count + 2, endpoint=False)) // rate
    )
    require(corners.min() >= 0 and corners.max() <= length // 2 + 1, "an edge is out of range")
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(centre - left, 1)
    falling = (right - bins) / np.maximum(right - centre, 1)
    weights = np.where(bins == centre, 1, np.where(bins < centre, rising, falling).clip(0))
    return node.constant(weights, element_type(output_datatype))
