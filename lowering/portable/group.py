"""The values of one `mlir_op`, computed where they are read.

Elementwise operators, views, pads, concats and gathers make no tensor of their own: they become
the body and the indexing of whichever loop nest reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import count_of, is_open, surely
from dotfuse.dialects.ir.builtins import Literal
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops import elementwise
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.movement import Concat, Gather, Iota, Pad
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape, Slice, Transpose
from dotfuse.lowering import scalar
from dotfuse.lowering.conversions import from_storage
from dotfuse.lowering.number import Number
from dotfuse.lowering.portable.loops import START, Index, Loops, length_like
from dotfuse.lowering.sizes import lens_of
from dotfuse.lowering.tensors import apart, block, empty, location_of, reshape
from dotfuse.lowering.types import storage_type

Reader: TypeAlias = Callable[[Loops, Index], Number]
"""Emits the element at an index, in its register type."""

_Request: TypeAlias = tuple[Instruction, Index]
_Reading: TypeAlias = Generator[_Request, Number, Number]


@dataclass(frozen=True)
class Held:
    """A tensor, whose type may be wider than that of the instruction that it stands for."""

    tensor: ir.Value
    dtype: DType

    def __call__(self, loops: Loops, index: Index) -> Number:
        element = Number(loops.load(self.tensor, index), signed=not self.dtype.is_unsigned)
        widened = from_storage(element, self.dtype)
        loops.as_stored[widened.value, self.dtype] = element.value
        return widened


class Group:
    def __init__(self, device: Device, *, is_open: bool) -> None:
        self.device, self.is_open = device, is_open
        self.readers: dict[Instruction, Reader] = {}
        """The values that already are, or stand on, a tensor."""
        self._loops: Loops | None = None
        self._elements: dict[_Request, Number] = {}

    def tensor(self, value: Instruction, dtype: DType | None = None) -> ir.Value:
        """The whole value in its storage type, or in that of a wider type of its kind."""
        dtype = dtype or value.shape.dtype
        return self.existing_tensor(value, dtype) or self.compute([value], [dtype])[0]

    def operand(self, value: Instruction, dtype: DType | None = None) -> ir.Value:
        """Like `tensor`, for an op that reads it other than element by element."""
        dtype = dtype or value.shape.dtype
        return self.part(value, dtype) or self.unfused(self.tensor(value, dtype))

    def part(self, value: Instruction, dtype: DType) -> ir.Value | None:
        """The value as a block of an existing tensor, which takes no copy, if it is one."""
        views = []
        while value not in self.readers and isinstance(value.op, Reshape | Slice):
            views.append(value)
            value = value.inputs[0]
        found = self.existing_tensor(value, dtype)
        for view in reversed(views) if found else ():
            if not isinstance(view.op, Slice):
                found = reshape(found, view.shape.lens)
                continue
            ranges = view.op.ranges(view.inputs[0].shape)
            is_fixed = not is_open(*lens_of(found), *view.shape.lens, *(x.start for x in ranges))
            if not is_fixed or any(kept.step != 1 for kept in ranges):
                return None
            found = block(found, [kept.start for kept in ranges], view.shape.lens)
        return found

    def unfused(self, computed: ir.Value) -> ir.Value:
        """Keeps a tensor out of the dispatch that reads it, if that becomes SPIR-V or is open.

        In SPIR-V, IREE would compute it into workgroup memory, and other threads would read it
        back with no barrier. With open lengths it could not bound that memory, or a CPU's stack.
        """
        return apart(computed) if self.is_open or self.device.can(Ability.SPIRV) else computed

    def width_of(self, length: int) -> int:
        """The bits of an integer that counts up to a length. No call takes SPIR-V beyond 32."""
        is_limited = is_open(length) and self.device.can(Ability.SPIRV)
        return 32 if is_limited or surely(length <= DType.I32.limits[1]) else 64

    def row_number(self, index: Number, length: int) -> Number:
        """The row that a user's index stands for, in 32 bits if they hold every row."""
        width = self.width_of(length)
        wide = index if index.width >= width else index.to_integer(width)
        return _position(wide, length).to_integer(width)

    def existing_tensor(self, value: Instruction, dtype: DType) -> ir.Value | None:
        held = self.readers.get(value)
        return held.tensor if isinstance(held, Held) and held.dtype is dtype else None

    def compute(self, values: Sequence[Instruction], dtypes: Sequence[DType]) -> list[ir.Value]:
        """New tensors for values of the same lengths, from one loop nest."""
        lens = values[0].shape.lens
        if 0 in lens:
            return [empty(lens, storage_type(dtype)) for dtype in dtypes]
        with Loops(lens) as loops:
            elements = [self.read(loops, value, loops.index) for value in values]
            return loops.collect(
                [stored(loops, *pair) for pair in zip(elements, dtypes, strict=True)]
            )

    def reader(self, value: Instruction) -> Reader:
        return lambda loops, index: self.read(loops, value, index)

    def read(self, loops: Loops, value: Instruction, index: Index) -> Number:
        """One element in its register type. Each element that it needs is emitted once a nest."""
        if loops is not self._loops:
            self._loops, self._elements = loops, {}
        pending = [((value, index), self._reading(loops, value, index))]
        answer: Number | None = None
        while pending:
            request, reading = pending[-1]
            try:
                with location_of(request[0].origin):
                    needed = next(reading) if answer is None else reading.send(answer)
            except StopIteration as done:
                answer = Number(done.value.value, signed=not request[0].shape.dtype.is_unsigned)
                self._elements[pending.pop()[0]] = answer
                continue
            if (answer := self._elements.get(needed)) is None:
                pending.append((needed, self._reading(loops, *needed)))
        return self._elements[value, index]

    def _reading(self, loops: Loops, value: Instruction, index: Index) -> _Reading:
        """Yields each input element that it needs, and is sent it: a recursion with no stack."""
        if value in self.readers:
            return self.readers[value](loops, index)
        dtype = value.shape.dtype
        match value.op:
            case Literal() as literal:
                return Number(scalar.constant(literal.value.item(), dtype))
            case Iota(_, start):
                steps = loops.number_of(index[0], 8 * dtype.size)
                return steps + length_like(steps, start)
            case elementwise.Position(length, from_end):
                return _position((yield value.inputs[0], index), length, from_end)
            case Elementwise():
                operands = []
                for x in value.inputs:
                    operands.append((yield x, index).value)
                types = [x.shape.dtype for x in value.inputs]
                return Number(scalar.emit(value.op, operands, types, dtype))
            case Pad() as pad:
                return (yield from _pad(loops, value, pad, index))
            case Concat(axis):
                return (yield from _concat(loops, value, value.shape.axis(axis), index))
            case Gather(axis):
                data, indices = value.inputs
                axis = data.shape.axis(axis)
                end = axis + indices.shape.rank
                rows = data.shape.lens[axis]
                row = self.row_number((yield indices, index[axis:end]), rows)
                return (yield data, (*index[:axis], loops.place_among(rows, row), *index[end:]))
        return (yield value.inputs[0], _through_view(value, index))


def is_deferred(value: Instruction) -> bool:
    """Whether `Group.read` can compute this where it is read."""
    if isinstance(value.op, Reshape):
        return _without_ones(value.shape.lens) == _without_ones(value.inputs[0].shape.lens)
    if isinstance(value.op, Literal):
        return value.shape.elements == 1
    return isinstance(value.op, Elementwise) or value.op.has(Trait.VIEW | Trait.MOVES)


def stored(loops: Loops, element: Number, dtype: DType) -> ir.Value:
    """The element in a storage type. One that was only moved keeps its bits."""
    if (element.value, dtype) in loops.as_stored:
        return loops.as_stored[element.value, dtype]
    if dtype.is_integer:
        element = element.to_integer(8 * dtype.size)
    return scalar.narrow(element.value, dtype)


def _position(index: Number, length: int, from_end: bool = True) -> Number:
    return scalar.position(
        index, length_like(index, length) if is_open(length) else length, from_end
    )


def _without_ones(lens: Sequence[int]) -> list[int]:
    return [length for length in lens if length != 1]


def _through_view(view: Instruction, index: Index) -> Index:
    source = view.inputs[0].shape
    match view.op:
        case Transpose(permutation):
            return tuple(index[permutation.index(axis)] for axis in range(source.rank))
        case MultiBroadcast():
            skipped = view.shape.rank - source.rank
            axes = zip(index[skipped:], view.shape.lens[skipped:], source.lens, strict=True)
            return tuple(START if have == 1 != want else position for position, want, have in axes)
        case Slice() as part:
            pairs = zip(index, part.ranges(source), strict=True)
            return tuple(
                (START if count_of(kept) in (0, 1) else position * kept.step) + kept.start
                for position, kept in pairs
            )
    moving = (position for position, n in zip(index, view.shape.lens, strict=True) if n != 1)
    return tuple(START if length == 1 else next(moving) for length in source.lens)


def _pad(loops: Loops, value: Instruction, pad: Pad, index: Index) -> _Reading:
    source, dtype = value.inputs[0], value.shape.dtype
    fill = Number(scalar.constant(np.asarray(pad.value).astype(dtype.numpy).item(), dtype))
    if source.shape.elements == 0:
        return fill
    nearest = loops.nearest(index, source.shape.lens, pad.pads)
    return nearest.or_else((yield source, nearest.index), fill)


def _concat(loops: Loops, value: Instruction, axis: int, index: Index) -> _Reading:
    parts, start = [], 0
    for part in value.inputs:
        if (length := part.shape.lens[axis]) != 0:
            position, inside = loops.clamp(index[axis] + -start, length)
            element = yield part, (*index[:axis], position, *index[axis + 1 :])
            if inside is None:
                return element
            parts.append((inside, element))
        start += length
    chosen = parts[0][1]
    for inside, element in parts[1:]:
        chosen = chosen.where(inside, element)
    return chosen
