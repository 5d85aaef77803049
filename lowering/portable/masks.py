"""Attention's mask, floor and guard against NaN, for an IREE op that can only add to its scores.

No sum hides a NaN, so each score that is NaN or too high is first given one finite value, the
limit. A mask can then hide it by adding, and if none does, the row's highest score betrays it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering import scalar
from dotfuse.lowering.number import Number

_LOWEST_BIAS = -2e38
"""IREE multiplies the bias by log2(e), which must not make a finite one infinite."""
_ABSORBING = -1e30
_ABSORBED = 2.0**70
"""Adding a number of at most this size to `_ABSORBING` changes nothing, in f32."""
_LARGEST = 2.0**126


def can_add_masks(op: Attention) -> bool:
    """Whether adding the fill or the floor to a score gives that same number."""
    return all(number is None or number <= _ABSORBING for number in (op.fill, op.floor))


def _limit(op: Attention) -> float | None:
    if any(number is not None and number > -math.inf for number in (op.fill, op.floor)):
        return _ABSORBED
    return _LARGEST if op.fill is not None or op.zero_nan_rows else None


def _below(x: Number, limit: float) -> Number:
    """Unlike `at_most`, this replaces NaN too."""
    return x.like(limit).where(x < limit, x)


def limit_scores(op: Attention, scores: Number) -> Number:
    if (limit := _limit(op)) is None:
        return scores
    return _below(scores.at_least(-limit) if limit == _ABSORBED else scores, limit)


def as_bias(op: Attention, bias: Number | None, mask: Number | None) -> Number:
    """The one number to add to a score that `limit_scores` gave."""
    zero = Number(scalar.constant(0, DType.F32))
    if mask is None and bias is None:
        return zero
    added = zero if bias is None else bias.to_float(zero.element)
    if mask is not None and op.fill is not None:
        fill = zero.like(op.fill)
        added = (fill if bias is None or op.bias_first else fill + added).where(mask, added)
    if op.floor is not None:
        added = added.at_least(op.floor)
    if op.zero_nan_rows:
        added = _below(added, _LARGEST)
    return added.where(added > -math.inf, added.at_least(_LOWEST_BIAS))


def normalizer(op: Attention, total: Number, highest: Callable[[], Number]) -> Number:
    """The factor for a row's sums. Its total is 0 only if every score is -inf."""
    if op.zero_masked_rows or op.zero_nan_rows:
        total = total.where(total.equals(0), 1)
    if (limit := _limit(op)) is None:
        return 1 / total
    # IREE may have multiplied the scores by log2(e), hence the margins.
    top = highest()
    at_limit = top > limit / 2
    if limit == _ABSORBED:
        at_limit |= (top < -limit / 2) & (top > -2 * limit)
    return (1 / total).where(at_limit, 0 if op.zero_nan_rows else math.nan)
