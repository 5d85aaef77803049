"""Reading IREE's arithmetic on sizes back as numbers and open lengths."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.dims import ceil_div, equal, indicator, maximum, minimum


class Unreadable(Exception):
    """An integer depends on data, or on an op that is not known here."""


def _truncated(dividend: int, divisor: int) -> int:
    return maximum(dividend, 0) // divisor - maximum(-dividend, 0) // divisor


_CASTS = ("index_cast", "index_castui", "extsi", "extui", "trunci")
_ARITHMETIC: dict[str, Callable[..., int]] = {
    **dict.fromkeys(_CASTS, lambda a: a),
    **dict.fromkeys(("divui", "floordivsi"), operator.floordiv),
    **dict.fromkeys(("ceildivui", "ceildivsi"), ceil_div),
    **dict.fromkeys(("minui", "minsi"), minimum),
    **dict.fromkeys(("maxui", "maxsi"), maximum),
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divsi": _truncated,
    "remsi": lambda a, b: a - _truncated(a, b) * b,
    "remui": operator.mod,
    "shrui": lambda a, bits: a // (1 << bits),
    "select": lambda holds, a, b: b + holds * (a - b),
}
_OPERATIONS = {f"arith.{name}": apply for name, apply in _ARITHMETIC.items()} | {
    "util.align": lambda size, unit: ceil_div(size, unit) * unit
}
_COMPARISONS: dict[str, Callable[[int, int], object]] = {
    "eq": equal,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_AFFINE: dict[type, Callable[[int, int], int]] = {
    ir.AffineAddExpr: operator.add,
    ir.AffineMulExpr: operator.mul,
    ir.AffineModExpr: operator.mod,
    ir.AffineFloorDivExpr: operator.floordiv,
    ir.AffineCeilDivExpr: ceil_div,
}
_OF_RESULTS: dict[str, Callable[..., int]] = {
    "affine.apply": lambda only: only,
    "affine.min": minimum,
    "affine.max": maximum,
}
_IDENTITIES = ("util.optimization_barrier", "util.assume.int")


def is_arithmetic(op: ir.Operation) -> bool:
    """Whether it only computes integers, which are read if something needs them."""
    return str(op.name).startswith(("arith.", "affine.", "util.align", "util.assume."))


class Integers(dict[ir.Value, int]):
    """`integers[value]` is what it comes to, from those that it is given.

    Nothing wraps here. IREE cuts an integer short only to pass it to a kernel as words, and a plan
    passes the low 32 bits of a constant.
    """

    def __missing__(self, value: ir.Value) -> int:
        if not isinstance(value, ir.OpResult):
            raise Unreadable
        self[value] = self._result(value.owner.operation, value.result_number)
        return self[value]

    def _result(self, op: ir.Operation, number: int) -> int:
        if op.name == "arith.constant":
            return int(op.attributes["value"].value)
        if op.name in _IDENTITIES:
            return self[op.operands[number]]
        if (division := _ceiling_division(op)) is not None:
            return ceil_div(*map(self.__getitem__, division))
        operands = [self[operand] for operand in op.operands]
        if op.name == "arith.cmpi":
            predicate = arith.CmpIPredicate(op.attributes["predicate"].value).name
            if predicate == "ne":
                return 1 - indicator(equal(*operands))
            return indicator(_COMPARISONS[predicate[-2:]](*operands))
        if op.name in _OF_RESULTS:
            mapping = op.attributes["map"].value
            dims, symbols = operands[: mapping.n_dims], operands[mapping.n_dims :]
            return _OF_RESULTS[op.name](*(_affine(x, dims, symbols) for x in mapping.results))
        if op.name not in _OPERATIONS:
            raise Unreadable
        return _OPERATIONS[op.name](*operands)


def _affine(expression: ir.AffineExpr, dims: Sequence[int], symbols: Sequence[int]) -> int:
    match expression.maybe_downcast() if type(expression) is ir.AffineExpr else expression:
        case ir.AffineConstantExpr(value=value):
            return int(value)
        case ir.AffineDimExpr(position=position):
            return dims[int(position)]
        case ir.AffineSymbolExpr(position=position):
            return symbols[int(position)]
        case binary:
            sides = (_affine(side, dims, symbols) for side in (binary.lhs, binary.rhs))
            return _AFFINE[type(binary)](*sides)


def _ceiling_division(op: ir.Operation) -> tuple[ir.Value, ir.Value] | None:
    """The `a` and `b` of MLIR's expansion of ceil(a / b), which read op by op would be unwieldy.

    It is `a <= 0 ? -q : q + 1`, with `q = (a <= 0 ? -a : a - 1) / b`.
    """

    def operands(value: ir.Value, name: str) -> list[ir.Value]:
        return list(value.owner.operands) if getattr(value.owner, "name", None) == name else []

    match operands(op.results[0], "arith.select"):
        case [test, negated, raised]:
            pass
        case _:
            return None
    match (
        operands(test, "arith.cmpi"),
        operands(negated, "arith.subi"),
        operands(raised, "arith.addi"),
    ):
        case [dividend, zero], [also_zero, quotient], [same, _] if (zero, quotient) == (
            also_zero,
            same,
        ):
            pass
        case _:
            return None
    match operands(quotient, "arith.divsi"):
        case [chosen, divisor] if operands(chosen, "arith.select")[:1] == [test]:
            return dividend, divisor
    return None
