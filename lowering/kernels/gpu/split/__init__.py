"""Main loops for f32 on matrix cores, which multiply narrower terms of each operand."""

from __future__ import annotations

from dotfuse.lowering.kernels.gpu.split.cooperative import CooperativeX3, CooperativeX6
from dotfuse.lowering.kernels.gpu.split.nvidia import (
    MmaSyncTf32,
    MmaSyncX6,
    WgmmaTf32,
    WgmmaX6,
)
from dotfuse.lowering.kernels.gpu.units.base import Unit

UNITS: dict[str, type[Unit]] = {
    unit.name: unit
    for unit in (WgmmaX6, MmaSyncX6, CooperativeX6, WgmmaTf32, MmaSyncTf32, CooperativeX3)
}
