"""The CPU's kernels at open lengths, on both sides of each tile's edge."""

import re
from dataclasses import replace

import pytest

import dotfuse as df
from dotfuse.dialects.dims import clamped, highest, lowest, substitute
from dotfuse.pipelines.backends import ARCHITECTURES
from tests.dims.support import assert_right_at
from tests.kernels.test_products import contraction, weights
from tests.support import Cases, require

B, M, N, K = (df.Dim(name=name) for name in "bmnk")
H, W = (df.Dim(min=1, name=name) for name in "hw")
SLOW = pytest.mark.slow


class OpenCases(Cases):
    def random(self, dtype, *lens):
        name = f"x{len(self.build.module.bound_parameters)}"
        return self.build.module.add_parameter(name, df.Shape(dtype, lens))

    def check(self, names, samples, cores=2, device=None):
        options = {"device": replace(device or require("cpu"), compute_units=cores)}
        assert df.lower(self.program, "cpu", **options).fallbacks == {}
        sizes = [dict(zip(names, sample, strict=True)) for sample in samples]
        assert_right_at(self.program, "cpu", sizes, **options)

    def dot(self, dtype, a, b, *, constant=False, transposed=False):
        lens = (*b[:-2], b[-1], b[-2]) if transposed else b
        right = weights(self, dtype, *lens) if constant else self.random(dtype, *lens)
        if transposed:
            right = self.build.transpose(right, [*range(len(b) - 2), len(b) - 1, len(b) - 2])
        product = self.build(contraction("dot", dtype), self.random(dtype, *a), right)
        self.add(f"{dtype} {a} by {b}", self.build("neg", product))

    def convolution(self, dtype, image, filters, **window):
        operands = self.random(dtype, *image), weights(self, dtype, *filters)
        name = contraction("convolution", dtype)
        self.add(f"{dtype} {filters}", self.build(name, *operands, channels_last=True, **window))

    def attention(self, dtype, batch, queries, keys, depth, width):
        lens = [(queries, depth), (keys, depth), (keys, width), (queries, keys)]
        operands = [self.random(dtype, batch, *pair) for pair in lens]
        self.add(f"{dtype} attention of {lens}", self.build("attention", *operands, scale=0.3))


@pytest.mark.parametrize(
    ("dtype", "cores"),
    [("f32", 2), pytest.param("f16", 16, marks=SLOW), pytest.param("i8", 7, marks=SLOW)],
)
def test_open_rows_by_packed_weights(dtype, cores):
    cases = OpenCases()
    cases.dot(dtype, (M, 809), (809, 150), constant=True)
    cases.dot(dtype, (M, 65), (65, 1), constant=True)
    rows = [*range(15), 19, 23, 24, 25, 95, 96, 97, 240, 241, 1501]
    cases.check("m", [(m,) for m in rows], cores)


@pytest.mark.parametrize(
    ("dtype", "cores"),
    [("f32", 7), pytest.param("f16", 1, marks=SLOW), pytest.param("i8", 2, marks=SLOW)],
)
def test_every_length_of_a_product_open(dtype, cores):
    cases = OpenCases()
    cases.dot(dtype, (B, M, K), (B, K, N), transposed=dtype != "i8")
    if dtype != "f32":
        cases.dot(dtype, (M, K), (K, N))
        cases.dot(dtype, (M, 32), (32, N), transposed=True)
        cases.dot(dtype, (1, K), (K, N), transposed=True)
    empty = [(0, 3, 3, 3), (2, 0, 3, 3), (2, 3, 0, 3), (2, 3, 3, 0)]
    edges = [(1, 1, 1, 1), (2, 5, 15, 7), (1, 6, 16, 8), (3, 7, 17, 9), (1, 13, 63, 127)]
    large = [(1, 2, 64, 128), (2, 1, 65, 129), (1, 50, 2, 77), (1, 131, 150, 530)]
    cases.check("bmnk", empty + edges + large, cores)


@pytest.mark.parametrize("dtype", ["f32", pytest.param("f16", marks=SLOW)])
def test_open_queries_and_keys(dtype):
    cases = OpenCases()
    cases.attention(dtype, B, M, N, 8, 11)
    if dtype != "f32":
        cases.attention(dtype, B, 1, N, 40, 16)
        cases.attention(dtype, 2, 5, 9, df.Dim(max=64, name="k"), 8)
    few = [(0, 3, 3), (2, 0, 3), (2, 3, 0), (2, 1, 0), (1, 1, 1), (3, 2, 9), (1, 3, 1)]
    many = [(1, 15, 71), (2, 16, 72), (9, 17, 73), (1, 129, 145), (1, 1, 24576), (1, 2, 24577)]
    if dtype == "f32":
        cases.check("bmn", few + many)
    else:
        cases.check("bmnk", [(*sample, 5 * i) for i, sample in enumerate(few + many)])


def test_one_kernel_serves_packed_weights_and_three_serve_attention():
    cases = OpenCases()
    cases.dot("f32", (M, 64), (64, 64), constant=True)
    cases.attention("f32", B, M, N, 8, 8)
    mlir = df.lower(cases.program, "cpu", arch="x86-64-v4").mlir
    roles = re.findall(r"func.func @kernel\d+_(\w+)", mlir)
    assert sorted(roles) == ["attention_0_splits", "attention_1_merge", "attention_2_tiled", "dot"]


def test_a_clamped_length_shows_its_bounds():
    height = clamped(-(-M // -(-M // 6)), 1, 6)
    assert (lowest(height), highest(height)) == (1, 6)
    assert [substitute(height, {"m": m}) for m in (0, 1, 6, 7, 13, 999)] == [1, 1, 6, 4, 5, 6]


def test_lines_that_end_anywhere_in_a_vector():
    cases = OpenCases()
    x = cases.random("f32", M, N)
    cases.add("flat", cases.build("neg", cases.random("f32", M, N)))
    row = cases.build("multibroadcast", cases.random("f32", N), out_lens=[M, N])
    cases.add("by lines", cases.build("add", x, row))
    cases.check("mn", [(3, n) for n in (*range(35), 16383, 16384, 16391)])


IMAGES = [(0, 5, 5), (1, 1, 1), (2, 3, 4), (1, 4, 5), (1, 2, 6), (3, 7, 7), (1, 9, 13), (2, 33, 47)]


@pytest.mark.parametrize("cores", [2, pytest.param(16, marks=SLOW)])
def test_winograd_at_any_batch_and_size(cores):
    cases = OpenCases()
    cases.convolution("f32", (B, H, W, 19), (21, 3, 3, 19), padding=[1, 1])
    assert "x36x19x" in df.lower(cases.program, "cpu").mlir, "the filters at 6x6 points"
    cases.check("bhw", [*IMAGES, (5, 90, 61)], cores)


@SLOW
@pytest.mark.parametrize("dtype", ["f32", "f16", "i8"])
def test_convolutions_at_any_batch_and_size(dtype):
    cases = OpenCases()
    cases.convolution(dtype, (B, H, W, 3), (16, 7, 7, 3), padding=[3, 3], stride=[2, 2])
    cases.convolution(dtype, (B, H, W, 48), (24, 3, 3, 48), padding=[1, 1], stride=[2, 2])
    cases.convolution(dtype, (B, H, W, 16), (20, 1, 1, 8), group=2)
    cases.convolution(dtype, (B, 7, 7, 16), (16, 3, 3, 16), padding=[1, 1])
    cases.convolution(dtype, (B, H, W, 11), (11, 3, 3, 1), padding=[1, 1], group=11)
    window = {"padding": [1, 4, 3, 9], "stride": [2, 2], "dilation": [1, 2]}
    cases.convolution(dtype, (B, H, W, 8), (8, 2, 5, 1), group=8, **window)
    cases.convolution(dtype, (B, H, 9, 8), (8, 3, 3, 1), padding=[1, 1], group=8)
    cases.check("bhw", IMAGES)


@SLOW
def test_convolutions_with_open_filters_or_padding():
    cases, channels, filters = OpenCases(), df.Dim(min=1, name="k"), df.Dim(name="n")
    operands = cases.random("f32", B, H, W, channels), cases.random("f32", filters, 3, 2, channels)
    cases.add("given", cases.build("convolution", *operands, padding=[1, 1], channels_last=True))
    window = {"padding": [H % 2, W % 2, 1, 1], "stride": [2, 2]}
    cases.convolution("f32", (B, H + 1, W + 1, 8), (8, 3, 3, 1), group=8, **window)
    cases.convolution("f32", (B, H + 1, W + 1, 3), (8, 3, 3, 3), **window)
    cases.random("f32", H, W)
    cases.check("bhwkn", [(*image, 1 + 5 * i, 11 * i % 70) for i, image in enumerate(IMAGES)])


@SLOW
@pytest.mark.parametrize("arch", ["x86-64", "x86-64-v3"])
def test_narrower_vectors(arch):
    if "avx2" not in require("cpu").features:
        pytest.skip("the host does not run both")
    cases = OpenCases()
    cases.dot("f32", (M, 409), (409, 70), constant=True)
    cases.dot("f32", (M, K), (K, N), transposed=True)
    cases.dot("f64", (M, K), (K, N))
    cases.dot("i8", (M, K), (K, N))
    cases.attention("f32", 2, M, N, 8, 11)
    cases.convolution("f32", (1, M + 1, N + 1, 16), (16, 3, 3, 16), padding=[1, 1])
    cases.convolution("f32", (1, M + 1, N + 1, 9), (9, 3, 3, 1), padding=[1, 1], group=9)
    sizes = [(0, 0, 0), (3, 3, 0), (1, 1, 1), (2, 9, 35), (5, 2, 3), (7, 17, 129), (97, 73, 531)]
    cases.check("mnk", sizes, 3, ARCHITECTURES[arch])
