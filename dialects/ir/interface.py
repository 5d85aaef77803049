"""What a module with open dimensions asks of its caller."""

from __future__ import annotations

from dotfuse.dialects.dims.binding import Binder
from dotfuse.dialects.dims.requirements import Requirements, solution, strongest
from dotfuse.dialects.ir.module import Module


def requirements_of(module: Module) -> Requirements:
    """Its own, and those of the groups in it. A branch's or a loop's hold only if that runs."""
    found = dict(module.requirements)
    for group in (inner for value in module for inner in value.modules if inner.bypass):
        found = requirements_of(group) | found
    return found


def binder_of(module: Module) -> Binder:
    lens = {name: shape.lens for name, shape in module.get_parameter_shapes().items()}
    return Binder(lens, module.dims, strongest(requirements_of(module)))


def narrowing(module: Module) -> dict[str, int]:
    """What to put in place of dimensions so that their ranges hold no size that it refuses."""
    needs = requirements_of(module)
    return solution(needs, module.dims) if needs else {}
