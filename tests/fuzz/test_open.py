"""Random graphs with open dimensions: one build agrees with the reference at several sizes.

The slow sweeps have 3,000 graphs each. To see one: `tests.fuzz.open_rules.open_case_of(SEED)`.
"""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.ir.interface import narrowing
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
from tests.fuzz.measuring import measured_case_of
from tests.fuzz.open_rules import open_case_of
from tests.fuzz.test_compiled import BATCH, assert_agree
from tests.fuzz.test_graphs import assert_round_trips
from tests.passes.contract import assert_fused
from tests.passes.support import GPU


def assert_passes_keep_results(seed, case_of=open_case_of):
    """A compile narrows the ranges first, and a quantization does not, so both are tried."""
    case = case_of(seed)
    main = case.program.get_main_module()
    program = df.Program(main.copy(dims=narrowing(main) if seed % 3 else {}))
    program.apply([*optimization_passes(GPU if seed % 2 else None), *fusion_passes()])
    assert_fused(program)
    for sample in case.samples:
        assert not sample.complaint(program.eval(sample.inputs)), f"seed {seed}\n{case!r}"
    if seed % 10 == 0:
        assert_round_trips(case.program)
        assert_round_trips(program)


@pytest.mark.parametrize("seed", range(12))
def test_passes_keep_the_results_of_some_open_graphs(seed):
    assert_passes_keep_results(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 3000, BATCH))
def test_passes_keep_the_results_of_many_open_graphs(first):
    for seed in range(first, first + BATCH):
        assert_passes_keep_results(seed)


@pytest.mark.slow
def test_the_samples_compare_values_at_empty_single_and_larger_sizes():
    samples = [sample for seed in range(20) for sample in open_case_of(seed).samples]
    assert {0, 1, 16, 17} <= {size for sample in samples for size in sample.sizes.values()}
    filled = [sample for sample in samples if any(x.astype(float).any() for x in sample.expected)]
    caught = [x for x in filled if x.complaint(list(map(np.zeros_like, x.expected)))]
    assert len(caught) > 0.9 * len(filled) > 0.6 * len(samples)


def test_some_open_graphs_agree_with_the_reference(target):
    assert_agree(range(3), df.get_target(target), open_case_of)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 3000, BATCH))
def test_many_open_graphs_agree_with_the_reference(target, first):
    portable = first % (3 * BATCH) == 0
    chosen = df.get_target(target, portable=portable)
    assert_agree(range(first, first + BATCH), chosen, open_case_of)


@pytest.mark.parametrize("seed", range(6))
def test_passes_keep_the_results_of_some_measured_graphs(seed):
    assert_passes_keep_results(seed, measured_case_of)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 3000, BATCH))
def test_passes_keep_the_results_of_many_measured_graphs(first):
    for seed in range(first, first + BATCH):
        assert_passes_keep_results(seed, measured_case_of)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 3000, BATCH))
def test_many_measured_graphs_agree_with_the_reference(target, first):
    chosen = df.get_target(target, portable=first % (3 * BATCH) == 0)
    assert_agree(range(first, first + BATCH), chosen, measured_case_of)
