"""A device that is present."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

from dotfuse.dialects.device import Device


class Kind(IntEnum):
    """In order of preference."""

    DISCRETE_GPU = 0
    OTHER_GPU = 1
    CPU = 2
    SOFTWARE = 3


@dataclass(frozen=True, eq=False)
class Found:
    device: Device
    kind: Kind
    ordinal: int = 0
    """Its position in the driver's own list."""
    driver: str = ""
    """The name and version of the driver, if they are known, for reports."""
