"""Adds an operator, its lowering and a pass from outside the package, and compiles with them."""

from dataclasses import dataclass

import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, math

import dotfuse as df


@dataclass(frozen=True)
class Softsign(df.Elementwise, name="softsign"):
    """x / (offset + |x|)"""

    offset: float = 1.0

    def infer(self, x: df.Shape) -> df.Shape:
        if not x.dtype.is_float:
            raise df.ShapeError("is defined on floats only")
        return x

    def compute(self, x: np.ndarray) -> np.ndarray:
        return x / (self.offset + np.abs(x))


@df.register_lowering(Softsign)
def lower_softsign(op: Softsign, x: ir.Value) -> ir.Value:
    """`x` is a scalar, or a vector of them."""
    is_vector = isinstance(x.type, ir.VectorType)
    offset = ir.FloatAttr.get(x.type.element_type if is_vector else x.type, op.offset)
    offsets = ir.DenseElementsAttr.get_splat(x.type, offset) if is_vector else offset
    return arith.divf(x, arith.addf(arith.constant(x.type, offsets), math.absf(x)))


class TanhToSoftsign:
    name = "tanh_to_softsign"

    def apply(self, module: df.Module) -> None:
        for instruction in module:
            if instruction.name == "tanh":
                instruction.replace(Softsign())


program = df.parse_text("""
    x = @param:x -> f32[1,2]
    w = @literal{1, 0, 3, 0, 1, -2} -> f32[2,3]
    y = dot(x, w)
    z = tanh(y)
""")
program.apply([TanhToSoftsign()])
print(df.read_stage(program, "fused", "cpu"))

executable = df.compile(program, "cpu")
print(executable.run({"x": [[1.0, 3.0]]})[0])
print(df.verify(program, compiled=executable))
