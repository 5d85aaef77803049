"""How far a correct implementation may be from the reference, found by nudging the inputs."""

import numpy as np

import dotfuse as df
from dotfuse.dialects.ops.numerics import for_arithmetic

T = df.DType
# The relative error of one inexact operator: half an ulp of a narrow float, dozens of an f32.
ROUNDING = {
    T.F64: 4e-6,
    T.F32: 4e-6,
    T.F16: 2.0**-11,
    T.BF16: 2.0**-8,
    T.F8E4M3FN: 2.0**-4,
    T.F8E4M3FNUZ: 2.0**-4,
    T.F8E5M2: 2.0**-3,
    T.F8E5M2FNUZ: 2.0**-3,
}
_LOOSEST = 0.2
"""Of the largest value. Both sides may err, so a result that is 40% off never passes."""
_ROUND_ON_THE_WAY = ("attention", "scatter")


class Rejected(Exception):
    """A rule drew something invalid, or so badly conditioned that it would test nothing."""


def bound_error(instruction, values, input_errors, rounds):
    """A bound on the error of any element. A result that is not a float must have none."""
    dtype, value = instruction.shape.dtype, values[instruction]
    operands = [_wide(values[x]) for x in instruction.inputs]
    if instruction.shape.is_tuple or not all(np.isfinite(x).all() for x in (value, *operands)):
        raise Rejected
    signs = np.random.default_rng(0)
    centre, error = _unrounded(instruction, operands), 0.0
    for position, (source, x) in enumerate(zip(instruction.inputs, operands, strict=True)):
        own = _inner_rounding(instruction, source.shape.dtype) * np.abs(x) if rounds else 0
        nudge = own + input_errors[position]
        if np.any(nudge):
            mixed = signs.choice((-1, 1), x.shape)
            moved = [
                [*operands[:position], np.asarray(x + sign * nudge), *operands[position + 1 :]]
                for sign in (1, -1, mixed, -mixed)
            ]
            error += np.max([_size(_unrounded(instruction, each) - centre) for each in moved])
    if not dtype.is_float:
        if error:
            raise Rejected
        return 0.0
    size = _size(centre)
    if rounds or instruction.name == "convert":
        error += ROUNDING[dtype] * max(size, 0.1)
    if not (size < min(1e4, dtype.limits[1] / 2) and error <= _LOOSEST * size):
        raise Rejected
    return float(error)


def _inner_rounding(instruction, dtype):
    """The error within an operator, as a share of its input. fp8 is computed in f32."""
    widened = dtype.is_float and dtype.size == 1 and instruction.name not in _ROUND_ON_THE_WAY
    return ROUNDING.get(T.F32 if widened else dtype, 0)


def _wide(x):
    return x.astype(np.float64) if T.of(x.dtype).is_float else for_arithmetic(x)


def _unrounded(instruction, operands):
    if instruction.name == "convert" and instruction.shape.dtype.is_float:
        return operands[0].astype(np.float64)
    return np.asarray(instruction.op.compute(*operands)).astype(np.float64)


def _size(x):
    return np.abs(x).max(initial=0)
