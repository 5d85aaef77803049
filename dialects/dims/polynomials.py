"""Polynomials with integer coefficients, in any variables that have a sortable `key`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, TypeAlias

Monomial: TypeAlias = tuple[Any, ...]
"""Variables in the order of their keys, each as often as its power. The constant's is empty."""
Polynomial: TypeAlias = dict[Monomial, int]
"""No coefficient is 0."""

_KEY = attrgetter("key")


def total(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    summed: Polynomial = {}
    for monomial, coefficient in terms:
        summed[monomial] = summed.get(monomial, 0) + coefficient
    return {monomial: n for monomial, n in summed.items() if n}


def product(a: Polynomial, b: Polynomial) -> Polynomial:
    return total((_times(x, y), m * n) for x, m in a.items() for y, n in b.items())


def in_order(polynomial: Polynomial) -> list[Monomial]:
    """The highest degree first. Multiplying all of them by one monomial keeps the order."""
    return sorted(polynomial, key=lambda monomial: (-len(monomial), *map(_KEY, monomial)))


def divided(dividend: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """Long division: the quotient, and the terms that the divisor's leading one does not divide."""
    lead = in_order(divisor)[0]
    quotient: Polynomial = {}
    rest: Polynomial = {}
    left = dict(dividend)
    while left:
        monomial = in_order(left)[0]
        factor = without(monomial, lead)
        if factor is None or left[monomial] % divisor[lead]:
            rest[monomial] = left.pop(monomial)
            continue
        quotient[factor] = left[monomial] // divisor[lead]
        left = total([*left.items(), *product({factor: -quotient[factor]}, divisor).items()])
    return quotient, rest


def without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    """One monomial over another, if that is a monomial."""
    left = Counter(monomial)
    left.subtract(factor)
    return None if min(left.values(), default=0) < 0 else tuple(left.elements())


def _times(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted(a + b, key=_KEY)) if a and b else a or b
