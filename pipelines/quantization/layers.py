"""Layers, the units whose precision is chosen, and the user's patterns that exempt nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dotfuse.dialects.composite import Composite
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.linear import Contraction
from dotfuse.dialects.ops.movement import Iota
from dotfuse.dialects.ops.networks import Attention
from dotfuse.dialects.program import Program

FIRST_LAYER = "(before the first layer)"


def starts_layer(instruction: Instruction) -> bool:
    return isinstance(instruction.op, Contraction | Attention)


def layer_roots(module: Module) -> dict[Instruction, Instruction | None]:
    """For each instruction, the latest dot, convolution or attention that it is or depends on."""
    roots: dict[Instruction, Instruction | None] = {}
    for instruction in module:
        earlier = (root for x in instruction.inputs if (root := roots[x]) is not None)
        latest = max(earlier, key=lambda root: root.position, default=None)
        roots[instruction] = instruction if starts_layer(instruction) else latest
    return roots


def made_from_sizes(module: Module) -> set[Instruction]:
    """What depends on an `iota` and on no parameter, such as the angles of positions.

    At a fixed shape it would be folded at full precision, so no precision applies to it.
    """
    found: set[Instruction] = set()
    given: set[Instruction] = set()
    for instruction in module:
        if isinstance(instruction.op, Parameter) or not given.isdisjoint(instruction.inputs):
            given.add(instruction)
        elif isinstance(instruction.op, Iota) or not found.isdisjoint(instruction.inputs):
            found.add(instruction)
    return found


def layer_name(root: Instruction | None) -> str:
    return FIRST_LAYER if root is None else ", ".join(root.origin)


def name_layers(program: Program) -> None:
    """Gives each layer that has no origin one, such as `dot#2`, which rewrites then carry along."""
    counts: Counter[str] = Counter()
    for module in program.modules:
        for root in filter(starts_layer, module):
            root.origin = root.origin or (f"{root.name}#{counts[root.name]}",)
            counts[root.name] += 1


def _matches(pattern: str, instruction: Instruction) -> bool:
    names = (instruction.name, *instruction.origin)
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def mark_matches(program: Program, patterns: Sequence[str]) -> None:
    """Checks that each pattern matches, and that it still will once composites are expanded."""
    for pattern in patterns:
        matched = [x for module in program.modules for x in module if _matches(pattern, x)]
        for found in matched:
            if isinstance(found.op, Composite) and fnmatchcase(found.name, pattern):
                found.origin = tuple(dict.fromkeys((*found.origin, found.name)))
        if not matched:
            raise InputError(
                f"--keep-float '{pattern}' matches no node or operator; a pattern must match a "
                f"whole name, as '*{pattern.strip('*')}*' would, and `dotfuse read` shows the names"
            )


@dataclass(frozen=True)
class Exemptions:
    """What one change of precision leaves alone."""

    patterns: Sequence[str] = ()
    layers: frozenset[str] = frozenset()

    def within(self, module: Module) -> set[Instruction]:
        return {
            instruction
            for instruction, root in layer_roots(module).items()
            if layer_name(root) in self.layers
            or any(_matches(pattern, instruction) for pattern in self.patterns)
        }
