"""Builds one `linalg.generic` from its body, finding its operands as the body reads them."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Self, TypeAlias

from iree.compiler import ir
from iree.compiler.dialects import arith, linalg, scf, tensor

from dotfuse.dialects.dims import dims_in, divides, is_open, substitute, surely
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.number import Number, Operand, splat
from dotfuse.lowering.sizes import computed_here, having, lens_of
from dotfuse.lowering.tensors import apart, block, empty, filled


@dataclass(frozen=True)
class Position:
    """A place along an axis: an offset plus multiples of loop counters and of computed indices."""

    terms: tuple[tuple[int | ir.Value, int], ...] = ()
    offset: int = 0

    @staticmethod
    def of(source: int | ir.Value) -> Position:
        """The counter of the loop with this number, or a value of the index type."""
        return Position(((source, 1),))

    @property
    def loop(self) -> int | None:
        """The loop that this position follows one step at a time, if there is one."""
        match self.terms:
            case [(int(loop), 1)]:
                return loop
        return None

    def __add__(self, other: Position | int) -> Position:
        if not isinstance(other, Position):
            return Position(self.terms, self.offset + other)
        return Position(self.terms + other.terms, self.offset + other.offset)

    def __mul__(self, factor: int) -> Position:
        return Position(tuple((term, n * factor) for term, n in self.terms), self.offset * factor)


Index: TypeAlias = tuple[Position, ...]
START = Position()


@dataclass(frozen=True)
class Nearest:
    """Where to read a tensor for a place that may lie in the padding around it."""

    index: Index
    inside: Number | None
    """Whether the place is in the tensor. None if it must be."""

    def or_else(self, element: Number, fill: Operand = 0) -> Number:
        """The element that was read there, or in the padding `fill`."""
        return element if self.inside is None else element.like(fill).where(self.inside, element)


class Loops:
    """A loop nest. Its body is emitted inside the `with` block, and `collect` or `fold` ends it."""

    def __init__(self, lens: Sequence[int]) -> None:
        self.lens = tuple(lens)
        self.index: Index = tuple(map(Position.of, range(len(lens))))
        self.outside = ir.InsertionPoint.current
        self.as_stored: dict[tuple[ir.Value, DType], ir.Value] = {}
        """What was loaded, by the value that it was widened to."""
        self._holder = ir.Operation.create("builtin.module", regions=1, ip=False)
        self._block = self._holder.regions[0].blocks.append()
        self._inside = ir.InsertionPoint(self._block)
        self._inputs: list[tuple[ir.Value, Index]] = []
        self._loaded: dict[tuple[ir.Value, Index], ir.Value] = {}
        self._guards: dict[int | ir.Value, Number] = {}
        """For a computed index along an axis that may be empty, whether it is not."""

    def __enter__(self) -> Self:
        self._inside.__enter__()
        return self

    def __exit__(self, *failure: object) -> None:
        self._inside.__exit__(*failure)

    def load(self, source: ir.Value, index: Index) -> ir.Value:
        """One element. Where an indexing map can say it, the tensor becomes an operand."""
        if (source, index) not in self._loaded:
            self._loaded[source, index] = self._load(source, index)
        return self._loaded[source, index]

    def operand(self, source: ir.Value, index: Index) -> ir.Value:
        """One element, through an indexing map. The index may hold only loop counters."""
        self._inputs.append((source, index))
        return self._block.add_argument(source.type.element_type, ir.Location.current)

    def value_of(self, position: Position) -> ir.Value:
        total = None if position.terms and position.offset == 0 else computed_here(position.offset)
        for term, factor in position.terms:
            value = linalg.IndexOp(term).result if isinstance(term, int) else term
            value = value if factor == 1 else arith.muli(value, computed_here(factor))
            total = value if total is None else arith.addi(total, value)
        return total

    def number_of(self, position: Position, width: int = 32) -> Number:
        """The position as an integer."""
        return Number(arith.index_cast(ir.IntegerType.get_signless(width), self.value_of(position)))

    def place_among(self, length: int, number: Number) -> Position:
        """The position that an integer holds, which is below `length` unless that is 0."""
        position = position_at(number)
        self._guard(position, length)
        return position

    def clamp(self, position: Position, length: int) -> tuple[Position, Number | None]:
        """The nearest position below `length`, and whether that is this one, unless it must be."""
        if all(isinstance(term, int) for term, _ in position.terms):
            lowest, highest = (
                position.offset + sum((self.lens[x] - 1) * pick(n, 0) for x, n in position.terms)
                for pick in (min, max)
            )
            if surely(lowest >= 0) and surely(highest < length):
                return position, None
        wanted = self.value_of(position)
        nearest = arith.minsi(arith.maxsi(wanted, computed_here(0)), computed_here(length - 1))
        inside = Number(arith.cmpi(arith.CmpIPredicate.eq, wanted, nearest))
        guard = self._guard(Position.of(nearest), length)
        return Position.of(nearest), inside if guard is None else inside & guard

    def nearest(self, index: Index, lens: Sequence[int], before: Sequence[int] = ()) -> Nearest:
        """Clamps an index to a tensor of these lengths, which starts after `before` of padding."""
        places, inside = [], None
        for position, length, start in zip(index, lens, before or [0] * len(lens), strict=False):
            position, fits = self.clamp(position + -start, length)
            places.append(position)
            if fits is not None:
                inside = fits if inside is None else inside & fits
        return Nearest(tuple(places), inside)

    def collect(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """The tensors of these values, one element for each pass through the loops."""
        with self.outside:
            outputs = [empty(self.lens, value.type) for value in values]
        for value in values:
            self._block.add_argument(value.type, ir.Location.current)
        return self._finish(values, outputs, self.index, ())

    def fold(
        self,
        value: Number,
        reduced: Collection[int],
        initial: float,
        combine: Callable[[Number, Number], Number],
    ) -> ir.Value:
        """Combines the value over some of the loops, into a tensor that has the others."""
        kept = [loop for loop in range(len(self.lens)) if loop not in reduced]
        with self.outside:
            output = filled([self.lens[loop] for loop in kept], value.like(initial).value)
        if not self._inputs:  # IREE's vectors would count such a value once for a whole tile.
            with self.outside:
                one = apart(filled([], splat(1, ir.IntegerType.get_signless(32))))
            value = value.where(Number(self.operand(one, ())).equals(0), initial)
        read = {position.loop for _, index in self._inputs for position in index}
        if unread := [loop for loop in reduced if loop not in read]:
            with self.outside:  # A generic learns the length of a loop only from an operand.
                extent = empty([self.lens[loop] for loop in unread], value.element)
            self.operand(extent, tuple(map(Position.of, unread)))
        total = Number(self._block.add_argument(value.element, ir.Location.current), value.signed)
        index = tuple(map(Position.of, kept))
        return self._finish([combine(total, value).value], [output], index, reduced)[0]

    def _guard(self, position: Position, length: int) -> Number | None:
        """Keeps loads from a computed position while its axis is empty, if that can happen."""
        if not is_open(length) or self._is_positive(length):
            return None
        ((value, _),) = position.terms
        self._guards[value] = Number(
            arith.cmpi(arith.CmpIPredicate.sgt, computed_here(length), computed_here(0))
        )
        return self._guards[value]

    def _is_positive(self, length: int) -> bool:
        """Whether it is so at every size at which the body runs."""
        steps = math.prod(self.lens)
        emptying = (dim for dim in dims_in([steps]) if substitute(steps, {dim.name: 0}) == 0)
        raised = {dim.name: dim.within(max(dim.min, 1), dim.max) for dim in emptying}
        return (
            length in self.lens or divides(length, steps) or surely(substitute(length, raised) > 0)
        )

    def _extract(self, source: ir.Value, index: Index) -> ir.Value:
        at = [self.value_of(position) for position in index]
        terms = (term for position in index for term, _ in position.terms)
        if not (guards := [self._guards[term] for term in terms if term in self._guards]):
            return tensor.extract(source, at)
        element = source.type.element_type
        branch = scf.IfOp(reduce(Number.__and__, guards).value, [element], has_else=True)
        with ir.InsertionPoint(branch.then_block):
            scf.yield_([tensor.extract(source, at)])
        with ir.InsertionPoint(branch.else_block):
            scf.yield_([splat(0, element)])
        return branch.results[0]

    def _load(self, source: ir.Value, index: Index) -> ir.Value:
        followed = [position.loop for position in index if position.terms]
        if None in followed or len(set(followed)) < len(followed):
            return self._extract(source, index)
        sizes = tuple(1 if at.loop is None else self.lens[at.loop] for at in index)
        starts, whole = [position.offset for position in index], lens_of(source)
        if is_open(*starts) or (sizes != whole and is_open(*sizes, *whole)):
            return self._extract(source, index)
        with self.outside:
            source = block(source, starts, sizes)
        return self.operand(source, tuple(Position(position.terms) for position in index))

    def _finish(
        self,
        values: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        index: Index,
        reduced: Collection[int],
    ) -> list[ir.Value]:
        linalg.yield_(list(values))
        indices = [index for _, index in self._inputs] + [index] * len(outputs)
        kinds = ["reduction" if loop in reduced else "parallel" for loop in range(len(self.lens))]
        generic = linalg.GenericOp(
            [output.type for output in outputs],
            [source for source, _ in self._inputs],
            list(outputs),
            [self._map(index) for index in indices],
            kinds,
            ip=self.outside,
        )
        self._block.append_to(generic.regions[0])
        return [having(lens_of(x), y) for x, y in zip(outputs, generic.results, strict=True)]

    def _map(self, index: Index) -> ir.AffineMap:
        results = []
        for position in index:
            expression = ir.AffineConstantExpr.get(position.offset)
            for loop, factor in position.terms:
                expression = expression + ir.AffineDimExpr.get(loop) * factor
            results.append(expression)
        return ir.AffineMap.get(len(self.lens), 0, results)


def position_at(number: Number) -> Position:
    """The position that an integer holds."""
    return Position.of(arith.index_cast(ir.IndexType.get(), number.value))


def length_like(number: Number, length: int) -> Number:
    """A number or an open length, with the type of an integer."""
    if not is_open(length):
        return number.like(length)
    return Number(arith.index_cast(number.element, computed_here(length)), number.signed)
