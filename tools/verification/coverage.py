"""Choosing the sizes at which to check an open program.

Kernels go wrong at the ends of a range, where one size class hands over to the next, and where a
tile is first overrun. Each dimension is varied alone, with the others at their typical sizes.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TypeAlias

from dotfuse.dialects.costs import operation_count
from dotfuse.dialects.dims import MAX_LENGTH, Dim, Sizes, dims_in
from dotfuse.dialects.dims.requirements import strongest
from dotfuse.dialects.ir.interface import requirements_of
from dotfuse.dialects.program import Program
from dotfuse.tools.cuts import body, is_view
from dotfuse.tools.sizes import Estimates, farthest

Point: TypeAlias = dict[str, int]
"""A size for each dimension."""
Edge: TypeAlias = list[Point]

# The reference's work is counted in elements, of which it makes about 10^8 in a second. Each limit
# is a multiple of the work at the typical sizes, or a number that any program may use.
_OPERATIONS_AN_ELEMENT = 32
_ONE_SIZE = 8, 1 << 29
_CAPPED_END = 4, 1 << 22
_ALL_EDGES = 12, 1 << 29
_LARGEST_TENSOR = 16, 1 << 23
_MOST_EDGES = 20
_NEIGHBOURS = 64


class Coverage:
    """`points` are the sizes to check after `base`, cheapest first. `notes` say what is left out.

    Only the dimensions `free` vary. `grids` are those of the launches in the compiled plan.
    """

    def __init__(
        self, program: Program, base: Point, free: Sequence[Dim], grids: Sequence[Sequence[int]]
    ) -> None:
        main, self._base, self._grids = program.get_main_module(), base, grids
        self._conditions = [needed.condition for needed in strongest(requirements_of(main))]
        values = [*(x for x in body(main) if x.literal is None and not is_view(x)), *main.results]
        self._elements = Counter(s.elements for x in values for s in x.shape.parts or [x.shape])
        self._operations = Counter(map(operation_count, values))
        self._typical_work, self._typical_tensor = self._work(base), self._largest_tensor(base)
        self.notes: list[str] = []

        smallest = base
        for dim in free:
            least = self._bound(smallest, dim, max(dim.min, 1))
            smallest = self._valid(smallest, dim, least, 1) or smallest
        ends = [smallest, *(point for dim in free for point in self._ends(dim))]
        classes: dict[Hashable, Edge] = {}
        tiles: list[Edge] = []
        for dim in free:
            for line in (smallest, base):  # A class of few rows may be out of reach from `base`.
                classes = self._class_edges(line, dim) | classes
            tiles += self._tile_edges(base, dim)
        # A grid does not show the tiles inside a task, and a typical size tends to fill them all.
        ragged = [self._sides(base, dim, base[dim.name] + n) for dim in free for n in (-1, 0)]
        found = self._within_budget([base, *ends], [list(classes.values()), ragged, tiles])
        self.points = sorted(found[1:], key=self._work)

    def _ends(self, dim: Dim) -> list[Point]:
        """The points at both ends of a dimension's range, and at 1 if the range starts at 0."""
        base = self._base
        low, high = self._bound(base, dim, dim.min), self._bound(base, dim, dim.max)
        if not self._is_affordable(base | {dim.name: high}):
            limit = self._limit(_CAPPED_END)
            why = "has no upper end" if high == MAX_LENGTH else f"may reach {high}"
            high = farthest(
                base[dim.name],
                self._reach(base, dim),
                lambda size: self._work(base | {dim.name: size}) <= limit,
            )
            self.notes.append(
                f"{dim} {why}; {high} stands for that, to keep the reference quick. "
                "Give inputs to check a larger size."
            )
        ends = (low, 1), (min(max(low, 1), high), 1), (high, -1)
        return [point for size, way in ends if (point := self._valid(base, dim, size, way))]

    def _class_edges(self, line: Point, dim: Dim) -> dict[Hashable, Edge]:
        """The edges between size classes, keyed by the launches that run on each side."""
        running = self._running(line, dim)
        return {
            (running(size), running(size + 1)): self._sides(line, dim, size)
            for size in _changes(running, *self._span(line, dim))
        }

    def _tile_edges(self, line: Point, dim: Dim) -> list[Edge]:
        """Where an axis of a grid first steps, once its launch has turned on."""
        running, (low, high) = self._running(line, dim), self._span(line, dim)
        at = functools.cache(lambda size: Estimates(line | {dim.name: size}, self._base))

        def last_before_step(axis: int, start: int, end: int) -> int:
            return farthest(start, end, lambda size: at(size)[axis] == at(start)[axis])

        steps: set[int] = set()
        for before, end in pairwise([low - 1, *_changes(running, low, high), high]):
            started = running(before + 1) - (running(before) if before >= low else frozenset())
            axes = {n for i in started for n in self._grids[i] if dim in dims_in([n])}
            steps |= {last_before_step(axis, before + 1, end) for axis in axes} - {end}
        return [self._sides(line, dim, size) for size in sorted(steps)]

    def _within_budget(self, musts: list[Point], kinds: Sequence[list[Edge]]) -> list[Point]:
        chosen = {tuple(point.values()): point for point in musts}
        budget, taken, left_out = self._limit(_ALL_EDGES), 0, set[Hashable]()
        for edges in kinds:
            for edge in sorted(edges, key=lambda sides: sum(map(self._work, sides))):
                new = {key: point for point in edge if (key := tuple(point.values())) not in chosen}
                work = sum(map(self._work, new.values()))
                if new and work <= budget and taken < _MOST_EDGES:
                    chosen, budget, taken = chosen | new, budget - work, taken + 1
                else:
                    left_out |= new.keys()
        if count := len(left_out - chosen.keys()):
            self.notes.append(f"{count} more size(s) beside an edge were left out, to save time.")
        return list(chosen.values())

    def _running(self, line: Point, dim: Dim) -> Callable[[int], frozenset[int]]:
        """From a size to the positions of the grids that have work."""

        @functools.cache
        def running(size: int) -> frozenset[int]:
            sizes = Estimates(line | {dim.name: size}, self._base)
            return frozenset(i for i, grid in enumerate(self._grids) if all(sizes.of(grid)))

        return running

    def _sides(self, line: Point, dim: Dim, size: int) -> Edge:
        sides = self._valid(line, dim, size, -1), self._valid(line, dim, size + 1, 1)
        return [point for point in sides if point]

    def _valid(self, line: Point, dim: Dim, size: int, way: int) -> Point | None:
        """The point nearest to `size`, in the direction `way`, that meets every requirement."""
        for near in range(size, size + way * _NEIGHBOURS, way):
            point = line | {dim.name: near}
            if dim.min <= near <= dim.max and all(map(Sizes(point).meet, self._conditions)):
                return point
        return None

    def _span(self, line: Point, dim: Dim) -> tuple[int, int]:
        """The sizes among which to look for edges."""
        high = self._reach(line, dim)
        return min(self._bound(line, dim, max(dim.min, 1)), high), high

    def _bound(self, line: Point, dim: Dim, end: int) -> int:
        """How far towards `end` the requirements that are inequalities allow it to go."""
        bounds = [condition for condition in self._conditions if not condition.is_equality]
        return farthest(
            line[dim.name], end, lambda size: all(map(Sizes(line | {dim.name: size}).meet, bounds))
        )

    def _reach(self, line: Point, dim: Dim) -> int:
        high = self._bound(line, dim, dim.max)
        return farthest(line[dim.name], high, lambda n: self._is_affordable(line | {dim.name: n}))

    def _is_affordable(self, point: Point) -> bool:
        times, least = _LARGEST_TENSOR
        fits = self._largest_tensor(point) <= max(times * self._typical_tensor, least)
        return fits and self._work(point) <= self._limit(_ONE_SIZE)

    def _limit(self, rule: tuple[int, int]) -> int:
        return max(rule[0] * self._typical_work, rule[1])

    def _largest_tensor(self, point: Point) -> int:
        return max(Estimates(point, self._base).of(self._elements), default=0)

    def _work(self, point: Point) -> int:
        sizes = Estimates(point, self._base)

        def total(counts: Mapping[int, int]) -> int:
            return sum(sizes[length] * times for length, times in counts.items())

        return total(self._elements) + total(self._operations) // _OPERATIONS_AN_ELEMENT


def _changes(value_at: Callable[[int], object], low: int, high: int) -> Iterator[int]:
    """Each size after which the value changes. It must not come back to an earlier one."""
    if value_at(low) == value_at(high):
        return
    if high == low + 1:
        yield low
        return
    yield from _changes(value_at, low, middle := (low + high) // 2)
    yield from _changes(value_at, middle, high)
