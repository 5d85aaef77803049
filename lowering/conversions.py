"""Changes of element type, bit for bit as the reference makes them."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.number import Number
from dotfuse.lowering.types import register_type, storage_type

# Around this f32, the last bit is worth 1.
_WHOLE, _WHOLE_BITS = 1.5 * 2**23, 0x4B400000
_LEAST_POWER_BITS = 1 << 22
"""The bits of 2^-127 as an f32."""


def from_storage(x: Number, dtype: DType) -> Number:
    if dtype is DType.BOOL:
        return x.differs(0)
    if dtype is DType.F16 and x.is_float:
        return x.to_float(ir.F32Type.get())
    if dtype is DType.BF16:
        return (x.unsigned.to_integer(32) << 16).bitcast(ir.F32Type.get())
    if dtype is DType.F8E8M0:
        return _decode_power(x.unsigned.to_integer(32))
    if dtype.is_narrow_float:
        return _decode(x.unsigned.to_integer(32), dtype)
    return wrap(x, dtype)


def to_storage(x: Number, dtype: DType) -> Number:
    if dtype is DType.BOOL:
        return x.to_integer(8)
    if dtype is DType.F16 and isinstance(storage_type(dtype), ir.FloatType):
        return x.to_float(storage_type(dtype))
    if dtype is DType.BF16:
        return _round_off(x.bits().unsigned, 16).where(x.is_nan(), 0x7FC0).to_integer(16)
    if dtype is DType.F8E8M0:
        return _encode_power(x).to_integer(8)
    if dtype.is_narrow_float:
        return _encode(x, dtype).to_integer(8 * dtype.size)
    return x & (1 << dtype.bits) - 1 if dtype.bits < 8 else x


def wrap(x: Number, dtype: DType) -> Number:
    """Brings a byte back into the range of an integer of fewer bits. Others are left alone."""
    if not dtype.is_integer or dtype.bits >= 8:
        return x
    low_bits, sign = x & (1 << dtype.bits) - 1, 1 << dtype.bits - 1
    return low_bits if dtype.is_unsigned else (low_bits ^ sign) - sign


def convert(x: Number, target: DType) -> Number:
    """Floats round to nearest even. Toward an integer they truncate and saturate, NaN giving 0."""
    if target is DType.BOOL:
        return x if x.width == 1 else x.differs(0)
    if target.is_integer:
        if x.is_float:
            return _saturate(x, target)
        return wrap(x.to_integer(8 * target.size, not target.is_unsigned), target)
    if not target.is_narrow_float:
        return x.to_float(register_type(target))
    rounds_once = x.is_float and x.width == 64 and target is DType.F16
    single = _round_to_odd(x) if rounds_once else x.to_float(register_type(target))
    return from_storage(to_storage(single, target), target)


def _saturate(x: Number, target: DType) -> Number:
    lowest, highest = target.limits
    width, signed = 8 * target.size, not target.is_unsigned
    above = x.where(x.is_nan(), 0).at_least(lowest) if signed else x.like(0).where(x > 0, x)
    if width < 32:
        return above.at_most(highest).to_integer(32).to_integer(width, signed)
    return above.to_integer(width, signed).where(x >= float(highest + 1), highest)


def small_difference(x: Number, y: Number) -> Number:
    """x - y as an f32, for integers of 16 bits or fewer, without a GPU's slow conversions."""
    a, b = ((n.to_integer(32) + _WHOLE_BITS).bitcast(ir.F32Type.get()) for n in (x, y))
    return a - b


def round_small(x: Number) -> Number:
    """The nearest i32 to an f32 below 2^22, halves going to even, with no conversion either."""
    return (x + _WHOLE).bits() - _WHOLE_BITS


def _round_to_odd(x: Number) -> Number:
    """An f64 as the f32 that a narrower type rounds in the same way."""
    bits, lost = x.bits(), (1 << 29) - 1
    sticky = (bits & ~lost).where((bits & lost).differs(0), bits & ~lost | lost + 1)
    return sticky.bitcast(x.element).to_float(ir.F32Type.get())


def _round_off(bits: Number, count: int) -> Number:
    """Shifts right, rounding to nearest even."""
    return (bits + (bits >> count & 1) + (1 << count - 1) - 1) >> count


def _code_of(number: float, dtype: DType) -> int:
    return int(np.float32(number).astype(dtype.numpy).view(f"u{dtype.size}"))


def _decode(code: Number, dtype: DType) -> Number:
    """An f16, or a float of at most 8 bits. Those of fewer have no NaN and no infinity."""
    info, single, sign = ml_dtypes.finfo(dtype.numpy), ir.F32Type.get(), 1 << dtype.bits - 1
    magnitude = code & sign - 1
    normal = ((magnitude << 23 - info.nmant) + (info.minexp + 126 << 23)).bitcast(single)
    subnormal = magnitude.to_float(single) * float(info.smallest_subnormal)
    result = normal.where(magnitude < 1 << info.nmant, subnormal)

    def signed(size: Number) -> Number:
        return (size.bits() | (code & sign) << 32 - dtype.bits).bitcast(single)

    if dtype.bits < 8:
        return signed(result)
    if _code_of(math.nan, dtype) == sign:
        return signed(result).where(code.equals(sign), math.nan)
    result = result.where(magnitude > _code_of(info.max, dtype), math.nan)
    if dtype in (DType.F8E5M2, DType.F16):
        result = result.where(magnitude.equals(_code_of(math.inf, dtype)), math.inf)
    return signed(result)


def _encode(x: Number, dtype: DType) -> Number:
    info, size, sign = ml_dtypes.finfo(dtype.numpy), abs(x), 1 << dtype.bits - 1
    normal = _round_off(size.bits(), 23 - info.nmant) - (info.minexp + 126 << info.nmant)
    steps = (size * (1 / float(info.smallest_subnormal))).apply(math_ops.roundeven)
    code = normal.where(size < float(info.smallest_normal), steps.to_integer(32))
    code = code.where(code > _code_of(info.max, dtype), _code_of(math.inf, dtype))
    code = code.where(x.is_nan(), _code_of(math.nan, dtype))
    signed: Number = code | x.bits() >> 32 - dtype.bits & sign
    has_negative_zero = _code_of(-0.0, dtype) == sign
    return signed if has_negative_zero else signed.where(code.equals(0), 0)


def _decode_power(code: Number) -> Number:
    """An `f8e8m0` is the exponent of an f32, but that its lowest is 2^-127 and its highest NaN."""
    bits = (code << 23).where(code.equals(0), _LEAST_POWER_BITS)
    return bits.bitcast(ir.F32Type.get()).where(code.equals(255), math.nan)


def _encode_power(x: Number) -> Number:
    """Ties go up. What is not positive and finite gives NaN."""
    bits = x.bits()
    code = ((bits + (1 << 22)) >> 23).where(bits <= _LEAST_POWER_BITS, 0)
    return code.where((bits <= 0) | (bits >= x.like(math.inf).bits()), 255)
