"""Where a node runs, which decides the random numbers that it draws."""

from __future__ import annotations

from dataclasses import dataclass, replace

from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module


@dataclass(frozen=True)
class Site:
    """It is the same however the model's dimensions are pinned, and if its loops are unrolled."""

    main: Module | None = None
    path: tuple[str, ...] = ()
    """The outputs of the nodes around it, and then its own."""
    trips: tuple[Instruction | int, ...] = ()
    """The index of each loop around it."""

    def of(self, *outputs: str) -> Site:
        return replace(self, path=(*self.path, *outputs))

    def in_trip(self, trip: Instruction | int | None) -> Site:
        return self if trip is None else replace(self, trips=(*self.trips, trip))
