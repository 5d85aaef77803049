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


def from_storage(x: Number, dtype: DType) -> Number:
    if dtype is DType.BOOL:
        return x.differs(0)
    if dtype is DType.F16:
        return x.to_float(ir.F32Type.get())
    if dtype is DType.BF16:
        return (x.unsigned.to_integer(32) << 16).bitcast(ir.F32Type.get())
    if dtype.is_narrow_float:
        return _decode_fp8(x.unsigned.to_integer(32), dtype)
    return wrap(x, dtype)


def to_storage(x: Number, dtype: DType) -> Number:
    if dtype is DType.BOOL:
        return x.to_integer(8)
    if dtype is DType.F16:
        return x.to_float(storage_type(dtype))
    if dtype is DType.BF16:
        return _round_off(x.bits().unsigned, 16).where(x.is_nan(), 0x7FC0).to_integer(16)
    if dtype.is_narrow_float:
        return _encode_fp8(x, dtype).to_integer(8)
    return x & 15 if dtype in (DType.I4, DType.U4) else x


def wrap(x: Number, dtype: DType) -> Number:
    """Brings a byte back into the range of a 4-bit type. Other types are left alone."""
    if dtype is DType.I4:
        return ((x & 15) ^ 8) - 8
    return x & 15 if dtype is DType.U4 else x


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


def _fp8_code(number: float, dtype: DType) -> int:
    return int(np.float32(number).astype(dtype.numpy).view(np.uint8))


def _decode_fp8(code: Number, dtype: DType) -> Number:
    info, single = ml_dtypes.finfo(dtype.numpy), ir.F32Type.get()
    magnitude = code & 0x7F
    normal = ((magnitude << 23 - info.nmant) + (info.minexp + 126 << 23)).bitcast(single)
    subnormal = magnitude.to_float(single) * float(info.smallest_subnormal)
    result = normal.where(magnitude < 1 << info.nmant, subnormal)
    if _fp8_code(math.nan, dtype) == 0x80:
        return _with_sign_bit(result, code).where(code.equals(0x80), math.nan)
    result = result.where(magnitude > _fp8_code(info.max, dtype), math.nan)
    if dtype is DType.F8E5M2:
        result = result.where(magnitude.equals(_fp8_code(math.inf, dtype)), math.inf)
    return _with_sign_bit(result, code)


def _with_sign_bit(magnitude: Number, code: Number) -> Number:
    return (magnitude.bits() | (code & 0x80) << 24).bitcast(magnitude.element)


def _encode_fp8(x: Number, dtype: DType) -> Number:
    info, size = ml_dtypes.finfo(dtype.numpy), abs(x)
    normal = _round_off(size.bits(), 23 - info.nmant) - (info.minexp + 126 << info.nmant)
    steps = (size * (1 / float(info.smallest_subnormal))).apply(math_ops.roundeven)
    code = normal.where(size < float(info.smallest_normal), steps.to_integer(32))
    code = code.where(code > _fp8_code(info.max, dtype), _fp8_code(math.inf, dtype))
    code = code.where(x.is_nan(), _fp8_code(math.nan, dtype))
    signed: Number = code | x.bits() >> 24 & 0x80
    has_negative_zero = _fp8_code(math.nan, dtype) != 0x80
    return signed if has_negative_zero else signed.where(code.equals(0), 0)
