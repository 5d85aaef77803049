"""The products that NVIDIA's cards load straight into registers through Vulkan."""

from dataclasses import replace

import numpy as np
import pytest

import dotfuse as df
from dotfuse.dialects.device import Ability, MatrixShape
from dotfuse.dialects.generate import generate_inputs
from dotfuse.lowering.kernels.gpu.costs import default_tiling, ranked_tilings
from dotfuse.lowering.kernels.gpu.plans import plan_with
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.pipelines.tuning.problems import tunable_ops
from tests.dims.support import assert_right_at
from tests.kernels.nvidia_lanes import emulate
from tests.kernels.support import tuning_for
from tests.support import require

TILINGS = {
    "whole words": Tiling("direct", 96, 64, 64, 2, 1),
    "half words": Tiling("direct", 32, 96, 32, 1, 2),
    "slices": Tiling("direct", 32, 24, 256, 1, 1, groups_k=4),
}
# No length is a multiple of a tile's.
PROGRAMS = {
    "residual": """
        dim m[min=0,max=900,typical=203]
        x = @param:x -> f16[m,328]
        r = @param:r -> f16[m,200]
        w = @literal{seed=1} -> f16[328,200]
        d = dot(x, w)
        y = add(d, r)""",
    "gate": """
        dim m[min=5,max=900,typical=203]
        x = @param:x -> f16[m,328]
        w = @literal{seed=1} -> f16[328,320]
        d = dot(x, w)
        left = slice[axes={1},starts={0},ends={160}](d)
        right = slice[axes={1},starts={160},ends={320}](d)
        y = mul(left, right)""",
    "odd columns": """
        dim m[min=5,max=900,typical=203]
        x = @param:x -> f16[2,m,72]
        v = @param:v -> f16[2,21,72]
        w = transpose[permutation={0,2,1}](v)
        y = dot(x, w)""",
    "windows": """
        dim m[min=3,max=900,typical=203]
        x = @param:x -> f16[1,m,3,128]
        w = @literal{seed=1} -> f16[104,3,3,128]
        y = convolution[padding={1,1,1,1},channels_last=true](x, w)""",
    "joined": """
        dim m[min=3,max=900,typical=203]
        a = @param:a -> f16[1,m,3,24]
        b = @param:b -> f16[1,m,3,48]
        x = concat[axis=3](a, b)
        w = @literal{seed=1} -> f16[104,1,1,72]
        y = convolution[channels_last=true](x, w)""",
}


def probed_card():
    card = df.get_target(arch="ampere").device
    shapes = (
        *card.matrix_shapes,
        MatrixShape(16, 8, 16, df.DType.F16, df.DType.F32),
        MatrixShape(16, 16, 16, df.DType.BF16, df.DType.F32),
    )
    card = replace(card, features=card.features | {"nvidia_matrices"}, matrix_shapes=shapes)
    return df.get_target("vulkan", device=card).device


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_right_at_fixed_and_open_sizes(name):
    require("vulkan")
    if not (device := df.get_target("vulkan").device).can(Ability.MATRIX_LANES):
        pytest.skip("the device is not NVIDIA's")
    program = df.parse_text(PROGRAMS[name])
    for rows, tiling in zip((203, 5, 203), TILINGS.values(), strict=True):
        fixed = program.with_dims({"m": rows})
        assert_right_at(fixed, "vulkan", [{}], tuning=tuning_for(fixed, tiling, device))
    assert_right_at(program, "vulkan", [{"m": m} for m in (5, 17, 70, 203, 899)])


@pytest.mark.parametrize("name", PROGRAMS)
def test_every_ranked_tiling_is_valid(name):
    device = probed_card()
    (problem,) = tunable_ops(df.parse_text(PROGRAMS[name]), device)
    assert default_tiling(problem, device).unit == "direct"
    assert all(plan_with(problem, device, x) for x in ranked_tilings(problem, device)[::7])


@pytest.mark.parametrize(
    ("name", "tiling"),
    [
        ("residual", Tiling("direct", 32, 32, 32, 2, 1)),
        pytest.param("residual", Tiling("direct", 16, 32, 32, 1, 2), marks=pytest.mark.slow),
        pytest.param("gate", Tiling("direct", 32, 32, 32, 2, 1), marks=pytest.mark.slow),
        pytest.param("gate", Tiling("direct", 16, 24, 64, 1, 1, 2), marks=pytest.mark.slow),
        pytest.param("odd columns", Tiling("direct", 16, 16, 32, 1, 2), marks=pytest.mark.slow),
        pytest.param("windows", Tiling("direct", 16, 8, 64, 1, 1), marks=pytest.mark.slow),
        pytest.param("joined", Tiling("direct", 32, 8, 64, 1, 1, 2), marks=pytest.mark.slow),
    ],
)
def test_it_is_right_on_emulated_matrices(monkeypatch, name, tiling):
    require("vulkan")
    emulate(monkeypatch)
    program = df.parse_text(PROGRAMS[name]).with_dims({"m": 37})
    tuning = tuning_for(program, tiling, df.get_target("vulkan").device)
    assert_right_at(program, "vulkan", [{}], tuning=tuning, cache=False)


def test_a_driver_with_other_lanes_gives_nan(monkeypatch):
    require("vulkan")
    emulate(monkeypatch, order=(0, 1, 4, 5, 2, 3, 6, 7))
    program = df.parse_text(PROGRAMS["residual"]).with_dims({"m": 5})
    tuning = tuning_for(program, Tiling("direct", 16, 8, 32, 1, 1), df.get_target("vulkan").device)
    executable = df.compile(program, "vulkan", tuning=tuning, cache=False)
    assert np.isnan(executable.run(generate_inputs(program))[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_compiles_without_a_card(name):
    program = df.parse_text(PROGRAMS[name]).with_dims({"m": 203})
    shader = df.read_stage(program, "asm", target="vulkan", device=probed_card())
    assert "coopmatrix<16x8xf32" in shader
    assert shader.count("spirv.mlir.loop") == shader.count("DontUnroll")


def test_operands_that_are_not_plain_words_are_staged():
    device = probed_card()
    (problem,) = tunable_ops(df.parse_text(PROGRAMS["residual"].replace("328", "324")), device)
    assert default_tiling(problem, device).unit == "cooperative"
    assert plan_with(problem, device, TILINGS["whole words"]) is None
