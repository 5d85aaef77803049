"""What a module with open dimensions asks of its caller."""

from __future__ import annotations

from typing import TypeAlias

from dotfuse.dialects.dims import Dim
from dotfuse.dialects.dims.binding import Binder
from dotfuse.dialects.dims.requirements import Requirements, solution, strongest
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape

Checks: TypeAlias = dict[Instruction | None, Requirements]
"""Requirements, keyed by the definer that they are checked after, or by None if on entry."""


def requirements_of(module: Module) -> Requirements:
    """The requirements that are checked on entry, since they use no dimension that it measures."""
    return checks_of(module)[None]


def checks_of(module: Module, more: Requirements | None = None) -> Checks:
    """Its own requirements, those of the groups in it and `more`, each as early as it can be.

    A branch's or a loop's are left out, since they hold only if that runs.
    """
    found = module.requirements | (more or {})
    for group in (inner for value in module for inner in value.modules if inner.bypass):
        found = requirements_of(group) | found
    checks: Checks = {None: {}}
    for condition, origin in found.items():
        definers = module.definers_of(condition.length.dims)
        last = max(definers, key=lambda definer: definer.position, default=None)
        checks.setdefault(last, {})[condition] = origin
    return checks


def binder_of(module: Module) -> Binder:
    lens = {name: shape.lens for name, shape in module.get_parameter_shapes().items()}
    return Binder(lens, module.dims, strongest(requirements_of(module)))


def add_size_parameters(part: Module) -> dict[str, Dim]:
    """Gives a part of a program an unused input for each dimension that is no input's length."""
    shapes = part.get_parameter_shapes()
    lengths = {length for shape in shapes.values() for length in shape.lens}
    added = {}
    for dim in (dim for dim in part.dims if dim not in lengths):
        name = f"size_of_{dim.name}"
        while part.get_parameter(name):
            name += "_"
        part.add_parameter(name, Shape("u8", [dim]))
        added[name] = dim
    return added


def narrowing(module: Module) -> dict[str, int]:
    """What to put in place of dimensions so that their ranges hold no size that it refuses."""
    needs = requirements_of(module)
    return solution(needs, module.dims) if needs else {}
