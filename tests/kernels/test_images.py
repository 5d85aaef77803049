"""The GPU's kernels for images: sliding tiles, runs of windows, and changes of layout."""

import random
from dataclasses import asdict

import pytest

from dotfuse import get_target
from dotfuse.lowering.kernels.gpu.costs import ranked_tilings
from dotfuse.pipelines.compiler import read_stage
from dotfuse.pipelines.tuning.problems import tunable_ops
from tests.kernels.support import assert_scheduled
from tests.kernels.test_products import contraction, weights, with_epilogue
from tests.support import Cases, slow

SLIDING = [
    ((2, 7, 9, 64), (24, 3, 3, 64), {"padding": [1, 1]}),
    ((1, 70, 128), (32, 6, 64), {"padding": [5, 9], "dilation": [3], "group": 2}),
    ((1, 9, 30, 128), (72, 2, 16, 128), {"stride": [2, 1]}),
]


def add_convolution(cases, dtype, image, filters, attributes):
    operands = cases.random(dtype, *image), weights(cases, dtype, *filters)
    name = contraction("convolution", dtype)
    result = cases.build(name, *operands, channels_last=True, **attributes)
    cases.add(f"{image} by {filters}", with_epilogue(cases, result))


@pytest.mark.parametrize(
    ("dtype", "seed"), [("f16", 0), *(slow(t, n) for t in ("f16", "bf16", "i8") for n in (1, 2))]
)
def test_sliding_tiles(target, dtype, seed):
    cases, rng, tuning = Cases(), random.Random(seed), {}
    for case in SLIDING:
        add_convolution(cases, dtype, *case)
    device = get_target(target).device
    for problem in tunable_ops(cases.program, device) if target != "cpu" else ():
        if sliding := [x for x in ranked_tilings(problem, device) if x.taps > 1]:
            unit = rng.choice(sorted({tiling.unit for tiling in sliding}))
            tuning[problem.key] = asdict(rng.choice([x for x in sliding if x.unit == unit]))
    if not tuning:
        pytest.skip(f"{target} has no unit that slides over {dtype}")
    assert len(tuning) == len(SLIDING)
    assert_scheduled(cases, target, tuning=tuning)


def test_runs_of_windows(target):
    cases = Cases()
    for image, filters, attributes in [
        ((2, 9, 13, 8), (8, 3, 3, 1), {"padding": [2, 2], "dilation": [2, 2]}),
        ((1, 12, 11, 6), (12, 5, 5, 1), {"padding": [2, 1, 2, 0], "stride": [2, 2]}),
    ]:
        add_convolution(cases, "f16", image, filters, {**attributes, "group": image[-1]})
    x, window = cases.random("f16", 1, 9, 11, 4), {"lengths": [3, 3], "padding": [1, 1]}
    for mode, stride in (("max", [2, 2]), ("average", [1, 1])):
        pooled = cases.build("pooling", x, mode=mode, stride=stride, channels_last=True, **window)
        cases.add(mode, pooled)
    assert_scheduled(cases, target)


def test_changes_of_layout(target):
    cases = Cases()
    build = cases.build
    for lens, order in [((2, 20, 3, 7), [0, 2, 3, 1]), ((17, 18), [1, 0])]:
        turned = build.transpose(cases.random("f32", *lens), order)
        cases.add(f"{lens} turned", build("add", turned, cases.random("f32", *turned.shape.lens)))
    for filters in (10, 12):
        operands = cases.random("f16", 2, 16, 5, 7), weights(cases, "f16", filters, 16, 1, 1)
        cases.add(f"{filters} channels first", build("convolution", *operands))
    assert_scheduled(cases, target)


@pytest.mark.parametrize(("depth", "size"), [(180, 8), (30, 4)])
def test_rows_that_are_not_whole_words_are_copied_in_pieces(depth, size, target):
    cases = Cases()
    operands = cases.random("f16", 70, depth), weights(cases, "f16", depth, 24)
    cases.add("product", cases.build("dot", *operands))
    assert_scheduled(cases, target)
    if target == "cpu":
        assert f"], {size}, " in read_stage(cases.program, "asm", arch="sm_90")
