"""Constant weights on the CPU: streamed, decoded from 4 or 8 bits, and packed once."""

import re

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.pipelines.backends import ARCHITECTURES
from tests.kernels.support import assert_scheduled
from tests.kernels.test_cpu import add_dot
from tests.kernels.test_products import with_epilogue
from tests.support import Cases, require


def integers(kind, *lens):
    dtype = DType.of(kind)
    lowest, highest = dtype.limits
    drawn = np.random.default_rng(lens).integers(lowest, highest, lens, endpoint=True)
    return drawn.astype(dtype.numpy)


def decoded(build, kind, lens, shared, dtype="f32", zero=True):
    """Dequantized integers, with scales and zero points of the lengths `shared`."""
    scale = np.random.default_rng(0).uniform(1, 2, shared) / DType.of(kind).limits[1] / 8
    parts = [integers(kind, *lens), np.asarray(scale).astype(DType.of(dtype).numpy)]
    parts += [np.asarray(integers(kind, *shared))] if zero else []
    return build.elementwise("dequantizelinear", *map(build.literal, parts))


def add_product(cases, label, rows, weights):
    *batch, depth, _ = weights.shape.lens
    x = cases.random(weights.shape.dtype.value, *batch, rows, depth)
    cases.add(f"{label}, {rows} rows", with_epilogue(cases, cases.build("dot", x, weights)))


def add_blocked(cases, kind, rows, columns, blocks, block, **options):
    weights = decoded(cases.build, kind, (blocks, block, columns), (blocks, 1, columns), **options)
    matrix = cases.build.reshape(weights, (blocks * block, columns))
    add_product(cases, f"{kind} in {blocks} blocks of {block}", rows, matrix)


def few_and_many_rows():
    cases = Cases()
    add_dot(cases, "f32", 1, 75, 131)
    add_blocked(cases, "u4", 1, 75, 11, 16)
    add_blocked(cases, "u4", 7, 75, 19, 8)
    add_blocked(cases, "i8", 2, 40, 3, 12)
    return cases


def test_streamed_and_staged_weights():
    cases = few_and_many_rows()
    add_dot(cases, "f16", 2, 19, 809, transposed=True)
    add_dot(cases, "f32", 1, 5, 3)
    add_blocked(cases, "i4", 2, 130, 2, 32, dtype="f16", zero=False)
    add_blocked(cases, "u4", 1, 9, 3, 6)  # A word holds parts of two blocks.
    build = cases.build
    by_channel = build.transpose(decoded(build, "u8", (21, 148), (21, 1)), [1, 0])
    add_product(cases, "by channel", 8, by_channel)
    add_product(cases, "by tensor", 1, decoded(build, "i8", (2, 16, 21), ()))
    assert_scheduled(cases, "cpu")


@pytest.mark.parametrize("rows", [1, 3])
def test_a_weight_at_its_zero_point_is_exactly_zero(rows):
    cases, stored = Cases(), np.full((32, 16), 9, DType.U4.numpy)
    stored[1] = np.arange(16)
    x = np.zeros((rows, 32), np.float32)
    x[:, :3] = 1e30, 1, -3e29
    parts = stored, np.float32(np.arange(1, 17)), stored[0] + np.zeros(16, stored.dtype)
    weights = cases.build.elementwise("dequantizelinear", *map(cases.build.literal, parts))
    cases.add("dot", cases.build("dot", cases.given(x), weights))
    (got,) = df.compile(cases.program, "cpu").run(cases.inputs)
    np.testing.assert_array_equal(got[0], (np.arange(16) - 9) * np.arange(1, 17))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["x86-64", "x86-64-v3"])
def test_narrower_vectors(arch):
    if not ARCHITECTURES[arch].features <= require("cpu").features:
        pytest.skip(f"the host is not {arch}")
    assert_scheduled(few_and_many_rows(), "cpu", arch=arch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "expected"), [("x86-64-v4", r"vsubps.*zmm"), ("arm64", r"fsub\sv")]
)
def test_weights_are_decoded_in_vectors(arch, expected):
    assert re.search(expected, df.read_stage(few_and_many_rows().program, "asm", "cpu", arch=arch))
