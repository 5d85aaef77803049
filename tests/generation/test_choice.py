"""Tokens are drawn with the chances that the logits, the temperature, top-k and top-p give them."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.tools.generation.choice import NO_TOKEN, Chooser, Sampling
from tests.support import Cases, require, slow

ROWS = 20_000
SETTINGS = [
    Sampling(temperature=0.7),
    Sampling(top_k=3),
    Sampling(temperature=1.5, top_k=6, top_p=0.7),
    Sampling(temperature=1.5, top_p=0.8),
    Sampling(temperature=3, top_p=0.3),
]


def choose(cases, logits, sampling):
    numbers = (np.float32([x or 1]) for x in (sampling.temperature, sampling.top_p))
    words = np.uint32([1, 2]), np.int32([3])
    chooser = Chooser(cases.build, *map(cases.given, (*words, *numbers)))
    cases.add(sampling, chooser.choose(cases.given(logits), sampling.method(logits.shape[1])))


def chances(logits, sampling):
    order = np.argsort(-logits)[: sampling.top_k]
    weights = np.exp(logits[order] / (sampling.temperature or 1))
    weights *= np.cumsum(weights) - weights < (sampling.top_p or 1) * weights.sum()
    return np.bincount(order, weights, len(logits)) / weights.sum()


@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
def test_frequencies(sampling):
    logits, cases = np.float32([0.5, 2, -1, 1, -np.inf, 1.5, 0, -0.5]), Cases()
    choose(cases, np.tile(logits, (ROWS, 1)), sampling)
    (tokens,) = cases.program.eval(cases.inputs)
    found, expected = (
        np.bincount(tokens.ravel(), minlength=8) / len(tokens),
        chances(logits, sampling),
    )
    assert (found > 0).tolist() == (expected > 0).tolist()
    np.testing.assert_allclose(found, expected, atol=0.012)


def test_top_p_over_a_row_that_is_cut_into_parts():
    logits, cases, sampling = np.zeros(1031, np.float32), Cases(), Sampling(top_p=0.6)
    logits[[5, 1030, 700]] = np.log([3000, 2000, 1000])
    choose(cases, np.tile(logits, (100, 1)), sampling)
    assert set(cases.program.eval(cases.inputs)[0].ravel()) == {5, 1030}


@pytest.mark.parametrize("target", [slow("cpu"), "vulkan", "cuda", "rocm"])
def test_a_device_chooses_as_the_reference_does(target):
    require(target)
    logits = np.random.default_rng(0).normal(0, 3, (4, 2053)).astype(np.float32)
    logits[1, [1500, 2052]] = 40
    logits[2, 1200] = np.nan
    logits[3, 2052] = 90
    cases = Cases()
    for sampling in (Sampling(), *SETTINGS[2:4]):
        choose(cases, logits, sampling)
    results = df.compile(cases.program, target).run(cases.inputs)
    assert results[0].ravel().tolist() == [logits[0].argmax(), 1500, NO_TOKEN, 2052]
    for got, want in zip(results, cases.program.eval(cases.inputs), strict=True):
        assert got.tolist() == want.tolist()
        assert got[2:].ravel().tolist() == [NO_TOKEN, 2052]
