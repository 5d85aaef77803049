"""What a model requires of its open dimensions, and what follows from that."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

from dotfuse.dialects.dims.algebra import dims_in, substitute
from dotfuse.dialects.dims.lengths import Condition, Dim, Open, possibly, surely
from dotfuse.dialects.errors import ShapeError

Requirements: TypeAlias = dict[Condition, tuple[str, ...]]
"""Each with the origin of the first instruction that had it."""

_RECORDER: ContextVar[Recording | None] = ContextVar("recorder", default=None)


@dataclass(frozen=True)
class Requirement:
    """One of them as a file stores it."""

    condition: Condition
    origin: tuple[str, ...] = ()


class Recording:
    """While it is entered, what `record` is given joins these requirements."""

    __slots__ = ("_token", "origin", "requirements")

    def __init__(self, requirements: Requirements, origin: Iterable[str]) -> None:
        self.requirements, self.origin = requirements, tuple(origin)

    def __enter__(self) -> Recording:
        self._token = _RECORDER.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _RECORDER.reset(self._token)


def record(condition: Condition) -> None:
    """Outside a recording, a shape rule is only being asked again, and this does nothing."""
    if (recorder := _RECORDER.get()) is not None:
        recorder.requirements.setdefault(condition, recorder.origin)


def substituted(requirements: Requirements, values: Mapping[str, int]) -> Requirements:
    """The requirements that still depend on a size. Raises if one can no longer be met."""
    kept: Requirements = {}
    for condition, origin in requirements.items():
        changed: object = condition.at(lambda dim: values.get(dim.name, dim))
        if not possibly(changed):
            raise ShapeError(f"{needer(origin)} needs {condition}, which no size in range meets")
        if isinstance(changed, Condition):
            kept.setdefault(changed, origin)
    return kept


def strongest(requirements: Requirements) -> tuple[Requirement, ...]:
    """Leaves out each bound that another implies."""
    kept: list[Condition] = []
    for condition in requirements:
        if not any(implies(other, condition) for other in kept):
            kept = [*(other for other in kept if not implies(condition, other)), condition]
    return tuple(Requirement(condition, requirements[condition]) for condition in kept)


def solution(requirements: Requirements, dims: Sequence[Dim]) -> dict[str, int]:
    """By name, what to put in place of dimensions so that their ranges prove more requirements.

    A dimension may get a narrower range, or become a length in the others. Earlier `dims` stay.
    """
    values: dict[str, int] = {}
    while step := next(_steps(requirements, dims), None):
        values = step | {name: substitute(value, step) for name, value in values.items()}
        requirements = substituted(requirements, step) | limits_of_replaced(dims, step)
        kept = (substitute(dim, step) for dim in dims if dim.name not in step or _stays(dim, step))
        dims = dims_in(kept)
    return values


def needer(origin: Sequence[str]) -> str:
    return f"'{origin[0]}'" if origin else "the model"


def implies(a: object, b: object) -> bool:
    """Whether one open comparison implies another. It is False if that cannot be proved."""
    if not (isinstance(a, Condition) and isinstance(b, Condition)):
        return False
    return not b.is_equality and surely(b.length >= a.length)


def _stays(dim: Dim, step: Mapping[str, int]) -> bool:
    return getattr(step[dim.name], "name", None) == dim.name


def limits_of_replaced(dims: Sequence[Dim], step: Mapping[str, int]) -> Requirements:
    """A length that takes a dimension's place must keep to its range, unless that has no end."""
    limits: list[object] = []
    for dim in (dim for dim in dims if dim.name in step):
        limits += [step[dim.name] >= dim.min, dim.max == Dim().max or step[dim.name] <= dim.max]
    if not all(map(possibly, limits)):
        raise ShapeError(f"the model needs a size of {', '.join(step)} that is out of its range")
    return {limit: () for limit in limits if isinstance(limit, Condition)}


def _steps(requirements: Requirements, dims: Sequence[Dim]) -> Iterator[dict[str, int]]:
    for condition in requirements:
        match [dim for dim in reversed(dims) if dim in condition.length.dims]:
            case [dim] if (narrowed := _narrowed(dim, condition)) != dim:
                yield {dim.name: narrowed}
            case [_, _, *_] as several if condition.is_equality:
                yield from _eliminations(condition.length, several)


def _eliminations(zero: Open, dims: Sequence[Dim]) -> Iterator[dict[str, int]]:
    """Where one dimension is a sum of the others, so that it can never be negative."""
    for dim in dims:
        value = dim - zero * zero.terms.get((dim,), 0)
        if dim not in dims_in([value]) and surely(value >= 0):
            yield {dim.name: value}


def _narrowed(dim: Dim, condition: Condition) -> int:
    """Without the sizes at each end that surely break a condition on this dimension alone."""

    def allows(low: int, high: int) -> bool:
        return possibly(condition.at(lambda _: dim.within(low, high)))

    sizes = range(dim.min, dim.max + 1)
    low = dim.min + bisect_left(sizes, True, key=lambda size: allows(dim.min, size))
    high = dim.max - bisect_left(sizes[::-1], True, key=lambda size: allows(size, dim.max))
    return dim.within(low, high) if low <= high else dim
