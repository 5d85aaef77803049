"""Finding each dimension's size from a call's inputs, and refusing a call that does not fit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dotfuse.dialects.dims.algebra import dims_in
from dotfuse.dialects.dims.lengths import MAX_LENGTH, Dim, Open
from dotfuse.dialects.dims.requirements import Requirement, needer
from dotfuse.dialects.dims.sizes import Sizes
from dotfuse.dialects.errors import InputError

_NEIGHBOURS = 65


class SizeError(InputError):
    """A call's inputs have lengths that the program or the file does not take."""


class Source(NamedTuple):
    """An axis of an input whose length is `factor * dim + rest`. Earlier sources give the rest."""

    dim: Dim
    input: str
    axis: int
    factor: int
    rest: int


class Binder:
    def __init__(
        self,
        inputs: Mapping[str, Sequence[int]],
        dims: Iterable[Dim],
        requirements: Sequence[Requirement] = (),
    ) -> None:
        self._inputs, self._requirements = inputs, requirements
        self.sources = _sources(inputs, tuple(dims))

    def bind(self, given: Mapping[str, Sequence[int]]) -> Sizes:
        """`given` has the lengths of every input. It raises SizeError unless they fit."""
        for name, lens in self._inputs.items():
            if len(given[name]) != len(lens):
                raise SizeError(f"input {name} has shape {list(given[name])}, not {list(lens)}")
        sizes = Sizes()
        for dim, name, axis, factor, rest in self.sources:
            size = sizes.by_name[dim.name] = (given[name][axis] - sizes[rest]) // factor
            if not dim.min <= size <= dim.max:
                raise SizeError(
                    f"input {name} has shape {list(given[name])}, which makes {dim} {size}, "
                    f"but it must be {range_text(dim)}"
                )
        for name, lens in self._inputs.items():
            if (wanted := sizes.of(lens)) != tuple(given[name]):
                reasons = self._origins(dims_in(lens), sizes)
                raise SizeError(
                    f"input {name} has shape {list(given[name])}, but must have {list(wanted)}"
                    + (f", which is {list(lens)}: {reasons}" if reasons else "")
                )
        for needed in self._requirements:
            if not sizes.meet(needed.condition):
                cause = self._origins(needed.condition.length.dims, sizes)
                raise _unmet(needed, sizes, cause)
        return sizes

    def sample(
        self, given: Mapping[str, Sequence[int]], wanted: Mapping[str, int] | None = None
    ) -> Sizes:
        """Sizes that suit the lengths of some inputs, and are otherwise as wanted, or typical.

        Where typical ones break a requirement, it looks nearby, and gives the best that it finds.
        """
        wanted, free = wanted or {}, [source.dim for source in self.sources]
        sizes = {dim.name: dim.typical for dim in free} | dict(wanted)
        axes = [
            (length, number)
            for name, lens in given.items()
            for length, number in zip(self._inputs.get(name, ()), lens, strict=False)
        ]
        for length, number in sorted(axes, key=lambda axis: len(dims_in(axis[:1]))):
            unknown = [dim for dim in free if dim in dims_in([length])]
            for dim in sorted(unknown, key=lambda dim: dim.name in wanted):
                if source := _source(length, dim, "", 0):  # The others keep their sizes.
                    sizes[dim.name] = (number - Sizes(sizes)[source.rest]) // source.factor
                    free = [other for other in free if other not in unknown]
                    break

        def faults(candidate: Mapping[str, int]) -> int:
            at = Sizes(candidate)
            return sum(not at.meet(needed.condition) for needed in self._requirements)

        for dim in [dim for dim in free if dim.name not in wanted] * 2:
            if faults(sizes):
                sizes = min(
                    (sizes | {dim.name: n} for n in _near(sizes[dim.name], dim)), key=faults
                )
        return Sizes(sizes)

    def complete(
        self, given: Mapping[str, Sequence[int]], wanted: Mapping[str, int] | None = None
    ) -> Sizes:
        """As `sample`, but it raises SizeError unless the sizes are valid and are those wanted."""
        guess = self.sample(given, wanted)
        sizes = self.bind({name: given.get(name, guess.of(x)) for name, x in self._inputs.items()})
        for dim, *_ in self.sources:
            if (size := (wanted or {}).get(dim.name, sizes[dim])) != sizes[dim]:
                raise SizeError(f"{dim} should be {size}, but {self._origins([dim], sizes)}")
        return sizes

    def _origins(self, dims: Sequence[Dim], sizes: Sizes) -> str:
        return " and ".join(
            f"input {source.input} makes {source.dim} {sizes[source.dim]}"
            for source in self.sources
            if source.dim.name in {dim.name for dim in dims}
        )


def check_requirements(requirements: Iterable[Requirement], sizes: Sizes) -> None:
    for needed in requirements:
        if not sizes.meet(needed.condition):
            raise _unmet(needed, sizes)


def out_of_range(dim: Dim, size: int, origin: Sequence[str]) -> SizeError:
    """The error for a measured size that is not in its dimension's range."""
    allowed = f"at most {dim.max}" if size > dim.max else f"{dim.min} or more"
    return SizeError(f"{needer(origin)} computes the length {dim} as {size}; it must be {allowed}")


def _unmet(needed: Requirement, sizes: Sizes, cause: str = "") -> SizeError:
    dims = needed.condition.length.dims
    cause = cause or " and ".join(f"{dim} is {sizes[dim]}" for dim in dims)
    return SizeError(f"{needer(needed.origin)} needs {needed.condition}, but {cause}")


def range_text(dim: Dim) -> str:
    return f"{dim.min} or more" if dim.max == MAX_LENGTH else f"from {dim.min} to {dim.max}"


def _sources(inputs: Mapping[str, Sequence[int]], dims: Sequence[Dim]) -> list[Source]:
    """An axis that is a dimension and no more is preferred to a sum."""
    names = [dim.name for dim in dims]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"two dimensions named {twice} have different ranges; define it once")
    axes = [(n, name, axis) for name, lens in inputs.items() for axis, n in enumerate(lens)]
    axes.sort(key=lambda item: not isinstance(item[0], Dim))
    found: dict[Dim, Source] = {}
    for _ in dims:
        for length, name, axis in axes:
            match [dim for dim in dims_in([length]) if dim not in found]:
                case [dim] if source := _source(length, dim, name, axis):
                    found[dim] = source
    if missing := [dim for dim in dims if dim not in found]:
        raise InputError(
            f"no input's shape gives the size of the dimension {missing[0]}; make it the length "
            "of an axis, or pin it"
        )
    return list(found.values())


def _source(length: int, dim: Dim, name: str, axis: int) -> Source | None:
    factor = length.terms.get((dim,), 0) if isinstance(length, Open) else 0
    rest = length - dim * factor
    return (
        Source(dim, name, axis, factor, rest) if factor > 0 and dim not in dims_in([rest]) else None
    )


def _near(size: int, dim: Dim) -> list[int]:
    """The size and its neighbours, then ever larger and smaller ones."""
    close = (size + sign * step for step in range(_NEIGHBOURS) for sign in (1, -1))
    far = (n for shift in range(1, 31) for n in (size >> shift, size << shift))
    return [min(max(n, dim.min), dim.max) for n in (*close, *far)]
