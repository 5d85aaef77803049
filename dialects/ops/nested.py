"""Operators that run submodules: fused groups and control flow. `measure` is here too, since
like a branch or a loop it makes the host wait for the device.

A submodule captures nothing. The instruction's inputs bind to its parameters in sorted name order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dotfuse.dialects.dims import Dim, dims_in
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.evaluate import assign, call, current_sizes
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import Measuring, Operator, require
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


def _lens_of(shapes: Sequence[Shape]) -> list[int]:
    return [length for shape in shapes for length in shape.lens]


def _outlines(shapes: Sequence[Shape]) -> list[tuple[DType, int]]:
    return [(shape.dtype, shape.rank) for shape in shapes]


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
class Measure(Measuring, name="measure"):
    """Gives each dimension in `lengths` the size that its entry of the input has. It has no result.

    A size outside the dimension's range is an error.
    """

    traits = Trait.NEEDS_NO_KERNEL
    lengths: tuple[int, ...]

    def assigned(self) -> dict[Dim, int]:
        """For each dimension, the position of its size in the input."""
        return {dim: position for position, dim in enumerate(self.defined)}

    def infer(self, counts: Shape) -> Shape:
        self.check_lengths()
        expected = Shape(DType.I64, [len(self.lengths)])
        require(self.lengths and counts == expected, "it needs an i64 vector, with a length each")
        return Shape.tuple_of(())

    def compute(self, counts: Array) -> tuple[()]:
        assign({dim: int(counts[position]) for dim, position in self.assigned().items()})
        return ()


def differences(modules: Sequence[Module]) -> list[tuple[int, ...]]:
    """The distinct pairs of lengths for which an `if` with these branches needs a dimension.

    A length that a branch measures means nothing outside it, so it differs even from itself.
    """
    inner = {dim for module in modules for dim in module.measured_dims}
    pairs = zip(*(_lens_of(module.get_output_shapes()) for module in modules), strict=True)
    return list({(a, b): None for a, b in pairs if a != b or not inner.isdisjoint(dims_in([a]))})


@dataclass(frozen=True)
class If(Measuring, name="if"):
    """Runs the first submodule on the other inputs if the condition holds, else the second.

    `lengths` has a new dimension for each axis on which their results differ, in order. Axes with
    the same two lengths share one.
    """

    traits = Trait.NEEDS_NO_KERNEL
    lengths: tuple[int, ...] = ()

    def assigned(self, modules: Sequence[Module], branch: int) -> dict[Dim, int]:
        """What each dimension is once the branch at this position has run."""
        pairs = zip(self.defined, differences(modules), strict=True)
        return {dim: pair[branch] for dim, pair in pairs}

    def infer(self, condition: Shape, *inputs: Shape, modules: Sequence[Module]) -> Shape:
        self.check_lengths()
        require(condition == _FLAG, "the condition must be a bool scalar")
        require(len(modules) == 2, "needs two submodules")
        if_true, if_false = (_results(module, inputs) for module in modules)
        complaint = f"one branch gives {if_true} and the other {if_false}"
        require(_outlines(if_true) == _outlines(if_false), complaint)
        pairs = differences(modules)
        require(len(pairs) == len(self.lengths), f"{complaint}; it needs {len(pairs)} length(s)")
        dims = dict(zip(pairs, self.lengths, strict=True))
        return Shape.tuple_of(
            a.with_lens(dims.get(pair, pair[0]) for pair in zip(a.lens, b.lens, strict=True))
            for a, b in zip(if_true, if_false, strict=True)
        )

    def refitted(self, shape: Shape, modules: Sequence[Module]) -> tuple[Operator, dict[str, int]]:
        """Branches may have come to agree on an axis, or two pairs of lengths to be the same."""
        differing = differences(modules)
        kept, known = dict[tuple[int, ...], int](), dict[str, int]()
        pairs = zip(*(_lens_of(module.get_output_shapes()) for module in modules), strict=True)
        for dim, pair in zip(_lens_of(shape.parts), pairs, strict=True):
            if isinstance(dim, Dim) and dim in self.defined:
                length = kept.setdefault(pair, dim) if pair in differing else pair[0]
                known |= {} if length is dim else {dim.name: length}
        return If(tuple(kept.values())), known

    def compute(
        self, condition: Array, *inputs: Array, modules: Sequence[Module], context: object
    ) -> tuple[Array, ...]:
        branch = 0 if condition else 1
        results = call(modules[branch], inputs, context)
        self.note_branch(modules, branch)
        return tuple(results)

    def note_branch(self, modules: Sequence[Module], branch: int) -> None:
        """Tells the evaluator that this branch has run."""
        if self.lengths:
            assign({d: current_sizes()[n] for d, n in self.assigned(modules, branch).items()})


@dataclass(frozen=True)
class Loop(Measuring, name="loop"):
    """Runs its submodule while a condition holds, and gives the last carried values.

    The inputs are the first condition, the `carried` initial values, then values that stay fixed.
    The submodule takes all but the condition, and returns the next condition and carried values.

    `lengths` are dimensions of the submodule's carried parameters. The initial values give them
    their sizes, and then each trip's results do, all at once. The loop's results have the last.
    """

    traits = Trait.NEEDS_NO_KERNEL
    carried: int
    lengths: tuple[int, ...] = ()
    trips: int | None = None
    """A promise that the conditions come to so many trips, so that a plan need not read them."""

    def assigned(self, modules: Sequence[Module], given: Sequence[Shape]) -> dict[Dim, int]:
        """What each dimension is when the carried values have these shapes."""
        pairs = zip(_lens_of(self._state(modules)), _lens_of(given), strict=False)
        return {n: length for n, length in pairs if isinstance(n, Dim) and n in self.defined}

    def infer(self, condition: Shape, *inputs: Shape, modules: Sequence[Module]) -> Shape:
        self.check_lengths()
        require(condition == _FLAG, "the condition must be a bool scalar")
        state, initial = self._state(modules), inputs[: self.carried]
        require(self._fits(modules, initial), f"the initial values must fit {state}")
        given = _results(modules[0], [*state, *inputs[self.carried :]])
        gives_state = given[:1] == [_FLAG] and self._fits(modules, given[1:])
        require(gives_state, f"the body must give {[_FLAG, *state]}")
        return Shape.tuple_of(state)

    def compute(
        self, condition: Array, *inputs: Array, modules: Sequence[Module], context: object
    ) -> tuple[Array, ...]:
        carried, fixed = list(inputs[: self.carried]), inputs[self.carried :]
        self.note_state(modules, carried)
        while condition:
            condition, *carried = call(modules[0], [*carried, *fixed], context)
            self.note_state(modules, carried)
        return tuple(carried)

    def note_state(self, modules: Sequence[Module], carried: Sequence[Array]) -> None:
        """Tells the evaluator that these are now the carried values."""
        if self.lengths:
            assign(self.assigned(modules, [Shape.of(x) for x in carried]))

    def _state(self, modules: Sequence[Module]) -> list[Shape]:
        return [x.shape.standard() for x in _only(modules).bound_parameters[: self.carried]]

    def _fits(self, modules: Sequence[Module], given: Sequence[Shape]) -> bool:
        sizes = {dim.name: length for dim, length in self.assigned(modules, given).items()}
        expected = [shape.with_dims(sizes) for shape in self._state(modules)]
        return len(sizes) == len(self.lengths) and expected == list(given)
