"""An ordered list of instructions, and the edits that it allows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from dotfuse.dialects.dims import Dim, dims_in, substitute
from dotfuse.dialects.dims.requirements import Recording, Requirements, substituted
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir import structure
from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import Measuring, Operator, defined_by, make_op, with_dims
from dotfuse.dialects.ir.printer import format_instructions, format_module
from dotfuse.dialects.ir.shape import Shape

# Instructions carry increasing numbers, spaced so widely that inserting seldom has to renumber.
_ORDER_GAP = 1 << 1024


@dataclass(frozen=True)
class Remark:
    """A rewrite that a pass made, or refused, and why."""

    pass_name: str
    applied: bool
    message: str
    origin: tuple[str, ...] = ()


def parameter_name(prefix: str, position: int) -> str:
    """Names that sort in the order of their positions: x0 to x9, then x:00010."""
    return f"{prefix}{position}" if position < 10 else f"{prefix}:{position:05}"


class Module:
    """A list of instructions in the order that they run, much like the body of a function.

    Each instruction uses only earlier ones of the same module. When an instruction runs a
    submodule, its inputs bind to that module's parameters in the sorted order of their names.
    Passes skip a module that is marked `bypass`.

    It is safe to edit a module while iterating over it: the iterator walks the instructions that
    were there when it began, less those removed since.
    """

    def __init__(self, name: str, *, bypass: bool = False) -> None:
        self.name = name
        self.bypass = bypass
        self.remarks: list[Remark] = []
        self.requirements: Requirements = {}
        """What must hold of the open dimensions whenever it runs. Shape rules add to them."""
        self.end = Instruction(Return())
        """The position after the last instruction, to give as `before`."""
        self._parameters: dict[str, Instruction] = {}
        self._definers: dict[Dim, list[Instruction]] = {}
        """The last of each list counts. There are two while a pass replaces one by another."""
        self._length = 0

    def __iter__(self) -> Iterator[Instruction]:
        return (found for found in self._snapshot() if found.module is self)

    def __reversed__(self) -> Iterator[Instruction]:
        return (found for found in reversed(self._snapshot()) if found.module is self)

    def __len__(self) -> int:
        return self._length

    def __contains__(self, instruction: Instruction) -> bool:
        return instruction.module is self

    def after(self, instruction: Instruction) -> Instruction:
        """The position that follows an instruction."""
        return instruction._next

    def before(self, instruction: Instruction) -> Instruction:
        """The instruction that precedes one, or `end` if it is the first."""
        return instruction._previous

    @property
    def last(self) -> Instruction:
        """The last instruction."""
        return self.end._previous

    @property
    def results(self) -> tuple[Instruction, ...]:
        """The operands of `@return`, else the last instruction."""
        return self.last.inputs if isinstance(self.last.op, Return) else (self.last,)

    @property
    def result_names(self) -> tuple[str, ...]:
        named = self.last.op.names if isinstance(self.last.op, Return) else ()
        return named or tuple(f"output_{i}" for i in range(len(self.get_output_shapes())))

    @property
    def bound_parameters(self) -> list[Instruction]:
        """The parameters in the order that an instruction's inputs bind to them."""
        return [self._parameters[name] for name in sorted(self._parameters)]

    @property
    def dims(self) -> tuple[Dim, ...]:
        """The open dimensions that must have sizes before it runs, those of its parameters first.

        For `main` these are the ones that the inputs decide. For a submodule they include those
        that are measured outside it.
        """
        found = [dim for shape in self.get_parameter_shapes().values() for dim in shape.dims]
        found += (dim for value in self for dim in value.dims)
        found += (dim for condition in self.requirements for dim in condition.length.dims)
        return tuple(dim for dim in dims_in(found) if dim not in self._definers)

    @property
    def measured_dims(self) -> tuple[Dim, ...]:
        """The dimensions that get their sizes while it runs, in its submodules too."""
        return dims_in(dim for module in self.walk() for dim in module._definers)

    @property
    def measures(self) -> bool:
        """Whether one of its own instructions defines a dimension."""
        return bool(self._definers)

    def definers_of(self, dims: Iterable[Dim]) -> list[Instruction]:
        """Its own instructions that define any of these dimensions."""
        return list({self._definers[dim][-1]: None for dim in dims if dim in self._definers})

    def get_parameter(self, name: str) -> Instruction | None:
        return self._parameters.get(name)

    def get_parameter_shapes(self) -> dict[str, Shape]:
        """By name, in the order that the parameters stand in the module."""
        ordered = sorted(self._parameters.items(), key=lambda item: item[1]._order)
        return {name: parameter.shape for name, parameter in ordered}

    def get_output_shapes(self) -> list[Shape]:
        shapes = [result.shape for result in self.results]
        return [part.standard() for s in shapes for part in (s.parts if s.is_tuple else [s])]

    def add_parameter(self, name: str, shape: Shape) -> Instruction:
        """Adds an input with this name and `Shape` after the other inputs, and returns it."""
        latest = next(reversed(self._parameters.values()), self.end)
        return self.insert_instruction(latest._next, Parameter(name, shape))

    def add_literal(self, value: Any) -> Instruction:
        """Adds a constant at the front, and returns it. An array that could change is copied."""
        frozen = isinstance(value, np.ndarray) and not value.flags.writeable
        array = np.array(value, copy=None if frozen else True)
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        return self.insert_instruction(self.end._next, Literal(native))

    def add_instruction(
        self,
        op: Operator,
        *inputs: Instruction,
        modules: Sequence[Module] = (),
        origin: Iterable[str] = (),
    ) -> Instruction:
        """Adds an instruction at the end, and returns it.

        `modules` are the submodules that it runs, and `origin` has the names that messages will use
        for it. It raises `ShapeError` if the operator does not accept these inputs.
        """
        return self.insert_instruction(self.end, op, *inputs, modules=modules, origin=origin)

    def add_return(self, results: Sequence[Instruction], names: Sequence[str] = ()) -> Instruction:
        """Sets the module's results, in place of any earlier ones. `names` has a name for each."""
        if names and len(names) != len(results):
            raise InputError(f"{len(names)} names were given for {len(results)} results")
        earlier = self.last
        added = self.add_instruction(Return(tuple(names)), *results)
        if earlier is not self.end and isinstance(earlier.op, Return):
            self.remove_instruction(earlier)
        return added

    def insert_instruction(
        self,
        before: Instruction,
        op: Operator,
        *inputs: Instruction,
        modules: Sequence[Module] = (),
        origin: Iterable[str] = (),
    ) -> Instruction:
        """Adds an instruction ahead of `before`, and returns it.

        `modules` and `origin` are as for `add_instruction`.
        """
        if before is not self.end:
            self._check_own(before)
        if isinstance(op, Parameter) and op.parameter in self._parameters:
            raise InputError(f"module '{self.name}' already has a parameter '{op.parameter}'")
        with Recording(self.requirements, origin) as recording:
            instruction = Instruction(op, inputs, modules, recording.origin)
        if isinstance(op, Parameter):
            self._parameters[op.parameter] = instruction
        if defined_by(op):
            self._define(instruction, defined_by(op))
        self._link(instruction, before)
        return instruction

    def replace_instruction(
        self,
        instruction: Instruction,
        replacement: Operator | Instruction,
        *inputs: Instruction,
        modules: Sequence[Module] = (),
    ) -> Instruction:
        """Replaces an instruction, and returns the one that now stands for it.

        If `replacement` is an operator, the instruction is changed in place, and takes any `inputs`
        and `modules` that are given. If it is another instruction, the users of the first move to
        that one. Users that the replacement itself depends on keep their inputs, so no cycle forms.
        """
        self._check_own(instruction)
        if isinstance(replacement, Operator):
            instruction.replace(replacement, *inputs, modules=modules)
            return instruction
        self._check_own(replacement)
        if replacement is not instruction:
            self._move_users(instruction, replacement)
        return replacement

    def redirect(self, instruction: Instruction, replacement: Instruction) -> None:
        """Moves every user to a replacement of the same shape, and checks nothing.

        It lets a pass make many edits and then call `restore_order` once.
        """
        for user in instruction.users:
            user._replace_input(instruction, replacement)

    def remove_instruction(self, instruction: Instruction) -> None:
        """Removes an unused instruction, with the requirements on any dimension it measures."""
        self._check_own(instruction)
        if instruction.is_used:
            users = instruction.users or [x for x in self if instruction in x.dependencies]
            user = users[0].describe()
            raise InputError(f"cannot remove {instruction.describe()}: {user} uses it")
        if defined_by(instruction.op):
            self._define(instruction, ())
        if isinstance(instruction.op, Parameter):
            del self._parameters[instruction.op.parameter]
        instruction._set_inputs(())
        self._unlink(instruction)

    def move_instruction(self, instruction: Instruction, before: Instruction) -> None:
        """Moves an instruction to just ahead of `before`."""
        self._check_own(instruction)
        if before is not instruction:
            self._unlink(instruction)
            self._link(instruction, before)

    def restore_order(self) -> None:
        """Moves inputs ahead of their users, and otherwise keeps the order.

        Parameters move ahead of all that has inputs, so that no user drags one past another. Their
        order is that of a call's arguments.
        """
        last = self.last
        others = [instruction for instruction in self if instruction is not last]
        leading = takewhile(lambda instruction: not instruction.dependencies, others)
        parameters = (found for found in others if isinstance(found.op, Parameter))
        self._reorder(structure.dependency_order([*leading, *parameters, *others, last]))

    def sort(self) -> Module:
        """Gives the canonical order, so that two ways to build one graph compare equal."""
        self._reorder(structure.canonical_order(list(self), self.bound_parameters))
        return self

    def validate(self) -> Instruction | None:
        """The first instruction that depends on a later one or on one of another module, or that
        defines a dimension a second time, if any does.
        """
        for instruction in self:
            for value in instruction.dependencies:
                if value.module is not self or not value.precedes(instruction):
                    return instruction
            if self._definers and self._redefines(instruction):
                return instruction
        return None

    def copy(self, name: str | None = None, *, dims: Mapping[str, int] | None = None) -> Module:
        """An independent copy, submodules included. Literals share their read-only arrays.

        `dims` has numbers or lengths to put in place of the open dimensions that they name.
        """
        copied = Module(self.name if name is None else name, bypass=self.bypass)
        copied.remarks = list(self.remarks)
        sizes, settled = dict(dims or {}), False
        copied.requirements = substituted(self.requirements, sizes)
        values: dict[Instruction, Instruction] = {}
        submodules: dict[int, Module] = {}
        for old in self:
            unseen = (module for module in old.modules if id(module) not in submodules)
            submodules.update({id(module): module.copy(dims=sizes) for module in unseen})
            op, modules = with_dims(old.op, sizes), [submodules[id(x)] for x in old.modules]
            if isinstance(op, Measuring):
                op, known = op.refitted(old.shape.with_dims(sizes), modules)
                sizes = {name: substitute(n, known) for name, n in sizes.items()} | known
                settled |= bool(known)
            inputs = (values[value] for value in old.inputs)
            values[old] = copied.add_instruction(op, *inputs, modules=modules, origin=old.origin)
        if settled:
            copied.requirements = substituted(copied.requirements, sizes)
        return copied

    def walk(self) -> list[Module]:
        """This module, then every one that it refers to, each once."""
        found = {id(self): self}
        for instruction in self:
            for submodule in instruction.modules:
                if id(submodule) not in found:
                    found.update({id(module): module for module in submodule.walk()})
        return list(found.values())

    def debug_print(self, instructions: Instruction | Iterable[Instruction]) -> str:
        """Returns the lines that these instructions have in the module's text form."""
        chosen = [instructions] if isinstance(instructions, Instruction) else list(instructions)
        return format_instructions(self, chosen)

    def __str__(self) -> str:
        return format_module(self)

    def __repr__(self) -> str:
        return f"<module {self.name}: {len(self)} instructions>"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Module)
            and (self.name, self.bypass) == (other.name, other.bypass)
            and self.requirements.keys() == other.requirements.keys()
            and structure.structure_key(self) == structure.structure_key(other)
        )

    def _move_users(self, instruction: Instruction, replacement: Instruction) -> None:
        users = [user for user in instruction.users if user is not replacement]
        in_order = all(replacement.precedes(user) for user in users)
        if not in_order:
            needed = set(structure.dependency_order([replacement]))
            users = [user for user in users if user not in needed]
        instruction._shapes_if(replacement.shape)  # Raises before anything has changed.
        if instruction is self.last:
            self.add_instruction(make_op("identity"), replacement)
        for user in users:
            user._replace_input(instruction, replacement)
        if not in_order:
            self.restore_order()
        if replacement.shape != instruction.shape:
            for later in self:
                later.replace(later.op)

    def _define(self, instruction: Instruction, dims: Sequence[Dim]) -> None:
        """Makes an instruction the definer of these dimensions, in place of those that it had."""
        had = defined_by(instruction.op) if instruction.module is self else ()
        for dim in dims:
            self._definers.setdefault(dim, []).append(instruction)
        for dim in had:
            self._definers[dim].remove(instruction)
            if not self._definers[dim]:
                del self._definers[dim]
                for condition in [x for x in self.requirements if dim in x.length.dims]:
                    del self.requirements[condition]

    def _redefines(self, instruction: Instruction) -> bool:
        if isinstance(instruction.op, Parameter):
            return bool(self.definers_of(instruction.shape.dims))
        inner = (dim for module in instruction.modules for dim in module.measured_dims)
        repeats = any(len(self._definers[dim]) > 1 for dim in defined_by(instruction.op))
        return repeats or bool(self.definers_of(inner))

    def _check_own(self, instruction: Instruction) -> None:
        if instruction.module is not self:
            raise InputError(f"{instruction.describe()} is not part of module '{self.name}'")

    def _snapshot(self) -> list[Instruction]:
        instructions = []
        current = self.end._next
        while current is not self.end:
            instructions.append(current)
            current = current._next
        return instructions

    def _reorder(self, instructions: Iterable[Instruction]) -> None:
        for instruction in instructions:
            self.move_instruction(instruction, self.end)

    def _link(self, instruction: Instruction, before: Instruction) -> None:
        previous = before._previous
        instruction._previous, instruction._next = previous, before
        previous._next = before._previous = instruction
        instruction.module = self
        self._length += 1
        if before is self.end:
            instruction._order = previous._order + _ORDER_GAP
        elif previous is self.end:
            instruction._order = before._order - _ORDER_GAP
        elif step := (before._order - previous._order) >> 6:
            instruction._order = previous._order + step
        else:
            for position, linked in enumerate(self._snapshot()):
                linked._order = position * _ORDER_GAP

    def _unlink(self, instruction: Instruction) -> None:
        instruction._previous._next = instruction._next
        instruction._next._previous = instruction._previous
        instruction.module = None
        self._length -= 1
