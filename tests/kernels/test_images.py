"""The GPU's kernels for images: sliding tiles, runs of windows, and changes of layout."""

import random
import re
from dataclasses import asdict

import numpy as np
import pytest

from dotfuse import Dim, DType, get_target
from dotfuse.lowering.kernels.gpu import patches
from dotfuse.lowering.kernels.gpu.costs import ranked_tilings
from dotfuse.pipelines.compiler import compile, lower, read_stage
from dotfuse.pipelines.passes import shortcuts
from dotfuse.pipelines.tuning.problems import tunable_ops
from tests.dims.support import assert_right_at
from tests.kernels.support import assert_scheduled
from tests.kernels.test_products import contraction, weights, with_epilogue
from tests.passes.networks import Network
from tests.passes.support import assert_same_values, roots
from tests.passes.test_convolutions import upsampled
from tests.support import Cases, slow, slow_on

OPEN_IMAGE = {"b": 1, "h": 400, "w": 400}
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


@slow_on("cpu")
def test_runs_of_windows(target):
    cases = Cases()
    for image, filters, attributes in [
        ((2, 9, 13, 8), (8, 3, 3, 1), {"padding": [2, 2], "dilation": [2, 2]}),
        ((1, 12, 11, 6), (12, 5, 5, 1), {"padding": [2, 1, 2, 0], "stride": [2, 2]}),
        ((1, 40, 45, 16), (16, 3, 3, 1), {"padding": [2, 2], "dilation": [2, 2]}),
        ((1, 6, 9, 4), (4, 7, 7, 1), {"padding": [3, 3]}),
    ]:
        add_convolution(cases, "f16", image, filters, {**attributes, "group": image[-1]})
    for image, filters, attributes in [
        ((2, 37, 8), (8, 31, 1), {"padding": [15], "group": 8}),
        ((1, 2, 70, 4), (4, 1, 17, 2), {"stride": [1, 2], "dilation": [1, 3], "group": 2}),
        ((1, 7, 6, 8), (8, 3, 3, 4), {"padding": [1, 1], "group": 2}),
    ]:
        add_convolution(cases, "f16", image, filters, attributes)
    x, window = cases.random("f16", 1, 9, 11, 4), {"lengths": [3, 3], "padding": [1, 1]}
    for mode, stride in (("max", [2, 2]), ("average", [1, 1])):
        pooled = cases.build("pooling", x, mode=mode, stride=stride, channels_last=True, **window)
        cases.add(mode, pooled)
    assert_scheduled(cases, target)


@slow_on("cpu")
def test_changes_of_layout(target):
    cases = Cases()
    build = cases.build
    for lens, order in [((2, 20, 3, 7), [0, 2, 3, 1]), ((17, 18), [1, 0])]:
        turned = build.transpose(cases.random("f32", *lens), order)
        cases.add(f"{lens} turned", build("add", turned, cases.random("f32", *turned.shape.lens)))
    crop = build("slice", cases.random("f16", 1, 20, 24), axes=[1], starts=[1], ends=[19])
    cases.add("a crop turned", build.transpose(crop, [0, 2, 1]))
    for filters in (10, 12):
        operands = cases.random("f16", 2, 16, 5, 7), weights(cases, "f16", filters, 16, 1, 1)
        cases.add(f"{filters} channels first", build("convolution", *operands))
    assert_scheduled(cases, target)


def ragged_dots():
    cases = Cases()
    for depth in (180, 30):
        operands = cases.random("f16", 70, depth), weights(cases, "f16", depth, 24)
        cases.add(f"depth {depth}", cases.build("dot", *operands))
    return cases


@slow_on("cpu")
def test_rows_that_are_not_whole_words(target):
    assert_scheduled(ragged_dots(), target)


@pytest.mark.slow
def test_cuda_copies_such_rows_in_pieces():
    assembly = read_stage(ragged_dots().program, "asm", arch="sm_90")
    assert set(re.findall(r"cp.async.ca.*\], (\d)", assembly)) == {"8", "4"}


def first_layers(cases, dtype, sides=(37, 41)):
    for channels, filters, taps, stride, padding in [
        (3, 40, (7, 7), [2, 2], [3, 3]),
        (1, 10, (2, 5), [1, 2], [0, 1, 1, 0]),
        (4, 16, (4, 4), [4, 4], [0, 0]),
    ]:
        image = cases.build.convert(cases.random("f32", 2, channels, *sides), DType.of(dtype))
        operands = image, weights(cases, dtype, filters, channels, *taps)
        result = cases.build("convolution", *operands, stride=stride, padding=padding)
        cases.add(f"{channels} channels", with_epilogue(cases, result, axis=1))


@pytest.mark.parametrize("dtype", ["f16", slow("bf16")])
@slow_on("cpu")
@pytest.mark.ci
def test_a_first_layer_keeps_a_nan_within_its_windows(target, dtype, monkeypatch):
    monkeypatch.setattr(patches, "_tiles_each", lambda *_: 4)
    cases = Cases()
    first_layers(cases, dtype)
    for name, image in cases.inputs.items():
        cases.inputs[name] = image = image.copy()
        image[0, 0, 9, 10] = image[1, -1, 20, 21] = np.nan
    assert_scheduled(cases, target)


@pytest.mark.parametrize("arch", [slow("sm_80"), "sm_90", slow("ampere")])
def test_a_first_layer_reads_the_input_itself(arch):
    cases = Cases()
    first_layers(cases, "f16")
    assert roots(lower(cases.program, arch=arch).program) == ["convolution"] * 3


def joined_convolutions(cases, side=65):
    build = cases.build

    def convolve(x, filters, size, stride=1):
        kernel = weights(cases, "f16", filters, size, size, x.shape.lens[-1])
        geometry = {"stride": [stride] * 2, "padding": [size // 2] * 2, "channels_last": True}
        return with_epilogue(cases, build("convolution", x, kernel, **geometry))

    x = cases.random("f16", 1, 2 * side, 2 * side - 1, 24)
    branch, shortcut = convolve(convolve(x, 48, 3, 2), 256, 1), convolve(x, 256, 1, 2)
    cases.add("block", build("add", branch.inputs[0], shortcut.inputs[0]))
    parts = (cases.random("f16", 2, 9, 7, n) for n in (64, 8, 56))
    cases.add("concat", convolve(build("concat", *parts, axis=3), 16, 1))


@pytest.mark.parametrize("arch", ["sm_90", slow("ampere")])
def test_a_shortcut_and_a_concat_are_read_in_place(arch):
    cases = Cases()
    joined_convolutions(cases)
    lowered = lower(cases.program, arch=arch)
    assert roots(lowered.program) == ["convolution"] * 3
    assert_same_values(lowered.program, cases.program, tolerance=2e-3)


@pytest.mark.parametrize("portable", [False, slow(True)])
@slow_on("cpu")
def test_joined_convolutions_are_right(target, portable, monkeypatch):
    monkeypatch.setattr(shortcuts, "_FEWEST_ELEMENTS", 1)
    cases = Cases()
    joined_convolutions(cases, side=5)
    cases.check(target, portable=portable)


def open_residual_block():
    net = Network("f16")
    batch, height, width = (Dim(min=1, typical=4, name=name) for name in OPEN_IMAGE)
    x = net("relu", net.input(batch, 16, height, width))
    branch = net.convolve(net("relu", net.convolve(x, 24, 3, 2)), 32)
    return net.finish(net("relu", net("add", branch, net.convolve(x, 32, 1, 2))))


def test_a_shortcut_is_joined_if_it_can_be_large():
    assert roots(lower(open_residual_block(), arch="ampere").program).count("convolution") == 2


@pytest.mark.slow
def test_a_joined_shortcut_is_right_at_any_size(target):
    sizes = [{"b": 1, "h": 1, "w": 1}, {"b": 3, "h": 19, "w": 8}]
    assert_right_at(open_residual_block(), target, sizes, tolerance=4e-3)


@pytest.mark.slow
def test_images_of_open_size(target):
    net = Network("f16")
    batch, height, width = (Dim(min=1, typical=n, name=name) for name, n in OPEN_IMAGE.items())
    x = net.convolve(net.input(batch, 3, height, width), 32, 7, 2)
    for size in (7, 3):
        depthwise = net.weights(32, 1, size, size, scale=1 / size)
        x = net("convolution", x, depthwise, padding=[size // 2] * 2, group=32)
    x = net.convolve(upsampled(net, net("relu", x), (2, 2)), 32, 3)
    x = net("pooling", net("relu", x), mode="max", lengths=[2, 2], padding=[1, 1])
    sizes = [dict(zip(OPEN_IMAGE, each, strict=True)) for each in [(1, 1, 1), (2, 19, 37)]]
    assert_right_at(net.finish(net.convolve(x, 20, 3)), target, sizes, tolerance=4e-3)


@pytest.mark.slow
def test_a_window_of_many_lines_fits_workgroup_memory(target):
    cases = Cases()
    add_convolution(cases, "f16", (1, 9, 14, 8), (8, 15, 15, 1), {"padding": [7, 7], "group": 8})
    assert_scheduled(cases, target)
    compile(cases.program, arch="plain")


@pytest.mark.parametrize(("image", "kernels"), [((1, 7, 7, 320), 1), ((1, 7, 7, 512), 3)])
def test_a_norm_of_a_whole_image_is_spread_over_a_card_unless_it_is_small(image, kernels):
    cases = Cases()
    cases.add("norm", cases.build("layernorm", cases.random("f32", *image), axes=[1, 2, 3]))
    assert len(roots(lower(cases.program, arch="sm_90").program)) == kernels


@pytest.mark.slow
def test_few_long_rows(target):
    cases = Cases()
    for lens, axes in [
        ((1, 1999, 40), [1]),
        ((3, 8200), [1]),
        ((2, 70001), [1]),
        ((9, 8, 4, 40), [0, 1, 3]),
    ]:
        cases.add(f"{lens}", cases.build("layernorm", cases.random("f32", *lens), axes=axes))
    cases.add("argmax", cases.build("argmax", cases.random("f32", 2, 50000), axis=1))
    assert_scheduled(cases, target)
