"""How to run a function without control flow again and again, with no allocation.

For such a function `f` the compiler adds three more:

- `f.recorded()` gives the command buffer of `f`.
- `f.replay(wait, signal, commands, buffer, offset, ...)` submits a command buffer on the caller's
  buffers, and returns at once. Its reflection holds the Plan.
- `f.repeat(index, count)` records one of the commands `count` times over, for timing it.

Buffers are numbered as slots: the inputs, then the plan's `blocks`, then the constants.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from dotfuse.runtime.records import from_json, to_json

REPLAY_SUFFIX = ".replay"
RECORDED_SUFFIX = ".recorded"
REPEAT_SUFFIX = ".repeat"
_REFLECTION_KEY = "dotfuse.plan.1"


@dataclass(frozen=True)
class Place:
    slot: int
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    file: str
    """The member of the `.vmfb` archive that holds the kernel."""
    kernel: str
    grid: tuple[int, ...]
    buffers: tuple[Place, ...]
    sizes: tuple[int, ...]
    """How much of each buffer it may touch."""
    constants: tuple[int, ...] = ()


@dataclass(frozen=True)
class Fill:
    target: Place
    size: int
    pattern: int
    pattern_size: int


@dataclass(frozen=True)
class Copy:
    source: Place
    target: Place
    size: int


Command: TypeAlias = Launch | Fill | Copy


@dataclass(frozen=True)
class Stage:
    """Commands that may run together, once the stage before them is done."""

    launches: tuple[Launch, ...] = ()
    fills: tuple[Fill, ...] = ()
    copies: tuple[Copy, ...] = ()

    @staticmethod
    def of(commands: Sequence[Command]) -> Stage:
        return Stage(
            tuple(command for command in commands if isinstance(command, Launch)),
            tuple(command for command in commands if isinstance(command, Fill)),
            tuple(command for command in commands if isinstance(command, Copy)),
        )

    @property
    def commands(self) -> tuple[Command, ...]:
        return (*self.launches, *self.fills, *self.copies)


@dataclass(frozen=True)
class Constant:
    """Bytes of a member of the `.vmfb` archive, or if `external` of a parameter in the `.irpa`."""

    name: str
    offset: int
    size: int
    external: bool = False


@dataclass(frozen=True)
class Plan:
    blocks: tuple[int, ...]
    """The size of each buffer that the function would allocate, for results or temporaries."""
    results: tuple[Place, ...]
    stages: tuple[Stage, ...]
    constants: tuple[Constant, ...] | None
    """None if one is computed at load, which only IREE can do."""

    @cached_property
    def commands(self) -> list[Command]:
        """In the order by which `f.repeat` counts them."""
        return [command for stage in self.stages for command in stage.commands]

    def reflection(self) -> dict[str, str]:
        return {_REFLECTION_KEY: json.dumps(to_json(self), separators=(",", ":"))}

    @staticmethod
    def from_reflection(reflection: Mapping[str, str]) -> Plan | None:
        """None for a plan of another version: the function can still be called the plain way."""
        text = reflection.get(_REFLECTION_KEY)
        return None if text is None else from_json(Plan, json.loads(text))
