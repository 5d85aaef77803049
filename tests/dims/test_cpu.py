"""The CPU's kernels at open lengths, on both sides of each tile's edge."""

from dataclasses import replace

import pytest

import dotfuse as df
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

    def check(self, names, samples, cores=2):
        options = {"device": replace(require("cpu"), compute_units=cores)}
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
    samples = [(*sample, 5 * i) for i, sample in enumerate(few + many)]
    cases.check("bmnk", samples) if dtype != "f32" else cases.check("bmn", few + many)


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
