"""The ops of a portable dispatch that IREE's SPIR-V gets wrong on vectors."""

from __future__ import annotations

from iree.compiler import ir

# IREE may vectorize to one lane, on which its SPIR-V has no unsigned division or shift. It turns
# the signed ones into those where it can.
_FAIL_ON_ONE_LANE = {"arith.divui", "arith.divsi", "arith.shrui", "arith.shrsi"}
_WIDEST_VECTOR_BITS = 128


def is_unvectorizable(op: ir.Operation) -> bool:
    return op.name in _FAIL_ON_ONE_LANE or _starts_inside_a_vector(op)


def _starts_inside_a_vector(op: ir.Operation) -> bool:
    """Whether it reads or writes a block whose start IREE would round down to a whole vector."""
    if "static_offsets" not in op.attributes:
        return False
    starts, sizes = (list(op.attributes[f"static_{name}"]) for name in ("offsets", "sizes"))
    if not starts or sizes[-1] == 1:
        return False
    block = (op.results or op.operands)[0]
    return bool(starts[-1] * block.type.element_type.width % _WIDEST_VECTOR_BITS)
