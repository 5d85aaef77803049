"""The CPU's kernels: every way of reading an operand, every edge of a block, every vector width."""

import math
import random
import re
from dataclasses import replace

import numpy as np
import pytest

import dotfuse as df
from dotfuse.lowering.kernels.cpu.registers import Multiplier
from dotfuse.pipelines.backends import ARCHITECTURES
from tests.kernels.support import assert_scheduled
from tests.kernels.test_products import contraction, weights, with_epilogue
from tests.support import Cases, require, slow


def add_dot(cases, dtype, m, n, k, constant=True, transposed=False):
    lens = (n, k) if transposed else (k, n)
    b = weights(cases, dtype, *lens) if constant else cases.random(dtype, *lens)
    b = cases.build.transpose(b, [1, 0]) if transposed else b
    product = cases.build(contraction("dot", dtype), cases.random(dtype, m, k), b)
    cases.add(f"{dtype} {m}x{n}x{k}", with_epilogue(cases, product))


def add_convolution(cases, dtype, image, filters, **attributes):
    """The image has its channels last, as it has between the layers of a network."""
    rank = len(image)
    x = cases.build.transpose(cases.random(dtype, *image), [0, rank - 1, *range(1, rank - 1)])
    operands = x, weights(cases, dtype, *filters)
    result = cases.build(contraction("convolution", dtype), *operands, **attributes)
    cases.add(f"{dtype} {image} by {filters}, {attributes}", with_epilogue(cases, result, axis=1))


def add_attention(cases, dtype, queries, keys, depth, width):
    lens = [(queries, depth), (keys, depth), (keys, width), (queries, keys)]
    operands = [cases.random(dtype, 2, *pair) for pair in lens]
    cases.add(f"{dtype} attention of {lens}", cases.build("attention", *operands, scale=0.3))


def one_of_each():
    cases = Cases()
    add_dot(cases, "f32", 13, 70, 21)
    add_dot(cases, "i8", 7, 37, 33, constant=False)
    add_convolution(cases, "f32", (1, 13, 14, 16), (40, 16, 3, 3), padding=[1, 1])
    add_convolution(cases, "f32", (1, 3, 5, 20), (20, 1, 3, 3), padding=[1, 1], group=20)
    add_attention(cases, "f32", 37, 10, 16, 16)
    return cases


def test_blocks_with_ragged_edges():
    cases = Cases()
    add_dot(cases, "f32", 251, 270, 301)
    add_dot(cases, "f32", 103, 75, 301, constant=False)
    add_dot(cases, "f16", 50, 210, 809)
    add_dot(cases, "i8", 20, 33, 1601)
    add_dot(cases, "u8", 9, 17, 515, constant=False)
    add_dot(cases, "f64", 7, 9, 11)
    add_dot(cases, "f32", 5, 83, 272, constant=False, transposed=True)
    add_convolution(cases, "f32", (1, 9, 9, 96), (24, 96, 3, 3), padding=[1, 1], stride=[2, 2])
    add_convolution(cases, "i8", (1, 11, 12, 3), (20, 3, 5, 5), padding=[2, 1], stride=[2, 1])
    add_attention(cases, "f32", 141, 150, 20, 11)
    assert_scheduled(cases, "cpu")


def test_thin_products_and_decoding():
    cases = Cases()
    add_dot(cases, "f32", 2, 45, 77, constant=False, transposed=True)
    add_dot(cases, "i8", 45, 1, 65)
    add_attention(cases, "f16", 2, 43, 40, 70)
    q, k = cases.random("f32", 2, 8), cases.random("f32", 3, 8)
    bias = cases.given(np.float32([[-np.inf] * 3, [-np.inf, 0, 1]]))
    cases.add("an empty row", cases.build("attention", q, k, k, bias, zero_masked_rows=True))
    assert_scheduled(cases, "cpu")


def test_byte_products_do_not_saturate():
    cases = Cases()
    a, b = np.full((6, 64), 255, np.uint8), np.tile(np.int8([-128, 127]), (64, 8))
    cases.add("extremes", cases.build("quant_dot", cases.given(a), cases.build.literal(b)))
    assert_scheduled(cases, "cpu")


def test_winograd():
    cases = Cases()
    add_convolution(cases, "f32", (3, 27, 30, 19), (21, 19, 3, 3), padding=[1, 0, 2, 1])
    add_convolution(cases, "f32", (1, 15, 15, 32), (48, 32, 3, 3))
    assert_scheduled(cases, "cpu")
    lowered = df.lower(cases.program, "cpu", arch="x86-64-v3").mlir
    assert "tensor<1x36x19x24xf32>" in lowered, "the filters at 6x6 points"
    assert "tensor<3x16x32x16xf32>" in lowered, "and at 4x4"


@pytest.mark.parametrize(("cores", "cache"), [(16, 2 << 20), slow(1, 512 << 10), slow(3, 64 << 10)])
def test_blocks_for_other_cores_and_caches(cores, cache):
    cases = Cases()
    add_convolution(cases, "f32", (1, 14, 13, 96), (200, 96, 3, 3), padding=[1, 1])
    add_dot(cases, "f32", 50, 400, 200)
    add_dot(cases, "f32", 301, 24, 17)
    device = replace(require("cpu"), compute_units=cores, core_cache=cache)
    assert_scheduled(cases, "cpu", device=device)
    assert ("_0_inputs" in df.lower(cases.program, "cpu", device=device).mlir) == (cores > 1)


def test_extremes_of_a_whole_tensor():
    cases = Cases()
    build, x = cases.build, cases.random("f32", 3, 77, 83)
    for planted in (9, -np.inf, np.nan):
        data = cases.inputs["x0"].copy()
        data[-1, -1, -1] = planted
        y = cases.given(data)
        low, high = (build(name, y, axes=[0, 1, 2]) for name in ("reduce_min", "reduce_max"))
        cases.add("range", span := build("sub", high, low))
        cases.add("scaled", build.elementwise("div", y, span))
    cases.add("alone", build("reduce_max", build("abs", x), axes=[0, 1, 2]))
    assert_scheduled(cases, "cpu")
    assert "_0_parts" in df.lower(cases.program, "cpu").mlir


def test_winograd_along_one_axis():
    cases = Cases()
    add_convolution(cases, "f32", (2, 131, 19), (21, 19, 3), padding=[2, 0])
    add_convolution(cases, "f32", (1, 230, 16), (70, 16, 7), padding=[9, 9], dilation=[3])
    assert_scheduled(cases, "cpu")
    lowered = df.lower(cases.program, "cpu", arch="x86-64-v3").mlir
    assert "tensor<1x8x19x24xf32>" in lowered, "the filters at 8 points"
    assert "tensor<5x8x32x16xf32>" in lowered, "and in two pieces"


def test_depthwise():
    cases = Cases()
    add_convolution(cases, "f32", (2, 5, 37, 11), (11, 1, 3, 3), padding=[1, 1], group=11)
    window = {"padding": [0, 4, 3, 9], "stride": [2, 2], "dilation": [1, 2]}
    add_convolution(cases, "i8", (1, 6, 40, 8), (8, 1, 2, 5), group=8, **window)
    add_convolution(cases, "f16", (1, 9, 8), (8, 1, 4), padding=[3, 0], group=8)
    add_convolution(cases, "f32", (1, 4, 4, 8), (16, 1, 3, 3), padding=[1, 1], group=8)
    assert_scheduled(cases, "cpu")


def test_padding_is_zero_beside_an_infinity():
    cases = Cases()
    for channels, group in [(3, 1), (8, 1), (8, 8)]:
        x = np.ones((1, 4, 9, channels), np.float32)
        x[0, 0, 0] = np.inf
        taps = cases.build.literal(np.ones((8, 3, 3, channels // group), np.float32))
        window = {"padding": [1, 1], "group": group, "channels_last": True}
        cases.add(str(window), cases.build("convolution", cases.given(x), taps, **window))
    assert_scheduled(cases, "cpu")


def test_erf_is_within_a_few_ulps():
    sizes = np.concatenate([np.linspace(0, 5, 20001), np.logspace(-30, 30, 200), [np.inf, np.nan]])
    cases, x = Cases(), np.concatenate([sizes, -sizes]).astype(np.float32)
    cases.add("erf", cases.build("erf", cases.given(x)))
    (got,) = df.compile(cases.program, "cpu").run(cases.inputs)
    want, near_one = np.array([math.erf(value) for value in x]), np.abs(x) > 2
    np.testing.assert_allclose(got, want, rtol=5e-7)
    np.testing.assert_allclose(got[near_one], want[near_one], rtol=2**-24)
    assert (np.abs(got[np.abs(x) >= 4]) == 1).all()


def test_sine_and_cosine_are_within_a_few_ulps_near_and_far():
    quarters = np.arange(400) * np.pi / 2  # One of the two nearly vanishes at each.
    sizes = [np.linspace(0, 600, 20001), quarters, np.logspace(-40, 38, 200), [np.inf, np.nan]]
    cases, x = Cases(), np.concatenate([*sizes, -np.concatenate(sizes)]).astype(np.float32)
    for name in ("sin", "cos"):
        cases.add(name, cases.build(name, cases.given(x)))
    results = df.compile(cases.program, "cpu").run(cases.inputs)
    with np.errstate(invalid="ignore"):
        for got, function in zip(results, (np.sin, np.cos), strict=True):
            np.testing.assert_allclose(got, function(x.astype(np.float64)), rtol=4e-7)
    assert (np.signbit(results[0][x == 0]) == np.signbit(x[x == 0])).all()


def test_extremes_keep_nan():
    cases, values = Cases(), np.float32([np.nan, -np.inf, -1, 2, np.inf])
    a, b, c = (cases.given(x.copy()) for x in np.meshgrid(values, values, values))
    for name, operands in {"max": (a, b), "min": (a, b), "clip": (a, b, c)}.items():
        cases.add(name, cases.build(name, *operands))
    rows = np.where(np.eye(68, 67), np.nan, 1).astype(np.float32)
    cases.add("in any lane", cases.build("reduce_max", cases.given(rows), axes=[1]))
    assert_scheduled(cases, "cpu")


def test_the_oldest_x86():
    if "sse2" not in require("cpu").features:
        pytest.skip("the host is not x86")
    assert_scheduled(one_of_each(), "cpu", arch="x86-64")


@pytest.mark.slow
@pytest.mark.parametrize("features", [{"neon"}, {"avx", "avx2", "avx512f"}])
def test_tiles_for_other_vectors(monkeypatch, features):
    """LLVM splits or joins the vectors of another processor's tiles, so they run on this one."""
    of = Multiplier.of

    def foreign(device, *types):
        usable = features if "neon" in features or types[0].is_float else device.features
        return of(replace(device, features=frozenset(usable)), *types)

    monkeypatch.setattr(Multiplier, "of", foreign)
    one_of_each().check("cpu", cache=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "extensions", "expected"),
    [
        ("x86-64-v4", {"avx512vnni"}, [r"vfmadd231ps.*zmm", r"vpdpbusd.*zmm"]),
        ("arm64", set(), [r"fmla\sv", r"smlal"]),
    ],
)
def test_instructions_of_other_processors(arch, extensions, expected):
    device = replace(ARCHITECTURES[arch], features=ARCHITECTURES[arch].features | extensions)
    assembly = df.read_stage(one_of_each().program, "asm", "cpu", device=device)
    assert all(re.search(pattern, assembly) for pattern in expected)


def add_random_case(cases, rng):
    def size(most):
        return rng.choice([1, rng.randint(1, 20), rng.randint(1, most), rng.randint(1, most)])

    dtype, kind = rng.choice(["f32", "f32", "f32", "f16", "i8"]), rng.randrange(5)
    if kind == 0:
        depth = size(220) * rng.choice([1, 7, 8])
        add_dot(cases, dtype, size(300), size(300), depth, *rng.choices([False, True], k=2))
    elif kind == 1:
        add_attention(cases, "f32", size(150), size(200), size(130), size(130))
    elif kind == 2:
        image, padding = (2, 8 + size(50), 8 + size(50), 15 + size(50)), rng.choices(range(3), k=4)
        add_convolution(cases, "f32", image, (15 + size(70), image[-1], 3, 3), padding=padding)
    else:
        rank = rng.choice([1, 2, 2, 3])
        taps, stride, dilation = (rng.choices(range(1, n), k=rank) for n in (5, 4, 3))
        lens = [(t - 1) * d + size(60 // rank) for t, d in zip(taps, dilation, strict=True)]
        group = size(40) if kind == 3 else rng.choice([1, 1, 3])
        channels, filters = (1, 1) if kind == 3 else (size(100), size(50))
        add_convolution(
            cases,
            dtype,
            (rng.randint(1, 2), *lens, group * channels),
            (group * filters, channels, *taps),
            padding=rng.choices(range(4), k=2 * rank),
            stride=stride,
            dilation=dilation,
            group=group,
        )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(seed):
    cases, rng = Cases(), random.Random(seed)
    for _ in range(20):
        add_random_case(cases, rng)
    device = replace(require("cpu"), compute_units=rng.choice([1, 2, 7, 64]))
    assert_scheduled(cases, "cpu", device=device)
