"""Arithmetic and proofs on open lengths agree with the same on numbers."""

import itertools
import operator
import pickle
import random

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.dims import (
    NeedsNumberError,
    Sizes,
    ceil_div,
    common_factor,
    divides,
    equal,
    indicator,
    lengths,
    maximum,
    minimum,
    possibly,
    surely,
)
from dotfuse.dialects.dims.binding import Binder, SizeError
from dotfuse.dialects.dims.requirements import Requirement, solution
from dotfuse.dialects.ops.views import kept_by
from dotfuse.dialects.text.lengths import read_length
from dotfuse.dialects.text.tokens import Line
from dotfuse.runtime.records import from_json, to_json

A, B = df.Dim(0, 12, 5, name="a"), df.Dim(1, 9, 4, name="b b")
GRID = [Sizes({"a": a, "b b": b}) for a in range(13) for b in range(1, 10)]
BATCH, LENGTH, SIDE = df.Dim(1, 64, name="batch"), df.Dim(1, name="length"), df.Dim(name="side")


def expression(rng, depth):
    """A length, and its value at each point of the grid by Python's own arithmetic."""
    if not depth or rng.random() < 0.15:
        leaf = rng.choice([A, B, A, B, rng.randint(-6, 9)])
        return leaf, [sizes[leaf] for sizes in GRID]
    (x, xs), (y, ys) = expression(rng, depth - 1), expression(rng, depth - 1)
    ours, theirs = rng.choice(
        [(minimum, min), (maximum, max)]
        + [(getattr(operator, name),) * 2 for name in ("add", "sub", "mul", "mod")]
        + [(operator.floordiv,) * 2] * 2
    )
    if ours in (operator.mod, operator.floordiv) and min(ys) < 1:
        y = rng.choice([2, 3, 4, 8, -2])
        ys = [y] * len(GRID)
    return ours(x, y), list(map(theirs, xs, ys))


@pytest.mark.parametrize("seed", range(4))
def test_random_lengths_and_their_comparisons(seed):
    rng = random.Random(seed)
    for _ in range(100):
        (x, xs), (y, ys) = expression(rng, 3), expression(rng, 2)
        assert [sizes[x] for sizes in GRID] == xs, x
        for comparison, truths in (
            (x <= y, map(operator.le, xs, ys)),
            (equal(x, y), map(operator.eq, xs, ys)),
        ):
            holds = indicator(comparison)
            assert [sizes[holds] for sizes in GRID] == list(truths), (x, y)
        stored = from_json(int, to_json(x), [A, B])
        printed = read_length(Line(str(x), "", 1, {"a": A, "b b": B}))
        for twin in (stored, printed):
            assert [sizes[twin] for sizes in GRID] == xs, (x, twin)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_keep_what_python_does(step):
    for start, stop in itertools.product([None, 0, 3, -2, B, -B, 2**63 - 1, -(2**63)], repeat=2):
        kept = kept_by(slice(start, stop, step), A)
        for sizes in GRID:
            ends = (None if end is None else sizes[end] for end in (start, stop))
            wanted = range(sizes[A])[slice(*ends, step)]
            assert range(sizes[kept.start], sizes[kept.stop], step) == wanted


def test_what_networks_need_is_proved():
    assert BATCH * LENGTH * 384 // (12 * LENGTH) == 32 * BATCH
    assert (BATCH * (SIDE + LENGTH) - 1) // (SIDE + LENGTH) == BATCH - 1
    assert ceil_div(ceil_div(SIDE, 2), 2) == ceil_div(SIDE, 4) == -(-SIDE // 4)
    assert surely(((LENGTH + 2 - 3) // 2) * 2 + 2 < LENGTH + 2)
    assert surely(minimum(LENGTH, 512) <= 512) and surely(LENGTH % 8 < 8)
    assert surely(BATCH * LENGTH <= 64 * LENGTH) and not possibly(BATCH * LENGTH < LENGTH)
    assert divides(4, LENGTH * 384) and not divides(4, LENGTH)
    assert common_factor(LENGTH * 384, LENGTH * BATCH * 64) == LENGTH * 64
    assert np.int64(2) * LENGTH == LENGTH + LENGTH
    assert pickle.loads(pickle.dumps(LENGTH // 2 + 1)) == LENGTH // 2 + 1


@pytest.mark.parametrize(
    "use",
    [
        range,
        float,
        bool,
        np.zeros,
        np.array,
        lambda n: n / 2,
        lambda n: max(n, 3),
        lambda n: 0.5 * n,
    ],
)
def test_a_need_for_the_number_names_the_dimension(use):
    with pytest.raises(NeedsNumberError, match="--dim side=N"):
        use(SIDE)


def test_requirements_narrow_and_tie_dimensions():
    total = df.Dim(name="total")
    needs = [
        equal(minimum(LENGTH, 512), LENGTH),
        equal(total, SIDE + LENGTH),
        (SIDE - 10) // 5 >= 3,
    ]
    found = solution(dict.fromkeys(needs, ()), [LENGTH, total, SIDE])
    assert (found["length"].min, found["length"].max, found["side"].min) == (1, 512, 25)
    assert found["total"] == found["side"] + found["length"]


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ((65, 4), (65, 7), r"input ids has shape \[65, 4\], which makes batch 65.*from 1 to 64"),
        ((2, 4), (3, 7), r"input mask .* must have \[2, 7\].*input ids makes batch 2"),
        ((2, 4), (2, 3), r"input mask .* makes side -1, but it must be 0 or more"),
        ((2, 3), (2, 7), r"'split' needs length == 2\*\(length//2\), but input ids makes length 3"),
        ((2,), (2, 7), r"input ids has shape \[2\], not \[batch, length\]"),
    ],
)
def test_a_refusal_names_the_input_the_dimension_and_the_limit(ids, mask, message):
    inputs = {"mask": (BATCH, SIDE + LENGTH), "ids": (BATCH, LENGTH)}
    even = Requirement(equal(LENGTH % 2, 0), ("split",))
    binder = Binder(dict(reversed(inputs.items())), [BATCH, SIDE, LENGTH], [even])
    assert binder.bind({"ids": (2, 4), "mask": (2, 7)}).by_name["side"] == 3
    with pytest.raises(SizeError, match=message):
        binder.bind({"ids": ids, "mask": mask})


def test_a_comparison_of_many_dimensions_makes_few_attempts_at_a_proof(monkeypatch):
    attempts, attempt = [], lengths._proves_by_elimination
    monkeypatch.setattr(
        lengths, "_proves_by_elimination", lambda *x: attempts.append(x) or attempt(*x)
    )
    counts = [df.Dim(0, 3000, name=f"count{i}") for i in range(30)]
    kept = [minimum(count, 300) for count in counts]
    rounded = sum((x + 6) // 7 for x in kept) * 7
    attempts.clear()
    surely(rounded >= sum(kept))
    assert 0 < len(attempts) < 10
    assert surely(sum(kept) >= kept[0])
