"""Looking at the values that the reference computes on its way to a result."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dotfuse.dialects.ir.arguments import bind_arguments
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.evaluate import current_sizes, evaluate
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.operator import with_dims
from dotfuse.dialects.ops.numerics import for_arithmetic
from dotfuse.dialects.program import Program
from dotfuse.tools.cuts import is_view

_F16_MAX = DType.F16.limits[1]


def visit_values(
    program: Program,
    inputs: Mapping[str, Any],
    visit: Callable[[Instruction, Mapping[Instruction, Any]], None],
) -> None:
    """Calls `visit` on each instruction of `main`, with its own value and those of its inputs."""
    values: dict[Instruction, Any] = {}
    uses: Counter[Instruction] = Counter()

    def observe(instruction: Instruction, value: Any) -> None:
        values[instruction] = value
        visit(instruction, values)
        uses.update(set(instruction.inputs))
        for done in {instruction, *instruction.inputs}:
            if uses[done] == done.user_count:
                del values[done]

    arguments = bind_arguments(program.get_parameter_shapes(), inputs)
    evaluate(program.get_main_module(), arguments, program.context, observe)


def first_overflow(program: Program, inputs: Mapping[str, Any]) -> str | None:
    """Describes the first f16 value that is infinite only because f16 is too small for it."""
    found: list[str] = []

    def look(instruction: Instruction, values: Mapping[Instruction, Any]) -> None:
        if found or instruction.shape.dtype is not DType.F16 or is_view(instruction):
            return
        infinite = np.isinf(values[instruction])
        if not infinite.any() or not instruction.inputs or instruction.modules:
            return
        operands = [for_arithmetic(values[value]) for value in instruction.inputs]
        exact = _unrounded(instruction, operands)[infinite]
        # A mask's huge negative numbers are meant to vanish in the softmax, finite or not.
        masks = any(np.any(x == -_F16_MAX) for x in operands) & (exact < 0) | (exact <= -1e8)
        overflows = exact[np.isfinite(exact) & ~masks]
        if overflows.size:
            found.append(
                f"f16 overflows first at {instruction.describe()}: it reaches "
                f"{np.abs(overflows).max():.3g}, and f16 ends at {_F16_MAX:.0f}"
            )

    visit_values(program, inputs, look)
    return found[0] if found else None


def _unrounded(instruction: Instruction, operands: list[Array]) -> Array:
    if instruction.name in ("convert", "bit_cast"):
        return operands[0].astype(np.float64)
    with np.errstate(all="ignore"):
        op = with_dims(instruction.op, current_sizes().by_name)
        return np.asarray(op.compute(*operands), np.float64)
