"""Rounding a matrix to 4 bits, so that its products change as little as they can.

Searches and copies are shared among threads here, and large products by numpy itself.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.pipelines.quantization.moments import Moments
from dotfuse.runtime.parallel import run_all

_STEPS = 15
_STRETCHES = (1.0, 0.94, 0.97, 1.03, 1.06, 1.09, 1.12)
"""The ratios to try of a block's own range to the range of its codes. Above 1 they clip."""
_LEAST_IMPORTANCE = 0.01
_PIECE = 1 << 17
"""Weights in one task: few enough to stay in a cache, yet enough that threads seldom wait."""
_ROUNDED_COLUMNS = 8192
_BATCHES = (256, 32, 8, 1)
"""Errors reach later rows in batches of these sizes, so that most work is in large products."""


class Codes(NamedTuple):
    """The inputs of `dequantizelinear`, as [block, place in the block or 1, column]."""

    stored: Array
    scale: Array
    zero: Array


class Feedback(NamedTuple):
    """How some rows of a matrix make up for each other's errors.

    This is the least-squares correction of GPTQ (Frantar and others, 2022).
    """

    rows: Array
    """The rows in the order of rounding. Large inputs come first, so more rows can correct them."""
    shares: Array
    """For each row, how much of every earlier one's error to add to it."""
    importance: Array
    """For each row, the mean square of its input."""


def feedback_for(moments: Moments) -> list[Feedback]:
    """One for each window."""
    with np.errstate(all="ignore"):
        moments = moments.normalized()
    found = []
    for window, square in moments.windows():
        rising = np.argsort(square.diagonal(), kind="stable")
        damped = square.take(rising, 0).take(rising, 1)
        np.fill_diagonal(damped, damped.diagonal() * (1 + moments.doubt) + _LEAST_IMPORTANCE)
        factor = _cholesky(damped)[::-1, ::-1]
        shares, importance = factor / factor.diagonal()[:, None], square.diagonal()[rising[::-1]]
        found.append(Feedback(rising[::-1] + window.start, shares, importance + _LEAST_IMPORTANCE))
    return found


def round_matrix(weights: Array, block: int, feedback: Sequence[Feedback] = ()) -> Codes:
    """For weights [depth, columns]. With no feedback, each goes to its nearest code."""
    depth, columns = weights.shape
    importance = np.ones(depth, np.float32)
    for each in feedback:
        importance[each.rows] = each.importance
    lens = (depth // block, 1, columns)
    stored = np.empty((depth // block, block, columns), np.uint8)
    codes = Codes(stored, np.empty(lens, weights.dtype), np.empty(lens, np.uint8))
    for part in _slices(columns, _ROUNDED_COLUMNS):
        _round_columns(
            weights[:, part], Codes(*(x[..., part] for x in codes)), importance, feedback
        )
    return Codes(stored.view(DType.U4.numpy), codes.scale, codes.zero.view(DType.U4.numpy))


def _round_columns(
    weights: Array, codes: Codes, importance: Array, feedback: Sequence[Feedback]
) -> None:
    (stored, scale, zero), (blocks, block, columns) = codes, codes.stored.shape
    is_packed = weights.dtype == np.float32 and weights.strides[1] == weights.itemsize
    copy = weights if is_packed else np.empty(weights.shape, np.float32)

    def search(numbers: slice, part: slice) -> None:
        rows, at = slice(numbers.start * block, numbers.stop * block), (numbers, slice(None), part)
        values = np.ascontiguousarray(weights[rows, part], np.float32)
        if not is_packed:
            copy[rows, part] = values
        values = values.reshape(stored[at].shape)
        scale[at], zero[at] = _best_grid(values, importance[rows], DType.of(weights.dtype))
        if not feedback:
            stored[at] = np.clip(np.rint(values / _divisors(scale[at])) + zero[at], 0, _STEPS)

    width = max(1, min(columns, _PIECE // block))
    pieces = itertools.product(
        _slices(blocks, max(1, _PIECE // (block * width))), _slices(columns, width)
    )
    run_all(partial(search, *piece) for piece in pieces)
    for each in feedback:
        _round_in_turn(copy, codes, each)


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _divisors(scale: Array) -> Array:
    return np.where(scale == 0, 1, scale.astype(np.float32))


def _best_grid(values: Array, importance: Array, dtype: DType) -> tuple[Array, Array]:
    """The scale and zero point of each block, among those tried, with the least weighted error.

    Each stretch gives codes, and those give their own best scale by least squares.
    """
    importance = importance.reshape(len(values), -1)
    low, high = (find(values, 1, keepdims=True, initial=0) for find in (np.min, np.max))
    step = (high - low) / _STEPS
    divisors = _divisors(step)
    values, middle = values / divisors, (low + high) / divisors / 2
    weighted, codes = values * importance[..., None], np.empty_like(values)
    best = np.zeros((3, *step.shape), np.float32)
    for stretch in _STRETCHES:
        zero = np.clip(np.rint(_STEPS / 2 - middle * stretch), 0, _STEPS)
        np.rint(np.multiply(values, stretch, out=codes), out=codes)
        np.minimum(np.maximum(codes, -zero, out=codes), _STEPS - zero, out=codes)
        agreement = np.einsum("bkn,bkn->bn", weighted, codes)[:, None]
        size = np.einsum("bk,bkn->bn", importance, np.square(codes, out=codes))[:, None]
        factor = agreement / _divisors(size)
        explained = agreement * factor
        best = np.where(explained > best[0], np.stack([explained, factor, zero]), best)
    return np.minimum(best[1] * step, dtype.limits[1] / (_STEPS + 1)), best[2]


def _cholesky(square: Array) -> Array:
    """The upper factor, in place. numpy's own works in f64, and takes several times as long."""
    for rows in _slices(len(square), _BATCHES[0] // 2):
        done, size = square[: rows.start], rows.stop - rows.start
        rest = square[rows, rows.start :] - done[:, rows].T @ done[:, rows.start :]
        square[rows, : rows.start] = 0
        square[rows, rows.start :] = np.linalg.inv(np.linalg.cholesky(rest[:, :size])) @ rest
    return square


def _round_in_turn(weights: Array, codes: Codes, feedback: Feedback) -> None:
    """Fills in some rows of the codes, each making up for the errors of those before it."""
    block, scales = codes.stored.shape[1], codes.scale[:, 0].astype(np.float32)
    divisors, zeros = _divisors(scales), codes.zero[:, 0].astype(np.float32)
    lowest, highest, rows = -zeros, _STEPS - zeros, feedback.rows.tolist()
    errors = weights[feedback.rows]

    def round_rows(targets: Array, start: int, size: int, *smaller: int) -> None:
        """Rounds the rows from `start` on. `targets` already hold the errors of earlier rows."""
        for offset in range(0, len(targets), size):
            batch, first = targets[offset : offset + size], start + offset
            shares = feedback.shares[first : first + len(batch), start:first]
            wanted = batch + shares @ errors[start:first] if offset else batch.copy()
            if smaller:
                round_rows(wanted, first, *smaller)
                continue
            (number, place), (code,) = divmod(rows[first], block), wanted
            np.rint(np.divide(code, divisors[number], out=code), out=code)
            np.fmin(np.fmax(code, lowest[number], out=code), highest[number], out=code)
            errors[first] -= code * scales[number]
            codes.stored[number, place] = code + zeros[number]

    with np.errstate(all="ignore"):
        round_rows(errors, 0, *_BATCHES)
