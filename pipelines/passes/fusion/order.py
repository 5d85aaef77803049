"""Ordering the roots that one epilogue reads, so that it joins the right one."""

from __future__ import annotations

from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.traits import Trait
from dotfuse.pipelines.passes.fusion.criteria import is_pointwise
from dotfuse.pipelines.passes.fusion.outline import in_order
from dotfuse.pipelines.passes.matching import is_broadcast, source_of

_MOST_MOVED = 32


def hoist_side_inputs(module: Module) -> None:
    """Arithmetic joins the latest root that it reads, so the others are moved before the best.

    That is the root of full size that the most other roots must precede. A shortcut can then run
    beside the branch that it skips, and a bias that is computed late needs no kernel to add it.
    """
    module.restore_order()  # No parameter may be among what moves.
    depths: dict[Instruction, int] = {}
    for found in list(module):
        before = max((depths[x] for x in found.dependencies), default=0)
        depths[found] = before + found.op.has(Trait.ROOT)
        sources = map(source_of, found.inputs) if is_pointwise(found) else ()
        whole = [
            x for x in sources if x.op.has(Trait.ROOT) and x.shape.elements == found.shape.elements
        ]
        if not whole:
            continue
        host = max(whole, key=lambda x: (depths[x], x.position))
        for side in found.inputs:
            if is_broadcast(side) or depths[side] < depths[host]:
                late = _computed_after(host, side)
                for instruction in late if any(x.op.has(Trait.ROOT) for x in late) else ():
                    module.move_instruction(instruction, host)


def _computed_after(root: Instruction, value: Instruction) -> list[Instruction]:
    """What a value needs that follows the root, if that is little, and does not need the root."""
    found, pending = set[Instruction](), [value]
    while pending:
        x = pending.pop()
        if x is root or len(found) > _MOST_MOVED:
            return []
        if root.precedes(x) and x not in found:
            found.add(x)
            pending += x.dependencies
    return in_order(found)
