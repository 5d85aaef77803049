"""The parameters that are indices, and the values that each of their elements may hold.

Compiled code clamps an index, so these ranges let a caller's arrays be checked beforehand. An
index is followed back through whatever copies it, through casts, and past an added constant.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from dotfuse.dialects.dims import dims_in, is_open, minimum, stepping, surely
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.evaluate import compute
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import dims_of
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Convert, Position
from dotfuse.dialects.ops.movement import Concat, Gather, Pad, Scatter
from dotfuse.dialects.ops.nested import MlirOp, Pointwise
from dotfuse.dialects.ops.views import Reshape, Slice, View

_MAX_TRACED_ELEMENTS = 1 << 24
"""The largest tensor whose elements are followed one by one."""

_Bounds: TypeAlias = Array
"""Rows of the lowest value negated, and the highest, so that a minimum intersects two of them.

There is one row for each element of a `_block`, or one for them all. Infinity means no bound.
"""


class IndexUse(NamedTuple):
    indices: Instruction
    valid: range


@dataclass(frozen=True)
class IndexRanges:
    """Runs of elements in row-major order, which repeat to fill a tensor. None is no bound."""

    counts: tuple[int, ...]
    lows: tuple[int | None, ...]
    highs: tuple[int | None, ...]

    @property
    def limit(self) -> int | None:
        """The n for which this says just that every element lies in [-n, n), if there is one."""
        high = self.highs[0]
        return high + 1 if high is not None and self.lows == (-high - 1,) else None

    @cached_property
    def _by_element(self) -> Array:
        """No comparison with NaN holds, so None becomes that."""
        return np.repeat(np.array([self.lows, self.highs], np.float64), self.counts, 1)

    def check(self, name: str, array: Array) -> None:
        lows, highs = self._by_element
        rows = np.trunc(array.reshape(-1, lows.size), dtype=np.float64)
        if (outside := (rows < lows) | (rows > highs)).any():
            first = int(outside.argmax())
            place = list(map(int, np.unravel_index(first, array.shape)))
            low, high = self._by_element[:, first % lows.size]
            bound = f"at least {low:.0f}" if rows.flat[first] < low else f"at most {high:.0f}"
            raise InputError(
                f"parameter {name} holds {array.flat[first]} at {place}, "
                f"but it is an index and must be {bound}"
            )


def index_use(instruction: Instruction) -> IndexUse | None:
    """The input that an instruction takes as indices, if there is one."""
    match instruction.op, instruction.inputs:
        case Position() as op, [indices]:
            return IndexUse(indices, op.valid)
        case Gather() | Scatter() as op, [data, indices, *_]:
            length = data.shape.lens[op.axis if isinstance(op, Gather) else 0]
            return IndexUse(indices, stepping(-length, 2 * length))
    return None


def index_ranges(module: Module) -> dict[str, IndexRanges]:
    """For each parameter that is an index whenever the module runs, the values that are valid."""
    return {
        found.op.parameter: _as_runs(bounds, _block(found))
        for found, bounds in _bounds(module, None).items()
        if isinstance(found.op, Parameter)
    }


def open_index_limits(module: Module) -> dict[str, int]:
    """For each parameter that indexes an open axis, a length n: it must lie in [-n, n).

    A length that depends on the data is left out, since it is not known before the call.
    """
    limits: dict[Instruction, int] = {}
    measured = set(module.measured_dims)

    def bound(value: Instruction, limit: int) -> None:
        if measured.isdisjoint(dims_in([limit])):
            limits[value] = minimum(limit, limits.get(value, limit))

    for user in reversed(module):
        if (use := index_use(user)) is not None and is_open(use.valid.stop):
            bound(use.indices, use.valid.stop)
        keeps_indices = user.op.has(Trait.KEEPS_VALUES) or (
            isinstance(user.op, Convert) and user.shape.dtype in (DType.I32, DType.I64)
        )
        for value in user.inputs if user in limits and keeps_indices else ():
            # A broadcast to an open length may show none of its input.
            if value.shape.dtype.is_integer and surely(user.shape.elements >= value.shape.elements):
                bound(value, limits[user])
    return {x.op.parameter: limit for x, limit in limits.items() if isinstance(x.op, Parameter)}


def _bounds(module: Module, of_result: _Bounds | None) -> dict[Instruction, _Bounds]:
    found = {} if of_result is None else {module.results[0]: of_result}
    for instruction in reversed(module):
        for value, bounds in _demands(instruction, found.get(instruction)):
            if value.shape.elements != 0 and np.isfinite(bounds).any():
                bounds = np.minimum(bounds, found.get(value, bounds))
                found[value] = bounds[:1] if (bounds == bounds[0]).all() else bounds
    return found


def _demands(user: Instruction, bounds: _Bounds | None) -> Iterator[tuple[Instruction, _Bounds]]:
    """What an instruction asks of its inputs, for itself and so that its result is in bounds."""
    op, inputs = user.op, user.inputs
    use = index_use(user)
    if use is not None and user.shape.elements != 0:
        sides = (-use.valid.start, use.valid.stop - 1)
        yield use.indices, np.array([[np.inf if is_open(n) else n for n in sides]], np.float64)
    if isinstance(op, MlirOp | Pointwise):
        (module,) = user.modules
        inner = _bounds(module, bounds if bounds is not None and len(bounds) == 1 else None)
        pairs = zip(inputs, module.bound_parameters, strict=True)
        yield from ((value, inner[parameter]) for value, parameter in pairs if parameter in inner)
    elif bounds is None or not inputs:
        return
    elif isinstance(op, Convert):
        if op.target_type.is_integer and inputs[0].shape.dtype is not DType.BOOL:
            yield inputs[0], _before_cast(bounds, inputs[0].shape.dtype, op.target_type)
    elif op.has(Trait.KEEPS_VALUES) and len(bounds) == 1:
        yield from ((value, bounds) for value in inputs)
    elif op.name in ("add", "sub") and user.shape.dtype in (DType.I32, DType.I64):
        if (shift := _shift(inputs[1])) is not None:
            yield inputs[0], bounds + np.outer(shift, [1, -1] if op.name == "add" else [-1, 1])
        elif op.name == "add" and (shift := _shift(inputs[0])) is not None:
            yield inputs[1], bounds + np.outer(shift, [1, -1])
    elif (isinstance(op, View) or op.has(Trait.MOVES)) and _is_traceable(user):
        yield from _before_copy(user, bounds)


def _outer(value: Instruction) -> tuple[int, ...]:
    """Its lengths up to the last open one."""
    lens = value.shape.lens
    return lens[: max((axis + 1 for axis, n in enumerate(lens) if is_open(n)), default=0)]


def _block(value: Instruction) -> tuple[int, ...]:
    """Its lengths with 1 for each outer one. Bounds repeat from one such block to the next."""
    outer = len(_outer(value))
    return (1,) * outer + value.shape.lens[outer:]


def _is_traceable(user: Instruction) -> bool:
    """Whether a copy is small, and does the same within each block."""
    op, outer = user.op, _outer(user)
    values = (user, *(user.inputs[:1] if isinstance(op, Gather) else user.inputs))
    if any(_outer(x) != outer or math.prod(_block(x)) > _MAX_TRACED_ELEMENTS for x in values):
        return False
    if isinstance(op, Gather):
        return user.inputs[0].shape.axis(op.axis) >= len(outer)
    if isinstance(op, Reshape):
        return len({math.prod(_block(x)) for x in values}) == 1
    return not dims_of(op) and (not outer or isinstance(op, Slice | Concat | Pad))


def _shift(value: Instruction) -> Array | None:
    """A constant term: one number, or else one for each element."""
    source = value
    while isinstance(source.op, View):
        source = source.inputs[0]
    if source.literal is not None and source.literal.size == 1:
        return source.literal
    is_small = surely(value.shape.elements <= _MAX_TRACED_ELEMENTS)
    return _constant(value) if is_small else None


def _before_cast(bounds: _Bounds, source: DType, target: DType) -> _Bounds:
    """A float saturates. An integer may wrap only if every result is then in bounds."""
    lowest, highest = target.limits
    extremes = np.array([-lowest, highest], np.float64)
    covered = bounds >= extremes
    harmless = covered if source.is_float else covered.all(1, keepdims=True)
    return np.where(harmless, np.inf, np.minimum(bounds, extremes))


def _before_copy(user: Instruction, bounds: _Bounds) -> Iterator[tuple[Instruction, _Bounds]]:
    """Numbers the elements of the inputs from 1, and sees where the operator puts each number."""
    op, sources, others = user.op, user.inputs, []
    if isinstance(op, Reshape):
        yield sources[0], bounds
        return
    if isinstance(op, Gather):
        sources, others = sources[:1], [_constant(sources[1])]
        length = sources[0].shape.lens[op.axis]
        if others[0] is None or not -length <= others[0].min() <= others[0].max() < length:
            return
    ends = np.cumsum([1, *(math.prod(_block(x)) for x in sources)])
    spans = list(zip(sources, ends, ends[1:], strict=False))
    numbers = [np.arange(start, end).reshape(_block(x)) for x, start, end in spans]
    copied = (replace(op, value=0) if isinstance(op, Pad) else op).compute(*numbers, *others)
    tightest = np.full((2, ends[-1]), np.inf)
    for side, limits in zip(tightest, bounds.T, strict=True):
        np.minimum.at(side, copied.ravel(), limits)
    yield from ((x, tightest.T[start:end]) for x, start, end in spans)


def _constant(value: Instruction) -> Array | None:
    """The value of a literal or of a view of one."""
    if not isinstance(value.op, View):
        return value.literal
    viewed = None if dims_of(value.op) else _constant(value.inputs[0])
    return None if viewed is None else np.asarray(compute(value, [viewed]))


def _as_runs(bounds: _Bounds, lens: tuple[int, ...]) -> IndexRanges:
    for length in lens if len(bounds) > 1 else ():
        blocks = bounds.reshape(length, -1, 2)
        if (blocks != blocks[0]).any():
            break
        bounds = blocks[0]
    starts = np.flatnonzero([True, *(bounds[1:] != bounds[:-1]).any(1)])
    lows, highs = (
        tuple(int(n) if math.isfinite(n) else None for n in side)
        for side in (-bounds[starts, 0], bounds[starts, 1])
    )
    return IndexRanges(tuple(np.diff([*starts, len(bounds)]).tolist()), lows, highs)
