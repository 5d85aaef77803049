"""Random graphs, compiled: each target agrees with the reference.

The slow sweep has 3,000 graphs for each target. To see one: `tests.fuzz.rules.case_of(SEED)`.
"""

import pytest

import dotfuse as df
from dotfuse.lowering.types import storage_dtype
from tests.fuzz.graphs import ALL_TYPES
from tests.fuzz.merging import failures, shrink
from tests.fuzz.rules import case_of

BATCH = 30


def assert_agree(seeds, target, draw=case_of):
    types = [dtype for dtype in ALL_TYPES if storage_dtype(dtype) in target.device.types]
    cases = [draw(seed, types) for seed in seeds]
    for case, complaint in failures(cases, target):
        small, complaint = shrink(case, complaint, target)
        seed = next(seed for seed, other in zip(seeds, cases, strict=True) if other is case)
        pytest.fail(f"seed {seed}: {complaint}\n{small!r}")


def test_some_graphs_agree_with_the_reference(target):
    assert_agree(range(6), df.get_target(target))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 3000, BATCH))
def test_many_graphs_agree_with_the_reference(target, first):
    portable = first % (3 * BATCH) == 0
    assert_agree(range(first, first + BATCH), df.get_target(target, portable=portable))
