"""Where near ties arise, and how their doubt passes through later operators.

Some operators jump: a comparison, an argmax, a floor or a quantization gives another result if a
float before it is rounded another way. The results that this leaves open are a range for each
element. A range that cannot be followed is dropped, which makes the comparison stricter.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.evaluate import compute
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops import numerics
from dotfuse.dialects.ops.elementwise import Elementwise
from dotfuse.dialects.ops.linear import Contraction
from dotfuse.dialects.ops.movement import Gather
from dotfuse.dialects.ops.reductions import ArgExtreme, PrefixScanSum, Reduce, TopK
from dotfuse.dialects.ops.windows import Pooling
from dotfuse.tools.cuts import is_view
from dotfuse.tools.verification.doubts import Choice, Doubt, doubt_between, hull
from dotfuse.tools.verification.tolerances import (
    FEW,
    ROUNDING,
    Tolerances,
    bands,
    errors_between,
    rms,
    typical_size,
)

# A target's floats may be this many times as far from the reference as the twin's are.
_MARGIN = 4
# A relative error above this is that of a lower precision, and dwarfs the rounding of f32.
_ABOVE_F32 = 1e-4
_JUMPS_BETWEEN_FLOATS = ("floor", "ceil", "nearbyint", "sign", "mod", "fmod")


@dataclass(frozen=True)
class Traced:
    """One value in the reference and in its twin."""

    exact: Array
    twin: Array
    doubt: Doubt | None = None
    is_computed: bool = False
    """Whether arithmetic rounded it. If not, equal elements stay equal on any target."""
    coarse: Array | None = None
    """The value in the reference at the lower precision, where that is known."""

    @property
    def ends(self) -> tuple[Array, Array]:
        return (self.doubt.low, self.doubt.high) if self.doubt else (self.exact, self.exact)


def jumps(instruction: Instruction) -> bool:
    """Whether it is elementwise, and the least change to a float input may change it by a step."""
    if not isinstance(instruction.op, Elementwise) or instruction.name == "bit_cast":
        return False
    is_coarse = instruction.shape.dtype not in ROUNDING
    return any(x.shape.dtype.is_float for x in instruction.inputs) and (
        is_coarse or instruction.name in _JUMPS_BETWEEN_FLOATS
    )


def decides(instruction: Instruction) -> bool:
    """Whether a near tie can arise in it."""
    return jumps(instruction) or isinstance(instruction.op, ArgExtreme | TopK)


def only_copies(found: Instruction) -> bool:
    if found.name == "convert":
        source, target = found.inputs[0].shape.dtype, found.shape.dtype
        return target.size >= min(source.size, DType.F32.size if source.is_integer else 8)
    return is_view(found) or found.op.has(Trait.MOVES) or found.name == "where"


class Ties:
    """The rules for each kind of operator. `context` is that of the program."""

    def __init__(self, tolerances: Tolerances, context: object) -> None:
        self._tolerances, self._context = tolerances, context

    def jump(self, found: Instruction, inputs: Sequence[Traced], exact: Array) -> Doubt | None:
        """The range of an elementwise operator that jumps."""
        ends = [
            self._loose_ends(x) if x.twin is not x.exact and _is_float(x) else x.ends
            for x in inputs
        ]
        return self._elementwise(found, ends, exact)

    def choose(self, found: Instruction, x: Traced) -> list[Traced]:
        """An argmax, an argmin or a top-k. An index is in doubt if the next score ties with it."""
        exact, axis = self._compute(found, [x.exact]), found.op.attributes()["axis"]
        *kept, indices = exact if found.shape.is_tuple else (exact,)
        values = [
            replace(
                x,
                exact=part,
                twin=np.take_along_axis(x.twin, indices, axis),
                doubt=None,
                coarse=None,
            )
            for part in kept
        ]
        if not indices.size or not (x.doubt or _is_float(x)):
            return [*values, Traced(indices, indices)]

        def rows(array: Array) -> Array:
            return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

        scores = rows(x.exact).astype(np.float64)
        low, high = (rows(end).astype(np.float64) for end in x.ends)
        slack = np.nan_to_num(np.maximum(scores - low, high - scores))
        slack = np.maximum(slack, rows(self._slack(x))) if _is_float(x) else slack * 1.5
        order = np.argsort(scores, axis=1)
        ranked, reach = (np.take_along_axis(array, order, 1) for array in (scores, slack))
        close = np.pad(np.diff(ranked) < reach[:, 1:] + reach[:, :-1], [(0, 0), (1, 1)])
        tied = np.empty(scores.shape, bool)
        np.put_along_axis(tied, order, close[:, 1:] | close[:, :-1], 1)

        places = np.arange(indices.size).reshape(np.moveaxis(indices, axis, -1).shape)
        places = np.moveaxis(places, -1, axis)
        choice = Choice(scores, slack, indices.shape[axis], places)
        is_open = tied[places // choice.count, indices]
        doubt = doubt_between(
            indices, *(np.where(is_open, end, indices) for end in (0, len(tied.T) - 1))
        )
        return [*values, Traced(indices, indices, doubt and replace(doubt, choice=choice))]

    def carry(self, found: Instruction, inputs: Sequence[Traced], value: Traced) -> Doubt | None:
        """The range of an operator that does not jump itself, from those of its inputs."""
        op, exact, first = found.op, value.exact, inputs[0]
        if isinstance(op, Contraction):
            return None if _is_float(value) else doubt_between(exact, *self._loose_ends(value))
        if _is_float(value) and not (only_copies(found) or op.has(Trait.DECODES)):
            # Doubt in most elements is noise, which the twin measures. As a range, it would grow.
            inputs = [replace(x, doubt=None) if _is_mostly_in_doubt(x) else x for x in inputs]
        if isinstance(op, Elementwise):
            doubt = self._elementwise(found, [x.ends for x in inputs], exact)
            keeps_indices = found.name == "convert" and found.shape.dtype.is_integer
            choice = first.doubt.choice if keeps_indices and first.doubt else None
            return doubt and replace(doubt, choice=choice)
        if isinstance(op, Gather):
            return self._gather(found, *inputs, exact=exact)
        if not (only_copies(found) or isinstance(op, Reduce | PrefixScanSum | Pooling)):
            return None
        sides = zip(*(x.ends for x in inputs), strict=True)
        doubt = doubt_between(exact, *(self._compute(found, side) for side in sides))
        if doubt and is_view(found) and first.doubt and (choice := first.doubt.choice):
            return replace(doubt, choice=replace(choice, places=op.compute(choice.places)))
        return doubt

    def _gather(self, found: Instruction, *inputs: Traced, exact: Array) -> Doubt | None:
        """An index in doubt may fetch anything along its axis."""
        data, indices = inputs
        axis = found.inputs[0].shape.axis(found.op.attributes()["axis"])
        after = (1,) * (data.exact.ndim - axis - 1)
        is_open = np.not_equal(*indices.ends).reshape(indices.exact.shape + after)
        lens = data.exact.shape[:axis] + (1,) * indices.exact.ndim + data.exact.shape[axis + 1 :]
        ends = (
            np.where(is_open, fold(end, axis).reshape(lens), np.take(end, indices.exact, axis))
            for end, fold in zip(data.ends, (np.min, np.max), strict=True)
        )
        return doubt_between(exact, *ends)

    def _elementwise(
        self, found: Instruction, ends: Sequence[tuple[Array, Array]], exact: Array
    ) -> Doubt | None:
        """Most operators are monotonic in each input, so the corners of the ranges bound them."""
        choices = [(low,) if low is high else (low, high) for low, high in ends]
        corners = [self._compute(found, corner) for corner in itertools.product(*choices)]
        if found.name == "equal":
            (a_low, a_high), (b_low, b_high) = ends
            corners.append((a_low <= b_high) & (b_low <= a_high))
        elif found.name in ("mod", "fmod") and found.shape.dtype.is_integer:
            (low, high), (divisor, _) = ends
            wraps = (low // divisor != high // divisor) & (divisor > 0)
            corners += [np.where(wraps, end, exact) for end in (0 * divisor, divisor - 1)]
        return doubt_between(exact, *corners)

    def _slack(self, x: Traced) -> Array:
        """How far from the reference a target may have each element, in f64."""
        exact = x.exact.astype(np.float64)
        moved = errors_between(x.twin, exact)
        if self._tolerances.elementwise:
            slack = self._tolerances.atol + self._tolerances.rtol * np.abs(exact)
            slack = slack * (x.is_computed | (moved > 0))
        elif x.is_computed and (typical := typical_size(exact)):
            sizes = np.maximum(np.abs(exact), typical)
            slack = _with_margin(moved, sizes)
            # The twin overstates a lower precision, whose real errors are a closer guide.
            if x.coarse is not None and exact.size > FEW:
                real = errors_between(x.coarse, exact) * bands(exact)[0]  # Masks are clamped.
                if rms(real / sizes) > _ABOVE_F32:
                    slack = np.minimum(slack, _with_margin(real, sizes))
        else:
            slack = _MARGIN * moved
        return np.where(np.isfinite(exact), slack, 0)

    def _loose_ends(self, x: Traced) -> tuple[Array, Array]:
        """The range of a value with its slack."""
        dtype, slack = DType.of(x.exact.dtype), self._slack(x)
        shifted = (x.exact.astype(np.float64) + step for step in (-slack, slack))
        return hull(*x.ends, *(numerics.convert(end, dtype) for end in shifted))

    def _compute(self, found: Instruction, arrays: Sequence[Array]) -> Any:
        return compute(found, arrays, self._context)


def _with_margin(errors: Array, sizes: Array) -> Array:
    """The errors times a margin. Each counts as at least the usual, as it may be lucky."""
    return np.asarray(_MARGIN * np.maximum(errors, rms(errors / sizes) * sizes))


def _is_float(x: Traced) -> bool:
    return DType.of(x.exact.dtype).is_float


def _is_mostly_in_doubt(x: Traced) -> bool:
    return int(np.count_nonzero(np.not_equal(*x.ends))) > max(FEW, x.exact.size / 2)
