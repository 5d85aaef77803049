"""Operators that compute each element from the elements at the same place in their inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Flag, auto
from functools import partial
from typing import Any

import numpy as np

from dotfuse.dialects.dims import minimum, stepping
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.operator import OPERATORS, Operator, require
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops import numerics
from dotfuse.dialects.ops.numerics import for_arithmetic


class Elementwise(Operator):
    """An `Operator` that computes each element from those at the same place in its inputs.

    All inputs have the same lengths, and so has the result. Given a lowering on scalars, it is
    fused with its neighbours like a built-in operator.
    """

    @property
    def traits(self) -> Trait:
        return Trait.COMPUTES


def common_shape(*inputs: Shape) -> Shape:
    require(len({shape.lens for shape in inputs}) == 1, "lengths differ; broadcast first")
    require(len({shape.dtype for shape in inputs}) == 1, "types differ; convert first")
    return inputs[0]


class Kind(Flag):
    BOOL = auto()
    INTEGER = auto()
    FLOAT = auto()
    POWER_OF_TWO = auto()
    """`f8e8m0` has no zero and no sign, and its lowest value may be flushed. Nothing takes it."""
    NUMBER = INTEGER | FLOAT
    BITS = BOOL | INTEGER
    ANY = BOOL | INTEGER | FLOAT

    @staticmethod
    def of(dtype: DType) -> Kind:
        if dtype is DType.F8E8M0:
            return Kind.POWER_OF_TWO
        return Kind.FLOAT if dtype.is_float else Kind.INTEGER if dtype.is_integer else Kind.BOOL


@dataclass(frozen=True)
class Row:
    arity: int
    meaning: Callable[..., Any]
    accepts: Kind = Kind.NUMBER
    traits: Trait = Trait.NONE
    gives_bool: bool = False
    neutral_operand: float | None = None
    positive_input: int | None = None

    @property
    def transcendental(self) -> bool:
        return Trait.TRANSCENDENTAL in self.traits


def _arithmetic(meaning: Callable[..., Any], traits: Trait, neutral: float) -> Row:
    return Row(2, meaning, traits=traits | Trait.CONTINUOUS, neutral_operand=neutral)


def _transcendental(meaning: Callable[..., Any], traits: Trait = Trait.NONE) -> Row:
    return Row(1, meaning, traits=traits | Trait.TRANSCENDENTAL)


def _of_positives(meaning: Callable[..., Any]) -> Row:
    return replace(_transcendental(meaning), positive_input=0)


def _rounding(meaning: Callable[..., Any]) -> Row:
    return Row(1, lambda x: meaning(x) if x.dtype.kind == "f" else x)


_LIMITS = Trait.BOUNDS | Trait.KEEPS_RANGE | Trait.CONTINUOUS
_REMAINDER = Trait.COSTLY | Trait.KEEPS_RANGE

TABLE: dict[str, Row] = {
    "add": _arithmetic(np.add, Trait.COMMUTATIVE | Trait.MASKS, -0.0),  # -0 + 0 is 0.
    "sub": _arithmetic(np.subtract, Trait.BOUNDS, 0),
    "mul": _arithmetic(np.multiply, Trait.COMMUTATIVE | Trait.MASKS | Trait.GROWS, 1),
    "div": _arithmetic(numerics.divide, Trait.COSTLY | Trait.KEEPS_RANGE, 1),
    "pow": Row(
        2, numerics.power, traits=Trait.COSTLY | Trait.GROWS, neutral_operand=1, positive_input=0
    ),
    "mod": Row(2, np.mod, traits=_REMAINDER),  # The sign of the divisor.
    "fmod": Row(2, np.fmod, traits=_REMAINDER),  # The sign of the dividend.
    # NaN wins in min, max, relu and clip.
    "min": Row(2, np.minimum, Kind.ANY, _LIMITS | Trait.COMMUTATIVE),
    "max": Row(2, np.maximum, Kind.ANY, _LIMITS | Trait.COMMUTATIVE),
    "sqdiff": Row(2, lambda a, b: np.square(a - b), traits=Trait.GROWS),
    "prelu": Row(2, lambda x, slope: np.where(x < 0, x * slope, x)),
    "clip": Row(3, lambda x, low, high: np.minimum(np.maximum(x, low), high), traits=_LIMITS),
    "abs": Row(1, np.abs, traits=Trait.CONTINUOUS | Trait.KEEPS_RANGE),
    "neg": Row(1, np.negative, traits=Trait.CONTINUOUS),
    "sign": Row(1, np.sign),
    "relu": Row(1, lambda x: np.maximum(x, 0), traits=Trait.CONTINUOUS | Trait.KEEPS_RANGE),
    "ceil": _rounding(np.ceil),
    "floor": _rounding(np.floor),
    "nearbyint": _rounding(np.rint),  # Halves go to even.
    "equal": Row(2, np.equal, Kind.ANY, Trait.COMMUTATIVE, gives_bool=True),
    "greater": Row(2, np.greater, Kind.ANY, gives_bool=True),
    "less": Row(2, np.less, Kind.ANY, gives_bool=True),
    "isnan": Row(1, np.isnan, Kind.FLOAT, gives_bool=True),
    "isinf": Row(1, np.isinf, Kind.FLOAT, gives_bool=True),
    "not": Row(1, np.logical_not, Kind.BOOL),
    "logical_and": Row(2, np.logical_and, Kind.BOOL, Trait.COMMUTATIVE, neutral_operand=1),
    "logical_or": Row(2, np.logical_or, Kind.BOOL, Trait.COMMUTATIVE, neutral_operand=0),
    "logical_xor": Row(2, np.logical_xor, Kind.BOOL, Trait.COMMUTATIVE),
    "bitwise_not": Row(1, np.invert, Kind.BITS),
    "bitwise_and": Row(2, np.bitwise_and, Kind.BITS, Trait.COMMUTATIVE),
    "bitwise_or": Row(2, np.bitwise_or, Kind.BITS, Trait.COMMUTATIVE),
    "bitwise_xor": Row(2, np.bitwise_xor, Kind.BITS, Trait.COMMUTATIVE),
    "shift_left": Row(2, np.left_shift, Kind.INTEGER),  # By the width or more, all bits leave.
    "shift_right": Row(2, np.right_shift, Kind.INTEGER),
    "exp": _transcendental(np.exp, Trait.CONTINUOUS | Trait.GROWS),
    "expm1": _transcendental(np.expm1, Trait.CONTINUOUS),
    "log1p": _transcendental(np.log1p),
    "log": _of_positives(np.log),
    "log2": _of_positives(np.log2),
    "sqrt": _of_positives(np.sqrt),
    "rsqrt": _of_positives(lambda x: 1 / np.sqrt(x)),
    "recip": _transcendental(np.reciprocal, Trait.CONTINUOUS),
    "erf": _transcendental(numerics.erf, Trait.CONTINUOUS),
    "sigmoid": _transcendental(lambda x: 1 / (1 + np.exp(-x)), Trait.CONTINUOUS),
    "sin": _transcendental(np.sin),
    "cos": _transcendental(np.cos),
    "tan": _transcendental(np.tan),
    "sinh": _transcendental(np.sinh),
    "cosh": _transcendental(np.cosh),
    "tanh": _transcendental(np.tanh, Trait.CONTINUOUS),
    "asin": _transcendental(np.arcsin),
    "acos": _transcendental(np.arccos),
    "atan": _transcendental(np.arctan),
    "asinh": _transcendental(np.arcsinh),
    "acosh": _transcendental(np.arccosh),
    "atanh": _transcendental(np.arctanh),
}


@dataclass(frozen=True)
class TableOp(Elementwise):
    """The operator of one row of the table. Its inputs share one type."""

    name: str

    @property
    def row(self) -> Row:
        return TABLE[self.name]

    @property
    def traits(self) -> Trait:
        return Trait.COMPUTES | self.row.traits

    def neutral_operand(self) -> float | None:
        return self.row.neutral_operand

    def positive_input(self) -> int | None:
        return self.row.positive_input

    def infer(self, *inputs: Shape) -> Shape:
        require(len(inputs) == self.row.arity, f"takes {self.row.arity} input(s)")
        shape = common_shape(*inputs)
        require(Kind.of(shape.dtype) in self.row.accepts, f"is not defined on {shape.dtype}")
        return shape.with_dtype(DType.BOOL) if self.row.gives_bool else shape

    def compute(self, *inputs: Array) -> Any:
        dtype = DType.of(inputs[0].dtype)
        if self.row.transcendental and dtype.is_integer:
            return numerics.convert(self.row.meaning(inputs[0].astype(np.float32)), dtype)
        return self.row.meaning(*map(for_arithmetic, inputs))


OPERATORS.update({name: partial(TableOp, name) for name in TABLE})


@dataclass(frozen=True)
class LeakyRelu(Elementwise, name="leaky_relu"):
    traits = Trait.COMPUTES | Trait.CONTINUOUS
    alpha: float = 0.01

    def infer(self, x: Shape) -> Shape:
        require(Kind.of(x.dtype) in Kind.NUMBER, f"is not defined on {x.dtype}")
        return x

    def compute(self, x: Array) -> Array:
        dtype, x = DType.of(x.dtype), for_arithmetic(x)
        scaled = (x if dtype.is_float else x.astype(np.float32)) * self.alpha
        return np.where(x < 0, scaled if dtype.is_float else numerics.convert(scaled, dtype), x)


@dataclass(frozen=True)
class Where(Elementwise, name="where"):
    traits = Trait.COMPUTES | Trait.KEEPS_RANGE | Trait.MASKS | Trait.BOUNDS

    def infer(self, condition: Shape, if_true: Shape, if_false: Shape) -> Shape:
        require(condition.dtype is DType.BOOL, "the condition must be bool")
        return common_shape(if_true, if_false, condition.with_dtype(if_true.dtype))

    def compute(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return np.where(condition, if_true, if_false)


@dataclass(frozen=True)
class Convert(Elementwise, name="convert"):
    traits = Trait.COMPUTES | Trait.ENCODES | Trait.DECODES | Trait.KEEPS_RANGE | Trait.CONTINUOUS
    target_type: DType = DType.F16

    def infer(self, x: Shape) -> Shape:
        return x.with_dtype(self.target_type)

    def compute(self, x: Array) -> Array:
        return numerics.convert(x, self.target_type)


@dataclass(frozen=True)
class BitCast(Elementwise, name="bit_cast"):
    target_type: DType

    def infer(self, x: Shape) -> Shape:
        has_bool = DType.BOOL in (x.dtype, self.target_type)
        require(x.dtype.bits == self.target_type.bits and not has_bool, "widths differ")
        return x.with_dtype(self.target_type)

    def compute(self, x: Array) -> Array:
        return x.view(self.target_type.numpy)


@dataclass(frozen=True)
class Position(Elementwise, name="position"):
    """Where an index points among `length` entries, for use in further arithmetic.

    With `from_end`, a negative index counts from the end. As in `gather`, one out of range is an
    error in the reference, and compiled code clamps it.
    """

    traits = Trait.COMPUTES | Trait.KEEPS_RANGE
    length: int
    from_end: bool = True

    @property
    def valid(self) -> range:
        return (
            stepping(-self.length, 2 * self.length) if self.from_end else stepping(0, self.length)
        )

    def infer(self, x: Shape) -> Shape:
        require(x.dtype in (DType.I32, DType.I64), "the indices must be i32 or i64")
        require(self.length >= minimum(x.elements, 1), "there is nothing to index")
        require(
            x.dtype is DType.I64 or self.length <= x.dtype.limits[1],
            f"the length does not fit {x.dtype}",
        )
        return x

    def compute(self, x: Array) -> Array:
        for extreme in (int(x.min()), int(x.max())) if x.size else ():
            if extreme not in self.valid:
                first, last = self.valid[0], self.valid[-1]
                raise IndexError(f"index {extreme} is out of bounds; it must be {first} to {last}")
        return np.where(x < 0, x + self.length, x)


@dataclass(frozen=True)
class QuantizeLinear(Elementwise, name="quantizelinear"):
    """saturate(round(x / scale) + zero_point), halves going to even; fp8 skips the rounding.

    The result has the zero point's type, else `out_type`, else u8. NaN gives an integer type's
    lowest value, so that a shift of the zero point shifts every result.
    """

    traits = Trait.COMPUTES | Trait.ENCODES
    out_type: DType | None = None

    def positive_input(self) -> int:
        return 1

    def infer(self, x: Shape, scale: Shape, zero_point: Shape | None = None) -> Shape:
        require(common_shape(x, scale).dtype.is_float, "the input and the scale must be floats")
        if zero_point is None:
            return x.with_dtype(self.out_type or DType.U8)
        return common_shape(zero_point, x.with_dtype(zero_point.dtype))

    def compute(self, x: Array, scale: Array, zero_point: Array | None = None) -> Array:
        dtype = self.out_type or DType.U8 if zero_point is None else DType.of(zero_point.dtype)
        scaled = for_arithmetic(x) / for_arithmetic(scale)
        scaled = np.rint(scaled) if dtype.is_integer else scaled
        if zero_point is not None:
            scaled = scaled + zero_point.astype(scaled.dtype)
        saturated = np.fmax(scaled, -np.inf) if dtype.is_integer else np.clip(scaled, *dtype.limits)
        return numerics.convert(saturated, dtype)


@dataclass(frozen=True)
class DequantizeLinear(Elementwise, name="dequantizelinear"):
    """(x - zero_point) * scale, with the scale's type."""

    traits = Trait.COMPUTES | Trait.DECODES

    def infer(self, x: Shape, scale: Shape, zero_point: Shape | None = None) -> Shape:
        require(scale.dtype.is_float, "the scale must be a float")
        common_shape(x, zero_point or x, scale.with_dtype(x.dtype))
        return scale

    def compute(self, x: Array, scale: Array, zero_point: Array | None = None) -> Array:
        offset = 0.0 if zero_point is None else zero_point.astype(np.float64)
        return np.asarray((x.astype(np.float64) - offset) * scale.astype(np.float64))
