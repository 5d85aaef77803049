"""What following a plan needs of a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from dotfuse.dialects.dims import Sizes
from dotfuse.dialects.ir.shape import Shape
from dotfuse.runtime.memory import Launcher, Region
from dotfuse.runtime.plan import Command, Invoke, Operand, Plan, Stage


class Excerpt(NamedTuple):
    """Consecutive commands of a function's plan, to be run `times` over."""

    function: str
    plan: Plan
    first: int
    """The position of the first in the plan's `commands`."""
    stages: Sequence[Stage]
    times: int = 1

    @property
    def commands(self) -> list[Command]:
        return [command for stage in self.stages for command in stage.commands]


class Runner(ABC):
    """One file on one device, with its kernels and weights."""

    has_fixed_slots: ClassVar[bool] = False
    """Whether commands can run only on the buffers that they were recorded on."""
    records_extents: ClassVar[bool] = False
    """Whether they refuse a buffer smaller than the part that they were recorded to touch."""

    @abstractmethod
    def prepare(self, plan: Plan) -> bool:
        """Loads what the plan needs. False if it cannot follow this one."""

    @abstractmethod
    def record(self, excerpt: Excerpt, slots: Sequence[Region], sizes: Sizes) -> Launcher:
        """`slots` are the inputs and blocks of a call."""

    def issuer(self, excerpt: Excerpt) -> Callable[[Sequence[Region], Sizes], None] | None:
        """What queues the commands at any sizes without recording them, if the device allows it."""
        return None

    @abstractmethod
    def invoke(self, call: Invoke, slots: Sequence[Region]) -> None: ...


def located(
    operands: Sequence[Operand], slots: Sequence[Region]
) -> tuple[list[Region], list[Shape]]:
    """The regions and shapes of those that are not constants."""
    variable = [operand for operand in operands if operand.place.slot < len(slots)]
    regions = [slots[x.place.slot].part(x.place.offset, x.shape.bytes) for x in variable]
    return regions, [operand.shape for operand in variable]
