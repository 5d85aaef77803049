"""Operators that run submodules: fused groups and control flow.

A submodule captures nothing. The instruction's inputs bind to its parameters in sorted name order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.evaluate import call
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Operator, require
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait

_FLAG = Shape(DType.BOOL)


def _results(module: Module, inputs: Sequence[Shape]) -> list[Shape]:
    taken = [parameter.shape.standard() for parameter in module.bound_parameters]
    require(taken == list(inputs), f"module '{module.name}' takes {taken}")
    return module.get_output_shapes()


def _only(modules: Sequence[Module]) -> Module:
    require(len(modules) == 1, "needs one submodule")
    return modules[0]


def _one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else Shape.tuple_of(shapes)


@dataclass(frozen=True)
class GetTupleElem(Operator, name="get_tuple_elem"):
    traits = Trait.NEEDS_NO_KERNEL | Trait.KEEPS_RANGE
    index: int = 0
    takes_tuples = True

    def infer(self, x: Shape) -> Shape:
        require(0 <= self.index < len(x.parts), f"there is no element {self.index}")
        return x.parts[self.index]

    def compute(self, x: tuple[Array, ...]) -> Array:
        return x[self.index]

    def output_alias(self) -> int:
        return 0


@dataclass(frozen=True)
class Pointwise(Operator, name="pointwise"):
    """Applies a submodule of elementwise operators on scalars to each element of the inputs."""

    def infer(self, first: Shape, *rest: Shape, modules: Sequence[Module]) -> Shape:
        require(all(x.lens == first.lens for x in rest), "lengths differ; broadcast first")
        scalars = _results(_only(modules), [x.with_lens(()) for x in (first, *rest)])
        return _one_or_tuple([scalar.with_lens(first.lens) for scalar in scalars])

    def compute(self, *inputs: Array, modules: Sequence[Module]) -> Any:
        results = [np.broadcast_to(x, inputs[0].shape) for x in call(modules[0], inputs)]
        return results[0] if len(results) == 1 else tuple(results)


@dataclass(frozen=True)
class MlirOp(Operator, name="mlir_op"):
    """A group of operators on tensors that becomes one dispatch. `op` is the group's root."""

    traits = Trait.NEEDS_NO_KERNEL
    op: Operator

    def infer(self, *inputs: Shape, modules: Sequence[Module]) -> Shape:
        return _one_or_tuple(_results(_only(modules), inputs))

    def compute(self, *inputs: Array, modules: Sequence[Module], context: object) -> Any:
        results = call(modules[0], inputs, context)
        return results[0] if len(results) == 1 else tuple(results)


@dataclass(frozen=True)
class If(Operator, name="if"):
    """Runs the first submodule on the other inputs if the condition holds, else the second."""

    traits = Trait.NEEDS_NO_KERNEL

    def infer(self, condition: Shape, *inputs: Shape, modules: Sequence[Module]) -> Shape:
        require(condition == _FLAG, "the condition must be a bool scalar")
        require(len(modules) == 2, "needs two submodules")
        if_true, if_false = (_results(module, inputs) for module in modules)
        require(if_true == if_false, f"one branch gives {if_true} and the other {if_false}")
        return Shape.tuple_of(if_true)

    def compute(
        self, condition: Array, *inputs: Array, modules: Sequence[Module], context: object
    ) -> tuple[Array, ...]:
        return tuple(call(modules[0 if condition else 1], inputs, context))


@dataclass(frozen=True)
class Loop(Operator, name="loop"):
    """Runs its submodule while a condition holds, and gives the last carried values.

    The inputs are the first condition, the `carried` initial values, then values that stay fixed.
    The submodule takes all but the condition, and returns the next condition and carried values.
    """

    traits = Trait.NEEDS_NO_KERNEL
    carried: int

    def infer(self, condition: Shape, *inputs: Shape, modules: Sequence[Module]) -> Shape:
        require(condition == _FLAG, "the condition must be a bool scalar")
        expected = [_FLAG, *inputs[: self.carried]]
        require(_results(_only(modules), inputs) == expected, f"the body must give {expected}")
        return Shape.tuple_of(expected[1:])

    def compute(
        self, condition: Array, *inputs: Array, modules: Sequence[Module], context: object
    ) -> tuple[Array, ...]:
        carried, fixed = list(inputs[: self.carried]), inputs[self.carried :]
        while condition:
            condition, *carried = call(modules[0], [*carried, *fixed], context)
        return tuple(carried)
