"""Finding the norm that a dot of a few rows can compute for itself.

Every workgroup then repeats it, which for so few rows costs less than a launch.
"""

from __future__ import annotations

import heapq

from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.dialects.ops.views import MultiBroadcast, Reshape
from dotfuse.lowering.kernels.cuts import derived_from
from dotfuse.pipelines.passes.fusion.criteria import (
    is_load,
    is_pointwise,
    is_scalar_literal,
    rejection,
    steps_of,
)
from dotfuse.pipelines.passes.fusion.outline import in_order

_LONGEST_ROW = 1 << 14
_MOST_STEPS = 48


def norm_before(dot: Instruction) -> set[Instruction]:
    """The instructions that serve only to compute its first operand, if they form a norm."""
    rows, depth = dot.inputs[0].shape.lens
    if is_open(depth) or not 1 < depth <= _LONGEST_ROW:
        return set()
    found = in_order(_private_sources(dot, depth))
    reductions = [x for x in found if isinstance(x.op, Reduce)]
    spread = {x for reduction in reductions for x in (reduction, *derived_from(reduction, found))}
    keeps_rows = all(
        x.shape.lens[-1:] in ((1,), (depth,)) and x.shape.elements == rows * x.shape.lens[-1]
        for x in spread
    )
    same_rows = len({x.inputs[0].shape.lens for x in reductions}) == 1
    is_short = sum(len(steps_of(x)) for x in found) <= _MOST_STEPS
    return set(found) if same_rows and keeps_rows and is_short else set()


def _private_sources(dot: Instruction, depth: int) -> set[Instruction]:
    """What only leads to the operand, and the views and loads that any reader may repeat."""
    first = dot.inputs[0]
    found: set[Instruction] = set()
    private, seen, pending = {dot}, {first}, [(-first.position, first)]
    while pending and len(found) <= _MOST_STEPS:
        value = heapq.heappop(pending)[1]
        is_view = isinstance(value.op, Reshape | MultiBroadcast)
        if private.issuperset(value.users) and (is_view or _is_repeatable(value, depth)):
            private.add(value)
        elif not (is_view or is_scalar_literal(value) or (is_pointwise(value) and is_load(value))):
            continue
        found.add(value)
        for source in set(value.inputs) - seen:
            seen.add(source)
            heapq.heappush(pending, (-source.position, source))
    return found


def _is_repeatable(value: Instruction, depth: int) -> bool:
    """A reduction along the rows, arithmetic on its result, or cheap arithmetic on a row."""
    if isinstance(value.op, Reduce):
        source = value.inputs[0].shape
        is_along = tuple(source.axes(value.op.axes)) == (source.rank - 1,)
        return is_along and source.lens[-1] == depth and source.dtype.size <= 4
    if not is_pointwise(value) or rejection(value):
        return False
    is_costly = any(step.op.has(Trait.TRANSCENDENTAL) for step in steps_of(value))
    return not is_costly or value.shape.lens[-1:] == (1,)
