"""Lengths at one size of each dimension."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from dotfuse.dialects.dims.lengths import OPERATIONS, Compound, Condition, Dim, Open

_ON_NUMBERS = OPERATIONS | {"min": min, "max": max}
_PREFERRED: ContextVar[Mapping[str, int]] = ContextVar("preferred", default={})  # noqa: B039


class Sizes(dict[int, int]):
    """`sizes[length]` is the number that a length, open or not, comes to. Each is found once."""

    def __init__(self, by_name: Mapping[str, int] | None = None) -> None:
        self.by_name = dict(by_name or {})

    def __missing__(self, length: int) -> int:
        if not isinstance(length, Open):
            value = length
        elif isinstance(length, Dim):
            value = self.by_name[length.name]
        elif isinstance(length, Compound):
            value = _ON_NUMBERS[length.operation](self[length.left], self[length.right])
        else:
            value = 0
            for monomial, term in length.terms.items():
                for atom in monomial:
                    term *= self[atom]
                value += term
        self[length] = value
        return value

    def of(self, lengths: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, lengths))

    def meet(self, condition: Condition) -> bool:
        value = self[condition.length]
        return value == 0 if condition.is_equality else value >= 0


def typical(length: int) -> int:
    """The number to tune for."""
    if not isinstance(length, Open):
        return length
    preferred = _PREFERRED.get()
    if not preferred:
        return length.samples[0]
    return length.at(lambda dim: preferred.get(dim.name, dim.typical))


@contextmanager
def preferring(sizes: Mapping[str, int]) -> Iterator[None]:
    """Inside, these are the typical sizes of the dimensions that they name."""
    token = _PREFERRED.set({**_PREFERRED.get(), **sizes})
    try:
        yield
    finally:
        _PREFERRED.reset(token)
