"""Operators that are defined by other operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims.requirements import record
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.evaluate import call
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, parameter_name
from dotfuse.dialects.ir.operator import Operator, require, signature_of
from dotfuse.dialects.ir.shape import Shape


class Composite(Operator):
    """An `Operator` that is defined by other operators, and so needs no lowering.

    Define `expand`. The result's shape, its value and its compiled code all follow from that.
    """

    def expand(self, *build_and_inputs: Any, **extras: Any) -> Instruction:
        """Override this as `expand(self, build, *inputs)`, and return the result's instruction.

        `build` is a `Builder`, with which you add the same computation in simpler operators.
        """
        raise NotImplementedError(f"operator '{self.name}' has no expansion")

    def infer(self, *inputs: Any, **extras: Any) -> Shape:
        fewest, most, _ = signature_of(type(self).expand)
        require(fewest <= len(inputs) + 1 <= most, f"takes {fewest - 1} input(s)")
        expansion = self.expansion(inputs)
        for condition in expansion.requirements:
            record(condition)
        return expansion.get_output_shapes()[0]

    def compute(self, *inputs: Any, **extras: Any) -> Array:
        return call(self.expansion([Shape.of(x) for x in inputs]), inputs)[0]

    def expansion(self, shapes: Sequence[Shape]) -> Module:
        """Its definition for inputs of these shapes."""
        module = Module(self.name)
        inputs = [module.add_parameter(parameter_name("x", i), s) for i, s in enumerate(shapes)]
        module.add_return([self.expand(Builder(module), *inputs)])
        return module
