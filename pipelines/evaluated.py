"""What `compile` gives for a target that makes no file, such as `ref`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.files import PathLike
from dotfuse.dialects.ir.arguments import check_names, lens_of
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.keys import KEY
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.ties import Carried, carried_by, first_lens, flag_of, ordinary_inputs
from dotfuse.dialects.program import Program
from dotfuse.dialects.state import State, check_given
from dotfuse.pipelines.state import functions_of

NO_FILE = "makes no MLIR and no .vmfb; choose cpu, vulkan, rocm or cuda"


@dataclass(frozen=True)
class Evaluated:
    program: Program

    def run(
        self, inputs: Mapping[str, Any] | None = None, *, state: State | None = None
    ) -> list[Array]:
        check_given(state, HostState if self._carried else None)
        if isinstance(state, HostState):
            arguments = state.arguments(self.program, inputs or {})
            return state.keep(self.program, arguments, self.program.eval(arguments))
        return self.program.eval(inputs)

    def new_state(self, capacity: int | None = None) -> State:
        return HostState(self._carried, capacity)

    def get_parameter_shapes(self) -> dict[str, Shape]:
        return ordinary_inputs(self.program.get_main_module())

    def get_output_shapes(self) -> list[Shape]:
        return list(self._outputs.values())

    def get_output_names(self) -> list[str]:
        return list(self._outputs)

    def save(self, path: PathLike) -> NoReturn:
        raise InputError(f"this target {NO_FILE}")

    @property
    def _outputs(self) -> dict[str, Shape]:
        program, carried = self.program, {tensor.output for tensor in self._carried}
        named = zip(program.get_output_names(), program.get_output_shapes(), strict=True)
        return {name: shape for name, shape in named if name not in carried}

    @cached_property
    def _carried(self) -> tuple[Carried, ...]:
        main = self.program.get_main_module()
        own = {x.name for x in carried_by(main)}
        return tuple(x for x in functions_of(main)[0].carried if x.name in own) if own else ()


class HostState(State):
    """It feeds results back to the program as it was written, and so defines what a state means."""

    def __init__(self, carried: tuple[Carried, ...], capacity: int | None) -> None:
        super().__init__(carried, capacity)
        self._arrays: dict[str, Array] = {}
        self._axes = {x.name: x.axis for x in carried if x.axis is not None}

    @property
    def length(self) -> int:
        return self._length_of(self._arrays)

    def reset(self) -> None:
        self._arrays = {}

    def arguments(self, program: Program, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs of a call, with what it holds."""
        main = program.get_main_module()
        carried, shapes, held = carried_by(main), ordinary_inputs(main), self._arrays
        shapes = {name: x for name, x in shapes.items() if name != KEY or KEY in inputs}
        check_names(shapes, inputs)
        if not held:
            given = {name: lens_of(name, x) for name, x in inputs.items()}
            pairs = zip(carried, first_lens(carried, shapes, given, self._capacity), strict=True)
            held = {x.name: np.zeros(lens, x.before.dtype.numpy) for x, lens in pairs}
        arguments = {**inputs, **held}
        if flag := flag_of(main):
            arguments[flag] = np.full(program.get_parameter_shapes()[flag].lens, self.length > 0)
        return arguments

    def keep(
        self, program: Program, arguments: Mapping[str, Any], outputs: Sequence[Array]
    ) -> list[Array]:
        """Takes its tensors out of a call's outputs, and gives the rest."""
        results = dict(zip(program.get_output_names(), outputs, strict=True))
        given_back = {x.name: results.pop(x.output) for x in carried_by(program.get_main_module())}
        held = {name: x if x.size else arguments[name] for name, x in given_back.items()}
        self._check_room(self._length_of(held))
        self._arrays = held
        return list(results.values())

    def _cut(self, length: int) -> None:
        for name, axis in self._axes.items():
            self._arrays[name] = self._arrays[name].take(range(length), axis)

    def _length_of(self, arrays: Mapping[str, Array]) -> int:
        return max((arrays[name].shape[i] for name, i in self._axes.items() if arrays), default=0)
