"""A module as boxes and arrows, for DOT and for the report."""

from __future__ import annotations

from dataclasses import dataclass

from dotfuse.dialects.ir.builtins import Literal, Parameter, Return
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.nested import MlirOp


@dataclass(frozen=True)
class Box:
    kind: str
    """`input`, `output`, `mlir_op` or `operator`."""
    title: str
    shape: Shape
    inputs: tuple[int, ...]
    """The positions of the earlier boxes that it reads."""
    instruction: Instruction


def boxes_of(module: Module, *, fused: bool = False) -> list[Box]:
    """Constants and their views get no box. Nor, if `fused`, do views that need no kernel."""
    boxes: list[Box] = []
    positions: dict[Instruction, tuple[int, ...]] = {}
    for found in module:
        inputs = tuple({position: None for x in found.inputs for position in positions[x]})
        is_free = not inputs or (fused and found.op.has(Trait.NEEDS_NO_KERNEL))
        is_view = found.op.output_alias() is not None
        if isinstance(found.op, Literal | Return) or (is_view and is_free):
            positions[found] = inputs
            continue
        positions[found] = (len(boxes),)
        if isinstance(found.op, Parameter):
            boxes.append(Box("input", found.op.parameter, found.shape, (), found))
        elif isinstance(found.op, MlirOp):
            boxes.append(Box("mlir_op", found.op.op.name, found.shape, inputs, found))
        else:
            boxes.append(Box("operator", found.name, found.shape, inputs, found))
    if isinstance(module.last.op, Return):
        for name, result in zip(module.result_names, module.results, strict=True):
            boxes.append(Box("output", name, result.shape, positions[result], result))
    return boxes


def to_dot(module: Module) -> str:
    boxes = boxes_of(module)
    lines = [f"digraph {_quoted(module.name)} {{", '  node [shape=box, fontname="Helvetica"];']
    for position, box in enumerate(boxes):
        found = box.instruction
        rows = [box.title, *(inner.name for inner in found.modules), str(box.shape)]
        style = ", shape=oval" if box.kind in ("input", "output") else ""
        tooltip = _quoted(*found.origin)
        lines.append(f"  n{position} [label={_quoted(*rows)}, tooltip={tooltip}{style}];")
        lines += [f"  n{source} -> n{position};" for source in box.inputs]
    return "\n".join([*lines, "}"])


def _quoted(*rows: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": " ", "\r": " ", "&": "&amp;"})
    return '"' + "\\n".join(row.translate(escapes) for row in rows) + '"'
