"""The least and the greatest element of indices that depend on no data.

They let the import refuse an index that is out of range, or require that a table is long enough.
"""

from __future__ import annotations

from dotfuse.dialects.dims import surely
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.onnx.constants import MAX_FOLDED_BYTES
from dotfuse.dialects.onnx.node import Node, Tensor
from dotfuse.dialects.ops.movement import Iota
from dotfuse.dialects.ops.views import View

_MAX_DEPTH = 32


def extremes_of(node: Node, x: Tensor, depth: int = _MAX_DEPTH) -> tuple[int, int] | None:
    """Both are reached, unless the tensor is empty. None if they are not known."""
    if x.shape.elements == 0 or not (depth and node.constants.is_free_of_data(x)):
        return None
    if x in node.constants:
        known = node.known(x, "indices") if x.shape.bytes <= MAX_FOLDED_BYTES else None
        return None if known is None else (int(known.min()), int(known.max()))
    if x.shape.dtype not in (DType.I32, DType.I64):
        return None
    if isinstance(x.op, Iota):
        return x.op.start, x.op.start + x.op.length - 1
    if x.name == "convert" or (isinstance(x.op, View) and x.op.has(Trait.KEEPS_VALUES)):
        return extremes_of(node, x.inputs[0], depth - 1)
    if x.name not in ("add", "sub", "mul"):
        return None
    a, b = (extremes_of(node, operand, depth - 1) for operand in x.inputs)
    if a is None or b is None or (a[0] != a[1] and b[0] != b[1]):
        return None
    if x.name == "mul":
        (factor, _), (low, high) = (a, b) if a[0] == a[1] else (b, a)
        return (low * factor, high * factor) if surely(factor >= 0) else None
    return (a[0] + b[0], a[1] + b[1]) if x.name == "add" else (a[0] - b[1], a[1] - b[0])
