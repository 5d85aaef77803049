"""Which function of a compiled file serves a program, and at which of the program's sizes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dotfuse.dialects.dims import MAX_LENGTH, Condition, equal, is_open, possibly, substitute
from dotfuse.dialects.errors import InputError, ShapeError
from dotfuse.dialects.program import Program
from dotfuse.runtime.executable import Executable
from dotfuse.runtime.plan import Launch
from dotfuse.runtime.signature import Specialization
from dotfuse.tools.sizes import narrowed


@dataclass(frozen=True)
class Function:
    executable: Executable
    entry: Specialization
    program: Program
    """The model, with only the sizes that the function takes."""

    @property
    def typical(self) -> dict[str, int]:
        """The sizes that it was tuned for, under the program's names."""
        lengths, own = _lengths(self.entry, self.program), self.program.dims.values()
        tuned = {lengths[dim.name]: dim.typical for dim in self.entry.dims}
        return {x.name: min(max(tuned[x], x.min), x.max) for x in own if x in tuned}

    @property
    def grids(self) -> list[tuple[int, ...]]:
        """The grids of its launches that vary with the sizes, in the program's dimensions."""
        plan = self.executable._archive.plan(self.entry.function)
        lengths = _lengths(self.entry, self.program)
        own = {x.grid: None for x in (plan.commands if plan else ()) if isinstance(x, Launch)}
        grids = (tuple(substitute(length, lengths) for length in grid) for grid in own)
        return [grid for grid in grids if is_open(*grid)]


def functions_for(executable: Executable, program: Program) -> list[Function]:
    """The file's functions that serve a program. Only an open program can have several."""
    entries, shapes = executable.signature.specializations, program.get_parameter_shapes()
    served = ((entry, _restricted(program, entry)) for entry in entries)
    if found := [Function(executable, entry, part) for entry, part in served if part is not None]:
        return found if program.dims else found[:1]
    for entry in entries:  # Its inputs may carry each other's names.
        is_alike = [x.shape.lens for x in entry.inputs] == [x.lens for x in shapes.values()]
        if is_alike and not entry.dims and entry.input_shapes.keys() == shapes.keys():
            return [Function(executable, entry, program)]
    taken = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "nothing"
    raise InputError(
        f"{executable!r} was not compiled from this model, which takes {taken}; "
        "give the model and the sizes that it was compiled from"
    )


def _restricted(program: Program, entry: Specialization) -> Program | None:
    """The program narrowed to the sizes that a function takes, or None if it takes none of them."""
    sides = entry.input_shapes, program.get_parameter_shapes()
    ours, theirs = ({name: shape.rank for name, shape in side.items()} for side in sides)
    if ours != theirs or not all(map(possibly, needs := list(_needs(entry, program)))):
        return None
    if not program.dims:
        return program
    copy = program.copy()
    for need in needs:
        if isinstance(need, Condition):
            copy.get_main_module().requirements.setdefault(need, ("the compiled file",))
    try:
        return narrowed(copy)
    except ShapeError:
        return None


def _needs(entry: Specialization, program: Program) -> Iterator[object]:
    """What must hold of the program's dimensions for the function to take its inputs."""
    lengths, shapes = _lengths(entry, program), program.get_parameter_shapes()
    for dim in entry.dims:
        yield lengths[dim.name] >= dim.min
        yield dim.max == MAX_LENGTH or lengths[dim.name] <= dim.max
    for tensor in entry.inputs:
        for taken, given in zip(tensor.shape.lens, shapes[tensor.name].lens, strict=True):
            yield equal(substitute(taken, lengths), given)
    yield from (x.condition.at(lambda dim: lengths[dim.name]) for x in entry.requirements)


def _lengths(entry: Specialization, program: Program) -> dict[str, int]:
    """Each of the function's dimensions as a length in those of the program."""
    shapes, lengths = program.get_parameter_shapes(), dict[str, int]()
    for dim, name, axis, factor, rest in entry.binder().sources:
        lengths[dim.name] = (shapes[name].lens[axis] - substitute(rest, lengths)) // factor
    return lengths
