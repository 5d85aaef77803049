"""Shape arithmetic at open sizes: the entries of small tensors that depend on no data.

An entry is a number, an open length (a bool being 0 or 1), a `Ratio` or an `Unknown`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from dotfuse.dialects.dims import (
    Dim,
    NeedsNumberError,
    Open,
    ceil_div,
    dims_in,
    equal,
    highest,
    indicator,
    lowest,
    maximum,
    minimum,
    surely,
    typical,
)
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import Operator, dims_of, make_op, require
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.movement import Concat, Gather, Iota, Scatter
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import View

MAX_ENTRIES = 256
"""A tensor with more elements is no part of shape arithmetic."""
_EXACT_BITS = {DType.F32: 24, DType.F64: 53}
_MAX_DENOMINATOR = 256


@dataclass(frozen=True)
class Unknown:
    """No length expresses it, so it is known only once these dimensions are pinned."""

    dims: tuple[Dim, ...]


@dataclass(frozen=True)
class Ratio:
    """A float that was computed from lengths. The denominator is positive.

    It stands for the float only where the `provided` comparisons hold, which keep every step
    exact. A quotient has `roundings`, but so small that it has the ratio's floor and ceiling.
    """

    numerator: int
    denominator: int = 1
    provided: tuple[object, ...] = ()
    roundings: int = 0

    def whole(self) -> int:
        """Rounded toward 0. The model now depends on its being exact."""
        for condition in self.provided:
            require(condition, "a length is too large for a float to hold")
        return truncated(self.numerator, self.denominator)


def is_number(entry: object) -> bool:
    return not isinstance(entry, Open | Ratio | Unknown)


def as_length(entry: Any) -> int:
    """Rounded toward 0. An `Unknown` pins."""
    if isinstance(entry, Unknown):
        raise NeedsNumberError(dim.name for dim in entry.dims)
    if isinstance(entry, Ratio):
        return entry.whole()
    return entry if isinstance(entry, Open) else int(entry)


def dims_behind(entries: Iterable[object]) -> tuple[Dim, ...]:
    parts = (
        (x.numerator, x.denominator) if isinstance(x, Ratio) else getattr(x, "dims", ())
        for x in entries
    )
    return dims_in(length for part in parts for length in part)


def as_entries(values: Iterable[object], lens: Sequence[int]) -> Array:
    return np.fromiter(values, object).reshape(lens)


def entries_of(value: Instruction, inputs: Sequence[Array]) -> Array | None:
    """Given those of its inputs, which all have fixed shapes as it does."""
    op, lens, dtype = value.op, value.shape.lens, value.shape.dtype
    if isinstance(op, Iota):
        return as_entries((op.start + i for i in range(op.length)), lens)
    if dims_of(op):
        return None
    if isinstance(op, Elementwise):
        dtypes = [x.shape.dtype for x in value.inputs]
        rows = zip(*(x.flat for x in inputs), strict=True)
        return as_entries((_applied(op, row, dtypes, dtype) for row in rows), lens)
    exact = ("min", "max") if dtype.is_float else ("min", "max", "sum", "prod", "any", "all")
    if isinstance(op, Reduce) and op.kind in exact and inputs[0].size:
        combiner, axes = make_op(op.combiner), value.inputs[0].shape.axes(op.axes)
        groups = np.moveaxis(inputs[0], axes, range(len(axes))).reshape(-1, value.shape.elements)

        def combine(*pair: object) -> object:
            return _applied(combiner, pair, [dtype] * 2, dtype)

        return as_entries((reduce(combine, group) for group in groups.T), lens)
    if isinstance(op, View | Concat | Gather) or op == Scatter():
        return _moved(op, inputs, lens)
    return None


def _moved(op: Operator, inputs: Sequence[Array], lens: Sequence[int]) -> Array | None:
    """The operator moves the entries' positions, which are plain integers."""
    pool: list[object] = []
    operands = []
    for position, x in enumerate(inputs):
        if position == 1 and isinstance(op, Gather | Scatter):
            if not all(map(is_number, x.flat)):
                return None
            operands.append(x.astype(np.int64))
        else:
            operands.append(np.arange(len(pool), len(pool) + x.size).reshape(x.shape))
            pool += x.flat
    return as_entries((pool[i] for i in np.asarray(op.compute(*operands)).flat), lens)


def _applied(op: Operator, row: Sequence[Any], dtypes: Sequence[DType], result: DType) -> object:
    if all(map(is_number, row)):
        operands = (np.array(x, dtype.numpy) for x, dtype in zip(row, dtypes, strict=True))
        with np.errstate(all="ignore"):
            return np.asarray(op.compute(*operands)).astype(result.numpy).item()
    found: object = None
    if op.name == "where" and is_number(row[0]):
        return row[1] if row[0] else row[2]
    if not any(isinstance(x, Unknown) for x in row):
        on_floats = result.is_float or dtypes[-1].is_float
        found = (
            _on_floats(op.name, row, result) if on_floats else _on_integers(op.name, row, result)
        )
    return Unknown(dims_behind(row)) if found is None else found


def truncated(dividend: int, divisor: int) -> int:
    """The quotient by a positive divisor, rounded toward 0."""
    if divisor == 1:
        return dividend
    return maximum(dividend, 0) // divisor - maximum(-dividend, 0) // divisor


def _by_sign(rule: Callable[[int, int], int], flipped: Callable[[int, int], int]) -> Any:
    """A division, from its rules for a positive divisor and for a negative one."""

    def divide(a: int, b: int) -> int | None:
        if surely(b < 0):
            return flipped(a, -b)
        if not surely(b >= 0):
            return None
        require(b > 0, "it divides by 0")
        return rule(a, b)

    return divide


def _remainder(a: int, b: int) -> int:
    return a - truncated(a, b) * b


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "equal": lambda a, b: indicator(equal(a, b)),
    "less": lambda a, b: indicator(a < b),
    "greater": lambda a, b: indicator(a > b),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **dict.fromkeys(("min", "logical_and"), minimum),
    **dict.fromkeys(("max", "logical_or"), maximum),
    "convert": lambda a: a,
    "div": _by_sign(truncated, lambda a, b: -truncated(a, b)),
    "mod": _by_sign(operator.mod, lambda a, b: -(-a % b)),
    "fmod": _by_sign(_remainder, _remainder),
    "pow": lambda a, b: a**b if b in range(5) else None,
    "sign": lambda a: minimum(maximum(a, -1), 1),
    "relu": lambda a: maximum(a, 0),
    "clip": lambda a, low, high: minimum(maximum(a, low), high),
    "not": lambda a: 1 - a,
    "logical_xor": lambda a, b: abs(a - b),
    "where": lambda condition, a, b: b + condition * (a - b),
}


def _on_integers(name: str, row: Sequence[Any], result: DType) -> int | None:
    if name not in _ON_INTEGERS:
        return None
    found = _ON_INTEGERS[name](*(x + 0 for x in row))
    return None if found is None else _as_type(found, result)


def _as_type(length: int, dtype: DType) -> int | None:
    """A length converted to a type, or None if it may wrap.

    Types of 32 bits or more are meant to hold lengths, so a length is required to fit them.
    """
    if dtype is DType.BOOL:
        is_flag = lowest(length) >= 0 and highest(length) <= 1
        return length if is_flag else minimum(abs(length), 1)
    low, high = map(int, dtype.limits)
    fits = (length >= low, length <= high)
    if all(map(surely, fits)):
        return length
    if dtype.size < 4 or not low <= typical(length) <= high:
        return None
    for condition in () if dtype is DType.I64 else fits:
        require(condition, f"a length does not fit {dtype}")
    return length


def _on_floats(name: str, row: Sequence[Any], result: DType) -> object:
    ratios = [ratio for x in row if (ratio := ratio_of(x)) is not None]
    if len(ratios) < len(row):
        return None
    a, b = ratios[0], ratios[-1]
    if name == "convert" and result.is_integer:
        return _as_type(a.whole(), result)
    provided = tuple(dict.fromkeys((*a.provided, *b.provided)))
    if name in ("floor", "ceil"):
        rounding = ceil_div if name == "ceil" else operator.floordiv
        return Ratio(rounding(a.numerator, a.denominator), 1, a.provided)
    roundings = a.roundings + b.roundings
    only_shifts = name in ("add", "sub") and 1 in (a.denominator, b.denominator)
    if result not in _EXACT_BITS or (roundings and not only_shifts):
        return None
    left, right = a.numerator * b.denominator, b.numerator * a.denominator
    below, roundings = a.denominator * b.denominator, roundings + (roundings > 0)
    match name:
        case "convert" | "neg":
            above, below = a.numerator * (-1 if name == "neg" else 1), a.denominator
        case "add" | "sub" | "min" | "max":
            above = _ON_INTEGERS[name](left, right)
        case "mul":
            above = a.numerator * b.numerator
        case "div" if surely(right > 0):
            above, below = left, right
            roundings = isinstance(right, Open) or right.bit_count() > 1
        case _:
            return None
    limit = 2 ** _EXACT_BITS[result] >> roundings
    if abs(typical(above)) > limit:
        return None
    return Ratio(above, below, (*provided, above <= limit, above >= -limit), roundings)


def ratio_of(entry: Any) -> Ratio | None:
    """An entry as an exact ratio. None for a float such as 0.1, whose multiples are rounded."""
    if isinstance(entry, Ratio | Unknown):
        return entry if isinstance(entry, Ratio) else None
    if not isinstance(entry, float):
        return Ratio(entry + 0)
    if not np.isfinite(entry):
        return None
    ratio = Ratio(*entry.as_integer_ratio())
    return ratio if ratio.denominator <= _MAX_DENOMINATOR else None
