"""Open lengths: their arithmetic, and what their ranges prove.

Each is a polynomial in atoms: dimensions, quotients, minima and maxima. Arithmetic keeps it in a
normal form, so that two ways to reach one length nearly always give equal objects.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce, wraps
from numbers import Integral
from operator import index
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from dotfuse.dialects.dims import polynomials
from dotfuse.dialects.dims.interning import interned
from dotfuse.dialects.dims.pinning import IS_STRICT, NeedsNumberError
from dotfuse.dialects.dims.polynomials import Polynomial
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.spelling import spell

if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object

MAX_LENGTH = 2**31 - 1
DEFAULT_TYPICAL = 128
_PROOF_STEPS = 12
_FEW_DIMS, _WIDE_PROOF_STEPS = 8, 2
"""A proof branches at each step, so with more dimensions than that it may take only these few."""
_MAX_TERMS, _MAX_DEGREE, _MAX_DEPTH = 256, 64, 64
"""A length that would be more complex than this pins."""
_T = TypeVar("_T")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _cached(function: _Function) -> _Function:
    return cast(_Function, lru_cache(1 << 14)(function))


def _on_lengths(method: Callable[[int, int], _T]) -> Callable[[Any, int], _T]:
    """An operator that takes integers of any class. With a float or an array, it pins."""
    known = lru_cache(1 << 12)(method)

    @wraps(method)
    def checked(self: Open, other: Any) -> Any:
        if type(other) is int or isinstance(other, Open):
            return known(self, other)
        if isinstance(other, Integral):
            return known(self, index(other))
        return self.pin() if hasattr(other, "__float__") else NotImplemented

    return checked


class Open(_Integer):
    """A length that depends on dimensions. `==` is True only if it holds at every size."""

    __array_ufunc__ = None  # So that a numpy integer on the left defers to our operators.

    def __init__(self, terms: Polynomial) -> None:
        self.terms = {monomial: terms[monomial] for monomial in polynomials.in_order(terms)}
        spelled = ("*".join([*(x.key for x in m), str(n)]) for m, n in self.terms.items())
        self.key = f"({'+'.join(spelled)})"
        """Equal for equal lengths, ranges included."""

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        """Those of its own terms, and not those inside them."""
        return tuple({atom: None for monomial in self.terms for atom in monomial})

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        return tuple({dim: None for atom in self.atoms for dim in atom.dims})

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """No value lies outside these, though they may not be reached."""
        terms = [reduce(_bounds_of_product, m, (n, n)) for m, n in self.terms.items()]
        return sum(low for low, _ in terms), sum(high for _, high in terms)

    @cached_property
    def samples(self) -> tuple[int, ...]:
        """Its values where the dimensions are typical, small and large."""
        terms = [(n, [atom.samples for atom in monomial]) for monomial, n in self.terms.items()]
        return tuple(
            sum(math.prod((x[i] for x in atoms), start=n) for n, atoms in terms) for i in range(3)
        )

    def at(self, value_of: Callable[[Dim], int]) -> int:
        """The same, with a number or another length in place of each dimension."""
        changes = tuple((dim, value_of(dim)) for dim in self.dims)
        return _substituted(self, tuple(x for x in changes if _key_of(x[1]) != x[0].key))

    def pin(self, *_: object, **__: object) -> NoReturn:
        raise NeedsNumberError(dim.name for dim in self.dims)

    if not TYPE_CHECKING:
        __index__ = __int__ = __float__ = __array__ = __truediv__ = __rtruediv__ = pin
        __lshift__ = __rlshift__ = __rshift__ = __and__ = __rand__ = __rpow__ = bit_length = pin

    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> bool:
        if self is other:
            return True
        return (
            IS_STRICT.get()
            and isinstance(other, Open | Integral)
            and bool(equal(self, cast(int, other)))
        )

    def __bool__(self) -> bool:
        return not equal(self, 0)

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __pow__(self, power: Any, modulus: Any = None) -> Any:
        return math.prod([self] * power) if isinstance(power, int) and power >= 0 else self.pin()

    __add__ = __radd__ = _on_lengths(lambda a, b: _sum(a, b))
    __mul__ = __rmul__ = _on_lengths(lambda a, b: _product(a, b))
    __sub__ = _on_lengths(lambda a, b: a + -b)
    __rsub__ = _on_lengths(lambda a, b: -a + b)
    __floordiv__ = _on_lengths(lambda a, b: _floor_divided(a, b))
    __rfloordiv__ = _on_lengths(lambda a, b: _floor_divided(b, a))
    __mod__ = _on_lengths(lambda a, b: a - a // b * b)
    __rmod__ = _on_lengths(lambda a, b: b - b // a * a)
    __divmod__ = _on_lengths(lambda a, b: (a // b, a % b))
    __rdivmod__ = _on_lengths(lambda a, b: (b // a, b % a))
    __ge__ = _on_lengths(lambda a, b: _not_negative(a - b))
    __gt__ = _on_lengths(lambda a, b: _not_negative(a - b - 1))
    __le__ = _on_lengths(lambda a, b: _not_negative(b - a))
    __lt__ = _on_lengths(lambda a, b: _not_negative(b - a - 1))

    def __repr__(self) -> str:
        def term(monomial: tuple[Atom, ...], n: int) -> str:
            bare = len(monomial) == 1 and n == 1
            factors = [
                f"({x})" if isinstance(x, Quotient) and not bare else str(x) for x in monomial
            ]
            number = [str(abs(n))] * (abs(n) != 1 or not monomial)
            return "-+"[n > 0] + "*".join(number + factors)

        positive_first = sorted(self.terms.items(), key=lambda item: item[1] < 0)
        return "".join(term(*item) for item in positive_first).removeprefix("+")

    def __format__(self, _: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: object) -> Open:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return length_of, (self.terms,)


class Atom(Open):
    """A variable of the polynomials."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.terms = {(self,): 1}

    def eliminated(self, factor: int, rest: int, grows: bool) -> Iterator[list[int]]:
        """Lists of simpler lengths. If none in a list is negative, nor is `factor * self + rest`.

        `grows` says that the factor is never negative. Otherwise it is never positive.
        """
        yield [factor * self.bounds[not grows] + rest]


class Dim(Atom):
    """An open dimension: a length that each call may choose, from `min` to `max` inclusive.

    Kernels are chosen to be fastest at the size `typical`, which by default is 128 or the nearest
    size in the range. A `Dim` that is used as a length in a `Shape` needs a `name`. One that is a
    value in a `dims` argument takes its name from its key. All four can be read as attributes.
    """

    name: str
    min: int
    max: int
    typical: int
    _stated_typical: int | None

    def __new__(
        cls, min: int = 0, max: int = MAX_LENGTH, typical: int | None = None, *, name: str = ""
    ) -> Dim:
        given = [min, max, *([] if typical is None else [typical])]
        label = f"dimension {spell(name)}" if name else "a dimension"
        if not all(isinstance(n, Integral) and 0 <= int(n) <= MAX_LENGTH for n in given):
            raise InputError(f"{label} takes whole numbers from 0 to {MAX_LENGTH}, not {given}")
        if not min <= given[-1] <= max:
            raise InputError(f"{label} needs min <= typical <= max, and has {given}")
        dim = super().__new__(cls)
        dim.name, dim.min, dim.max = name, index(min), index(max)
        dim.typical = (
            _nearest(DEFAULT_TYPICAL, dim.min, dim.max) if typical is None else index(typical)
        )
        dim._stated_typical = dim.typical if name or typical is not None else None
        dim.dims, dim.bounds = (dim,), (dim.min, dim.max)
        dim.samples = dim.typical, _nearest(1, dim.min, dim.max), dim.max
        Atom.__init__(dim, f"{name!r}[{dim.min},{dim.max},{dim._stated_typical}]")
        return interned(dim.key, dim)

    def __init__(self, *_: object, **__: object) -> None:
        """`__new__` has done it all, since it may give one that exists."""

    def named(self, name: str) -> int:
        """Like `within`, it gives a number if only one is in range."""
        return Dim(self.min, self.max, self.typical, name=name).within(self.min, self.max)

    def over(self, default: Dim) -> int:
        """It takes the other's name, and its typical size and its limits where it states none."""
        low = self.min or min(default.min, self.max)
        high = self.max if self.max < MAX_LENGTH else max(default.max, low)
        typical = (
            self.typical
            if self._stated_typical is not None
            else _nearest(default.typical, low, high)
        )
        return Dim(min(low, typical), max(high, typical), typical).named(default.name)

    def within(self, low: int, high: int) -> int:
        """The same with another range."""
        if low < high and (low, high) == self.bounds:
            return self
        typical = _nearest(self.typical, low, high)
        return low if low == high else Dim(low, high, typical, name=self.name)

    def __repr__(self) -> str:
        return spell(self.name) if self.name else f"Dim({self.min}, {self.max}, {self.typical})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _named_dim, (self.min, self.max, self._stated_typical, self.name)


def _nearest(size: int, low: int, high: int) -> int:
    return min(max(size, low), high)


def _named_dim(low: int, high: int, typical: int | None, name: str) -> Dim:
    return Dim(low, high, typical, name=name)


class Compound(Atom):
    """An operation on two lengths that no polynomial can express."""

    def __init__(self, operation: str, left: int, right: int) -> None:
        self.operation, self.left, self.right = operation, left, right
        sides = [side for side in (left, right) if isinstance(side, Open)]
        self.dims = tuple({dim: None for side in sides for dim in side.dims})
        inner = (x for side in sides for x in side.atoms if isinstance(x, Compound))
        self.depth: int = 1 + max((x.depth for x in inner), default=0)
        self.samples = tuple(map(OPERATIONS[operation], _samples(left), _samples(right)))
        super().__init__(f"{operation}({_key_of(left)},{_key_of(right)})")

    def __reduce__(self) -> tuple[Any, ...]:
        return compound, (self.operation, self.left, self.right)


class Quotient(Compound):
    """`left // right`. A divisor is a length: where it is 0, the quotient has no use."""

    @cached_property
    def bounds(self) -> tuple[int, int]:
        divisors = [max(bound, 1) for bound in _bounds(self.right)]
        corners = [n // divisor for n in _bounds(self.left) for divisor in divisors]
        return min(corners), max(corners)

    def eliminated(self, factor: int, rest: int, grows: bool) -> Iterator[list[int]]:
        yield from super().eliminated(factor, rest, grows)
        slack = self.right - 1
        if lowest(slack) >= 0:  # `right * self` lies from `left - slack` to `left`.
            yield [factor * (self.left - slack * grows) + rest * self.right + slack]

    def __repr__(self) -> str:
        sides = (self.left, self.right)
        return "//".join(f"({x})" if type(x) in (Open, Quotient) else str(x) for x in sides)


class Extreme(Compound):
    """`min(left, right)` or `max(left, right)`."""

    @cached_property
    def bounds(self) -> tuple[int, int]:
        pick = min if self.operation == "min" else max
        low, high = map(pick, _bounds(self.left), _bounds(self.right))
        return low, high

    def eliminated(self, factor: int, rest: int, grows: bool) -> Iterator[list[int]]:
        cases = [factor * side + rest for side in (self.left, self.right)]
        either_will_do = grows == (self.operation == "max")
        yield from ([case] for case in cases) if either_will_do else [cases]

    def __repr__(self) -> str:
        return f"{self.operation}({self.left},{self.right})"


@dataclass(frozen=True)
class Condition:
    """That a length is at least 0, or is 0, where the ranges leave it open. `bool` of it pins."""

    length: Open
    is_equality: bool = False

    def at(self, value_of: Callable[[Dim], int]) -> bool:
        value = self.length.at(value_of)
        return equal(value, 0) if self.is_equality else value >= 0

    def __bool__(self) -> bool:
        self.length.pin()

    def __str__(self) -> str:
        left = length_of({monomial: n for monomial, n in self.length.terms.items() if n > 0})
        right = left - self.length
        if not isinstance(left, Open):
            return f"{right} {'==' if self.is_equality else '<='} {left}"
        return f"{left} {'==' if self.is_equality else '>='} {right}"


def surely(condition: object) -> bool:
    """Whether a comparison holds at every size."""
    return not isinstance(condition, Condition) and bool(condition)


def possibly(condition: object) -> bool:
    """False only if a comparison holds at no size."""
    return isinstance(condition, Condition) or bool(condition)


def equal(a: int, b: int) -> bool:
    """`a == b` as a comparison that may stay open, as `a <= b` may."""
    difference = a - b
    if not isinstance(difference, Open):
        return difference == 0
    if next(iter(difference.terms.values())) < 0:
        difference = cast(Open, -difference)
    unit = _content(difference)
    if difference.terms.get((), 0) % unit or surely(difference > 0) or surely(difference < 0):
        return False
    if surely(difference >= 0) and surely(difference <= 0):
        return True
    return cast(bool, Condition(cast(Open, difference // unit), is_equality=True))


def lowest(length: int) -> int:
    return _bounds(length)[0]


def highest(length: int) -> int:
    return _bounds(length)[1]


def minimum(first: int, *rest: int) -> int:
    return reduce(lambda a, b: _extreme("min", a, b), rest, first)


def maximum(first: int, *rest: int) -> int:
    return reduce(lambda a, b: _extreme("max", a, b), rest, first)


def clamped(length: int, low: int, high: int) -> int:
    """The nearest value from `low` to `high`, in a form whose `lowest` and `highest` show that."""
    for operation, limit in (("min", high), ("max", low)):
        length = OPERATIONS[operation](length, limit)
        if highest(length) > high if operation == "min" else lowest(length) < low:
            length = compound(operation, *sorted((length, limit), key=_key_of))
    return length


def terms_of(length: int) -> Polynomial:
    return length.terms if isinstance(length, Open) else {(): length} if length else {}


def length_of(terms: Polynomial) -> int:
    """A number or an atom if it is only that."""
    match list(terms.items()):
        case []:
            return 0
        case [((), number)]:
            return number
        case [((atom,), 1)]:
            return cast(Atom, atom)
    length = Open(terms)
    if len(terms) > _MAX_TERMS or len(next(iter(length.terms))) > _MAX_DEGREE:
        length.pin()
    return interned(length.key, length)


def compound(operation: str, left: int, right: int) -> Compound:
    """A quotient, a minimum or a maximum as it stands, not simplified."""
    made = (Quotient if operation == "//" else Extreme)(operation, left, right)
    return interned(made.key, made) if made.depth <= _MAX_DEPTH else made.pin()


@_cached
def long_division(dividend: int, divisor: int) -> tuple[int, int]:
    """(a, b) such that the dividend is `a * divisor + b`, with every term that divides in `a`."""
    whole, rest = polynomials.divided(terms_of(dividend), terms_of(divisor))
    return length_of(whole), length_of(rest)


def _sum(a: int, b: int) -> int:
    return length_of(polynomials.total([*terms_of(a).items(), *terms_of(b).items()]))


def _product(a: int, b: int) -> int:
    return length_of(polynomials.product(terms_of(a), terms_of(b)))


@_cached
def _substituted(length: int, changes: tuple[tuple[Dim, int], ...]) -> int:
    if not isinstance(length, Open) or not any(dim.key in length.key for dim, _ in changes):
        return length
    if isinstance(length, Dim):
        return dict(changes).get(length, length)
    if isinstance(length, Compound):
        left, right = (_substituted(side, changes) for side in (length.left, length.right))
        return OPERATIONS[length.operation](left, right)
    values = {atom: _substituted(atom, changes) for atom in length.atoms}
    parts = (math.prod(map(values.__getitem__, m), start=n) for m, n in length.terms.items())
    return length_of(polynomials.total([term for x in parts for term in terms_of(x).items()]))


def _extreme(operation: str, a: int, b: int) -> int:
    if surely(a <= b):
        return a if operation == "min" else b
    if surely(b <= a):
        return b if operation == "min" else a
    return compound(operation, *sorted((a, b), key=_key_of))


@_cached
def _floor_divided(dividend: int, divisor: int) -> int:
    if not isinstance(divisor, Open):
        if divisor <= 0:
            return _floor_divided(-dividend, -divisor) if divisor else 1 // divisor
        if not isinstance(dividend, Open):
            return dividend // divisor
    elif surely(dividend >= 0) and surely(dividend < divisor):
        return 0
    whole, rest = long_division(dividend, divisor)
    if not isinstance(divisor, Open):
        return whole + _by_number(rest, divisor)
    if not isinstance(rest, Open) and rest in (0, -1):
        return whole + rest
    return whole + _settled(compound("//", rest, divisor))


def _by_number(dividend: int, divisor: int) -> int:
    """For a dividend none of whose coefficients the divisor divides."""
    if not isinstance(dividend, Open):
        return dividend // divisor
    if next(iter(dividend.terms.values())) < 0:
        return -((divisor - 1 - dividend) // divisor)
    constant = dividend.terms.get((), 0)
    if (unit := math.gcd(_content(dividend), divisor)) > 1:
        return ((dividend - constant) // unit + constant // unit) // (divisor // unit)
    for inner in dividend.atoms:
        is_plain_term = dividend.terms.get((inner,)) == 1
        if is_plain_term and isinstance(inner, Quotient) and not isinstance(inner.right, Open):
            return (inner.left + (dividend - inner) * inner.right) // (inner.right * divisor)
    carried = constant // divisor
    return carried + _settled(compound("//", dividend - carried * divisor, divisor))


def _settled(quotient: Compound) -> int:
    low, high = quotient.bounds
    return low if low == high else quotient


@_cached
def _not_negative(length: int) -> bool:
    is_wide = isinstance(length, Open) and len(length.dims) > _FEW_DIMS
    steps = _WIDE_PROOF_STEPS if is_wide else _PROOF_STEPS
    if _proves(length, steps):
        return True
    if _proves(-length - 1, steps):
        return False
    assert isinstance(length, Open)
    return cast(bool, Condition(cast(Open, length // _content(length))))


def _proves(length: int, steps: int) -> bool:
    """Whether a length is shown never to be negative."""
    low, high = _bounds(length)
    return low >= 0 or (
        high >= 0 and steps > 0 and _proves_by_elimination(cast(Open, length), steps)
    )


@_cached
def _proves_by_elimination(length: Open, steps: int) -> bool:
    """Replaces an atom by a bound on it, the compound ones first, until numbers are left."""
    if min(length.samples) < 0:
        return False
    for atom in sorted(length.atoms, key=lambda atom: (isinstance(atom, Dim), -len(atom.key))):
        factor, rest = long_division(length, atom)
        for grows in (True, False):
            if _proves(factor if grows else -factor, steps - 1):
                ways = atom.eliminated(factor, rest, grows)
                return any(all(_proves(case, steps - 1) for case in way) for way in ways)
    return False


def _content(length: Open) -> int:
    """What divides every coefficient but the constant."""
    return math.gcd(*(n for monomial, n in length.terms.items() if monomial))


def _bounds(length: int) -> tuple[int, int]:
    return length.bounds if isinstance(length, Open) else (length, length)


def _bounds_of_product(bounds: Iterable[int], atom: Atom) -> tuple[int, int]:
    corners = [a * b for a in bounds for b in atom.bounds]
    return min(corners), max(corners)


def _samples(length: int) -> tuple[int, ...]:
    return length.samples if isinstance(length, Open) else (length,) * 3


def _key_of(length: int) -> str:
    return length.key if isinstance(length, Open) else f"~{length}"  # It sorts last.


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "+": lambda a, b: a + b,
    "*": lambda a, b: a * b,
    "//": lambda a, b: a // (b if isinstance(b, Open) else max(b, 1)),
    "min": minimum,
    "max": maximum,
}
"""All that a length is made of. A divisor below 1 counts as 1, so that none can fail."""
