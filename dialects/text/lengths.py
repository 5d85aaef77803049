"""Reading lengths, which may be open, and the lines that declare dimensions and requirements."""

from __future__ import annotations

from dotfuse.dialects.dims import Dim, NeedsNumberError, equal, maximum, minimum
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.text.tokens import Line

_FUNCTIONS = {"min": minimum, "max": maximum}


def read_length(line: Line, *, declares: bool = False) -> int:
    """An integer, or sums, products, `//`, `min` and `max` of integers and dimensions.

    With `declares`, a new name is a dimension of any size.
    """
    start = line.next
    try:
        return _read_sum(line, declares)
    except NeedsNumberError:
        raise line.error("this length has too many terms or factors; simplify it", start) from None


def _read_sum(line: Line, declares: bool) -> int:
    length = _read_term(line, declares)
    # The sign of a number is part of its token.
    while line.next.text in ("+", "-") or (
        line.next.kind == "number" and line.next.text[0] in "+-"
    ):
        if line.accept("-"):
            length -= _read_term(line, declares)
        else:
            line.accept("+")
            length += _read_term(line, declares, follows=True)
    return length


def read_declaration(line: Line) -> None:
    """What follows `dim`, as in `dim length[min=1,max=512,typical=128]`."""
    start, name = line.next, line.name()
    if name in line.dims:
        raise line.error(f"the dimension '{name}' is declared twice, or after its first use", start)

    def read_bound() -> tuple[str, int]:
        if line.next.text not in ("min", "max", "typical"):
            raise line.unexpected("min, max or typical")
        key = line.take().text
        line.expect("=")
        return key, line.integer()

    bounds = dict(line.items("[]", read_bound)) if line.next.text == "[" else {}
    try:
        line.dims[name] = Dim(**bounds, name=name).named(name)
    except InputError as error:
        raise line.error(str(error), start) from error


def read_condition(line: Line) -> bool:
    """What follows `require`. It may stay open."""
    left = read_length(line)
    if line.next.text not in ("<=", ">=", "=="):
        raise line.unexpected("<=, >= or ==")
    relation, right = line.take().text, read_length(line)
    return (
        equal(left, right)
        if relation == "=="
        else left <= right
        if relation == "<="
        else left >= right
    )


def _read_term(line: Line, declares: bool, follows: bool = False) -> int:
    """The sign of a term that follows another applies to all of it: `a-7//b` is `a-(7//b)`."""
    sign = -1 if follows and line.next.text.startswith("-") else 1
    length = _read_factor(line, declares) * sign
    while line.next.text in ("*", "//"):
        operator = line.take()
        factor = _read_factor(line, declares)
        if operator.text == "//" and factor == 0:
            raise line.error("a length cannot be divided by 0", operator)
        length = length * factor if operator.text == "*" else length // factor
    return length * sign


def _read_factor(line: Line, declares: bool) -> int:
    def arguments(count: int) -> list[int]:
        start, found = line.next, line.items("()", lambda: read_length(line, declares=declares))
        if len(found) != count:
            raise line.error(f"expected {count} length(s) in these brackets", start)
        return found

    sign, start = -1 if line.accept("-") else 1, line.next
    if start.text == "(":
        return sign * arguments(1)[0]
    if start.kind not in ("word", "string"):
        return sign * line.integer()
    name = line.name()
    if name in _FUNCTIONS and line.next.text == "(":
        return sign * _FUNCTIONS[name](*arguments(2))
    if name not in line.dims and not (declares and name):
        raise line.error(f"'{name}' is no dimension of a parameter above, and no `dim`", start)
    return sign * line.dims.setdefault(name, Dim(name=name))
