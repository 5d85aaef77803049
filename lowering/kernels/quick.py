"""Functions of f32 by a GPU's special function unit: a few ulps off, and several times as fast.

They serve where the value goes on, through continuous operators only, to be rounded to 16 bits.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.dialects import math as math_ops
from iree.compiler.dialects import rocdl

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.ir.builtins import Literal, Return
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.movement import Scatter
from dotfuse.lowering.kernels import ptx, vectors
from dotfuse.lowering.kernels.views import source_of
from dotfuse.lowering.number import Number

# log2(erfc(t)) / t on [0, 4]. erf is within 1e-6, and far closer in the tail that GELU cancels.
_LOG_ERFC = [-1.6279225, -0.91807401, -0.15020433, 0.031716672, -0.0041713435, 0.00024696761]
_ERFC_VANISHES = 8
"""Up to here, that polynomial keeps falling. It ends at an erfc of 2^-90."""
_MOST_SCALE = 1024


def tolerant_values(module: Module) -> set[Instruction]:
    """The floats in which an error of a few f32 ulps cannot show."""
    tolerant: set[Instruction] = set()
    for found in reversed(module):
        dtype = found.shape.dtype
        if dtype.is_narrow_float or dtype.value == "f32":
            rounded = dtype.is_narrow_float
            if all(
                rounded if _is_stored(user) else user in tolerant and user.op.has(Trait.CONTINUOUS)
                for user in found.users
            ) and (found.user_count or rounded):
                tolerant.add(found)
    return tolerant


def _is_stored(user: Instruction) -> bool:
    """Whether it returns its input, or widens it only so that it can be stored."""
    if user.name == "convert" and user.shape.dtype.value == "f32":
        return all(isinstance(x.op, Return | Scatter) for x in user.users)
    return isinstance(user.op, Return)


def exp(device: Device, x: Number) -> Number:
    return exp2(device, x * math.log2(math.e))


def exp2(device: Device, x: Number) -> Number:
    if device.can(Ability.PTX):
        return _by_lane("ex2.approx.ftz", x)
    if device.can(Ability.AMDGPU):
        return _by_amd_lane(rocdl.exp2, x)
    if not device.can(Ability.SPIRV):
        return Number(math_ops.exp((x * math.log(2)).value))
    # IREE would replace math.exp by a polynomial.
    return Number(ir.Operation.create("spirv.GL.Exp2", [x.value.type], [x.value]).result)


def divide(device: Device, a: Number, b: Number) -> Number:
    return _by_lane("div.full", a, b) if device.can(Ability.PTX) else a / b


def _sigmoid(device: Device, x: Number) -> Number:
    denominator = 1 + exp(device, -x)
    if device.can(Ability.AMDGPU):
        return _by_amd_lane(rocdl.rcp, denominator)
    return _by_lane("rcp.approx.ftz", denominator) if device.can(Ability.PTX) else 1 / denominator


def _tanh(device: Device, x: Number) -> Number:
    return (2 * _sigmoid(device, 2 * x) - 1).where(abs(x) < 1 / 128, x)


def _erf(device: Device, x: Number) -> Number:
    size = abs(x).at_most(4)
    result = (1 - exp2(device, size * size.polynomial(_LOG_ERFC, Number.fma))).with_sign_of(x)
    return result.where(size < 1 / 128, x * (2 / math.sqrt(math.pi)))


class Gelu(NamedTuple):
    """y (1 + erf(slope y)), where y is `scale` times `x`. It is cheaper whole than in its parts."""

    x: Instruction
    scale: float
    slope: float

    @staticmethod
    def of(product: Instruction) -> Gelu | None:
        """Exporters multiply the factors in any order."""
        outer, product = _apart_from_scale(product)
        for line, curve in _both_ways(product, "mul"):
            (a, x), (b, curve) = _apart_from_scale(line), _apart_from_scale(curve)
            for one, erf in _both_ways(curve, "add"):
                if _number(one) == 1 and erf.name == "erf":
                    inner, source = _apart_from_scale(erf.inputs[0])
                    scale = outer * a * b
                    is_moderate = all(1 / _MOST_SCALE < n < _MOST_SCALE for n in (scale, inner))
                    if source is x and is_moderate and inner / scale < _MOST_SCALE:
                        return Gelu(x, scale, inner / scale)
        return None

    def at(self, device: Device, x: Number) -> Number:
        """It is y + |y| - |y| erfc(slope |y|), which also gives the NaN of minus infinity."""
        y = x if self.scale == 1 else x * self.scale
        size = abs(y).at_most(_ERFC_VANISHES / self.slope)
        terms = [term * self.slope**power for power, term in enumerate(_LOG_ERFC, start=1)]
        erfc = exp2(device, size * size.polynomial(terms, Number.fma))
        return (-size).fma(erfc, y + abs(y))


def _both_ways(found: Instruction, name: str) -> list[Sequence[Instruction]]:
    return [found.inputs, found.inputs[::-1]] if found.name == name else []


def _apart_from_scale(value: Instruction) -> tuple[float, Instruction]:
    """A number, and the value that it multiplies to give this one."""
    for constant, rest in _both_ways(value, "mul"):
        if (number := _number(constant)) is not None:
            return number, rest
    return 1, value


def _number(value: Instruction) -> float | None:
    value = source_of(value)
    if isinstance(value.op, Literal) and value.shape.elements == 1:
        return float(value.op.value.item())
    return None


def _by_lane(instruction: str, *operands: Number) -> Number:
    def scalar(lane: int) -> ir.Value:
        return ptx.float_function(instruction, [vectors.lane_of(x.value, lane) for x in operands])

    return Number(vectors.by_lane(vectors.lanes_in(operands[0].value), scalar))


def _by_amd_lane(instruction: Callable[[ir.Type, ir.Value], ir.Value], x: Number) -> Number:
    scalars = (vectors.lane_of(x.value, lane) for lane in range(vectors.lanes_in(x.value)))
    return Number(vectors.pack([instruction(scalar.type, scalar) for scalar in scalars]))


FUNCTIONS: dict[str, Callable[..., Number]] = {
    "exp": exp,
    "div": divide,
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "erf": _erf,
}
