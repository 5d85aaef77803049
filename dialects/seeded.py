"""Seeded data that is the same on every machine."""

import numpy as np

from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape


def generate_argument(shape: Shape, seed: int = 0) -> Array:
    """Returns a random array of a shape. The same `seed` gives the same values on every machine.

    Floats are uniform from -1 to 1. Integers span the range of i8, or of u8 if they are unsigned,
    or their own range if that is smaller. The array has the shape's strides.
    """
    return with_strides(random_values(shape.dtype, span(shape), seed), shape)


def span(shape: Shape) -> int:
    """How many elements of memory lie between a shape's first and last, both counted."""
    reach = sum((n - 1) * stride for n, stride in zip(shape.lens, shape.strides, strict=True))
    return reach + 1 if shape.elements else 0


def with_strides(memory: Array, shape: Shape) -> Array:
    """A vector of `span(shape)` elements, seen with the shape's lengths and strides."""
    strides = [stride * shape.dtype.size for stride in shape.strides]
    return np.ndarray(shape.lens, memory.dtype, memory.view(np.uint8).data, strides=strides)


def generate_literal(shape: Shape, seed: int = 0) -> Array:
    """Returns what `generate_argument` gives for this shape and `seed`, but read-only.

    `Module.add_literal` does not need to copy such an array.
    """
    array = generate_argument(shape, seed)
    array.flags.writeable = False
    return array


def random_bits(count: int, seed: int) -> Array:
    """Raw PCG64 words: numpy keeps their stream fixed, unlike that of its distributions."""
    words = np.random.PCG64(seed % (1 << 128)).random_raw((count + 1) // 2)
    return np.asarray(words, "<u8").view("<u4")[:count]


def random_values(dtype: DType, count: int, seed: int) -> Array:
    bits = random_bits(count, seed)
    if dtype.is_float:
        values = (bits.view("<i4") >> 8).astype(np.float32)
        values *= 2.0**-23
        return np.asarray(abs(values) if dtype is DType.F8E8M0 else values, dtype.numpy)
    lowest, highest = dtype.limits
    lowest = max(int(lowest), -128)
    span = min(int(highest) - lowest + 1, 256)
    return np.asarray((bits & (span - 1)).view("<i4") + lowest).astype(dtype.numpy)
