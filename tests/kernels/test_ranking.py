"""Pricing many tilings at once."""

import math
from dataclasses import replace

import numpy as np
import pytest

import dotfuse as df
from dotfuse.lowering.kernels.gpu.choices import sensible_tilings
from dotfuse.lowering.kernels.gpu.costs import candidates_for
from dotfuse.lowering.kernels.gpu.problems import Problem
from dotfuse.lowering.kernels.gpu.ranking import ranking, stacked_plan
from dotfuse.lowering.kernels.gpu.sliding import Line
from dotfuse.lowering.kernels.gpu.tiling import Tiling

F16, F32 = df.DType.F16, df.DType.F32
DOT = Problem(1, 200, 96, 1152, F16, F16, "k", "kr", False, 2, 1, lanes=8)
PROBLEMS = {
    "gate": replace(DOT, partners=48),
    "windows": replace(DOT, windowed=True, line=Line(3, 1, 128, 14)),
    "f32": replace(DOT, a=F32, b=F32, lanes=4),
}


@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_a_stacked_plan_has_the_numbers_of_each_plan(problem):
    device, lanes = df.get_target(arch="sm_90").device, set()
    for tilings in sensible_tilings(problem, device):
        together = stacked_plan(problem, device, tilings)
        plans = [replace(together, tiling=tiling) for tiling in tilings]
        for name in ("lanes", "threads", "words_per_thread", "sums_per_thread"):
            np.testing.assert_array_equal(
                getattr(together, name), [getattr(x, name) for x in plans]
            )
        lanes |= {x.lanes for x in plans}
    assert {0, 4} <= lanes
    assert all(type(count) is int for count in lanes)


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_a_short_ranking_is_the_start_of_the_whole_one(arch):
    """It lays out only the plans that come near the front."""
    candidates = candidates_for(DOT, df.get_target(arch=arch).device)
    short, whole = (list(candidates.ranked(DOT, within).items()) for within in (1.1, math.inf))
    assert 0 < len(short) < len(whole)
    assert short == [(tiling, time) for tiling, time in whole if time <= 1.1]


def test_ties_keep_their_order_and_what_does_not_fit_is_left_out():
    tilings = [Tiling("fma", m, 16, 16, 1, 1) for m in (16, 32, 64, 128)]
    found = ranking(tilings, np.array([4, math.inf, 2, 2]), math.inf)
    assert [(tiling.m, time) for tiling, time in found.items()] == [(64, 1), (128, 1), (16, 2)]
    assert ranking(tilings, np.full(4, math.inf), math.inf) == {}
