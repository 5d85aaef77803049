"""The main loops: each multiplies tiles in workgroup memory on one kind of arithmetic unit."""

from __future__ import annotations

from dotfuse.lowering.kernels.units.base import Unit
from dotfuse.lowering.kernels.units.cooperative import Cooperative
from dotfuse.lowering.kernels.units.fma import Fma
from dotfuse.lowering.kernels.units.nvidia import MmaSync, Wgmma

UNITS: dict[str, type[Unit]] = {unit.name: unit for unit in (Wgmma, MmaSync, Cooperative, Fma)}
