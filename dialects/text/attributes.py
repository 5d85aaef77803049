"""Reading an operator with its attributes, and checking them against its declared fields."""

from __future__ import annotations

import typing
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any

from dotfuse.dialects.dims import Open
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import OPERATORS, Operator, make_op
from dotfuse.dialects.text.lengths import read_length
from dotfuse.dialects.text.tokens import KEYWORDS, Line, Token


def read_operator(line: Line, name: str, at: Token) -> Operator:
    """Reads `[attribute=value,...]`, if it comes next, and makes the operator of that name."""
    declared = attribute_types(name) if name in OPERATORS else {}
    attributes: dict[str, Any] = {}

    def read_attribute() -> None:
        start = line.next
        key = line.name()
        if key in attributes:
            raise line.error(f"attribute '{key}' is given twice", start)
        line.expect("=")
        start, wanted = line.next, declared.get(key, Any)
        if wanted is Operator:
            attributes[key] = read_operator(line, line.name(), start)
            return
        attributes[key] = _read_value(line, _holds_integers(wanted))
        if not _conforms(attributes[key], wanted):
            raise line.error(f"attribute '{key}' of {name} must be {_describe(wanted)}", start)

    if line.next.text == "[":
        line.items("[]", read_attribute)
    try:
        return make_op(name, **attributes)
    except InputError as error:
        raise line.error(str(error), at) from error


def attribute_types(name: str) -> dict[str, Any]:
    """The annotation of each attribute of a registered operator."""
    factory = OPERATORS[name]
    return _annotations(factory.func if isinstance(factory, partial) else factory)


@cache
def _annotations(operator_class: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(operator_class)
    return {name: hint for name, hint in hints.items() if name != "name"}


def _holds_integers(hint: Any) -> bool:
    options = [x for x in typing.get_args(hint) if x not in (..., NoneType)]
    return hint is int or (bool(options) and all(map(_holds_integers, options)))


def _read_value(line: Line, is_length: bool) -> Any:
    if line.next.text == "{":
        return tuple(line.items("{}", lambda: _read_value(line, is_length)))
    if is_length and line.dims and line.next.text not in KEYWORDS:
        return read_length(line)
    if line.next.kind == "number":
        return line.number_value()
    if line.next.text in KEYWORDS:
        return KEYWORDS[line.take().text]
    if line.next.kind not in ("word", "string"):
        raise line.unexpected("a number, a name or a list in braces")
    return line.name()


def _conforms(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (UnionType, typing.Union):
        return any(_conforms(value, option) for option in arguments)
    if origin is tuple:
        return isinstance(value, tuple) and all(
            any(_conforms(item, option) for option in arguments if option is not ...)
            for item in value
        )
    if hint is bool:
        return isinstance(value, int) and value in (0, 1)
    if hint is float:
        return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 64)
    if hint is int:
        return isinstance(value, Open) or (type(value) is int and abs(value) <= 1 << 63)
    if hint in (str, DType):
        return isinstance(value, str)
    return value is None if hint is NoneType else True


def _describe(hint: Any) -> str:
    arguments = typing.get_args(hint)
    if typing.get_origin(hint) is tuple:
        return f"a list in braces, each item {_describe(arguments[0])}"
    words = {bool: "true or false", int: "an integer", float: "a number", DType: "an element type"}
    return _describe(arguments[0]) if arguments else words.get(hint, "a name")
