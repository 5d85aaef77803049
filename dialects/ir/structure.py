"""Orders and comparison keys that depend only on a module's graph."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Sequence

from dotfuse.dialects.ir.builtins import Literal
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import Operator, dims_of


def dependency_order(roots: Iterable[Instruction]) -> list[Instruction]:
    """The roots and all that they depend on, depth first, each after its own dependencies."""
    ordered: list[Instruction] = []
    seen: set[Instruction] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        instruction, inputs_done = stack.pop()
        if inputs_done:
            ordered.append(instruction)
        elif instruction not in seen:
            seen.add(instruction)
            stack.append((instruction, True))
            stack.extend((value, False) for value in reversed(instruction.dependencies))
    return ordered


def canonical_order(
    module: Sequence[Instruction], parameters: Sequence[Instruction]
) -> list[Instruction]:
    """The parameters, unused values by content, then the results depth first."""
    if not module:
        return []
    last = module[-1]
    unused = [found for found in module if not found.is_used and found is not last]
    if unused:
        contents: dict[Instruction, bytes] = {}
        for found in module:
            parts = [_spelling(found.op), *(contents[value] for value in found.inputs)]
            contents[found] = hashlib.sha256(b"".join(parts)).digest()
        unused.sort(key=contents.__getitem__)
    return dependency_order([*(found for found in parameters if found is not last), *unused, last])


def structure_key(module: Iterable[Instruction]) -> Hashable:
    """Equal for modules that hold the same instructions in the same order, whatever their names."""
    positions = {instruction: position for position, instruction in enumerate(module)}
    return tuple(
        (
            operator_key(instruction.op),
            tuple(positions.get(value) for value in instruction.inputs),
            tuple((m.name, m.bypass, structure_key(m)) for m in instruction.modules),
        )
        for instruction in positions
    )


def operator_key(op: Operator) -> Hashable:
    """Equal for operators that compute the same. Unlike `==`, it tells 0.0 from -0.0."""
    return op if isinstance(op, Literal) else _spelling(op)


def _spelling(op: Operator) -> bytes:
    if isinstance(op, Literal):
        return str(op.shape).encode() + op.digest
    return f"{op.name}{op.attributes()}{[dim.key for dim in dims_of(op)] or ''}".encode()
