"""What the passes must know of the GPU's kernels, without loading MLIR."""

from __future__ import annotations

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.movement import Concat

THIN_ROWS = 4
"""The most rows that the thin kernel serves."""
THIN_TYPES = (DType.F16, DType.BF16, DType.F32)
PATCH_CHANNELS = 4
"""The most channels that `gpu/patches.py` serves."""
_PATCH_SIDE = 8
_MOST_JOINED = 4
_HALVES_IN_A_WORD = 8


def is_patch_convolution(root: Instruction) -> bool:
    """Whether it has the shape and type for `gpu/patches.py`, which also needs constant weights."""
    op = root.op
    if not isinstance(op, Convolution) or not op.channels_last or op.group > 1:
        return False
    x, weights = (value.shape for value in root.inputs)
    if x.rank != 4 or weights.is_open or is_open(*op.stride, *op.dilation, *op.padding):
        return False
    axes = op.window(x, weights)
    is_small = all(
        a.dilation == 1 and a.stride <= min(a.taps, 4) <= a.taps <= _PATCH_SIDE for a in axes
    )
    is_thin = weights.lens[-1] <= PATCH_CHANNELS and x.dtype in (DType.F16, DType.BF16)
    return is_small and is_thin and axes[-1].stride % 2 == 0


def multiplies_patches(device: Device, dtype: DType) -> bool:
    """Whether it has a matrix unit that `gpu/patches.py` can use."""
    sides = [
        max(x.m, x.n, x.k)
        for x in device.matrix_shapes
        if x.operand is dtype and x.accumulator is DType.F32
    ]
    is_cooperative = device.can(Ability.SPIRV) and max(sides, default=0) in (8, 16)
    return is_cooperative or device.can(Ability.WARP_MATRICES)


def joins_words(value: Instruction) -> bool:
    """Whether it is a concat of a few 16-bit images along their channels, in whole words."""
    shape = value.shape
    if not isinstance(value.op, Concat) or shape.axis(value.op.axis) != shape.rank - 1:
        return False
    widths = [x.shape.lens[-1] for x in value.inputs]
    is_few = len(widths) <= _MOST_JOINED and not is_open(*widths)
    return is_few and shape.dtype.size == 2 and all(n % _HALVES_IN_A_WORD == 0 for n in widths)
