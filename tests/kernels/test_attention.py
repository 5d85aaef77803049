"""Fused attention: edges in every axis, masks, and rows with nothing to attend to."""

import numpy as np
import pytest

from tests.kernels.masks import MASKS, Masked, guarded, shown_nan
from tests.kernels.support import assert_scheduled
from tests.support import Cases, slow


def heads(cases, dtype, batch, tokens, count, width):
    """As a projection leaves them: the heads of a token side by side."""
    return cases.build.transpose(cases.random(dtype, batch, tokens, count, width), [0, 2, 1, 3])


@pytest.mark.parametrize("dtype", ["f16", slow("f32"), slow("bf16")])
def test_attention(target, dtype):
    cases = Cases()
    build = cases.build
    q, k, v = (heads(cases, dtype, 1, 197, 2, 64) for _ in range(3))
    mixed = build("attention", q, k, v, scale=0.5)
    cases.add("197 tokens", build.reshape(build.transpose(mixed, [0, 2, 1, 3]), [1, 197, 128]))

    q, k, v = (heads(cases, dtype, 2, tokens, 3, 32) for tokens in (5, 80, 80))
    mask = np.zeros((2, 1, 1, 80), np.float32)
    mask[0, ..., :70] = -np.inf
    mask[1] = np.finfo(np.float32).min
    bias = build.broadcast(cases.given(mask), [2, 3, 5, 80])
    cases.add("masked keys", build("attention", q, k, v, bias, scale=0.25))

    q, k, v = cases.random(dtype, 9, 10), cases.random(dtype, 7, 10), cases.random(dtype, 7, 6)
    causal = cases.given(np.triu(np.full((9, 7), -np.inf, np.float32)))
    cases.add("an empty row is zero", build("attention", q, k, v, causal, zero_masked_rows=True))
    cases.add("or NaN", build("attention", q, k, v, causal))
    assert_scheduled(cases, target)


@pytest.mark.parametrize(
    ("dtype", "rows", "masks"),
    [
        ("f32", 19, (shown_nan, guarded)),
        *(slow(*x, MASKS) for x in [("f32", 19), ("f32", 2), ("f16", 19), ("bf16", 70)]),
    ],
)
def test_masks_keep_their_meaning(target, dtype, rows, masks):
    cases = Cases()
    for case in masks:
        case(Masked(cases, dtype, rows))
    assert_scheduled(cases, target)
