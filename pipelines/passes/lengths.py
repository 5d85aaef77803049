"""Making the host wait less for measured lengths, by folding some and reading others together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.builtins import Parameter
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.evaluate import compute
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.operator import make_op
from dotfuse.dialects.ir.structure import dependency_order
from dotfuse.dialects.ops.nested import If, Measure
from dotfuse.pipelines.passes.fold_constants import MAX_FOLDED_ELEMENTS


def settled(main: Module) -> Module:
    """The module, or a copy without the dimensions that constants decide.

    It is no pass, since the shapes of the results may change.
    """
    while main.measures and _Constants().decided(main):
        trial, sizes = main.copy(), dict[str, int]()
        for definer, value in _Constants().decided(trial):
            if isinstance(definer.op, If):  # A copy drops the lengths on which branches agree.
                definer.modules = (definer.modules[0 if value else 1],) * 2
            elif isinstance(op := definer.op, Measure):
                sizes |= {dim.name: int(value[at]) for dim, at in op.assigned().items()}
                requirements = dict(trial.requirements)
                definer.replace(make_op("identity"))
                trial.requirements = requirements
        try:
            main = trial.copy(dims=sizes)
        except InputError:
            break  # The model cannot take these sizes, which a call will say.
    return main


class _Constants:
    """The values of one module's instructions that depend on no input and no dimension."""

    def __init__(self) -> None:
        self._values: dict[Instruction, Any] = {}

    def decided(self, module: Module) -> list[tuple[Instruction, Array]]:
        """The definers that a constant first input decides, each with that constant."""
        fixed, found = set[Instruction](), []
        for x in module:
            if isinstance(x.op, If | Measure):
                is_open = x.op.lengths and (not x.modules or x.modules[0] != x.modules[1])
                if is_open and x.inputs[0] in fixed and self._suits(x):
                    found.append((x, self._values[x.inputs[0]]))
            elif fixed.issuperset(x.inputs) and _is_foldable(x):
                fixed.add(x)
        return found

    def _suits(self, definer: Instruction) -> bool:
        """Computes its first input. An error in that, or a size out of range, is left to a call."""
        try:
            for x in dependency_order(definer.inputs[:1]):
                if x not in self._values:
                    self._values[x] = compute(x, [self._values[given] for given in x.inputs])
        except InputError:
            return False
        places = definer.op.assigned() if isinstance(definer.op, Measure) else {}
        counts = np.asarray(self._values[definer.inputs[0]])
        return all(dim.min <= counts[at] <= dim.max for dim, at in places.items())


def _is_foldable(x: Instruction) -> bool:
    is_opaque = isinstance(x.op, Parameter) or x.modules or x.dims
    return not is_opaque and x.shape.elements <= MAX_FOLDED_ELEMENTS


@dataclass(frozen=True)
class GatherMeasures:
    """Puts side by side the measures that do not depend on each other.

    The host then waits for the device once, at the first of them.
    """

    name = "gather_measures"

    def apply(self, module: Module) -> None:
        if not module.measures:
            return
        module.restore_order()  # No parameter may be among what moves.
        waits: dict[Instruction, int] = {}
        """The most measures that lie on one path to a value."""
        rounds: dict[int, list[Instruction]] = {}
        for x in module:
            earlier = (waits[other] + isinstance(other.op, Measure) for other in x.dependencies)
            waits[x] = max(earlier, default=0)
            if isinstance(x.op, Measure):
                rounds.setdefault(waits[x], []).append(x)
        order: list[Instruction] = []
        for x in module:
            for number in range(waits[x] + 1) if isinstance(x.op, Measure) else ():
                together = rounds.pop(number, [])
                order += [*(counts for other in together for counts in other.inputs), *together]
            order.append(x)
        for x in dependency_order(order):
            module.move_instruction(x, module.end)
