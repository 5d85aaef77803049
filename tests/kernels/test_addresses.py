"""NVIDIA's kernels stay inside their memory, and reuse none of it while a copy is in flight."""

import numpy as np
import pytest

import dotfuse as df
from dotfuse.lowering.kernels.gpu import attention
from dotfuse.lowering.kernels.gpu.attention.chains import WarpChain
from dotfuse.lowering.kernels.gpu.attention.plans import plan_for
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.lowering.kernels.index import Index
from tests.kernels import test_direct, test_hopper
from tests.kernels.addresses import assert_sound_addresses
from tests.kernels.support import tuning_for
from tests.kernels.test_images import SLIDING, add_convolution, first_layers
from tests.kernels.test_long_attention import add_case, as_bias, band, growing_cache
from tests.kernels.test_trips import recurrent
from tests.support import Cases

OPEN_DEPTH = """
    dim words[min=1,max=32,typical=4]
    x = @param:x -> {0}[256,8*words]
    w = @param:w -> {0}[8*words,128]
    y = dot(x, w)"""


@pytest.fixture(params=["sm_90", "sm_80", "vulkan"])
def card(request):
    name = request.param
    return test_direct.probed_card() if name == "vulkan" else df.get_target(arch=name).device


def test_slices_of_keys_are_not_merged_under_a_block_that_was_not_needed(monkeypatch):
    def plans(device, heads, *_):
        return [plan_for(device, heads, WarpChain, 32, 32, slices=4)]

    monkeypatch.setattr(attention, "plans", plans)
    add_case(cases := Cases(), "f16", 2, 256, 256, 64, as_bias(band(256, 256), -np.inf))
    assert_sound_addresses(df.lower(cases.program, arch="sm_80"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tiling"),
    [
        ("f16", Tiling("mma_sync", 64, 128, 64, 2, 2, stages=4)),
        ("f32", Tiling("wgmma_tf32", 256, 128, 32, 4, 1, stages=3)),
    ],
)
def test_sums_are_not_spilled_under_steps_past_an_open_depth(dtype, tiling):
    program = df.parse_text(OPEN_DEPTH.format(dtype))
    device = df.get_target(arch="sm_90", tf32=True).device
    lowered = df.lower(program, device=device, tuning=tuning_for(program, tiling, device))
    assert_sound_addresses(lowered, {"words": 4})


def test_a_stray_read_is_found(monkeypatch):
    monkeypatch.setattr(Index, "confined", lambda index, _: index)
    program = df.parse_text(test_direct.PROGRAMS["residual"]).with_dims({"m": 5})
    with pytest.raises(AssertionError, match="byte"):
        assert_sound_addresses(df.lower(program, device=test_direct.probed_card()))


@pytest.mark.slow
@pytest.mark.parametrize("text", [*test_direct.PROGRAMS.values(), test_hopper.PROGRAMS["integers"]])
def test_products(card, text):
    lowered = df.lower(df.parse_text(text), device=card)
    for rows in (5, 17, 203, 899):
        assert assert_sound_addresses(lowered, {"m": rows})


@pytest.mark.slow
def test_images(card):
    first_layers(cases := Cases(), "f16")
    for case in (*SLIDING, ((1, 6, 9, 4), (4, 7, 7, 1), {"padding": [3, 3], "group": 4})):
        add_convolution(cases, "f16", *case)
    assert assert_sound_addresses(df.lower(cases.program, device=card))


@pytest.mark.slow
@pytest.mark.parametrize("spread", [3, 200, -1])
def test_attention_whatever_its_spans_hold(card, spread):
    lowered = df.lower(growing_cache("f16", 2, df.Dim(name="new", max=400), 40), device=card)
    for past, new in [(0, 1), (1100, 1), (0, 17), (77, 130), (3, 333)]:
        assert assert_sound_addresses(lowered, {"past": past, "new": new}, lambda n: n * spread)


@pytest.mark.slow
def test_trips(card, tmp_path):
    recurrent(path := tmp_path / "m.onnx", "LSTM", 40, "batch", 10)
    lowered = df.lower(df.parse_onnx(path), device=card)
    for rows in (0, 1, 6):
        assert assert_sound_addresses(lowered, {"batch": rows}, lambda _: 1000)
