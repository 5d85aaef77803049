"""Float instructions, of the vector unit and of RDNA 4's scalar unit.

Reciprocals, roots and the like are rounded correctly, where a card may be off by one last place.
"""

from functools import partial
from operator import add, mul, sub

import ml_dtypes
import numpy as np

from tests.amd.instructions.bits import same
from tests.amd.instructions.integers import define_extremes
from tests.amd.registers import bits_of
from tests.amd.table import define

FLOATS = "f16 f32 f64"
FP8 = {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2}
FP8_OF_GFX942 = {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz}


def fma(a, b, c):
    """The result in a wider type, which the write rounds."""
    if a.itemsize < 8:
        return a.astype(np.float64) * b + c
    # Parts of 26 and 27 bits have exact products in a long double, which gives the product's error.
    a1, b1 = ((bits_of(x) >> 27 << 27).view(np.float64).astype(np.longdouble) for x in (a, b))
    a2, b2, product = a - a1, b - b1, a.astype(np.longdouble) * b
    error = a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2
    return np.where(np.isfinite(error) & (error != 0), product + c + error, product + c)


def _ordering_zeros(choose, combine):
    """-0 counts as less than 0."""
    return lambda a, b: np.where(
        a == b, combine(bits_of(a), bits_of(b)).view(a.dtype), choose(a, b)
    )


_least, _most = _ordering_zeros(np.fmin, np.bitwise_or), _ordering_zeros(np.fmax, np.bitwise_and)
_minimum = _ordering_zeros(np.minimum, np.bitwise_or)
_maximum = _ordering_zeros(np.maximum, np.bitwise_and)


def _median(a, b, c):
    low = _least(a, b)
    has_nan = np.isnan(a) | np.isnan(b) | np.isnan(c)
    return np.where(has_nan, _least(low, c), _most(low, _least(_most(a, b), c)))


def _is_tiny(x, dtype):
    return abs(x) < np.finfo(dtype).smallest_normal


def _unfused(a, b, c):
    """The multiply-add of older chips rounds twice, and has no subnormals."""

    def normal(x):
        return x * ~_is_tiny(x, x.dtype)

    return normal(normal(normal(a) * normal(b)) + normal(c))


def _transcendental(compute, x):
    """In f32, a subnormal operand or result counts as zero."""
    if x.dtype != np.float32:
        return compute(x.astype(np.float64))
    result = compute((x * ~_is_tiny(x, x.dtype)).astype(np.float64)).astype(np.float32)
    return result * ~_is_tiny(result, x.dtype)


def _exponent(x):
    """As it is stored, with its bias."""
    return (bits_of(abs(x)) >> np.finfo(x.dtype).nmant).astype(np.int32)


def _division_scale(x, denominator, numerator):
    """Scales an operand of a division away from the ends of the range. The flag tells
    `v_div_fmas` that only one of the two was scaled, so that it must scale the quotient back."""
    info = np.finfo(x.dtype)
    step, far = (64, 96) if x.itemsize == 4 else (128, 768)
    exact = denominator.astype(np.longdouble)
    small_inverse, small_quotient = (
        _is_tiny(1 / exact, x.dtype),
        _is_tiny(numerator / exact, x.dtype),
    )
    cases = [
        (_exponent(numerator) - _exponent(denominator) >= far, step * (x == denominator), True),
        (_is_tiny(denominator, x.dtype), step, False),
        (small_inverse & small_quotient, -step * (x == denominator), True),
        (small_inverse, -step, False),
        (small_quotient, step * (x == numerator), True),
        (_exponent(numerator) <= info.nmant + 1, step, False),
    ]
    conditions, shifts, flags = zip(*cases, strict=True)
    is_void = (numerator == 0) | (denominator == 0)
    scaled = np.where(is_void, np.nan, np.ldexp(x, np.select(conditions, shifts)))
    return scaled, np.select(conditions, flags, False) & ~is_void


def _division_fma(a, b, c, is_scaled):
    step = 64 if a.itemsize == 4 else 128
    return np.ldexp(fma(a, b, c), is_scaled * np.where(abs(c) >= 1, step, -step))


def _division_fixup(quotient, denominator, numerator):
    """Only zeros, infinities, NaN and results far out of range come from the division here."""
    exact, info = numerator.astype(np.longdouble) / denominator, np.finfo(quotient.dtype)
    is_special = ~np.isfinite(exact) | (abs(exact) * 4 < info.smallest_subnormal)
    return np.where(is_special, exact, np.copysign(np.fmin(abs(quotient), np.inf), exact))


def _has_class(x, classes):
    """The bits are for signalling and quiet NaN, then from -inf to inf by five kinds each way."""
    size = (x != 0).astype(np.uint32) + ~_is_tiny(x, x.dtype) + np.isinf(x)
    quiet = (bits_of(x) >> np.finfo(x.dtype).nmant - 1 & 1).astype(np.uint32)
    return (
        classes >> np.where(np.isnan(x), quiet, np.where(np.signbit(x), 5 - size, 6 + size)) & 1 > 0
    )


def _saturated(dtype, x):
    limits, x = np.iinfo(dtype), x.astype(np.float64)
    return np.where(np.isnan(x), 0, x).clip(limits.min, limits.max)


def _pack(low, high):
    low, high = (bits_of(x).astype(f"u{2 * x.itemsize}") for x in (low, high))
    return low | high << 4 * high.itemsize


def _half_towards_zero(x):
    nearest = x.astype(np.float16)
    return bits_of(nearest) - (abs(nearest) > abs(x))


def _two_over_pi(x, segment):
    """53 bits of 2/pi, from the place that bears on the sine of `x`."""
    shifts = 53 * (segment & 31).astype(np.int32) + np.maximum(_exponent(x) - 1077, 0)
    digits = np.vectorize(lambda shift: float((_TWO_OVER_PI << int(shift) >> 1147) % 2**53))(shifts)
    return np.ldexp(digits, 128 * (_exponent(x) >= 1968) - 53 - shifts)


def _arctangent(inverse, one):
    return sum((-1) ** k * (one // inverse ** (2 * k + 1) // (2 * k + 1)) for k in range(300))


_TWO_OVER_PI = 2**2501 // (16 * _arctangent(5, 2**1300) - 4 * _arctangent(239, 2**1300))
"""Times 2^1200, by Machin's formula."""

define("v_add_T s_add_T", "T <- T T", add, T=FLOATS)
define("v_sub_T s_sub_T", "T <- T T", sub, T=FLOATS)
define("v_subrev_T", "T <- T T", lambda a, b: b - a, T=FLOATS)
define("v_mul_T s_mul_T", "T <- T T", mul, T=FLOATS)
define("v_fma_T v_fmaak_T v_fmamk_T s_fmaak_T s_fmamk_T", "T <- T T T", fma, T=FLOATS)
define("v_fmac_T s_fmac_T", "T <- T T old", fma, T=FLOATS)
define("v_mad_f32 v_madak_f32 v_madmk_f32", "f32 <- f32 f32 f32", _unfused)
define("v_mac_f32", "f32 <- f32 f32 old", _unfused)
define_extremes(_least, _most, FLOATS)
define_extremes(_minimum, _maximum, FLOATS, ("minimum", "maximum"))
for name, compute in {
    "min": _least,
    "max": _most,
    "minimum": _minimum,
    "maximum": _maximum,
}.items():
    define(f"s_{name}_T", "T <- T T", compute, T="f16 f32")
define("v_med3_T", "T <- T T T", _median, T="f16 f32")

for name, compute in {
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rndne": np.rint,
}.items():
    define(f"v_{name}_T s_{name}_T", "T <- T", compute, T=FLOATS)
define(
    "v_fract_T",
    "T <- T",
    lambda x: np.minimum(x - np.floor(x), 1 - np.finfo(x.dtype).epsneg),
    T=FLOATS,
)
define("v_ldexp_T", "T <- T i32", np.ldexp, T="f32 f64")
define("v_ldexp_f16", "f16 <- f16 i16", np.ldexp)
define("v_frexp_mant_T", "T <- T", lambda x: np.frexp(x)[0], T=FLOATS)
define("v_frexp_exp_i32_T", "i32 <- T", lambda x: np.frexp(x)[1] * np.isfinite(x), T="f32 f64")
define("v_frexp_exp_i16_f16", "i16 <- f16", lambda x: np.frexp(x)[1] * np.isfinite(x))
for name, compute in {
    "rcp": np.reciprocal,
    "rcp_iflag": np.reciprocal,
    "sqrt": np.sqrt,
    "rsq": lambda x: 1 / np.sqrt(x),
    "exp": np.exp2,
    "log": np.log2,
    "sin": lambda turns: np.sin(2 * np.pi * np.fmod(turns, 1)),
    "cos": lambda turns: np.cos(2 * np.pi * np.fmod(turns, 1)),
}.items():
    define(f"v_{name}_T v_s_{name}_T", "T <- T", partial(_transcendental, compute), T=FLOATS)
define("v_trig_preop_f64", "f64 <- f64 u32", _two_over_pi)
define("v_div_scale_T", "T mask <- T T T", _division_scale, T="f32 f64")
define("v_div_fmas_T", "T <- T T T vcc", _division_fma, T="f32 f64")
define("v_div_fixup_T", "T <- T T T", _division_fixup, T=FLOATS)

for name, opposite, compare in (
    ("lt", "nlt", np.less),
    ("le", "nle", np.less_equal),
    ("eq", "neq", np.equal),
    ("ge", "nge", np.greater_equal),
    ("gt", "ngt", np.greater),
    ("lg", "nlg", lambda a, b: (a < b) | (a > b)),
    ("o", "u", lambda a, b: (a == a) & (b == b)),
):
    for prefix, result in (("v_cmp", "mask"), ("v_cmpx", "exec"), ("s_cmp", "scc")):
        signature = f"{result} <- T T"
        define(f"{prefix}_{name}_T", signature, compare, T=FLOATS)
        define(f"{prefix}_{opposite}_T", signature, lambda a, b, f=compare: ~f(a, b), T=FLOATS)
define("v_cmp_class_T", "mask <- T u16", _has_class, T=FLOATS)
define("v_cmpx_class_T", "exec <- T u16", _has_class, T=FLOATS)

define("v_cvt_f16_T s_cvt_f16_T", "f16 <- T", same, T="f32 i16 u16")
define("v_cvt_f32_T s_cvt_f32_T", "f32 <- T", same, T="f16 f64 i32 u32")
define("v_cvt_f64_T", "f64 <- T", same, T="f32 i32 u32")
define("s_cvt_hi_f32_f16", "f32 <- u32", lambda x: (x >> 16).astype(np.uint16).view(np.float16))
for kind, dtype in {"i16": np.int16, "u16": np.uint16, "i32": np.int32, "u32": np.uint32}.items():
    define(f"v_cvt_{kind}_T s_cvt_{kind}_T", f"{kind} <- T", partial(_saturated, dtype), T=FLOATS)
for byte in range(4):
    define(f"v_cvt_f32_ubyte{byte}", "f32 <- u32", lambda x, at=8 * byte: x >> at & 255)
define("v_pack_b32_f16", "b32 <- f16 f16", _pack)
define(
    "v_cvt_pkrtz_f16_f32 v_cvt_pk_rtz_f16_f32 s_cvt_pk_rtz_f16_f32",
    "b32 <- f32 f32",
    lambda a, b: _pack(_half_towards_zero(a), _half_towards_zero(b)),
)


def _narrowed(dtype, a, b):
    return _pack(a.astype(dtype), b.astype(dtype))


def _widened(dtype, x):
    return x.astype(np.uint8).view(dtype).astype(np.float32)


def _pair_widened(dtype, x):
    return _pack(_widened(dtype, x), _widened(dtype, x >> 8))


define("v_cvt_pk_f16_f32", "b32 <- f32 f32", partial(_narrowed, np.float16))
define("v_cvt_pk_bf16_f32", "b32 <- f32 f32", partial(_narrowed, ml_dtypes.bfloat16))
for chip, formats in {"": FP8, "gfx942:": FP8_OF_GFX942}.items():
    for name, dtype in formats.items():
        define(f"{chip}v_cvt_pk_{name}_f32", "b16 <- f32 f32", partial(_narrowed, dtype))
        define(f"{chip}v_cvt_f32_{name}", "f32 <- b32", partial(_widened, dtype))
        define(f"{chip}v_cvt_pk_f32_{name}", "b64 <- b16", partial(_pair_widened, dtype))
