"""What a program is compiled for. A hit in the cache needs only this, and so never loads MLIR."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import TypeAlias

from dotfuse.dialects.device import Device
from dotfuse.lowering.kernels.gpu.tiling import Tuning
from dotfuse.pipelines.backends import ARCHITECTURES, BACKENDS
from dotfuse.pipelines.backends.base import Backend
from dotfuse.runtime import devices
from dotfuse.runtime.executable import Executable

DEFAULT_TIME_LIMIT = 900.0

Progress: TypeAlias = Callable[[str], None]


def silently(phase: str) -> None:
    """The Progress that tells nobody."""


@dataclass(frozen=True)
class Settings:
    """What a fused program is compiled for, and how."""

    devices: tuple[Device, ...]
    """One, or several architectures of one API that share a file."""
    portable: bool = False
    tuning: Tuning = field(default_factory=dict)
    time_limit: float = DEFAULT_TIME_LIMIT
    card: Device | None = field(default=None, compare=False)
    """The first device's record as it was given, whose identity tells equal cards apart."""

    def __post_init__(self) -> None:
        first, card = self.devices[0], self.card
        if card is None or replace(card, f32_products=first.f32_products) != first:
            object.__setattr__(self, "card", first)
        object.__setattr__(self, "devices", tuple(map(self.backend.completed, self.devices)))

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.devices[0].api]

    @property
    def probed(self) -> Device | None:
        """The device, if it is one of those present."""
        card = self.card or self.device
        return card if card.name not in ARCHITECTURES and card in devices.probe(card.api) else None

    @property
    def device(self) -> Device:
        """What all the devices can do."""
        return reduce(_in_common, self.devices)


def _in_common(first: Device, other: Device) -> Device:
    operands = {shape.operand for shape in other.matrix_shapes}
    return replace(
        first,
        name=first.name if first.types <= other.types else other.name,
        types=first.types & other.types,
        matrix_shapes=tuple(x for x in first.matrix_shapes if x.operand in operands),
        largest_binding=min(
            filter(None, (first.largest_binding, other.largest_binding)), default=0
        ),
    )


def open_executable(path: Path, settings: Settings) -> Executable:
    """It will run on the device that it was compiled for, if that was one of those present."""
    return Executable(path, device=settings.probed)
