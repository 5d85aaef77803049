"""Frozen dataclasses to JSON values and back. Reading checks each value against its annotation.

An open length is a dimension's name, or `[operation, left, right]`. A record's fields `dims` and
`inner_dims` give the ranges of the dimensions that its other fields name.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from functools import cache, lru_cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin, get_type_hints

from dotfuse.dialects.dims import Dim, Open
from dotfuse.dialects.dims.algebra import operation_of, rebuilt
from dotfuse.dialects.dims.lengths import OPERATIONS
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape

T = TypeVar("T")

_DECLARING = ("dims", "inner_dims")
_hints = cache(get_type_hints)


def to_json(value: Any) -> Any:
    """A field that has its plain default value is left out, so defaults must never change."""
    match value:
        case DType():
            return value.value
        case Shape():
            return [value.dtype.value, *to_json(value.lens)]
        case Dim():
            return value.name
        case Open():
            return _spelled(value)
        case tuple():
            return [to_json(item) for item in value]
        case frozenset():
            return sorted(to_json(item) for item in value)
        case _ if dataclasses.is_dataclass(value):
            fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
            return {
                field.name: list(map(_range_of, item))
                if field.name in _DECLARING
                else to_json(item)
                for field, item in fields
                if item != field.default
            }
        case _:
            return value


def from_json(kind: type[T], value: Any, dims: Iterable[Dim] = ()) -> T:
    """Raises ValueError or TypeError on a value of another form. Unknown fields are ignored."""
    return cast(T, _Reader(dims).read(kind, value))


@lru_cache(1 << 12)
def _spelled(length: Open) -> Any:
    """A plan repeats its lengths, and some are sums of a hundred dimensions."""
    return to_json(operation_of(length))


def _range_of(dim: Dim) -> dict[str, object]:
    return {"name": dim.name, "min": dim.min, "max": dim.max, "typical": dim.typical}


class _Reader:
    def __init__(self, dims: Iterable[Dim]) -> None:
        self._lengths: dict[str, int] = {repr(dim.name): dim for dim in dims}

    def read(self, kind: Any, value: Any) -> Any:
        read, origin, arguments = self.read, get_origin(kind), get_args(kind)
        if origin is UnionType:
            return (
                None if value is None and NoneType in arguments else self._one_of(arguments, value)
            )
        if origin in (tuple, frozenset):
            return origin(read(arguments[0], item) for item in read(list, value))
        if origin is Literal:
            if value not in arguments:
                raise ValueError(f"expected one of {', '.join(arguments)}")
            return value
        if kind is DType:
            if (dtype := DType(read(str, value))) is DType.TUPLE:
                raise ValueError("expected an element type")
            return dtype
        if kind is Shape:
            dtype, *lens = read(list, value)
            return Shape(read(DType, dtype), (read(int, length) for length in lens))
        if kind is Dim:
            return self._length(value) if type(value) is str else Dim(**read(dict, value))
        if kind in (int, Open) and self._lengths and type(value) in (str, list):
            return self._length(value)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            return self._record(kind, read(dict, value))
        if type(value) is not kind:
            raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
        return value

    def _record(self, kind: Any, record: dict[str, Any]) -> Any:
        hints = _hints(kind)
        declared = [
            dim
            for name in _DECLARING
            if name in hints.keys() & record
            for dim in self.read(hints[name], record[name])
        ]
        inner = _Reader(declared) if declared else self
        return kind(
            **{name: inner.read(hints[name], record[name]) for name in hints if name in record}
        )

    def _length(self, value: Any) -> int:
        """Equal ones become one object, which a call then finds quickly."""
        if (key := repr(value)) not in self._lengths:
            if type(value) is str or str(value[0]) not in OPERATIONS:
                raise ValueError(f"{value} is no length")
            operation, left, right = value
            self._lengths[key] = rebuilt(operation, self.read(int, left), self.read(int, right))
        return self._lengths[key]

    def _one_of(self, kinds: tuple[Any, ...], value: Any) -> Any:
        """Several kinds of record are told apart by the names of their fields."""
        *others, last = (kind for kind in kinds if kind is not NoneType)
        named = (kind for kind in others if _hints(kind).keys() == self.read(dict, value).keys())
        return self.read(next(named, last), value)
