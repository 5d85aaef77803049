"""Hopper's ways to share a product: clusters that split its depth, and persistent workgroups."""

import pytest

import dotfuse as df
from dotfuse.dialects.device import Ability
from dotfuse.lowering.kernels.gpu.plans import plan_with
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.pipelines.tuning.problems import tunable_ops
from tests.dims.support import assert_right_at
from tests.kernels.support import tuning_for
from tests.support import require

TILINGS = {
    "three warpgroups": Tiling("wgmma", 192, 96, 128, 3, 1, stages=3),
    "split": Tiling("wgmma", 128, 64, 128, 1, 1, stages=2, splits=3),
    "split by warps": Tiling("mma_sync", 32, 64, 128, 2, 2, stages=2, splits=2),
    "one team": Tiling("persistent_wgmma", 128, 128, 128, 2, 1, stages=3),
    "two teams": Tiling("persistent_wgmma", 64, 64, 128, 1, 1, stages=3, teams=2),
}
# With many more tiles than a card has multiprocessors, and no length a multiple of a tile's.
PROGRAMS = {
    "residual": """
        dim m[min=0,max=9000,typical=5000]
        x = @param:x -> f16[m,328]
        r = @param:r -> f16[m,584]
        w = @literal{seed=1} -> f16[328,584]
        d = dot(x, w)
        y = add(d, r)""",
    "gate": """
        dim m[min=5,max=9000,typical=5000]
        x = @param:x -> bf16[m,328]
        w = @literal{seed=1} -> bf16[328,640]
        d = dot(x, w)
        left = slice[axes={1},starts={0},ends={320}](d)
        right = slice[axes={1},starts={320},ends={640}](d)
        y = mul(left, right)""",
    "integers": """
        dim m[min=5,max=9000,typical=5000]
        x = @param:x -> i8[m,331]
        w = @literal{seed=1} -> i8[331,596]
        y = quant_dot(x, w)""",
    "windows": """
        dim m[min=3,max=9000,typical=5000]
        x = @param:x -> f16[1,m,3,40]
        w = @literal{seed=1} -> f16[200,3,3,40]
        y = convolution[padding={1,1,1,1},channels_last=true](x, w)""",
}


@pytest.mark.parametrize("tiling", TILINGS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_each_way_is_right_at_fixed_and_open_sizes(name, tiling):
    require("cuda")
    if not (device := df.get_target("cuda").device).can(Ability.CLUSTERS):
        pytest.skip("the card is no Hopper")
    if name == "gate" and TILINGS[tiling].splits > 1:
        pytest.skip("a cluster does not keep partners together")
    program = df.parse_text(PROGRAMS[name])
    for rows in (5, 5003):
        fixed = program.with_dims({"m": rows})
        assert_right_at(fixed, "cuda", [{}], tuning=tuning_for(fixed, TILINGS[tiling], device))
    tuning = tuning_for(program, TILINGS[tiling], device)
    assert_right_at(program, "cuda", [{"m": m} for m in (4999, 5000, 5001, 70)], tuning=tuning)


@pytest.mark.parametrize(
    ("tiling", "text"), [("split", ".reqnctapercluster 3"), ("two teams", "mbarrier.try_wait")]
)
def test_they_compile_without_a_card(tiling, text):
    program = df.parse_text(PROGRAMS["residual"]).with_dims({"m": 5000})
    tuning = tuning_for(program, TILINGS[tiling], df.get_target(arch="sm_90").device)
    assert text in df.read_stage(program, "asm", arch="sm_90", tuning=tuning)


@pytest.mark.parametrize("tiling", ["split by warps", "one team"])
def test_older_cards_are_not_given_them(tiling):
    device = df.get_target(arch="sm_80").device
    (problem,) = tunable_ops(df.parse_text(PROGRAMS["residual"]), device)
    assert plan_with(problem, device, TILINGS[tiling]) is None


FP8 = """
    x = @param:x -> f8e4m3fn[1000,1200]
    w = @literal{seed=1} -> f8e4m3fn[1200,2040]
    sums = quant_dot(x, w)
    y = convert[target_type=%s](sums)"""


@pytest.mark.parametrize("result", ["f16", "f32"])
def test_fp8_is_multiplied_as_it_is_unless_the_result_could_tell(result):
    code = df.read_stage(df.parse_text(FP8 % result), "asm", arch="sm_90")
    assert (".f32.e4m3.e4m3" in code) == (result == "f16")


@pytest.mark.parametrize("result", ["f16", "f32"])
def test_fp8_products_are_right(result):
    require("cuda")
    assert_right_at(FP8 % result, "cuda", [{}])
