"""What rounding alone may do to a result, learnt from further runs of the reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.program import Program
from dotfuse.pipelines.quantization import Precision
from dotfuse.tools.verification.doubts import Doubt
from dotfuse.tools.verification.tolerances import Tolerances, rounds_coarsely
from dotfuse.tools.verification.twin import has_jumps, run_twin

# A target's errors may be this many times those of the reference at the same precision.
_MARGIN = 3


@dataclass(frozen=True)
class Excuse:
    doubt: Doubt | None = None
    """What near ties leave open."""
    rounding: Array | None = None
    """Errors as large as a right build may make, in f64. They need not be at the same elements."""


def find_excuses(
    program: Program,
    inputs: Mapping[str, Any],
    tolerances: Tolerances,
    precision: Precision,
    quantized: Callable[[], Program],
) -> list[Excuse]:
    """For each of the program's results. `quantized` gives the program at the precision."""
    count, is_coarse = len(program.get_output_shapes()), rounds_coarsely(program)
    doubts: list[Doubt | None] = [None] * count
    errors: list[list[Array]] = [[] for _ in range(count)]
    if is_coarse or has_jumps(program):
        for i, traced in enumerate(run_twin(program, inputs, precision, tolerances)):
            doubts[i] = traced.doubt
            if is_coarse:  # The twin overstates rounding, so it needs no margin.
                errors[i].append(_errors(traced.twin, traced.exact))
    if precision:
        results = zip(quantized().eval(inputs), program.eval(inputs), strict=True)
        for i, (coarse, exact) in enumerate(results):
            if coarse.shape == exact.shape == program.get_output_shapes()[i].lens:
                errors[i].append(_MARGIN * _errors(coarse, exact))
    return list(map(_excuse, doubts, errors))


def _errors(coarse: Array, exact: Array) -> Array:
    with np.errstate(all="ignore"):
        errors = np.abs(coarse.astype(np.float64) - exact.astype(np.float64))
    return np.where(np.isfinite(errors), errors, 0)


def _excuse(doubt: Doubt | None, errors: list[Array]) -> Excuse:
    """An error at a near tie is a whole step, which says nothing of the other elements."""
    if not errors:
        return Excuse(doubt)
    is_certain = doubt is None or doubt.low == doubt.high
    return Excuse(doubt, np.where(is_certain, np.max(errors, axis=0), 0))
