"""Submodules that read the values around them, as branches and loops do in MIGraphX.

A submodule of ours reads only its parameters. So an outer value gets a parameter as its stand-in,
and the instruction that runs the submodule passes the value as one more input.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.errors import InputError, ShapeError, UnsupportedError
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module, parameter_name
from dotfuse.dialects.ir.shape import Shape
from dotfuse.tools.migraphx import operators


@dataclass(frozen=True)
class Body:
    """A module as a script builds it. Running it from an instruction leaves it as it is."""

    module: Module
    is_main: bool = field(default=False, compare=False)
    stand_ins: dict[Instruction, Instruction] = field(default_factory=dict, compare=False)
    """By outer value, the parameter that takes its place."""

    @property
    def parameters(self) -> dict[str, Instruction]:
        """Those that the script added, in its order."""
        own = (x for x in self.module if x not in self.stand_ins.values())
        return {x.op.parameter: x for x in own if isinstance(x.op, Parameter)}

    def local(self, value: Instruction) -> Instruction:
        """The value as this module may use it. A literal is copied, so that it stays a constant."""
        if value in self.module:
            return value
        if value.literal is not None:
            return self.module.add_literal(value.literal)
        if self.is_main:
            raise InputError(
                f"main cannot read {value.describe()}, which is in another module; a module "
                "reads only its own values and those of the modules around it"
            )
        if value not in self.stand_ins:
            name = f"@outer{len(self.stand_ins)}"
            self.stand_ins[value] = self.module.add_parameter(name, value.shape.standard())
        return self.stand_ins[value]

    def add(
        self,
        name: str,
        attributes: Mapping[str, Any],
        arguments: Sequence[Instruction],
        bodies: Sequence[Body],
    ) -> Instruction:
        """Adds an operator of MIGraphX's, whose arguments and bodies may use outer values."""
        if name == "get_tuple_elem" and arguments and (outer := arguments[0].module) is not None:
            # A tuple cannot be passed in, so its element is taken where the tuple is.
            before = None if outer is self.module else outer.after(arguments[0])
            return operators.add(Builder(outer, before), name, attributes, arguments)
        build, inputs = Builder(self.module), list(map(self.local, arguments))
        if name == "loop" and "carried" not in attributes:
            return _Loop(self, bodies, inputs, **attributes).add()
        names = {key: x.shape for body in bodies for key, x in body.parameters.items()}
        if not any(body.stand_ins or body.parameters.keys() != names.keys() for body in bodies):
            return operators.add(build, name, attributes, inputs, [x.module for x in bodies])
        outer_values = list({x: None for body in bodies for x in body.stand_ins})
        shapes = [*(names[key] for key in sorted(names)), *(x.shape for x in outer_values)]
        closed = []
        for body in bodies:
            inner, taken = self.submodule_for(body, shapes)
            given = dict(zip([*sorted(names), *outer_values], taken, strict=True))
            inner.module.add_return(body.inline(inner, given))
            closed.append(inner.module)
        return operators.add(
            build, name, attributes, [*inputs, *map(self.local, outer_values)], closed
        )

    def submodule_for(
        self, body: Body, shapes: Sequence[Shape]
    ) -> tuple[Builder, list[Instruction]]:
        """A builder for a new submodule, and its parameters. A body may be used more than once."""
        inner = Module(f"{self.module.name}:{body.module.name}{len(self.module)}")
        named = ((parameter_name("x", i), shape.standard()) for i, shape in enumerate(shapes))
        return Builder(inner), [inner.add_parameter(*item) for item in named]

    def inline(self, build: Builder, given: Mapping[Any, Instruction]) -> list[Instruction]:
        """`given` has a value for each parameter's name, and for each outer value that it reads."""
        keys = {x: key for key, x in (*self.parameters.items(), *self.stand_ins.items())}
        bound = [_fitted(build, given[keys[x]], x.shape) for x in self.module.bound_parameters]
        return build.inline(self.module, bound)


class _Loop:
    """MIGraphX's `loop`, which takes the most trips to make, a condition and the first state.

    Its body takes the trip's number, the condition and the state. It gives the next condition,
    the next state, and values to stack. Ours carries the state, the stacks and the trip's number.
    """

    def __init__(
        self,
        host: Body,
        bodies: Sequence[Body],
        inputs: Sequence[Instruction],
        max_iterations: int = 10,
        scan_output_directions: Sequence[int] = (),
        **unknown: Any,
    ) -> None:
        if unknown:
            raise ShapeError(f"loop has no attribute '{next(iter(unknown))}'")
        if max_iterations < 1:
            raise ShapeError(f"a loop's max_iterations must be 1 or more, not {max_iterations}")
        if any(scan_output_directions):
            raise UnsupportedError("a loop that stacks in reverse is not supported; use `reverse`")
        if len(bodies) != 1 or not 2 <= len(inputs) == len(bodies[0].parameters):
            raise ShapeError(
                "loop takes a trip count, a condition, its state and one module, which must have "
                "a parameter for each of those inputs"
            )
        self._host, self._body, self._rows = host, bodies[0], max_iterations
        self._count, self._condition, *self._state = inputs
        if len(self._body.module.results) <= len(self._state):
            raise ShapeError("a loop's body must return a condition and then the next state")
        self._emitted = [x.shape for x in self._body.module.results[1 + len(self._state) :]]

    def add(self) -> Instruction:
        build = Builder(self._host.module)
        zero, count = build.literal(np.zeros((), np.int64)), _scalar(build, self._count, DType.I64)
        stacks = [
            build.broadcast(build.convert(zero, x.dtype), (self._rows, *x.lens))
            for x in self._emitted
        ]
        carried = [*self._state, *stacks, zero]
        inputs = [*carried, count, *map(self._host.local, self._body.stand_ins)]
        first = _goes_on(build, self._condition, zero, count)
        trip = self._trip([x.shape for x in inputs])
        return build("loop", first, *inputs, modules=[trip], carried=len(carried))

    def _trip(self, shapes: Sequence[Shape]) -> Module:
        build, taken = self._host.submodule_for(self._body, shapes)
        states, stacks = len(self._state), len(self._emitted)
        state, stacked = taken[:states], taken[states : states + stacks]
        index, count, *outer = taken[states + stacks :]
        number, flag, *_ = (x.shape.dtype for x in self._body.parameters.values())
        true = build.literal(np.ones((), flag.numpy))
        arguments = [build.convert(index, number), true, *state, *outer]
        keys = [*self._body.parameters, *self._body.stand_ins]
        again, *results = self._body.inline(build, dict(zip(keys, arguments, strict=True)))
        following = build.elementwise("add", index, 1)
        build.module.add_return(
            [
                _goes_on(build, again, following, count),
                *(_fitted(build, new, old.shape) for new, old in zip(results, state, strict=False)),
                *(
                    self._with_row(build, stack, index, row)
                    for stack, row in zip(stacked, results[states:], strict=True)
                ),
                following,
            ]
        )
        return build.module

    def _with_row(
        self, build: Builder, stack: Instruction, index: Instruction, row: Instruction
    ) -> Instruction:
        """A trip past the end of the stack leaves it as it is."""
        place = build.reshape(build.elementwise("min", index, self._rows - 1), [1])
        has_room, old = build.elementwise("less", index, self._rows), build("gather", stack, place)
        return build("scatter", stack, place, build.elementwise("where", has_room, row, old))


def _goes_on(
    build: Builder, condition: Instruction, index: Instruction, count: Instruction
) -> Instruction:
    return build("logical_and", _scalar(build, condition, DType.BOOL), build("less", index, count))


def _scalar(build: Builder, x: Instruction, dtype: DType) -> Instruction:
    return build.convert(build.reshape(x, ()), dtype)


def _fitted(build: Builder, x: Instruction, shape: Shape) -> Instruction:
    """MIGraphX does not tell a scalar from a vector of one."""
    if x.shape.elements == shape.elements == 1:
        x = build.reshape(x, shape.lens)
    if x.shape.standard() != shape.standard():
        raise ShapeError(f"module '{build.module.name}' needs {shape}, and is given {x.shape}")
    return x
