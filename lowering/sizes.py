"""The open lengths of a function on tensors: their values, and which tensor has which.

A tensor's type says only that an axis is dynamic, so whatever makes one notes its lengths here.
Fixed lengths need none of this, and work outside `sized_by` too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.dims import Dim, is_open
from dotfuse.lowering.lengths import Lengths


@dataclass(frozen=True)
class _Function:
    lengths: Lengths
    prologue: ir.InsertionPoint
    lens: dict[ir.Value, tuple[int, ...]]


_CURRENT: ContextVar[_Function] = ContextVar("function")


@contextmanager
def sized_by(size_of: Callable[[Dim], ir.Value]) -> Iterator[None]:
    """Inside, each open length is computed once, where the insertion point is now."""
    index = ir.IndexType.get()
    marker = arith.ConstantOp(index, 0)
    token = _CURRENT.set(_Function(Lengths(index, size_of), ir.InsertionPoint(marker), {}))
    try:
        yield
    finally:
        _CURRENT.reset(token)
        marker.operation.erase()


def as_index(length: int) -> ir.Value:
    """A number or an open length."""
    if not is_open(length):
        return arith.constant(ir.IndexType.get(), length)
    with (function := _CURRENT.get()).prologue:
        return function.lengths[length]


def computed_here(length: int) -> ir.Value:
    """Like `as_index`, for a loop's body, whose dispatch then needs only the dimensions."""
    if not is_open(length):
        return as_index(length)
    return Lengths(ir.IndexType.get(), as_index)[length]


def dynamic_sizes(lens: Sequence[int]) -> list[ir.Value]:
    """What an op takes beside the type of a tensor with these lengths."""
    return [as_index(length) for length in lens if is_open(length)]


def having(lens: Sequence[int], tensor: ir.Value) -> ir.Value:
    """Notes a tensor's lengths, and gives it back."""
    if is_open(*lens):
        _CURRENT.get().lens[tensor] = tuple(lens)
    return tensor


def open_lens() -> list[tuple[int, ...]]:
    """The lengths of every open tensor that has been noted."""
    return list(_CURRENT.get().lens.values())


def lens_of(tensor: ir.Value) -> tuple[int, ...]:
    return tuple(tensor.type.shape) if tensor.type.has_static_shape else _CURRENT.get().lens[tensor]
