"""Questions that rules ask about a value: where it comes from, and whether it is constant."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import standard_strides
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose

MAX_VIEW_CHAIN = 12
"""How many views a rule looks through, which keeps the cost of a match constant."""


def view_chain(value: Instruction) -> list[Instruction]:
    """The value, then the input of each view in turn. The last is the source of the views."""
    chain = [value]
    while chain[-1].op.has(Trait.VIEW) and len(chain) <= MAX_VIEW_CHAIN:
        chain.append(chain[-1].inputs[0])
    return chain


def source_of(value: Instruction) -> Instruction:
    return view_chain(value)[-1]


def replay(build: Builder, views: Sequence[Instruction], source: Instruction) -> Instruction:
    """Applies views, listed as in `view_chain`, to another source."""
    for view in reversed(views):
        source = build(view.op, source)
    return source


def is_cast(value: Instruction) -> bool:
    """Whether this is a `multibroadcast` that respells a length as one required to equal it."""
    if not isinstance(value.op, MultiBroadcast):
        return False
    pairs = zip(reversed(value.inputs[0].shape.lens), reversed(value.shape.lens), strict=False)
    return any(have not in (1, want) for have, want in pairs)


def is_broadcast(value: Instruction) -> bool:
    """Whether this is a `multibroadcast` that only adds axes and stretches those of length 1."""
    return isinstance(value.op, MultiBroadcast) and not is_cast(value)


def unbroadcast(value: Instruction) -> Instruction:
    return value.inputs[0] if is_broadcast(value) else value


def varying_lens(value: Instruction) -> tuple[int, ...]:
    """The value's lengths, with 1 for each axis along which it is a broadcast."""
    lens = unbroadcast(value).shape.lens
    return (1,) * (value.shape.rank - len(lens)) + lens


def compact(build: Builder, value: Instruction) -> Instruction:
    """The value before its broadcast, with the rank that it has after it."""
    return build.reshape(unbroadcast(value), varying_lens(value))


def is_constant(value: Instruction) -> bool:
    return source_of(value).literal is not None


def constant_of(value: Instruction) -> Array | None:
    """A literal or its broadcast, as an array of the same rank that is not broadcast."""
    array = unbroadcast(value).literal
    return (
        None
        if array is None
        else np.expand_dims(array, tuple(range(value.shape.rank - array.ndim)))
    )


def scalar_of(value: Instruction) -> Array | None:
    """The only element of a literal, seen through views, as an array of rank 0."""
    array = source_of(value).literal
    return array.reshape(()) if array is not None and array.size == 1 else None


def number_of(value: Instruction) -> float | None:
    scalar = scalar_of(value)
    return None if scalar is None else float(scalar)


def constant_along(value: Instruction, axis: int) -> Array | None:
    """A constant that varies along one axis at most, as a vector of that axis's length."""
    array, length = constant_of(value), value.shape.lens[axis]
    if array is None or array.size != array.shape[axis] or is_open(length):
        return None
    return np.broadcast_to(array.reshape(-1), (length,))


def origins(instructions: Iterable[Instruction]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for found in instructions for name in found.origin))


def either_order(instruction: Instruction) -> Iterator[tuple[Instruction, Instruction]]:
    """The two inputs as they stand, and then the other way round if the operator commutes."""
    first, second = instruction.inputs
    yield first, second
    if instruction.op.has(Trait.COMMUTATIVE):
        yield second, first


def inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def reshape_groups(before: Sequence[int], after: Sequence[int]) -> list[tuple[range, range]]:
    """Splits a reshape into the smallest ones that are independent at every size.

    Each is a run of input axes and a run of output axes. An axis of length 1 may stand alone.
    """
    elements = math.prod(before)
    if elements == 0 or elements != math.prod(after):  # Only a requirement makes the two equal.
        return [(range(len(before)), range(len(after)))]
    groups = []
    i = j = 0
    while i < len(before) or j < len(after):
        first_i, first_j = i, j
        unit_in, unit_out = tuple(before[i : i + 1]) == (1,), tuple(after[j : j + 1]) == (1,)
        if unit_in or unit_out:
            i, j = i + unit_in, j + unit_out
        else:
            taken, given = _first_ends(before, i), _first_ends(after, j)
            i, j = next((end, given[size]) for size, end in taken.items() if size in given)
        groups.append((range(first_i, i), range(first_j, j)))
    return groups


def _first_ends(lens: Sequence[int], start: int) -> dict[int, int]:
    """For each product of a run of lengths from `start`, the end of the shortest such run."""
    ends: dict[int, int] = {}
    for end, size in enumerate(itertools.accumulate(lens[start:], operator.mul), start + 1):
        ends.setdefault(size, end)
    return ends


def varying_axes(chain: Sequence[Instruction]) -> set[int]:
    """The axes along which the result of a `view_chain` may vary."""
    axes = set(range(chain[-1].shape.rank))
    for view in reversed(chain[:-1]):
        before, after = view.inputs[0].shape.lens, view.shape.lens
        axes = {axis for axis in axes if before[axis] != 1}
        if isinstance(view.op, Transpose):
            axes = set(map(view.op.permutation.index, axes))
        elif isinstance(view.op, Reshape):
            groups = reshape_groups(before, after)
            axes = {axis for taken, given in groups if axes.intersection(taken) for axis in given}
        else:
            axes = {axis + len(after) - len(before) for axis in axes}
    return {axis for axis in axes if chain[0].shape.lens[axis] != 1}


def strides_through(chain: Sequence[Instruction]) -> tuple[int, ...] | None:
    """The strides with which a `view_chain` reads its packed source, if strides can say it."""
    strides: tuple[int, ...] | None = standard_strides(chain[-1].shape.lens)
    for view in reversed(chain[:-1]):
        if strides is None or view.shape.elements == 0:
            return None
        taken = view.inputs[0].shape
        match view.op:
            case Transpose(permutation):
                strides = tuple(strides[axis] for axis in permutation)
            case Slice() as op:
                strides = tuple(s * r.step for s, r in zip(strides, op.ranges(taken), strict=True))
            case MultiBroadcast(lens):
                kept = (s if n != 1 else 0 for s, n in zip(strides, taken.lens, strict=True))
                strides = (0,) * (len(lens) - taken.rank) + tuple(kept)
            case _:
                strides = reshaped_strides(taken.lens, strides, view.shape.lens)
    return strides


def reshaped_strides(
    before: Sequence[int], strides: Sequence[int], after: Sequence[int]
) -> tuple[int, ...] | None:
    """The strides after a reshape, or None if it merges axes that are not evenly spaced."""
    result: list[int] = []
    for taken, given in reshape_groups(before, after):
        axes = [axis for axis in taken if before[axis] != 1]
        if any(strides[a] != strides[b] * before[b] for a, b in itertools.pairwise(axes)):
            return None
        step = strides[axes[-1]] if axes else 0
        result += [step * stride for stride in standard_strides([after[axis] for axis in given])]
    return tuple(result)
