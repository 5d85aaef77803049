"""What rounding alone may do to a result, learnt from further runs of the reference."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.program import Program
from dotfuse.pipelines.quantization import Precision
from dotfuse.tools.verification.doubts import Doubt
from dotfuse.tools.verification.reference import visit_values
from dotfuse.tools.verification.ties import decides
from dotfuse.tools.verification.tolerances import Tolerances, errors_between, rounds_coarsely
from dotfuse.tools.verification.twin import run_twin

# A target's errors may be this many times those of the reference at the same precision.
_MARGIN = 3
# A row with less than this share of the largest error has met no tie, and sets no standard.
_UNMOVED = 0.01


@dataclass(frozen=True)
class Excuse:
    doubt: Doubt | None = None
    """The values that near ties allow for each element."""
    rounding: Array | None = None
    """Errors as large as a right build may make, in f64. They need not be at the same elements."""
    ceiling: Array | float = np.inf
    """The most that `rounding` may excuse in each element."""


def find_excuses(
    program: Program,
    inputs: Mapping[str, Any],
    tolerances: Tolerances,
    precision: Precision,
    quantized: Callable[[], Program],
) -> list[Excuse]:
    """An excuse for each result of the program. `quantized` gives the program at the precision."""
    count, is_coarse = len(program.get_output_shapes()), rounds_coarsely(program)
    # The reference at the precision shows only the roundings that the precision adds.
    is_measurable = bool(precision) and not is_coarse
    doubts: list[Doubt | None] = [None] * count
    errors: list[list[Array]] = [[] for _ in range(count)]
    if not is_measurable or any(decides(x) for module in program.modules for x in module):
        operands = _operands_of_decisions(program, quantized(), inputs) if is_measurable else {}
        for i, traced in enumerate(run_twin(program, inputs, precision, tolerances, operands)):
            doubts[i] = traced.doubt
            if not is_measurable:  # The twin overstates rounding, so it needs no margin.
                errors[i].append(errors_between(traced.twin, traced.exact))
    if precision:
        results = zip(quantized().eval(inputs), program.eval(inputs), strict=True)
        for i, (coarse, exact) in enumerate(results):
            shape = program.get_output_shapes()[i]  # An array that was trimmed is smaller.
            if coarse.shape == exact.shape and (shape.is_open or exact.shape == shape.lens):
                errors[i].append(_MARGIN * errors_between(coarse, exact))
    excuses = list(map(_excuse, doubts, errors))
    if precision:  # An unstable row may be calm in that reference, and wild on the target.
        return excuses
    return list(map(_confined_to_rows if is_coarse else _confined_to_elements, excuses))


def _operands_of_decisions(
    program: Program, lowered: Program, inputs: Mapping[str, Any]
) -> dict[Instruction, list[Array]]:
    """For each instruction of `main` that decides, the operands that it has in `lowered`.

    One that quantization has rewritten is left out.
    """

    def identity(found: Instruction) -> Hashable:
        return found.name, found.origin, *(x.shape.lens for x in found.inputs)

    decisions = {identity(found): found for found in program.get_main_module() if decides(found)}
    operands: dict[Instruction, list[Array]] = {}

    def keep(found: Instruction, values: Mapping[Instruction, Any]) -> None:
        if original := decisions.get(identity(found)):
            operands[original] = [values[x] for x in found.inputs]

    if decisions:
        visit_values(lowered, inputs, keep)
    return operands


def _excuse(doubt: Doubt | None, errors: list[Array]) -> Excuse:
    """Keeps the largest error of each element, except at near ties.

    An error there is a whole step, which says nothing of how the other elements are rounded.
    """
    if not errors:
        return Excuse(doubt)
    is_certain = doubt is None or doubt.low == doubt.high
    return Excuse(doubt, np.where(is_certain, np.max(errors, axis=0), 0))


def _confined_to_rows(excuse: Excuse) -> Excuse:
    """Stops a row with unusually large rounding errors, such as padding, from excusing others."""
    if excuse.rounding is None or excuse.rounding.ndim < 2 or not excuse.rounding.any():
        return excuse
    rows = excuse.rounding.max(axis=-1, keepdims=True)
    usual = np.median(rows[rows >= _UNMOVED * rows.max()])
    return replace(excuse, ceiling=np.maximum(rows, _MARGIN * usual))


def _confined_to_elements(excuse: Excuse) -> Excuse:
    """Stops an f32 element with an unusually large rounding error from excusing others."""
    if excuse.rounding is None or not excuse.rounding.any():
        return excuse
    usual = np.median(excuse.rounding)
    return replace(excuse, ceiling=np.maximum(excuse.rounding, _MARGIN * usual))
