"""The main loops: each multiplies tiles in workgroup memory on one kind of arithmetic unit."""

from __future__ import annotations

from dotfuse.lowering.kernels.gpu.units.amd import Mfma, Wmma
from dotfuse.lowering.kernels.gpu.units.base import Unit
from dotfuse.lowering.kernels.gpu.units.cooperative import Cooperative
from dotfuse.lowering.kernels.gpu.units.direct import Direct
from dotfuse.lowering.kernels.gpu.units.fma import Fma
from dotfuse.lowering.kernels.gpu.units.nvidia import MmaSync, PersistentWgmma, Wgmma
from dotfuse.lowering.kernels.gpu.units.packed import PackedDots

UNITS: dict[str, type[Unit]] = {
    unit.name: unit
    for unit in (Wgmma, PersistentWgmma, MmaSync, Cooperative, Direct, Mfma, Wmma, PackedDots, Fma)
}
