"""Python's operators on MLIR scalars and vectors, so that formulas read as formulas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from iree.compiler import ir
from iree.compiler.dialects import arith, math

Operand: TypeAlias = "Number | float"
_Method: TypeAlias = Callable[["Number", Operand], "Number"]


def splat(number: float, element: ir.Type, lanes: int | None = None) -> ir.Value:
    """A constant scalar, or vector of `lanes` of them. An integer wraps to its width."""
    if isinstance(element, ir.FloatType):
        attribute = ir.FloatAttr.get(element, float(number))
    else:
        half = 1 << (element.width - 1)
        attribute = ir.IntegerAttr.get(element, (int(number) + half) % (2 * half) - half)
    if lanes is not None:
        attribute = ir.DenseElementsAttr.get_splat(ir.VectorType.get([lanes], element), attribute)
    return arith.ConstantOp(attribute, None).result


def _binary(on_floats: str | None, on_signed: str, on_unsigned: str | None = None) -> _Method:
    def apply(self: Number, other: Operand) -> Number:
        on_integers = on_signed if self.signed else on_unsigned or on_signed
        build = getattr(arith, on_floats if self.is_float and on_floats else on_integers)
        return Number(build(self.value, self.like(other).value), self.signed)

    return apply


def _reflected(method: _Method) -> _Method:
    return lambda self, other: method(self.like(other), self)


def _comparison(on_floats: str, on_signed: str, on_unsigned: str) -> _Method:
    def compare(self: Number, other: Operand) -> Number:
        operands = self.value, self.like(other).value
        if self.is_float:
            return Number(arith.cmpf(arith.CmpFPredicate[on_floats], *operands))
        predicate = arith.CmpIPredicate[on_signed if self.signed else on_unsigned]
        return Number(arith.cmpi(predicate, *operands))

    return compare


@dataclass(frozen=True, eq=False)
class Number:
    """A scalar or a 1-D vector. Each operator emits one arith op; `/` truncates on integers."""

    value: ir.Value
    signed: bool = True

    __add__ = _binary("addf", "addi")
    __sub__ = _binary("subf", "subi")
    __mul__ = _binary("mulf", "muli")
    __truediv__ = _binary("divf", "divsi", "divui")
    __and__ = _binary(None, "andi")
    __or__ = _binary(None, "ori")
    __xor__ = _binary(None, "xori")
    __lshift__ = _binary(None, "shli")
    __rshift__ = _binary(None, "shrsi", "shrui")
    __radd__ = _reflected(__add__)
    __rsub__ = _reflected(__sub__)
    __rmul__ = _reflected(__mul__)
    __rtruediv__ = _reflected(__truediv__)
    __lt__ = _comparison("OLT", "slt", "ult")
    __le__ = _comparison("OLE", "sle", "ule")
    __gt__ = _comparison("OGT", "sgt", "ugt")
    __ge__ = _comparison("OGE", "sge", "uge")
    equals = _comparison("OEQ", "eq", "eq")
    differs = _comparison("UNE", "ne", "ne")
    _lesser = _binary(None, "minsi", "minui")
    _greater = _binary(None, "maxsi", "maxui")

    def __neg__(self) -> Number:
        return Number(arith.negf(self.value)) if self.is_float else 0 - self

    def __invert__(self) -> Number:
        return self ^ -1

    def __abs__(self) -> Number:
        if self.is_float:
            return self.apply(math.absf)
        return self.maximum(-self) if self.signed else self

    @property
    def lanes(self) -> int | None:
        return self.value.type.shape[0] if isinstance(self.value.type, ir.VectorType) else None

    @property
    def element(self) -> ir.Type:
        return self.value.type if self.lanes is None else self.value.type.element_type

    @property
    def is_float(self) -> bool:
        return isinstance(self.element, ir.FloatType)

    @property
    def width(self) -> int:
        return int(self.element.width)

    @property
    def unsigned(self) -> Number:
        return Number(self.value, signed=False)

    def like(self, other: Operand) -> Number:
        """A Python number as a constant of this type."""
        if isinstance(other, Number):
            return other
        return Number(splat(other, self.element, self.lanes), self.signed)

    def where(self, condition: Number, replacement: Operand) -> Number:
        """This number, but `replacement` where the condition holds."""
        chosen = arith.select(condition.value, self.like(replacement).value, self.value)
        return Number(chosen, self.signed)

    def apply(self, build: Callable[[ir.Value], ir.Value]) -> Number:
        return Number(build(self.value), self.signed)

    def is_nan(self) -> Number:
        return Number(arith.cmpf(arith.CmpFPredicate.UNO, self.value, self.value))

    def minimum(self, other: Operand) -> Number:
        """NaN wins, which with `arith.minimumf` it would not on AMD chips."""
        if not self.is_float:
            return self._lesser(other)
        return self.like(other).where((self < other) | self.is_nan(), self)

    def maximum(self, other: Operand) -> Number:
        if not self.is_float:
            return self._greater(other)
        return self.like(other).where((self > other) | self.is_nan(), self)

    def at_least(self, bound: Operand) -> Number:
        """Cheaper than `maximum` on floats: a NaN here stays, but one in the bound is ignored."""
        return self.where(self < bound, bound)

    def at_most(self, bound: Operand) -> Number:
        return self.where(self > bound, bound)

    def fma(self, factor: Operand, addend: Operand) -> Number:
        """This number times `factor`, plus `addend`, rounded once."""
        return Number(math.fma(self.value, self.like(factor).value, self.like(addend).value))

    def polynomial(
        self,
        coefficients: Sequence[float],
        multiply_add: Callable[[Number, Number, float], Number] = lambda a, b, c: a * b + c,
    ) -> Number:
        """By Horner's rule. The constant term comes first."""
        total = self.like(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            total = multiply_add(total, self, coefficient)
        return total

    def with_sign_of(self, other: Number) -> Number:
        """Gives a float whose sign bit is clear that of another."""
        return (self.bits() | other.bits() & 1 << self.width - 1).bitcast(self.element)

    def bits(self) -> Number:
        return self.bitcast(ir.IntegerType.get_signless(self.width))

    def bitcast(self, element: ir.Type) -> Number:
        return self if element == self.element else self._cast(arith.bitcast, element, True)

    def to_integer(self, width: int, signed: bool = True) -> Number:
        """An integer wraps. A float truncates, and must be in range."""
        element = ir.IntegerType.get_signless(width)
        if self.is_float:
            return self._cast(arith.fptosi if signed else arith.fptoui, element, signed)
        if width == self.width:
            return Number(self.value, signed)
        extend = arith.extsi if self.signed and self.width > 1 else arith.extui
        return self._cast(arith.trunci if width < self.width else extend, element, signed)

    def to_float(self, element: ir.Type) -> Number:
        if element == self.element:
            return self
        if self.is_float:
            resize = arith.truncf if element.width < self.width else arith.extf
            return self._cast(resize, element, True)
        if self.width < 32:
            return self.to_integer(32).to_float(element)
        return self._cast(arith.sitofp if self.signed else arith.uitofp, element, True)

    def _cast(self, build: Callable[..., ir.Value], element: ir.Type, signed: bool) -> Number:
        result = element if self.lanes is None else ir.VectorType.get([self.lanes], element)
        return Number(build(result, self.value), signed)
