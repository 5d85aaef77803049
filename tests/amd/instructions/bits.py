"""Integer arithmetic that scalar and vector instructions share."""

import operator

import numpy as np

from tests.amd.registers import bits_of

COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ne", "ge", "gt")}


def wide(x):
    """As 64 bits of the same signedness."""
    return x.astype(f"{x.dtype.kind}8")


def high_product(a, b):
    return wide(a) * wide(b) >> 32


def shift_left(x, count):
    return x << (count & 8 * x.itemsize - 1).astype(x.dtype)


def shift_right(x, count):
    return x >> (count & 8 * x.itemsize - 1).astype(x.dtype)


def add_with_carry(a, b, carry=False):
    total = wide(a) + b + carry
    return total, total >> 32 != 0


def subtract_with_borrow(a, b, borrow=False):
    total = wide(a) - b - borrow
    return total, total >> 32 != 0


def field(x, start, width):
    """`width` bits from `start` on, extended by the sign if `x` is signed."""
    spare = (8 * x.itemsize - np.minimum(width, 8 * x.itemsize)).astype(x.dtype)
    return shift_right(x, start) << spare >> spare


def ones(width, start):
    return shift_left(shift_left(np.ones_like(width), width) - 1, start)


def reverse(x):
    bits = np.unpackbits(x.byteswap().view(np.uint8), axis=-1)
    return np.packbits(bits, axis=-1, bitorder="little").view(x.dtype)


def leading_zeros(x):
    """-1 for zero."""
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | x >> shift
    return np.where(x, np.bitwise_count(~x).astype(np.int32), -1)


def leading_signs(x):
    return leading_zeros(bits_of(np.where(x < 0, ~x, x)))


def trailing_zeros(x):
    """-1 for zero."""
    return np.where(x, np.bitwise_count(~x & x - 1).astype(np.int32), -1)


def same(x):
    return x
