"""Arithmetic that takes numbers and open lengths alike."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import reduce
from operator import and_

from dotfuse.dialects.dims.lengths import (
    OPERATIONS,
    Compound,
    Condition,
    Dim,
    Open,
    compound,
    length_of,
    long_division,
    maximum,
    minimum,
    terms_of,
)

_LONGEST_CHAIN = 8
"""A sum of more terms is taken apart in halves, which keeps its tree shallow."""


def is_open(*lengths: object) -> bool:
    """Whether any of them is."""
    return any(isinstance(length, Open) for length in lengths)


def dims_in(lengths: Iterable[object]) -> tuple[Dim, ...]:
    return tuple({dim: None for n in lengths if isinstance(n, Open) for dim in n.dims})


def substitute(length: int, values: Mapping[str, int]) -> int:
    """With these numbers or lengths in place of the dimensions that they name."""
    return length.at(lambda dim: values.get(dim.name, dim)) if isinstance(length, Open) else length


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def indicator(condition: object) -> int:
    """1 at the sizes where a comparison holds, and 0 at the others."""
    if not isinstance(condition, Condition):
        return int(bool(condition))
    margin = -abs(condition.length) if condition.is_equality else condition.length
    return minimum(maximum(margin + 1, 0), 1)


def split_multiple(length: int, unit: int) -> tuple[int, int]:
    """(a, b) such that the length is `a * unit + b`. It never makes a quotient."""
    if not (isinstance(length, Open) or isinstance(unit, Open)):
        return divmod(length, unit)
    whole, rest = long_division(length, unit)
    carried = 0 if isinstance(unit, Open) else terms_of(rest).get((), 0) // unit
    return whole + carried, rest - carried * unit


def divides(unit: int, length: int) -> bool:
    """Whether the length is a multiple of the unit at every size."""
    return split_multiple(length, unit)[1] == 0


def common_factor(*lengths: int) -> int:
    """`math.gcd` of numbers. Of open lengths, a large factor that they share at every size."""
    return reduce(_shared_by, lengths, 0) if is_open(*lengths) else math.gcd(*lengths)


def operation_of(length: int) -> tuple[str, int, int] | None:
    """Unless it is a number or a dimension: one of `OPERATIONS`, and the two lengths that it takes.

    A divisor among these is at least 1.
    """
    if isinstance(length, Dim) or not isinstance(length, Open):
        return None
    if isinstance(length, Compound):
        right = maximum(length.right, 1) if length.operation == "//" else length.right
        return length.operation, length.left, right
    if len(terms := list(length.terms.items())) > _LONGEST_CHAIN:
        middle = len(terms) // 2
        return "+", length_of(dict(terms[:middle])), length_of(dict(terms[middle:]))
    *others, (monomial, n) = terms
    if others:
        return "+", length_of(dict(others)), length_of({monomial: n})
    if n != 1:
        return "*", length_of({monomial: 1}), n
    return "*", length_of({monomial[:-1]: 1}), monomial[-1]


def rebuilt(operation: str, left: int, right: int) -> int:
    """The length that `operation_of` took apart. It is not simplified a second time."""
    if operation in ("+", "*") or not is_open(left, right):
        return OPERATIONS[operation](left, right)
    return compound(operation, left, right)


def _shared_by(a: int, b: int) -> int:
    for factor, other in ((a, b), (b, a)):
        if factor != 0 and divides(factor, other):
            return factor if max(terms_of(factor).values()) > 0 else -factor
    terms = [*terms_of(a).items(), *terms_of(b).items()] or [((), 0)]
    shared: Counter[int] = reduce(and_, (Counter(monomial) for monomial, _ in terms))
    return math.prod(shared.elements(), start=math.gcd(*(n for _, n in terms)))
