"""Dots whose operands are first copied into whole words."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.lowering.kernels.gpu import aligning
from dotfuse.pipelines.compiler import lower
from dotfuse.pipelines.tuning.problems import tunable_ops
from tests.dims.support import assert_right_at
from tests.dims.test_gpu import Model
from tests.kernels.support import assert_scheduled
from tests.kernels.test_products import contraction, weights, with_epilogue
from tests.support import Cases, slow


@pytest.fixture
def at_any_size(monkeypatch):
    for name in ("LEAST_WORK", "LEAST_DEPTH", "LEAST_READERS"):
        monkeypatch.setattr(aligning, name, 1)


def copies_in(program, target, **options):
    return lower(program, target, **options).mlir.count("_aligning ordinal")


@pytest.mark.parametrize("dtype", ["f16", slow("i8"), slow("bf16")])
def test_ragged_operands_that_lie_either_way(gpu, at_any_size, dtype):
    cases = Cases()
    build, dot = cases.build, contraction("dot", dtype)
    product = build(dot, cases.random(dtype, 21, 67), weights(cases, dtype, 67, 24))
    cases.add("by weights", with_epilogue(cases, product))
    a, b = cases.random(dtype, 2, 75, 13), cases.random(dtype, 2, 19, 75)
    cases.add("both turned", build(dot, *(build.transpose(x, [0, 2, 1]) for x in (a, b))))
    cases.add("only B", build(dot, cases.random(dtype, 9, 80), cases.random(dtype, 80, 35)))
    wider = cases.random(dtype, 12, 90)
    if dtype != "i8":
        next(reversed(cases.inputs.values()))[:, [0, -1]] = np.nan
    inner = build("slice", wider, axes=[1], starts=[1], ends=[89])
    cases.add("a slice", build(dot, inner, cases.random(dtype, 88, 16)))
    assert copies_in(cases.program, gpu) == 5
    assert_scheduled(cases, gpu)


def test_ragged_operands_of_open_rows_and_columns(gpu, at_any_size):
    model, rows, columns = Model(), df.Dim(0, 50, name="m"), df.Dim(0, 50, name="n")
    a, b = model.input("f16", rows, 65), model.input("f16", 65, columns)
    program = model.returning(model.build("dot", a, b))
    assert copies_in(program, gpu) == 2
    samples = [{"m": m, "n": n} for m, n in [(0, 3), (3, 0), (1, 1), (17, 50), (50, 8)]]
    assert_right_at(program, gpu, samples)


@pytest.mark.parametrize(("most", "copies"), [(4096, 1), (1 << 20, 0)])
def test_no_copy_can_pass_the_reach_of_amds_loads(most, copies):
    model, rows = Model(), df.Dim(1, most, typical=512, name="m")
    dot = model.build("dot", model.input("f16", rows, 997), model.input("f16", 997, 512))
    assert copies_in(model.returning(dot), "rocm", arch="gfx942") == copies


@pytest.mark.parametrize(
    ("lens", "copies"), [((1024, 1024, 997), 1), ((1024, 997, 997), 2), ((64, 64, 997), 0)]
)
def test_only_large_dots_take_copies_and_tuning_finds_their_kernels(lens, copies):
    (m, n, k), model = lens, Model()
    program = model.returning(
        model.build("dot", model.input("f16", m, k), model.input("f16", k, n))
    )
    (problem,) = tunable_ops(program, df.get_target("cuda", arch="sm_90").device)
    tiling = {"unit": "mma_sync", "m": 32, "n": 32, "k": 64, "groups_m": 2, "groups_n": 2}
    tuned = lower(program, "cuda", arch="sm_90", tuning={problem.key: {**tiling, "stages": 2}})
    assert tuned.mlir.count("_aligning ordinal") == copies
    assert "wgmma" not in tuned.mlir
