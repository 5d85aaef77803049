"""For each element of a result, the values that a correct implementation may give.

The program is run in several ways that are all correct: by the reference, with subnormals flushed,
and in f64 with a noise of a few roundings. Where they agree that an element is NaN, or one of the
infinities, it must be that. Where all are finite it must lie near them. Otherwise a step overflowed
that more precision would have saved, and the element is free.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

import dotfuse as df
from dotfuse.dialects.ir.builtins import Literal, Parameter
from dotfuse.dialects.ir.evaluate import compute
from dotfuse.dialects.ops.linear import Contraction
from tests.fuzz.rounding import ROUNDING

T = df.DType
_SUMS = {"dot", "convolution", "reduce_sum", "reduce_mean", "pooling"}
_NOISY_INPUTS = {*_SUMS, "quantizelinear"}
_NOISY_RESULTS = {"add", "sub", "mul", "div", "pow", "recip", "erf", "softmax", "dequantizelinear"}
_SALTS = (0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93)
_MARGIN = 3
"""How many times further than any noisy run an element may stray."""


@dataclass
class Envelope:
    low: np.ndarray
    high: np.ndarray
    free: np.ndarray

    def excludes(self, got):
        got = got.astype(np.float64)
        inside = (self.low <= got) & (got <= self.high) | np.isnan(got) & np.isnan(self.low)
        return ~(inside | self.free)


def envelopes(module, inputs):
    """One for each result."""
    with np.errstate(all="ignore"):
        plain = [_run(module, inputs, step) for step in (compute, _flushing, _summing_in_f32)]
        noisy = [_run(module, inputs, _Noisy(salt, sign)) for salt in _SALTS for sign in (1, -1)]
        runs = (np.array(each, np.float64) for each in zip(*plain, *noisy, strict=True))
        return [
            _around(each, len(noisy), result.shape.dtype)
            for each, result in zip(runs, module.results, strict=True)
        ]


def _around(runs, noisy, dtype):
    finite = np.isfinite(runs).all(0)
    agreed = (runs == runs[0]).all(0) | np.isnan(runs).all(0)
    margin = np.where(finite, _MARGIN * np.ptp(runs[-noisy:], 0) / 2, 0)
    if dtype.is_float:
        margin += (margin > 0) * float(ml_dtypes.finfo(dtype.numpy).smallest_subnormal)
    return Envelope(runs.min(0) - margin, runs.max(0) + margin, ~(finite | agreed))


def _run(module, inputs, step):
    values = {}
    for found in list(module)[:-1]:
        if isinstance(found.op, Parameter | Literal):
            values[found] = inputs[found.op.parameter] if found.literal is None else found.literal
        else:
            values[found] = np.asarray(step(found, [values[x] for x in found.inputs]))
    return [values[result] for result in module.results]


def _flushing(instruction, operands):
    """As a device whose f32 arithmetic has no subnormals."""

    def flushed(x):
        if T.of(x.dtype) not in (T.F32, T.BF16):
            return x
        return np.where(np.abs(x) < np.finfo(np.float32).tiny, np.copysign(0, x), x).astype(x.dtype)

    return flushed(compute(instruction, list(map(flushed, operands))))


def _summing_in_f32(instruction, operands):
    """A sum whose finite terms could overflow f32 in some order may be anything: NaN stands in."""
    value = compute(instruction, operands)
    if instruction.name not in _SUMS or not instruction.shape.dtype.is_float or _picks(instruction):
        return value
    sizes = [np.abs(np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)) for x in operands]
    count = 1 if isinstance(instruction.op, Contraction) else sizes[0].size / value.size
    overflows = instruction.op.compute(*sizes) * max(count, 1) > T.F32.limits[1]
    return np.where(overflows, np.nan, value).astype(value.dtype)


def _picks(instruction):
    return instruction.name == "pooling" and instruction.op.mode == "max"


@dataclass
class _Noisy:
    """Equal values get equal noise, as they would round alike."""

    salt: int
    sign: int

    def __call__(self, instruction, operands):
        name, dtype = instruction.name, instruction.shape.dtype
        operands = [x.astype(np.float64) if T.of(x.dtype).is_float else x for x in operands]
        if name in _NOISY_INPUTS and not _picks(instruction):
            count = 2 if isinstance(instruction.op, Contraction) else 1
            operands[:count] = (
                self._shaken(x, instruction.inputs[0].shape.dtype) for x in operands[:count]
            )
        value = np.asarray(instruction.op.compute(*operands))
        if not dtype.is_float or name in ("convert", "quantizelinear"):  # The model asks for these.
            return value.astype(dtype.numpy)
        if isinstance(instruction.op, Contraction):  # A sum of products may be either zero.
            value = np.where(value == 0, self.sign * 0.0, value)
        rounds = name in _NOISY_RESULTS | _SUMS and not _picks(instruction)
        return self._shaken(value, dtype) if rounds else value

    def _shaken(self, x, dtype):
        if not dtype.is_float:
            return x
        bits = np.asarray(x, np.float64).view(np.uint64)
        mixed = (bits ^ bits >> 29) * np.uint64(self.salt)
        drawn = (mixed >> 40) / 2.0**23 - 1
        return x * (1 + self.sign * ROUNDING[dtype] * (drawn + np.copysign(1, drawn)))
