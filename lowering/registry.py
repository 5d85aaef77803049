"""Lowerings of the operators that users define."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from dotfuse.dialects.errors import InputError, UnsupportedError
from dotfuse.dialects.ir.operator import Operator

Lowering: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Lowering)
_LOWERINGS: dict[type[Operator], Lowering] = {}


def register_lowering(operator: type[Operator]) -> Callable[[_Function], _Function]:
    """Returns a decorator for the function that builds the MLIR of your own operator class.

    That function is called as `lower(op, *inputs)`, with an MLIR context, location and insertion
    point set, and returns the result's MLIR value. For an `Elementwise` operator the inputs are
    scalars or 1-D vectors, in f32 if their type is a narrower float, and it may use the dialects
    `arith` and `math`. For any other they are tensors, and it returns a list if the result is a
    tuple.
    """
    if operator.__module__.startswith("dotfuse."):
        raise InputError(f"{operator.__name__} is built in; register a lowering for your own class")

    def register(lower: _Function) -> _Function:
        _LOWERINGS[operator] = lower
        return lower

    return register


def lowering_of(op: Operator) -> Lowering | None:
    return next((_LOWERINGS[kind] for kind in type(op).__mro__ if kind in _LOWERINGS), None)


def missing(op: Operator) -> UnsupportedError:
    return UnsupportedError(
        f"operator '{op.name}' has no lowering, so only the target 'ref' can compute it; "
        "define it as a Composite, or give it one with dotfuse.register_lowering"
    )
