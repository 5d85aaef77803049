"""Transcendental functions in f32 and f64, from arithmetic that every back end has.

IREE's own lose special values (pow), large arguments (sin) or small ones (sinh), and it has none
for f64 on a CPU or on Vulkan. Its f32 exp, tanh and erf are sound, and are used.
"""

from __future__ import annotations

import math
from functools import cache
from itertools import pairwise

from iree.compiler.dialects import math as math_ops

from dotfuse.lowering.number import Number

_LN2 = math.log(2)
_LN2_HIGH = math.floor(_LN2 * 2**32) / 2**32  # Its product with any exponent is exact.
_LN2_LOW = _LN2 - _LN2_HIGH + 2.3190468138462996e-17  # The last term is ln 2 less its f64.


def sqrt(x: Number) -> Number:
    return x.apply(math_ops.sqrt)


def rsqrt(x: Number) -> Number:
    return x.apply(math_ops.rsqrt) if x.width == 32 else 1 / sqrt(x)


def exp(x: Number) -> Number:
    if x.width == 32:
        return x.apply(math_ops.exp)
    x = x.at_least(-760).at_most(720)
    whole = (x.where(x.is_nan(), 0) * (1 / _LN2)).apply(math_ops.roundeven)
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    return _scale(rest.polynomial([1 / math.factorial(n) for n in range(14)]), whole.to_integer(64))


def expm1(x: Number) -> Number:
    series = x.polynomial([1 / math.factorial(n + 1) for n in range(_terms(x, 8, 15))])
    return (exp(x) - 1).where(abs(x) < 0.5, x * series)


def log(x: Number) -> Number:
    exponent, rest = _split_logarithm(x)
    return _logarithm_edges(x, exponent * _LN2 + rest)


def log1p(x: Number) -> Number:
    return log(1 + x).where((x > -0.3) & (x < 0.4), _log_of_ratio(x / (2 + x)))


def log2(x: Number) -> Number:
    exponent, rest = _split_logarithm(x)
    return _logarithm_edges(x, exponent + rest * (1 / _LN2))


def sigmoid(x: Number) -> Number:
    return 1 / (1 + exp(-x))


def erf(x: Number) -> Number:
    if x.width == 32:
        return x.apply(math_ops.erf)
    size = abs(x).at_most(6)
    terms = [2**n / math.prod(range(1, 2 * n + 2, 2)) for n in range(112)]
    series = (size * size).polynomial(terms) * size * exp(-(size * size)) * (2 / math.sqrt(math.pi))
    return series.at_most(1).where(size >= 6, 1).with_sign_of(x)


def tanh(x: Number) -> Number:
    if x.width == 32:
        return x.apply(math_ops.tanh)
    size = abs(x).at_most(20)
    return (sinh(size) / cosh(size)).where(size >= 20, 1).with_sign_of(x)


def sinh(x: Number) -> Number:
    size, root = abs(x), exp(abs(x) * 0.5)  # exp(x) itself overflows too early.
    series = (x * x).polynomial([1 / math.factorial(2 * n + 1) for n in range(_terms(x, 6, 10))])
    return (root * 0.5 * root - 0.5 / (root * root)).where(size < 1, size * series).with_sign_of(x)


def cosh(x: Number) -> Number:
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


def asinh(x: Number) -> Number:
    size = abs(x)
    near = size + x * x / (1 + sqrt(1 + x * x))
    return _log_of_about_twice(size, near).with_sign_of(x)


def acosh(x: Number) -> Number:
    excess = x - 1
    return _log_of_about_twice(x, excess + sqrt(excess * (x + 1))).where(x < 1, math.nan)


def atanh(x: Number) -> Number:
    size = abs(x)
    return (log1p(2 * size / (1 - size)) * 0.5).with_sign_of(x).where(size > 1, math.nan)


def atan(x: Number) -> Number:
    size = abs(x)
    steep, middling = size > 1 + math.sqrt(2), size > math.sqrt(2) - 1
    rest = size.where(middling, (size - 1) / (size + 1)).where(steep, -1 / size)
    base = x.like(0).where(middling, math.pi / 4).where(steep, math.pi / 2)
    series = (rest * rest).polynomial([(-1) ** n / (2 * n + 1) for n in range(_terms(x, 9, 21))])
    return (base + rest * series).with_sign_of(x)


def asin(x: Number) -> Number:
    return atan(x / sqrt((1 - x) * (1 + x)))


def acos(x: Number) -> Number:
    return 2 * atan(sqrt((1 - x) / (1 + x)))


def sin(x: Number) -> Number:
    return _sine(*_quarter_turns(x))


def cos(x: Number) -> Number:
    quarters, rest = _quarter_turns(x)
    return _sine(quarters + 1, rest)


def tan(x: Number) -> Number:
    quarters, rest = _quarter_turns(x)
    return _sine(quarters, rest) / _sine(quarters + 1, rest)


def power(base: Number, exponent: Number) -> Number:
    """C's pow. Small whole exponents multiply, so 3^2 is 9, and a constant one folds to that."""
    size, count = abs(base), abs(exponent)
    whole = exponent.apply(math_ops.floor).equals(exponent)
    odd = whole & (exponent * 0.5).apply(math_ops.floor).differs(exponent * 0.5)
    result = exp(exponent * log(size)).where(size.equals(1), 1)
    result = result.where(exponent.equals(0.5), sqrt(size))
    result = result.where(odd, result.with_sign_of(base))
    result = result.where((base < 0) & (size < math.inf) & ~whole, math.nan)
    product = repeated_product(base, count.at_most(64).to_integer(32), 6)
    return result.where(whole & (count < 64), product.where(exponent < 0, 1 / product))


def repeated_product(base: Number, count: Number, bits: int) -> Number:
    """The base to the power of the low bits of an integer."""
    product = base.like(1)
    for bit in range(bits):
        product = product.where((count & 1 << bit).differs(0), product * base)
        base = base * base
    return product


def fmod(x: Number, y: Number) -> Number:
    """The exact remainder, which GPUs do not give. It works on the significands, as integers."""
    (dividend, high), (modulus, low) = _unpack(x), _unpack(y)
    modulus, distance = modulus.maximum(1), high - low
    reciprocal = 1 / modulus.to_float(x.element)

    def reduce(n: Number) -> Number:
        rest = n - n / modulus * modulus
        return rest.where(rest < 0, rest + modulus)

    def product(a: Number, b: Number) -> Number:
        # The estimated quotient is off by a few at most, so the wrapped difference is the true one.
        quotient = a.to_float(x.element) * b.to_float(x.element) * reciprocal
        return reduce(a * b - quotient.to_integer(x.width) * modulus)

    rest, factor = reduce(dividend), reduce(modulus.like(2))
    for bit in range(x.width - 1 - _fraction_bits(x)):
        rest = rest.where((distance & 1 << bit).differs(0), product(rest, factor))
        factor = product(factor, factor)
    result = _scale(rest.to_float(x.element), low).with_sign_of(x).where(abs(x) < abs(y), x)
    return result.where(~((abs(x) < math.inf) & (abs(y) > 0)), math.nan)


def _terms(x: Number, single: int, double: int) -> int:
    return single if x.width == 32 else double


def _fraction_bits(x: Number) -> int:
    return 23 if x.width == 32 else 52


def _bias(x: Number) -> int:
    return 127 if x.width == 32 else 1023


def _unpack(x: Number) -> tuple[Number, Number]:
    """Integers m and e such that |x| is m * 2^e."""
    bits, places = x.bits() & (1 << x.width - 1) - 1, _fraction_bits(x)
    field = (bits >> places).maximum(1)
    return bits - (field - 1 << places), field - (_bias(x) + places)


def _scale(x: Number, exponent: Number) -> Number:
    """x * 2^exponent, in two steps since that power alone may be out of range."""
    half = exponent >> 1
    for part in (half, exponent - half):
        x = x * (part + _bias(x) << _fraction_bits(x)).bitcast(x.element)
    return x


def _log_of_ratio(s: Number) -> Number:
    """log((1 + s) / (1 - s)), for |s| up to 0.18."""
    return s * (s * s).polynomial([2 / (2 * n + 1) for n in range(_terms(s, 5, 11))])


def _split_logarithm(x: Number) -> tuple[Number, Number]:
    """e and log(m), where |x| is m * 2^e and m is near 1."""
    significand, exponent = _unpack(x)
    places, bits = _fraction_bits(x), significand.to_float(x.element).bits()
    shift = (bits - x.like(math.sqrt(0.5)).bits()) >> places
    near_one = (bits - (shift << places)).bitcast(x.element)
    return (exponent + shift).to_float(x.element), _log_of_ratio((near_one - 1) / (near_one + 1))


def _logarithm_edges(x: Number, result: Number) -> Number:
    # NaN is picked out with infinity, since NVIDIA's drivers take `not |x| >= 0` to be false.
    return result.where(x.equals(0), -math.inf).where(~(x < math.inf), x).where(x < 0, math.nan)


def _log_of_about_twice(x: Number, excess: Number) -> Number:
    """log(1 + excess), where 1 + excess nears 2x as x grows, and overflows on the way."""
    large = x > 2.0**28
    return log1p(excess.where(large, x - 1)) + x.like(0).where(large, _LN2)


@cache
def _two_over_pi(bits: int) -> int:
    """2/pi in fixed point, by Machin's formula."""
    one = 1 << bits + 64

    def arccot(n: int) -> int:
        terms = range(1, bits + 64, 2)
        return sum(one // (k * pow(n, k)) * (1 if k % 4 == 1 else -1) for k in terms)

    return (one << bits) // (8 * arccot(5) - 2 * arccot(239))


def _quarter_turns(x: Number) -> tuple[Number, Number]:
    """q and r, where x is q pi/2 + r and |r| is at most pi/4, however large x is.

    Of the bits of 2/pi, those that are high for the exponent of x only add whole turns. The three
    words after them, times the significand, give the angle as a fraction of a turn. Near a
    multiple of pi/2 the whole of the first word cancels.
    """
    width, places = x.width, _fraction_bits(x)
    significand, exponent = _unpack(x)
    position = (exponent + (width - 2)).maximum(0).unsigned
    index, offset = position / width, position & width - 1
    count = (_bias(x) - places + width) // width + 4
    digits = _two_over_pi(width * (count - 1))
    table = [digits >> width * (count - 1 - i) for i in range(count)]

    def word(ahead: int) -> Number:
        found = position.like(table[ahead])
        for i in range(1, count - 3):
            found = found.where(index.equals(i), table[i + ahead])
        return found

    words = pairwise(map(word, range(4)))
    high, middle, low = (a << offset | b >> 1 >> width - 1 - offset for a, b in words)
    below = significand * middle  # Read as signed, it borrows from the word above.
    turn = significand * high + _high_word(significand, middle) + (below.unsigned >> width - 1)
    quarters = (turn + (1 << width - 3)) >> width - 2
    rest = significand.to_float(x.element) * low.to_float(x.element)
    for part in (below, turn - (quarters << width - 2)):
        rest = rest * 2.0**-width + part.to_float(x.element)
    rest = rest * (math.pi * 2.0 ** (1 - width))
    small = abs(x) < 0.75
    rest = rest.where(x < 0, -rest).where(small, x).where(~(abs(x) < math.inf), math.nan)
    return quarters.where(x < 0, -quarters).where(small, 0), rest


def _high_word(a: Number, b: Number) -> Number:
    """The upper half of the full product of two unsigned integers."""
    half = a.width // 2
    mask = (1 << half) - 1
    (a1, a0), (b1, b0) = ((n.unsigned >> half, n.unsigned & mask) for n in (a, b))
    first = a1 * b0 + (a0 * b0 >> half)
    second = a0 * b1 + (first & mask)
    return a1 * b1 + (first >> half) + (second >> half)


def _sine(quarters: Number, rest: Number) -> Number:
    series = [(-1) ** (n // 2) / math.factorial(n) for n in range(_terms(rest, 12, 20))]
    square = rest * rest
    result = rest * square.polynomial(series[1::2])
    result = result.where((quarters & 1).differs(0), square.polynomial(series[::2]))
    return result.where((quarters & 2).differs(0), -result)
