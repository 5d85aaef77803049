"""Random numbers. Each node draws its own from the program's key, in each trip of a loop."""

from __future__ import annotations

import zlib

import numpy as np

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.keys import KEY, KEY_SHAPE
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx.node import Ints, Node, Tensor
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.tensors import element_type
from dotfuse.dialects.ops import random


def _source(node: Node, seed: float | None) -> tuple[Tensor, random.Stream]:
    """The node's key and stream. A `seed` attribute takes the place of the caller's seed."""
    main = node.site.main
    assert main is not None
    key = main.get_parameter(KEY) or main.add_parameter(KEY, KEY_SHAPE)
    require(key.shape == KEY_SHAPE, f"the name '{KEY}' is reserved; rename that input")
    if seed is not None:
        word = zlib.crc32(np.array(seed, "<f8").tobytes())
        key = node.concat([node.constant([word], DType.U32), node.slice(key, 0, 1, 2)], 0)
    stream: random.Stream = zlib.crc32(ascii(node.site.path).encode())
    for trip in node.site.trips:
        key, stream = random.bits(node, key, stream, [2]), trip
    return key, stream


def _float_type(code: int) -> DType:
    dtype = element_type(code)
    require(dtype.is_float, f"it draws floats, not {dtype}")
    return dtype


def _like(x: Tensor, dtype: int) -> tuple[Ints, DType]:
    require(dtype or x.shape.dtype.is_float, f"it draws floats, not {x.shape.dtype}")
    return x.shape.lens, _float_type(dtype) if dtype else x.shape.dtype


def _uniform(
    node: Node, lens: Ints, dtype: DType, low: float, high: float, seed: float | None
) -> Tensor:
    unit = node.widen(random.uniform(node, *_source(node, seed), lens, dtype))
    return node.convert(node.add(node.mul(unit, high - low), low), dtype)


def _normal(
    node: Node, lens: Ints, dtype: DType, mean: float, scale: float, seed: float | None
) -> Tensor:
    unit = random.normal(node, *_source(node, seed), lens)
    unit = node.convert(unit, DType.F64) if dtype is DType.F64 else unit
    return node.convert(node.add(node.mul(unit, scale), mean), dtype)


@converter("RandomUniform")
def uniform(
    node: Node,
    *,
    shape: Ints,
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    return _uniform(node, shape, _float_type(dtype), low, high, seed)


@converter("RandomUniformLike")
def uniform_like(
    node: Node,
    x: Tensor,
    *,
    dtype: int = 0,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Tensor:
    return _uniform(node, *_like(x, dtype), low, high, seed)


@converter("RandomNormal")
def normal(
    node: Node,
    *,
    shape: Ints,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _normal(node, shape, _float_type(dtype), mean, scale, seed)


@converter("RandomNormalLike")
def normal_like(
    node: Node,
    x: Tensor,
    *,
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    return _normal(node, *_like(x, dtype), mean, scale, seed)


def _happens(node: Node, chance: Tensor, lens: Ints, seed: float | None) -> Tensor:
    chance = node.widen(chance)
    return node.less(random.uniform(node, *_source(node, seed), lens, chance.shape.dtype), chance)


@converter("Bernoulli")
def bernoulli(node: Node, x: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    require(x.shape.dtype.is_float, "the probabilities must be floats")
    drawn = _happens(node, x, x.shape.lens, seed)
    return node.convert(drawn, element_type(dtype) if dtype else x.shape.dtype)


@converter("Multinomial")
def multinomial(
    node: Node, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    require(logits.shape.rank == 2, "the input must be [batch, classes]")
    batch, classes = logits.shape.lens
    logits = node.widen(logits)
    # Beside a large logit, the noise would be rounded away.
    logits = node.convert(node.sub(logits, node.reduce("max", logits, [1])), DType.F32)
    noise = random.gumbel(node, *_source(node, seed), [batch, sample_size, classes])
    chosen = node("argmax", node.add(node.unsqueeze(logits, 1), noise), axis=2)
    return node.convert(node.squeeze(chosen, 2), element_type(dtype))


@converter("Dropout", since=7)
def dropout(
    node: Node,
    x: Tensor,
    rate: Tensor | None = None,
    training: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    if not training or node.is_always(training, False) or (rate and node.is_always(rate, 0)):
        return x, node.full(x.shape.lens, 1, DType.BOOL if node.opset >= 10 else x.shape.dtype)
    wide = node.widen(x)
    rate = node.convert(rate or node.constant(ratio, DType.F32), wide.shape.dtype)
    rate = node.where(node.reshape(training, ()), node.reshape(rate, ()), 0)
    kept = node("not", _happens(node, rate, x.shape.lens, seed))
    scaled = node.div(wide, node.sub(1, rate))
    return node.convert(node.where(kept, scaled, 0), x.shape.dtype), kept
