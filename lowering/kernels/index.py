"""Integer index expressions that simplify as they are built.

Views, tiles and im2col all become arithmetic on these. Because each expression knows its range, a
reshape followed by its inverse costs nothing, and a kernel can prove that an access is contiguous
and aligned, or that a guard always holds. Any integer in one may be an open length.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from dotfuse.dialects.dims import (
    common_factor,
    divides,
    is_open,
    maximum,
    minimum,
    split_multiple,
    surely,
    typical,
)
from dotfuse.dialects.ir.shape import standard_strides

_SERIALS = itertools.count(1)


@dataclass(frozen=True, eq=False)
class Variable:
    """An integer in `range(extent)` that the kernel holds in `value` at run time."""

    extent: int
    value: Any = None
    age: int = field(default_factory=lambda: next(_SERIALS))

    low = 0
    lanes = 1

    @property
    def high(self) -> int:
        return self.extent - 1


@dataclass(frozen=True)
class Lane:
    """The position within a vector: an expression that holds it stands for `lanes` indices."""

    lanes: int

    low = 0
    age = 0

    @property
    def high(self) -> int:
        return self.lanes - 1


@dataclass(slots=True)
class Derived:
    """`left // right`, `left % right`, `left ^ right`, or `left` clamped to `range(right)`.

    Except when it is clamped, `left` is never negative, so unsigned instructions compute these.
    """

    operation: str
    left: Index
    right: Index
    low: int
    high: int
    lanes: int = field(init=False, compare=False, repr=False)
    age: int = field(init=False, compare=False, repr=False)
    _hash: int = field(init=False, compare=False, repr=False)
    _rounded_down: Index | None = field(default=None, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        left, right = self.left, self.right
        self.lanes, self.age = max(left.lanes, right.lanes), max(left.age, right.age)
        self._hash = hash((left, right))

    def __hash__(self) -> int:
        return self._hash

    @property
    def rounded_down(self) -> Index:
        """Of a remainder: what it leaves of `left`."""
        if self._rounded_down is None:
            self._rounded_down = self.left // self.right.offset * self.right.offset
        return self._rounded_down


Atom: TypeAlias = Variable | Lane | Derived


class Index:
    """A constant plus a sum of atoms with integer coefficients. Division rounds down."""

    __slots__ = ("_divisions", "_hash", "_range", "age", "lanes", "offset", "terms")

    def __init__(self, offset: int = 0, terms: Mapping[Atom, int] | None = None) -> None:
        self.offset = offset
        self._range: tuple[int, int] | None = None
        self.terms: dict[Atom, int] = {}
        self.lanes: int = 1
        self.age: int = 0
        """Grows with the newest variable involved; older parts can be hoisted out of loops."""
        for atom, factor in terms.items() if terms else ():
            if factor != 0:
                self.terms[atom] = factor
                if atom.lanes > self.lanes:
                    self.lanes = atom.lanes
                if atom.age > self.age:
                    self.age = atom.age
        self._hash: int | None = None
        self._divisions: dict[int, tuple[Index, Index]] = {}

    @property
    def low(self) -> int:
        return (self._range or self._find_range())[0]

    @property
    def high(self) -> int:
        return (self._range or self._find_range())[1]

    def _find_range(self) -> tuple[int, int]:
        """Only when it is asked for, since most indices are steps on the way to another."""
        low = high = self.offset
        for atom, factor in self.terms.items():
            ends = atom.low * factor, atom.high * factor
            if not surely(factor >= 0):
                ends = ends[::-1] if surely(factor <= 0) else (minimum(*ends), maximum(*ends))
            low, high = low + ends[0], high + ends[1]
        self._range = low, high
        return self._range

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index(atom.low) if atom.low == atom.high else Index(0, {atom: 1})

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.offset, frozenset(self.terms.items())))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.offset, self.terms) == (other.offset, other.terms)

    def __repr__(self) -> str:
        return f"Index({self.offset}, {self.terms})"

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + other, self.terms) if other != 0 else self
        if not other.terms and other.offset == 0:
            return self
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return _recombined(Index(self.offset + other.offset, terms))

    __radd__ = __add__

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return Index(self.offset * factor, {atom: n * factor for atom, n in self.terms.items()})

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def __xor__(self, other: Index) -> Index:
        if not (self.terms or other.terms):
            return Index(self.offset ^ other.offset)
        high = (1 << max(self.high, other.high).bit_length()) - 1
        return Index.of(Derived("^", self, other, 0, high))

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        """Kernels divide a few indices again and again, such as the number of the thread."""
        if divisor not in self._divisions:
            self._divisions[divisor] = self._divide(divisor)
        return self._divisions[divisor]

    def _divide(self, divisor: int) -> tuple[Index, Index]:
        if not self.terms and not is_open(self.offset, divisor):
            return Index(self.offset // divisor), Index(self.offset % divisor)
        whole, rest = self._split(divisor)
        blocks = rest.low // divisor
        if blocks == rest.high // divisor:
            return whole + blocks, rest - blocks * divisor
        if (blocks := minimum(blocks, 0)) != 0:
            whole, rest = whole + blocks, rest - blocks * divisor
        for unit in _common_factors(rest, divisor):
            coarse, fine = rest._split(unit)
            if fine.is_within(unit):
                quotient, remainder = divmod(coarse, divisor // unit)
                return whole + quotient, remainder * unit + fine
        quotient, remainder = _divided(rest, divisor)
        return whole + quotient, remainder

    def part_in(self, other: Index) -> Index:
        """The terms that depend on nothing but the atoms of another index."""

        def follows(atom: Atom) -> bool:
            if atom in other.terms or not isinstance(atom, Derived):
                return atom in other.terms
            return all(map(follows, (*atom.left.terms, *atom.right.terms)))

        return Index(0, {atom: n for atom, n in self.terms.items() if follows(atom)})

    def _split(self, unit: int) -> tuple[Index, Index]:
        """(a, b) such that this is `a * unit + b`, with all that `unit` divides in `a`."""
        whole, rest = {}, {}
        for atom, factor in self.terms.items():
            times, left = split_multiple(factor, unit)
            if left == 0:
                whole[atom] = times
            else:
                rest[atom] = factor
        times, left = split_multiple(self.offset, unit)
        return Index(times, whole), Index(left, rest)

    def is_within(self, extent: int) -> bool:
        return surely(self.low >= 0) and surely(self.high < extent)

    def vector_number(self) -> Index | None:
        """If the lanes are one whole aligned vector, its number: this is `it * lanes + lane`."""
        number, lane = self._split(self.lanes)
        return number if number.lanes == 1 and lane == lane_index(self.lanes) else None

    def first_of_run(self) -> Index | None:
        """If the lanes are consecutive, aligned or not, the first of them."""
        first = self - lane_index(self.lanes)
        return first if first.lanes == 1 else None

    def confined(self, extent: int) -> Index:
        """The same where it lies in `range(extent)`, and some index in that range elsewhere."""
        if self.is_within(extent):
            return self
        if self.lanes > 1 and divides(self.lanes, extent):
            number = self.vector_number()
            if number is not None:
                return number.confined(extent // self.lanes) * self.lanes + lane_index(self.lanes)
        low, high = 0, extent - 1
        if not is_open(self.low, self.high, extent):
            low, high = (min(max(bound, 0), extent - 1) for bound in (self.low, self.high))
        return Index.of(Derived("clamp", self, Index(extent), low, high))

    def at_lane(self, lane: Index | int) -> Index:
        if self.lanes == 1:
            return self
        total = Index(self.offset)
        for atom, factor in self.terms.items():
            total += _atom_at_lane(atom, lane) * factor
        return total


Coordinates: TypeAlias = tuple[Index, ...]


@dataclass(frozen=True)
class Guard:
    """The condition that an index lies in `range(extent)`."""

    index: Index
    extent: int


def guards(index: Index, extent: int) -> tuple[Guard, ...]:
    """No guard if it always holds; otherwise one, the same for all lanes if it can be."""
    if index.is_within(extent):
        return ()
    number = index.vector_number() if divides(index.lanes, extent) else None
    return (Guard(index, extent) if number is None else Guard(number, extent // index.lanes),)


def lane_index(lanes: int) -> Index:
    return Index.of(Lane(lanes))


def lanes_of(indices: Iterable[Index]) -> int:
    return max((index.lanes for index in indices), default=1)


def flatten(at: Sequence[Index], lens: Sequence[int]) -> Index:
    """The row-major position of some coordinates."""
    scaled = (index * stride for index, stride in zip(at, standard_strides(lens), strict=True))
    return sum(scaled, Index())


def unflatten(position: Index, lens: Sequence[int]) -> Coordinates:
    """The inverse of `flatten`. A position out of range shows in the outermost axis not 1."""
    outermost = next((axis for axis, length in enumerate(lens) if length != 1), 0)
    at = [Index()] * len(lens)
    for axis in range(len(lens) - 1, outermost, -1):
        position, at[axis] = divmod(position, lens[axis])
    if lens and lens[outermost] != 1:
        at[outermost] = position
    return tuple(at)


def along(lens: Sequence[int], axis: int, row: Index, column: Index) -> Coordinates:
    """A place in one of the rows that run along an axis, which are numbered in row-major order."""
    others = unflatten(row, [*lens[:axis], *lens[axis + 1 :]])
    return (*others[:axis], column, *others[axis:])


def _common_factors(index: Index, divisor: int) -> Iterable[int]:
    """What the divisor shares with the largest coefficient, the two largest, and so on."""
    for factor in sorted(index.terms.values(), key=lambda n: -abs(typical(n))):
        divisor = common_factor(divisor, factor)
        if divisor != 1:
            yield divisor


def _divided(index: Index, divisor: int) -> tuple[Index, Index]:
    """Quotient and remainder of an index that is not negative and has no part to split off."""
    right = Index(divisor)
    low = 0 if is_open(index.low, divisor) else index.low // divisor
    quotient = Index.of(Derived("//", index, right, low, index.high // divisor))
    remainder = Index.of(Derived("%", index, right, 0, divisor - 1))
    (atom, factor), *others = index.terms.items()
    if others or factor != 1 or index.offset != 0 or not isinstance(atom, Derived):
        return quotient, remainder
    inner = atom.right.offset
    if atom.operation == "//":
        return atom.left // (inner * divisor), remainder
    if atom.operation == "%" and divides(divisor, inner):
        return atom.left // divisor % (inner // divisor), atom.left % divisor
    return quotient, remainder


def _recombined(index: Index) -> Index:
    """(x // d) * d + x % d -> x"""
    for atom, factor in index.terms.items():
        if isinstance(atom, Derived) and atom.operation == "%" and len(index.terms) > 1:
            if not atom.rounded_down.terms.keys() <= index.terms.keys():
                continue
            partner = atom.rounded_down * factor
            if partner.terms and partner.terms.items() <= index.terms.items():
                kept = {
                    a: n for a, n in index.terms.items() if a != atom and a not in partner.terms
                }
                return Index(index.offset - partner.offset, kept) + atom.left * factor
    return index


def _atom_at_lane(atom: Atom, lane: Index | int) -> Index:
    if isinstance(atom, Lane):
        return Index() + lane
    if isinstance(atom, Variable) or atom.lanes == 1:
        return Index.of(atom)
    left, right = atom.left.at_lane(lane), atom.right.at_lane(lane)
    if atom.operation == "^":
        return left ^ right
    if atom.operation == "clamp":
        return left.confined(right.offset)
    return left // right.offset if atom.operation == "//" else left % right.offset
