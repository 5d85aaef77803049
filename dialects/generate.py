"""Seeded data that is the same on every machine."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from dotfuse.dialects.domains import positive_parameters, safe_index_limits
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape

if TYPE_CHECKING:
    from dotfuse.dialects.program import Program


def generate_argument(shape: Shape, seed: int = 0) -> Array:
    """An array with the shape's strides. Floats are uniform in [-1, 1].

    Integers span the range of i8, or of u8 if they are unsigned, or their own if that is smaller.
    """
    return with_strides(_values(shape.dtype, span(shape), seed), shape)


def span(shape: Shape) -> int:
    """How many elements of memory lie between a shape's first and last, both counted."""
    reach = sum((n - 1) * stride for n, stride in zip(shape.lens, shape.strides, strict=True))
    return reach + 1 if shape.elements else 0


def with_strides(memory: Array, shape: Shape) -> Array:
    """A vector of `span(shape)` elements, seen with the shape's lengths and strides."""
    strides = [stride * shape.dtype.size for stride in shape.strides]
    return np.ndarray(shape.lens, memory.dtype, memory.view(np.uint8).data, strides=strides)


def generate_literal(shape: Shape, seed: int = 0) -> Array:
    """The same data, read-only, so that `add_literal` need not copy it."""
    array = generate_argument(shape, seed)
    array.flags.writeable = False
    return array


def generate_inputs(
    program: Program, given: Mapping[str, Any] | None = None, seed: int = 0
) -> dict[str, Any]:
    """The given inputs, and valid ones for the other parameters, each with its own data."""
    main = program.get_main_module()
    shapes = main.get_parameter_shapes()
    return generate_arguments(
        shapes, given, seed, limits=safe_index_limits(main), positive=positive_parameters(main)
    )


def generate_arguments(
    shapes: Mapping[str, Shape],
    given: Mapping[str, Any] | None = None,
    seed: int = 0,
    *,
    limits: Mapping[str, int] | None = None,
    positive: Collection[str] = (),
) -> dict[str, Any]:
    """As `generate_inputs`, from what is known of the parameters without their program.

    One with a limit gets values in [0, limit). One named as a mask is all ones but for the last
    quarter of its last axis, like a padded sequence.
    """
    inputs = dict(given or {})
    for name, shape in shapes.items():
        if name in inputs:
            continue
        own_seed = seed << 32 | zlib.crc32(name.encode(errors="backslashreplace"))
        limit = (limits or {}).get(name)
        if "mask" in name.lower() and limit != 1:
            values = _padding_mask(shape.lens)
        elif limit is not None:
            values = _bits(shape.elements, own_seed) % min(
                limit, shape.dtype.limits[1] + 1, 1 << 31
            )
        elif name in positive and shape.dtype.is_float:
            values = np.abs(_values(DType.F32, shape.elements, own_seed)) + 0.25
        else:
            inputs[name] = generate_argument(shape, own_seed)
            continue
        inputs[name] = values.astype(shape.dtype.numpy).reshape(shape.lens)
    return inputs


def _padding_mask(lens: tuple[int, ...]) -> Array:
    length = lens[-1] if lens else 1
    return np.broadcast_to(np.arange(length) < length - length // 4, lens or (1,))


def _bits(count: int, seed: int) -> Array:
    """Raw PCG64 words: numpy keeps their stream fixed, unlike that of its distributions."""
    words = np.random.PCG64(seed % (1 << 128)).random_raw((count + 1) // 2)
    return np.asarray(words, "<u8").view("<u4")[:count]


def _values(dtype: DType, count: int, seed: int) -> Array:
    bits = _bits(count, seed)
    if dtype.is_float:
        values = (bits.view("<i4") >> 8).astype(np.float32)
        values *= 2.0**-23
        return np.asarray(values, dtype.numpy)
    lowest, highest = dtype.limits
    lowest = max(int(lowest), -128)
    span = min(int(highest) - lowest + 1, 256)
    return np.asarray((bits & (span - 1)).view("<i4") + lowest).astype(dtype.numpy)
