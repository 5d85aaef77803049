"""Long runs by the default route, on each AMD card that is present, whether emulated or real."""

import pytest

import dotfuse as df
from dotfuse.runtime import devices
from tests.fuzz.merging import failures
from tests.fuzz.rules import case_of
from tests.kernels.support import assert_scheduled
from tests.lowering.test_portable import FAMILIES
from tests.support import Cases, require

GRAPHS, BATCH = 1000, 50


@pytest.fixture
def cards():
    require("rocm")
    return devices.probe("rocm")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_primitive(family, cards):
    family(cases := Cases())
    for card in cards:
        assert_scheduled(cases, "rocm", device=card)


@pytest.mark.parametrize("first", range(0, GRAPHS, BATCH))
def test_random_graphs(first, cards):
    cases = [case_of(seed) for seed in range(first, first + BATCH)]
    assert [
        f"{card.arch}, seed {first + cases.index(case)}: {complaint}"
        for card in cards
        for case, complaint in failures(cases, df.get_target(device=card))
    ] == []
