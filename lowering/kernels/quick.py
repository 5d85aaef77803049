"""Functions of f32 by a GPU's special function unit: a few ulps off, and several times as fast."""

from __future__ import annotations

import math

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.device import Device
from dotfuse.dialects.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx, vectors


def exp(device: Device, x: ir.Value) -> ir.Value:
    if device.api == "vulkan":
        # IREE would replace math.exp by a polynomial.
        return ir.Operation.create("spirv.GL.Exp", [x.type], [x]).result
    lanes = vectors.lanes_in(x)
    power = arith.mulf(x, vectors.spread(scalar.constant(math.log2(math.e), DType.F32), lanes))
    return vectors.by_lane(lanes, lambda lane: ptx.approximate("ex2", vectors.lane_of(power, lane)))
