"""Group and instance norms of images keep the channels last, and fill the device."""

import math

import numpy as np
import pytest

import dotfuse as df
from dotfuse.pipelines.passes.regrouping import Regrouping
from dotfuse.pipelines.pipeline import fusion_passes, optimization_passes
from tests.dims.support import assert_right_at
from tests.passes.support import fused, mlir_ops, roots
from tests.support import TARGETS, assert_close, assert_matches_reference, require, slow, slow_on

HOPPER = df.get_target(arch="sm_90").device
MEAN = "reduce_mean"


def norm(lens, groups, dims=""):
    """Between two convolutions, as torch exports it."""
    batch, channels, *sides = lens
    whole, ones = ",".join(map(str, lens)), ",1" * len(sides)
    factors = [channels // groups, *sides]
    rest = "*".join(map(str, factors)) if dims else math.prod(factors)
    scales = ",".join(str(1 + i / 8) for i in range(channels))
    return f"""{dims}
        x = @param:x -> f32[{whole}]
        w = @param:w -> f32[{channels},{channels}{ones}]
        scale = @literal{{{scales}}} -> f32[{channels}{ones}]
        image = convolution(x, w)
        rows = reshape[dims={{{batch},{groups},{rest}}}](image)
        normal = layernorm(rows)
        back = reshape[dims={{{whole}}}](normal)
        scales = multibroadcast[out_lens={{{whole}}}](scale)
        scaled = mul(back, scales)
        y = convolution(scaled, w)"""


@pytest.mark.parametrize(
    ("lens", "groups", "between"),
    [
        ((2, 20, 8, 8), 2, [MEAN]),
        ((2, 20, 48, 48), 2, [MEAN, MEAN, "pointwise"]),
        ((1, 8, 47, 49), 8, [MEAN, MEAN, "pointwise"]),
        ((1, 8, 8192), 2, [MEAN, MEAN, "pointwise"]),
        ((1, 8, 4099), 8, ["reduce_sum", "reduce_sum", "pointwise"]),
    ],
)
def test_a_large_norm_is_split_and_none_is_transposed(lens, groups, between):
    program = fused(norm(lens, groups), HOPPER)
    names = roots(program)
    first = names.index("convolution") + 1
    assert names[first:-1] == between
    inner = [op for x in mlir_ops(program)[first:-1] for op in x.modules[0]]
    assert not any(op.name == "transpose" for op in inner)


def test_a_split_variance_is_accurate_beside_a_large_mean():
    text = "x = @param:x -> f32[1,8192,4]\ny = layernorm[axes={1}](x)"
    x = np.random.default_rng(0).normal(1000, 1, (1, 8192, 4)).astype(np.float32)
    (y,) = fused(text, HOPPER).eval({"x": x})
    np.testing.assert_allclose(y.astype(np.float64).var(axis=1), 1, rtol=1e-4)


@pytest.mark.parametrize(
    ("after", "stored"),
    [
        ((2, 3, 40), (2, 4, 5, 3, 2)),
        ((12, 20), (2, 4, 5, 6)),
        ((2, 4, 30), None),
        ((240,), (2, 4, 5, 6)),
    ],
)
def test_a_reshape_is_seen_in_pieces_only_if_it_splits_and_merges(after, stored):
    found = Regrouping.of((0, 3, 1, 2), (2, 6, 4, 5), after)
    assert (found and found.lens) == stored


@pytest.mark.parametrize(
    ("lens", "groups"),
    [((2, 20, 48, 48), 2), slow((2, 20, 8, 8), 2), slow((1, 8, 47, 49), 8), slow((1, 8, 4099), 8)],
)
@slow_on("vulkan")
def test_a_compiled_norm_is_right(lens, groups, target):
    assert_matches_reference(norm(lens, groups), target)


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
def test_a_norm_of_an_open_image_is_right(target, portable):
    dims = "dim n[min=1,typical=1]\ndim h[min=1]\ndim w[min=1]"
    sizes = [{"n": n, "h": h, "w": w} for n, h, w in [(1, 1, 1), (2, 3, 70), (1, 67, 33)]]
    assert_right_at(norm(("n", 8, "h", "w"), 2, dims), target, sizes, portable=portable)


@pytest.mark.parametrize("target", ["ref", *map(slow, TARGETS)])
def test_a_norm_of_a_sound_of_open_length_is_right(target):
    text = norm((1, 4, "n"), 2, "dim n[min=1,typical=20000]")
    sizes = [{"n": n} for n in (1, 7, 311, 312, 313, 5001)]
    if target != "ref":
        require(target)
        assert_right_at(text, target, sizes)
        return
    program, split = df.parse_text(text), df.parse_text(text)
    split.apply([*optimization_passes(HOPPER), *fusion_passes(HOPPER)])
    assert roots(split).count("reduce_sum") == 2
    for size in sizes:
        inputs = df.generate_inputs(df.parse_text(norm((1, 4, size["n"]), 2)))
        assert_close(split.eval(inputs)[0], program.eval(inputs)[0])


@pytest.mark.parametrize(("arch", "is_cut"), [("sm_90", True), ("sm_80", False)])
def test_shorter_rows_are_cut_where_launches_overlap(arch, is_cut):
    text = "x = @param:x -> f32[1,32000]\ny = softmax[axis=1](x)"
    assert (len(roots(fused(text, df.get_target(arch=arch).device))) > 1) == is_cut
