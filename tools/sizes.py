"""Programs and files at one size of each open dimension."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any

from dotfuse.dialects.dims import Dim, Sizes
from dotfuse.dialects.ir.arguments import bind_arguments, lens_of
from dotfuse.dialects.ir.evaluate import current_sizes, evaluate
from dotfuse.dialects.ir.interface import binder_of, narrowing
from dotfuse.dialects.program import Program


class Estimates(Sizes):
    """Sizes with a guess for each measured dimension: that it grows as the inputs do."""

    def __init__(self, sizes: Mapping[str, int], base: Mapping[str, int]) -> None:
        """At the `base` sizes, a measured dimension has its typical size."""
        super().__init__(sizes)
        self._growth = math.prod(size / max(base[name], 1) for name, size in sizes.items())

    def __missing__(self, length: int) -> int:
        if isinstance(length, Dim) and length.name not in self.by_name:
            return min(max(round(length.typical * self._growth), length.min), length.max)
        return super().__missing__(length)


def describe_sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def narrowed(program: Program) -> Program:
    """A copy with the ranges and the ties that its requirements imply, as a compile has it."""
    main = program.get_main_module()
    copy = Program(main.copy(dims=narrowing(main)))
    copy.source = program.source
    return copy


def sizes_for(program: Program, inputs: Mapping[str, Any]) -> dict[str, int]:
    lens = {name: lens_of(name, value) for name, value in inputs.items()}
    return binder_of(program.get_main_module()).bind(lens).by_name if program.dims else {}


def all_sizes_for(program: Program, inputs: Mapping[str, Any]) -> dict[str, int]:
    """With the sizes that the reference measures, which takes a run of it if there are any."""
    main, sizes = program.get_main_module(), sizes_for(program, inputs)
    if main.measures:
        arguments = bind_arguments(program.get_parameter_shapes(), inputs)
        evaluate(main, arguments, program.context, lambda *_: sizes.update(current_sizes().by_name))
    return sizes


def pinned_to(program: Program, inputs: Mapping[str, Any]) -> Program:
    """At the sizes of these inputs. A program with no open dimension is given back as it is."""
    sizes = sizes_for(program, inputs)
    return program.with_dims(sizes) if sizes else program


def farthest(start: int, end: int, holds: Callable[[int], bool]) -> int:
    """The last size on the way to `end` before `holds` turns False for good. At worst `start`."""
    way = range(start, end + 1) if start <= end else range(start, end - 1, -1)
    return way[bisect_left(way, True, lo=1, key=lambda size: not holds(size)) - 1]
