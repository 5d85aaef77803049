"""Narrowing values as early, and widening them as late, as gives the same result.

Whatever then lies between a narrowing and a widening is stored and moved in the narrow type.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import maximum, surely
from dotfuse.dialects.ir.builtins import Parameter, Return
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Convert, DequantizeLinear, QuantizeLinear
from dotfuse.dialects.ops.movement import Concat, Pad
from dotfuse.dialects.ops.views import Reshape, Slice, Transpose
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.pipelines.passes.magnitudes import largest
from dotfuse.pipelines.passes.matching import number_of, scalar_of, source_of
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rebuild, rule
from dotfuse.pipelines.passes.simplify import SIMPLIFYING_RULES


def _size_change(recoding: Instruction) -> int:
    """Bytes gained by a change of float type, or a quantization that is one for all elements."""
    if not recoding.op.has(Trait.ENCODES | Trait.DECODES):
        return 0
    x, *constants = recoding.inputs
    if isinstance(recoding.op, Convert):
        uniform = x.shape.dtype.is_float and recoding.shape.dtype.is_float
    else:
        numbers = [number_of(constant) for constant in constants]
        uniform = None not in numbers and 0 < (numbers[0] or 0) < np.inf
    return recoding.shape.dtype.size - x.shape.dtype.size if uniform else 0


def _constants(recoding: Instruction) -> list[Array]:
    return [scalar for x in recoding.inputs[1:] if (scalar := scalar_of(x)) is not None]


def _recode(build: Builder, recoding: Instruction, x: Instruction) -> Instruction:
    spread = (build.broadcast(build.literal(c), x.shape.lens) for c in _constants(recoding))
    return rebuild(build, recoding, x, *spread)


def _picks_elements(value: Instruction) -> bool:
    """Whether this is a max pooling that is sure to find an element in every window."""
    if not isinstance(value.op, Pooling) or value.op.mode != "max":
        return False
    axes = value.op.window(value.inputs[0].shape)
    return all(
        a.dilation == 1 and surely(a.length > 0) and surely(maximum(a.before, a.after) < a.taps)
        for a in axes
    )


@rule(Trait.ENCODES)
def narrow_early(root: Instruction, build: Builder) -> Replacement:
    """narrow(move(x)) -> move(narrow(x)), for views, pad, concat and max pooling"""
    moved = root.inputs[0]
    if _size_change(root) >= 0:
        return None
    op = moved.op
    if isinstance(op, Slice) and isinstance(source_of(moved).op, Parameter):
        return None
    if not isinstance(op, Reshape | Transpose | Slice):
        # NaN wins a maximum, but not once it is quantized.
        pools = _picks_elements(moved) and root.shape.dtype.is_integer
        pools = pools and largest(moved.inputs[0]) < np.inf
        if moved.user_count > 1 or not (pools or isinstance(op, Pad | Concat)):
            return None
    if isinstance(op, Pad):
        with np.errstate(all="ignore"):
            fill = root.op.compute(np.array(op.value, moved.shape.dtype.numpy), *_constants(root))
        op = replace(op, value=fill.item())
    return rebuild(build, moved, *(_recode(build, root, x) for x in moved.inputs), op=op)


@rule(Reshape, Transpose, Slice, Pooling)
def widen_late(root: Instruction, build: Builder) -> Replacement:
    """move(widen(x)) -> widen(move(x)), for views and max pooling"""
    (widened,) = root.inputs
    if _size_change(widened) <= 0 or all(isinstance(user.op, Return) for user in root.users):
        return None
    stored = widened.inputs[0]
    if isinstance(root.op, Pooling) and not (
        _picks_elements(root) and stored.shape.dtype.is_integer
    ):
        return None
    return _recode(build, widened, build(root.op, stored))


@rule(QuantizeLinear)
def drop_requantization(root: Instruction, build: Builder) -> Replacement:
    """quantizelinear(dequantizelinear(x)) -> x, if every value of its type comes back the same"""
    widened, dtype = root.inputs[0], root.shape.dtype
    if not isinstance(widened.op, DequantizeLinear) or widened.inputs[0].shape.dtype is not dtype:
        return None
    if not (dtype.is_integer and dtype.size == 1 and _size_change(widened) and _size_change(root)):
        return None
    lowest, highest = dtype.limits
    values = np.arange(lowest, highest + 1).astype(dtype.numpy)
    with np.errstate(all="ignore"):
        real = widened.op.compute(values, *_constants(widened)).astype(widened.shape.dtype.numpy)
        same = np.array_equal(root.op.compute(real, *_constants(root)), values)
    return widened.inputs[0] if same else None


def narrow_storage() -> Rewrite:
    rules = (drop_requantization, narrow_early, widen_late)
    return Rewrite("narrow_storage", (*SIMPLIFYING_RULES, *rules))
