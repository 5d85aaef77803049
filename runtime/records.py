"""Frozen dataclasses to JSON values and back. Reading checks each value against its annotation."""

from __future__ import annotations

import dataclasses
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape

T = TypeVar("T")

_hints = cache(get_type_hints)


def to_json(value: Any) -> Any:
    """A field that has its plain default value is left out, so defaults must never change."""
    match value:
        case DType():
            return value.value
        case Shape():
            return [value.dtype.value, *value.lens]
        case tuple():
            return [to_json(item) for item in value]
        case frozenset():
            return sorted(to_json(item) for item in value)
        case _ if dataclasses.is_dataclass(value):
            fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
            return {field.name: to_json(item) for field, item in fields if item != field.default}
        case _:
            return value


def from_json(kind: type[T], value: Any) -> T:
    """Raises ValueError or TypeError on a value of another form. Unknown fields are ignored."""
    return cast(T, _read(kind, value))


def _read(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None and NoneType in arguments else _read_one_of(arguments, value)
    if origin in (tuple, frozenset):
        return origin(_read(arguments[0], item) for item in _read(list, value))
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"expected one of {', '.join(arguments)}")
        return value
    if kind is DType:
        if (dtype := DType(_read(str, value))) is DType.TUPLE:
            raise ValueError("expected an element type")
        return dtype
    if kind is Shape:
        dtype, *lens = _read(list, value)
        return Shape(_read(DType, dtype), (_read(int, length) for length in lens))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        record, hints = _read(dict, value), _hints(kind)
        return kind(**{name: _read(hints[name], record[name]) for name in hints if name in record})
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _read_one_of(kinds: tuple[Any, ...], value: Any) -> Any:
    """Several kinds of record are told apart by the names of their fields."""
    *others, last = (kind for kind in kinds if kind is not NoneType)
    named = (kind for kind in others if _hints(kind).keys() == _read(dict, value).keys())
    return _read(next(named, last), value)
