"""Elementwise arithmetic, comparisons, logic and casts."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, one_of
from dotfuse.dialects.onnx.registry import converter
from dotfuse.dialects.onnx.tensors import element_type
from dotfuse.dialects.ops.reductions import Reduce

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor IsNaN Log1p Neg Not "
    "Relu Sigmoid Sign Sin Sinh Sqrt Tan Tanh"
)
_UNARY = {
    **{name: name.lower() for name in _SAME_NAME.split()},
    "BitwiseNot": "bitwise_not",
    "Reciprocal": "recip",
    "Round": "nearbyint",
}
_BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Equal", "Greater", "Less")},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_VARIADIC = {"Max": "max", "Min": "min", "Sum": "add"}


def _unary(op: str, node: Node, x: Tensor) -> Tensor:
    return node(op, x)


def _binary(op: str, node: Node, a: Tensor, b: Tensor) -> Tensor:
    return node.elementwise(op, a, b)


def _variadic(op: str, node: Node, first: Tensor, *rest: Tensor) -> Tensor:
    return node.fold(op, [first, *rest])


for _table, _rule in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _op in _table.items():
        converter(_name)(partial(_rule, _op))
converter("PRelu", since=7)(partial(_binary, "prelu"))  # Earlier, the slope is one a channel.


@converter("Mean", widen=True)
def mean(node: Node, first: Tensor, *rest: Tensor) -> Tensor:
    return node.div(node.add(first, *rest), 1 + len(rest))


@converter("LessOrEqual")
def less_or_equal(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if not a.shape.dtype.is_float:
        return node("not", node.less(b, a))
    return node("logical_or", node.less(a, b), node.equal(a, b))


@converter("GreaterOrEqual")
def greater_or_equal(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return less_or_equal(node, b, a)


@converter("Where")
def where(node: Node, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return node.where(condition, a, b)


@converter("Mod")
def mod(node: Node, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return node.elementwise("fmod" if fmod else "mod", a, b)


@converter("BitShift")
def bit_shift(node: Node, x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    one_of("direction", direction, "LEFT", "RIGHT")
    return node.elementwise(f"shift_{direction.lower()}", x, by)


@converter("Pow")
def power(node: Node, base: Tensor, exponent: Tensor) -> Tensor:
    """The result has the base's type, whatever the exponent's."""
    dtype, other = base.shape.dtype, exponent.shape.dtype
    if dtype is other or (dtype.is_integer and other.is_integer):
        common = dtype
    else:
        common = DType.F64 if {dtype, other} & {DType.F64} or dtype.is_integer else DType.F32
    raised = node.elementwise("pow", node.convert(base, common), node.convert(exponent, common))
    return node.convert(raised, dtype)


def log_sum_exp(node: Node, x: Tensor, axes: Ints) -> Tensor:
    """Sums the terms other than the largest apart from it, so that small ones are not lost."""
    top = node.reduce("max", x, axes)
    is_top = node.equal(x, top)
    others = node.reduce("sum", node.where(is_top, 0, node("exp", node.sub(x, top))), axes)
    ties = node.sub(node.reduce("sum", node.convert(is_top, x.shape.dtype), axes), 1)
    return node.add(top, node("log1p", node.add(others, ties)))


@converter("Log")
def log(node: Node, x: Tensor) -> Tensor:
    """log(sum(exp(x))), as in a spelled-out log-softmax, takes the form that keeps its digits."""
    match x:
        case Instruction(Reduce(name="reduce_sum", axes=axes), [Instruction(op, [powers])]) if (
            op.name == "exp"
        ):
            return node.convert(log_sum_exp(node, node.widen(powers), axes), x.shape.dtype)
    return node("log", x)


@converter("IsInf")
def is_inf(node: Node, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return node("isinf", x)
    if detect_negative or detect_positive:
        return node.equal(node.widen(x), math.inf if detect_positive else -math.inf)
    return node.full(x.shape.lens, False, DType.BOOL)


@converter("Clip")
def clip_by_attributes(
    node: Node, x: Tensor, *, min: float = DType.F32.limits[0], max: float = DType.F32.limits[1]
) -> Tensor:
    return node.clip(x, node.constant(min, x.shape.dtype), node.constant(max, x.shape.dtype))


@converter("Clip", since=11)
def clip(node: Node, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    low, high = (bound and node.reshape(bound, ()) for bound in (low, high))
    if low and high:
        return node.clip(x, low, high)
    if low:
        return node.elementwise("max", x, low)
    return node.elementwise("min", x, high) if high else x


def cast_to(
    node: Node, x: Tensor, dtype: DType, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    source = x.shape.dtype
    if source is dtype:
        return x
    if dtype is DType.F8E8M0:
        return _to_power_of_two(node, x, saturate, round_mode)
    if saturate and dtype.is_fp8:
        x = node.clip(_single_or_double(node, x), *dtype.limits)
    elif dtype.is_integer and dtype.bits < 8 and source.is_float:
        x = node.convert(x, DType.I32)  # Out of range, the low bits stay.
    return node.convert(x, dtype)


def _single_or_double(node: Node, x: Tensor) -> Tensor:
    return x if x.shape.dtype is DType.F64 else node.convert(x, DType.F32)


def _to_power_of_two(node: Node, x: Tensor, saturate: int, round_mode: str) -> Tensor:
    """It works on the bits, since a GPU may take the lowest power for 0. The sign is ignored."""
    one_of("round_mode", round_mode, "up", "down", "nearest")
    x = _single_or_double(node, x)
    words, digits = DType.of(f"i{x.shape.dtype.bits}"), np.finfo(x.shape.dtype.numpy).nmant

    def bits_of(number: float) -> int:
        return int(np.array(number, x.shape.dtype.numpy).view(words.numpy))

    bits = node.elementwise("bitwise_and", node("bit_cast", x, target_type=words), words.limits[1])
    least, most = map(bits_of, DType.F8E8M0.limits)
    inside = node.clip(bits, least, most)
    carry = {"up": (1 << digits) - 1, "nearest": 1 << digits - 1, "down": 0}[round_mode]
    exponent = node.elementwise("shift_right", node.add(inside, carry), digits)
    code = node.sub(exponent, (bits_of(1) >> digits) - 127)
    # Below 2^-126 an f32 is subnormal, and its exponent no longer shows where it rounds.
    second = {"up": least + 1, "nearest": bits_of(1.5 * 2.0**-127), "down": bits_of(2.0**-126)}
    code = node.where(node.less(inside, second[round_mode]), 0, code)
    is_number = node.less(bits, bits_of(math.inf) + 1) if saturate else node.equal(bits, inside)
    code = node.convert(node.where(is_number, code, 255), DType.U8)
    return node("bit_cast", code, target_type=DType.F8E8M0)


@converter("Cast", since=6)
def cast(node: Node, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast_to(node, x, element_type(to), saturate, round_mode)


@converter("CastLike")
def cast_like(
    node: Node, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return cast_to(node, x, like.shape.dtype, saturate, round_mode)


@converter("BitCast")
def bit_cast(node: Node, x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    types = {dtype, x.shape.dtype}
    if types <= {DType.BOOL, DType.I8, DType.U8}:
        return node.convert(x, dtype)
    return node("bit_cast", x, target_type=dtype)
