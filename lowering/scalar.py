"""The one emitter of elementwise operators, for `linalg.generic` bodies and kernels alike.

It takes scalars or 1-D vectors in their register types, and emits only arith and math ops.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import Operator
from dotfuse.dialects.ops import elementwise as ops
from dotfuse.dialects.ops.random import RandomBits, threefry
from dotfuse.lowering import functions, registry
from dotfuse.lowering.conversions import (
    convert,
    from_storage,
    round_small,
    small_difference,
    to_storage,
    wrap,
)
from dotfuse.lowering.number import Number, splat
from dotfuse.lowering.types import register_type, storage_type


def widen(value: ir.Value, dtype: DType) -> ir.Value:
    """From the storage type to the register type, exactly."""
    return from_storage(Number(value), dtype).value


def narrow(value: ir.Value, dtype: DType) -> ir.Value:
    """From the register type to the storage type, rounding a narrow float."""
    return to_storage(Number(value), dtype).value


def constant(number: float, dtype: DType, lanes: int | None = None) -> ir.Value:
    """A scalar, or a vector of `lanes` copies, in the register type."""
    return splat(number, register_type(dtype), lanes)


def emit(
    op: Operator, operands: Sequence[ir.Value], input_types: Sequence[DType], result_type: DType
) -> ir.Value:
    """Applies an elementwise operator. Of narrow floats, only a conversion rounds its result."""
    pairs = zip(operands, input_types, strict=True)
    inputs = [Number(value, signed=not dtype.is_unsigned) for value, dtype in pairs]
    match op:
        case ops.TableOp(name) if op.row.transcendental and result_type.is_integer:
            result = convert(_on_integers(name, inputs[0].to_float(ir.F32Type.get())), result_type)
        case ops.TableOp(name) if input_types[0] is DType.BOOL:
            result = (_ON_BOOLS.get(name) or _TABLE[name])(*inputs)
        case ops.TableOp(name):
            result = wrap(_TABLE[name](*inputs), result_type)
        case ops.LeakyRelu(alpha):
            result = _leaky_relu(inputs[0], alpha, result_type)
        case ops.Where():
            result = inputs[2].where(inputs[0], inputs[1])
        case ops.Convert():
            result = convert(inputs[0], result_type)
        case ops.BitCast():
            bits = to_storage(inputs[0], input_types[0]).bitcast(storage_type(result_type))
            result = from_storage(bits, result_type)
        case ops.Position(length, from_end):
            result = position(inputs[0], length, from_end)
        case ops.QuantizeLinear():
            result = _quantize(result_type, *inputs)
        case ops.DequantizeLinear():
            result = _dequantize(*inputs)
        case RandomBits():
            result = operator.xor(*threefry(inputs[:2], inputs[2:]))
        case _:
            if (custom := registry.lowering_of(op)) is None:
                raise registry.missing(op)
            return custom(op, *operands)
    return result.value


def position(index: Number, length: Number | int, from_end: bool = True) -> Number:
    """A user's index brought into range: a negative one counts from the end, a wild one clamps."""
    if index.signed:
        index = (index.where(index < 0, index + length) if from_end else index).maximum(0)
    return index.minimum(length - 1)


def _on_integers(name: str, x: Number) -> Number:
    """The result is truncated next, so where it is whole it must not fall an ulp short."""
    result = _TABLE[name](x)
    nearest = result.apply(math_ops.roundeven)
    if name == "sqrt":
        return result.where((nearest * nearest).equals(x), nearest)
    if name in ("tanh", "erf"):
        return x.like(0).where(abs(x) >= (10 if name == "tanh" else 4), nearest)
    return result.where(abs(x).equals(1), nearest) if name in ("recip", "rsqrt") else result


def _divide(a: Number, b: Number) -> Number:
    if a.is_float:
        return a / b
    zero = b.equals(0)
    if not a.signed:
        return (a / b.where(zero, 1)).where(zero, 0)
    flips = b.equals(-1)  # Dividing the lowest integer by it traps on a CPU.
    return (a / b.where(zero | flips, 1)).where(flips, -a).where(zero, 0)


def _fmod(a: Number, b: Number) -> Number:
    return functions.fmod(a, b) if a.is_float else (a - _divide(a, b) * b).where(b.equals(0), 0)


def _mod(a: Number, b: Number) -> Number:
    rest = _fmod(a, b)
    if not a.signed:
        return rest
    rest = rest.where(rest.differs(0) & ((rest < 0) ^ (b < 0)), rest + b)
    return abs(rest).with_sign_of(b) if a.is_float else rest


def _power(base: Number, exponent: Number) -> Number:
    if base.is_float:
        return functions.power(base, exponent)
    product = functions.repeated_product(base, exponent, base.width)
    return product.where((exponent < 0) & abs(base).differs(1), 0)


def _shift_left(x: Number, count: Number) -> Number:
    return (x << (count & x.width - 1)).where(count.unsigned >= x.width, 0)


def _shift_right(x: Number, count: Number) -> Number:
    shifted = x >> count.unsigned.minimum(x.width - 1)
    return shifted if x.signed else shifted.where(count >= x.width, 0)


def _rounding(build: Callable[[ir.Value], ir.Value]) -> Callable[[Number], Number]:
    return lambda x: x.apply(build) if x.is_float else x


def _leaky_relu(x: Number, alpha: float, dtype: DType) -> Number:
    scaled = x * alpha if x.is_float else convert(x.to_float(ir.F32Type.get()) * alpha, dtype)
    return x.where(x < 0, scaled)


def _quantize(dtype: DType, x: Number, scale: Number, zero_point: Number | None = None) -> Number:
    if dtype.is_integer and dtype.size == 1 and x.width == 32:
        return _quantize_to_byte(dtype, x / scale, zero_point)
    scaled = (x / scale).apply(math_ops.roundeven) if dtype.is_integer else x / scale
    if zero_point is not None:
        scaled = scaled + zero_point.to_float(x.element)
    lowest, highest = dtype.limits
    if dtype.is_integer:
        return convert(scaled.where(scaled.is_nan(), -math.inf), dtype)
    return convert(scaled.at_least(lowest).at_most(highest), dtype)


def _quantize_to_byte(dtype: DType, scaled: Number, zero_point: Number | None) -> Number:
    lowest, highest = dtype.limits
    code = round_small(scaled.like(-1024).where(scaled > -1024, scaled).at_most(1024))  # NaN too.
    if zero_point is not None:
        code = code + zero_point.to_integer(32)
    return code.maximum(lowest).minimum(highest).to_integer(8)


def _dequantize(x: Number, scale: Number, zero_point: Number | None = None) -> Number:
    if x.width <= 16 and scale.width == 32:
        return small_difference(x, zero_point or x.like(0)) * scale
    if zero_point is None:
        return x.to_float(scale.element) * scale
    if x.is_float or x.width < 32:
        return (x.to_float(scale.element) - zero_point.to_float(scale.element)) * scale
    distance = (x.maximum(zero_point) - x.minimum(zero_point)).unsigned.to_float(scale.element)
    return distance.where(x < zero_point, -distance) * scale


_TABLE: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": _divide,
    "pow": _power,
    "mod": _mod,
    "fmod": _fmod,
    "min": Number.minimum,
    "max": Number.maximum,
    "sqdiff": lambda a, b: (a - b) * (a - b),
    "prelu": lambda x, slope: x.where(x < 0, x * slope),
    "clip": lambda x, low, high: x.maximum(low).minimum(high),
    "abs": abs,
    "neg": operator.neg,
    "sign": lambda x: x.where(x > 0, 1).where(x < 0, -1),
    "relu": lambda x: x.at_least(0),
    "ceil": _rounding(math_ops.ceil),
    "floor": _rounding(math_ops.floor),
    "nearbyint": _rounding(math_ops.roundeven),
    "equal": Number.equals,
    "greater": operator.gt,
    "less": operator.lt,
    "isnan": Number.is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "not": operator.invert,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "bitwise_not": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "recip": lambda x: 1 / x,
    **{
        name: getattr(functions, name)
        for name, row in ops.TABLE.items()
        if row.transcendental and name != "recip"
    },
}
_ON_BOOLS: dict[str, Callable[..., Number]] = {
    "min": operator.and_,
    "max": operator.or_,
    "equal": lambda a, b: ~(a ^ b),
    "greater": lambda a, b: a & ~b,
    "less": lambda a, b: ~a & b,
}
