"""Smaller programs cut out of a larger one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.interface import add_size_parameters
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import defined_by
from dotfuse.dialects.ir.structure import dependency_order
from dotfuse.dialects.ops.nested import Measure
from dotfuse.dialects.program import Program


def is_source(instruction: Instruction) -> bool:
    return isinstance(instruction.op, Literal | Parameter)


def is_view(instruction: Instruction) -> bool:
    return instruction.op.output_alias() is not None


def body(module: Module) -> list[Instruction]:
    """Every instruction but `@return`."""
    return [instruction for instruction in module if not isinstance(instruction.op, Return)]


def needed_by(module: Module, results: Iterable[Instruction]) -> list[Instruction]:
    """The results and all that they depend on, in the module's order."""
    needed = set(dependency_order(results))
    return [instruction for instruction in module if instruction in needed]


def live_values(instructions: Sequence[Instruction], length: int) -> list[Instruction]:
    """What a prefix must return: its last instruction, and computed values that are used later."""
    kept, last = set(instructions[:length]), instructions[length - 1]
    later = set(instructions[length:])

    def is_used_later(value: Instruction) -> bool:
        users = (user for user in value.users if user not in kept)
        return any(user in later or isinstance(user.op, Return) for user in users)

    return [
        value
        for value in instructions[:length]
        if value is last or (not is_source(value) and is_used_later(value))
    ]


def trim(program: Program, count: int) -> Program:
    """The program without its last `count` instructions. What is then last is the result."""
    instructions = body(program.get_main_module())
    if not 0 <= count < len(instructions):
        raise InputError(f"cannot trim {count} of the program's {len(instructions)} instructions")
    kept = instructions[: len(instructions) - count]
    return Cut(kept, kept[-1:]).program if count else program


class Cut:
    """Some instructions of a module as a program of their own, submodules included.

    Of the values that they take from outside, constants come along and the rest become parameters.
    Open dimensions stay open, and inputs bind those that were measured outside.
    """

    def __init__(self, instructions: Iterable[Instruction], results: Sequence[Instruction]) -> None:
        self.program = Program()
        self.results: list[Instruction] = []
        """For each output, the instruction that it stands for. A tuple gives several, and a
        `measure` its counts."""
        self._module = self.program.get_main_module()
        self._copies: dict[Instruction, Instruction] = {}
        self._sources: dict[str, Instruction] = {}
        instructions = list(instructions)
        inside = set(instructions)
        outside = {x: None for found in instructions for x in found.inputs if x not in inside}
        self._taken = {
            found.op.parameter for found in (*inside, *outside) if isinstance(found.op, Parameter)
        }
        definers = sorted((x for x in outside if defined_by(x.op)), key=lambda x: x.position)
        for value in definers:  # First, since the shapes of the others may mention their lengths.
            self._bring(value)
        for value in outside:
            self._bring(value)
        for instruction in instructions:
            self._copy(instruction)
        outputs = []
        for result in results:
            copy = self._copies[result]
            build = Builder(self._module, origin=copy.origin)
            parts = build.unpack(copy) if copy.shape.is_tuple else [copy]
            parts = list(copy.inputs) if isinstance(copy.op, Measure) else parts
            outputs += parts
            self.results += [result] * len(parts)
        self._module.add_return(outputs)
        self._dims = add_size_parameters(self._module)

    @property
    def sources(self) -> Sequence[Instruction]:
        """The instructions of the original whose values `inputs` needs."""
        return list(self._sources.values())

    def inputs(
        self, values: Mapping[Instruction, Any], sizes: Mapping[str, int] = {}
    ) -> dict[str, Array]:
        """The arguments, given the values and the open dimensions' sizes in the original."""
        unused = {name: np.zeros(sizes[dim.name], np.uint8) for name, dim in self._dims.items()}
        return {name: values[source] for name, source in self._sources.items()} | unused

    def _bring(self, value: Instruction) -> None:
        """Copies a literal with its views, or a tuple with its maker; the rest is a parameter."""
        chain = [value]
        while chain[-1].op.output_alias() == 0 and len(chain[-1].inputs) == 1:
            chain.append(chain[-1].inputs[0])
        if value.shape.is_tuple or self._module.definers_of(value.shape.dims):
            for operand in value.inputs:
                self._bring(operand)
            self._copy(value)
        elif isinstance(chain[-1].op, Literal):
            for link in reversed(chain):
                self._copy(link)
        elif isinstance(value.op, Parameter):
            self._copy(value)
        elif value not in self._copies:
            name = f"value{len(self._sources)}"
            while name in self._taken:
                name += "_"
            self._copies[value] = self._module.add_parameter(name, value.shape)
            self._sources[name] = value

    def _copy(self, instruction: Instruction) -> None:
        if instruction in self._copies:
            return
        self._copies[instruction] = self._module.add_instruction(
            instruction.op,
            *(self._copies[value] for value in instruction.inputs),
            modules=[submodule.copy() for submodule in instruction.modules],
            origin=instruction.origin,
        )
        if isinstance(instruction.op, Parameter):
            self._sources[instruction.op.parameter] = instruction
