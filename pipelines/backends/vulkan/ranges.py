"""Division and square roots for every operand, where Vulkan defines them only for some."""

from __future__ import annotations

import math

from iree.compiler import ir

from dotfuse.lowering.kernels.vectors import lanes_in, with_lanes
from dotfuse.lowering.number import Number
from dotfuse.pipelines.backends.vulkan.syntax import emit

_LEAST_DIVISOR, _GREATEST_DIVISOR = 2.0**-126, 2.0**126
"""Between these, an f32 quotient is within 2.5 ulps. A GPU multiplies by the reciprocal."""


def correct_quotients(ops: list[ir.Operation]) -> None:
    """Scales the divisor into range. One Newton step then removes the error, which moves ties."""
    for op in ops:
        if op.name == "spirv.FDiv" and isinstance(Number(op.result).element, ir.F32Type):
            kind = op.result.type
            with ir.InsertionPoint(op):
                dividend, divisor = _in_range(*op.operands)
                rough = emit("FDiv", kind, dividend, divisor)
                rest = emit("GL.Fma", kind, emit("FNegate", kind, rough), divisor, dividend)
                exact = emit("FAdd", kind, rough, emit("FDiv", kind, rest, divisor))
                # At an infinity the step gives NaN, and at a zero it may lose the sign.
                op.result.replace_all_uses_with(_where(exact, "NotEqual", rough, exact, rough))
            op.erase()


def define_roots(ops: list[ir.Operation]) -> None:
    """A root of a negative number is undefined, and so is the inverse root of zero."""
    for op in ops:
        if op.name in ("spirv.GL.Sqrt", "spirv.GL.InverseSqrt"):
            (x,), kind = op.operands, op.result.type
            with ir.InsertionPoint(op):
                root, zero = emit(op.name.removeprefix("spirv."), kind, x), _like(x, 0)
                if op.name == "spirv.GL.InverseSqrt":
                    root = _where(x, "Equal", zero, emit("FDiv", kind, _like(x, 1), x), root)
                root = _where(x, "LessThan", zero, _like(x, math.nan), root)
            op.result.replace_all_uses_with(root)
            op.erase()


def _in_range(dividend: ir.Value, divisor: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Both times one power of two. The dividend leaves f32's range only if the quotient does."""
    size = emit("GL.FAbs", divisor.type, divisor)
    scale = _like(size, 1)
    scale = _where(size, "GreaterThan", _like(size, _GREATEST_DIVISOR), _like(size, 0.25), scale)
    scale = _where(size, "LessThan", _like(size, _LEAST_DIVISOR), _like(size, 2.0**24), scale)
    return emit("FMul", size.type, dividend, scale), emit("FMul", size.type, divisor, scale)


def _where(a: ir.Value, relation: str, b: ir.Value, chosen: ir.Value, other: ir.Value) -> ir.Value:
    """No relation holds of a NaN."""
    flags = with_lanes(ir.IntegerType.get_signless(1), lanes_in(a))
    return emit("Select", chosen.type, emit(f"FOrd{relation}", flags, a, b), chosen, other)


def _like(value: ir.Value, number: float) -> ir.Value:
    constant = ir.FloatAttr.get(Number(value).element, float(number))
    if isinstance(value.type, ir.VectorType):
        constant = ir.DenseElementsAttr.get_splat(value.type, constant)
    return emit("Constant", value.type, value=constant)
