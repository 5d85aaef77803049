"""Epilogues that cut a dot's columns apart with slices, and may join them again.

That is how merged projections give separate results, a gate meets its partner, and a rotary
embedding turns each head. Fusion asks here whether a kernel can take such an epilogue.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from dotfuse.dialects.dims import count_of, is_open, surely
from dotfuse.dialects.ir.builtins import Return
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Dot
from dotfuse.dialects.ops.movement import Concat
from dotfuse.dialects.ops.nested import Pointwise
from dotfuse.dialects.ops.views import Slice
from dotfuse.lowering.kernels.index import Coordinates, Index, Variable
from dotfuse.lowering.kernels.views import shown_by

GRANULE = 8
"""Columns are cut at its multiples, so that no cut runs through a load or a store."""

Places: TypeAlias = dict[Coordinates, Coordinates]
"""Some elements of a value, each with the element of an input that it comes from."""


@dataclass(frozen=True)
class Cut:
    """The columns fall into sections, each with results of its own.

    They also fall into periods of `sides` runs of `distance` columns. The columns at the same
    place in the runs of a period are partners, which one thread finishes together.
    """

    root: Instruction
    steps: tuple[Instruction, ...]
    """What is computed from the root, in order."""
    sections: tuple[range, ...]
    sides: int
    distance: int

    @staticmethod
    def of(root: Instruction, instructions: Iterable[Instruction]) -> Cut | None:
        """None if the instructions slice nothing that comes from the root, or if no cut serves."""
        steps = derived_from(root, instructions)
        slices = [step for step in steps if isinstance(step.op, Slice)]
        if not slices or not is_cuttable(root):
            return None
        columns = root.shape.lens[1]
        edges = {0, columns}.union(*(_edges(found, columns) for found in slices))
        distances = {run for run in map(_run_kept, slices) if not is_open(run) and run > 0}
        for sides, distance in [(1, GRANULE), *((2, run) for run in sorted(distances))]:
            if distance % GRANULE == 0 and columns % (sides * distance) == 0:
                kept = sorted(edge for edge in edges if edge % (sides * distance) == 0)
                sections = tuple(itertools.starmap(range, itertools.pairwise(kept)))
                cut = Cut(root, tuple(steps), sections, sides, distance)
                if all(map(cut._serves, sections)):
                    return cut
        return None

    @property
    def period(self) -> int:
        return self.sides * self.distance

    def run_in(self, width: int) -> int:
        """How many neighbouring columns a tile of this width takes before their partners."""
        return math.gcd(self.distance, width // self.sides)

    def column_at(self, position: Index, width: int) -> Index:
        """The columns in an order that puts partners in the same tile of this width."""
        run = self.run_in(width)
        if self.sides == 1 or run == self.distance:
            return position
        runs, within = divmod(position, run)
        number, side = divmod(runs, self.sides)
        period, number = divmod(number, self.distance // run)
        return period * self.period + side * self.distance + number * run + within

    def partners(self, section: range, period: Index, within: Index) -> list[Index]:
        """The columns at one place in the runs of one of a section's periods."""
        first = period * self.period + within + section.start
        return [first + side * self.distance for side in range(self.sides)]

    def trace(self, seeds: Sequence[Coordinates]) -> dict[Instruction, Places] | None:
        """Where these elements of the root end up. None if a step would need any others too."""
        places: dict[Instruction, Places] = {self.root: {at: at for at in seeds}}
        for step in self.steps:
            if (found := _step_places(step, places)) is None:
                return None
            places[step] = found
        return places

    def _serves(self, section: range) -> bool:
        extents = self.root.shape.lens[0], len(section) // self.period, self.distance
        row, period, within = (Index.of(Variable(extent)) for extent in extents)
        return self.trace([(row, x) for x in self.partners(section, period, within)]) is not None


def is_cuttable(root: Instruction) -> bool:
    lens = root.shape.lens
    return isinstance(root.op, Dot) and len(lens) == 2 and not is_open(lens[1])


def derived_from(root: Instruction, instructions: Iterable[Instruction]) -> list[Instruction]:
    """Those of some instructions, given in order, that are computed from the root."""
    derived = {root: None}
    for found in instructions:
        if not isinstance(found.op, Return) and any(x in derived for x in found.inputs):
            derived[found] = None
    return list(derived)[1:]


def _kept(step: Instruction) -> dict[int, range]:
    """What a slice keeps of each axis that it cuts."""
    assert isinstance(step.op, Slice)
    source = step.inputs[0].shape
    ranges = enumerate(step.op.ranges(source))
    return {i: kept for i, kept in ranges if (count_of(kept), kept.step) != (source.lens[i], 1)}


def _run_kept(step: Instruction) -> int:
    """How many neighbouring elements a slice keeps together."""
    return math.prod(step.shape.lens[max(_kept(step), default=0) :])


def _edges(step: Instruction, columns: int) -> set[int]:
    """The columns at which a slice starts and stops, if it keeps one run of each row."""
    lens, edges = step.inputs[0].shape.lens, set()
    for axis, kept in _kept(step).items():
        if math.prod(lens[axis:]) == columns and not is_open(kept.start, kept.stop):
            edges |= {end * math.prod(lens[axis + 1 :]) for end in (kept.start, kept.stop)}
    return {edge for edge in edges if 0 <= edge <= columns}


def _step_places(step: Instruction, places: dict[Instruction, Places]) -> Places | None:
    first, *others = (places[x] for x in step.inputs if x in places)
    match step.op:
        case Elementwise() | Pointwise():
            aligned = all(other.keys() == first.keys() for other in others)
            return {at: at for at in first} if aligned else None
        case Slice():
            return _sliced(step, first)
        case Concat(axis) if all(part in places for part in step.inputs):
            joined: Places = {}
            start, axis = 0, step.shape.axis(axis)
            for part in step.inputs:
                joined |= {_moved(at, axis, start): at for at in places[part]}
                start += part.shape.lens[axis]
            return joined
        case op if op.has(Trait.REARRANGES):
            return {shown: at for at in first if (shown := shown_by(step, at)) is not None}
    return None


def _sliced(step: Instruction, source: Places) -> Places | None:
    """The places that a slice keeps. None unless each is surely kept or surely dropped."""
    places = {at: at for at in source}
    for axis, kept in _kept(step).items():
        moved = {_moved(at, axis, -kept.start): origin for at, origin in places.items()}
        count = count_of(kept)
        places = {at: origin for at, origin in moved.items() if at[axis].is_within(count)}
        dropped = (at[axis] for at in moved if at not in places)
        if kept.step != 1 or not all(surely(i.high < 0) or surely(i.low >= count) for i in dropped):
            return None
    return places


def _moved(at: Coordinates, axis: int, by: int) -> Coordinates:
    return (*at[:axis], at[axis] + by, *at[axis + 1 :])
