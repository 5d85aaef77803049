"""Products of bytes and of bf16 by VNNI, `sdot` and AMX. A processor that lacks one emulates it."""

import platform
import re
from dataclasses import replace

import numpy as np
import pytest

import dotfuse as df
from dotfuse.runtime import devices
from dotfuse.runtime.cpu import probe
from tests.dims.test_cpu import B, K, M, N, OpenCases
from tests.kernels.narrow_emulation import emulate
from tests.kernels.support import assert_scheduled
from tests.kernels.test_cpu import add_convolution, add_dot
from tests.runtime.programs import run_in_stock_iree
from tests.support import Cases, require, slow

V3, V4 = probe.X86_LEVELS["x86-64-v3"], probe.X86_LEVELS["x86-64-v4"]
AMX = {"amx-tile", "amx-int8", "amx-bf16"}
PROCESSORS = {
    "avxvnni": ("x86-64-v3", V3 | {"avxvnni"}),
    "avx512vnni": ("x86-64-v4", V4 | {"avx512vnni"}),
    "amx": ("x86-64-v4", V4 | AMX),
    "sdot": ("generic", frozenset({"neon", "dotprod"})),
}
UNITS = [("avxvnni", "i8"), ("avx512vnni", "i8"), ("sdot", "i8"), ("amx", "i8"), ("amx", "bf16")]


def processor(name):
    arch, features = PROCESSORS[name]
    return replace(require("cpu"), name=name, arch=arch, features=features)


@pytest.fixture
def device(unit, monkeypatch):
    monkeypatch.setenv("DOTFUSE_CACHE_MB", "0")
    if processor(unit).features <= require("cpu").features:
        return processor(unit)
    emulate(monkeypatch, processor(unit).features)
    return require("cpu")


@pytest.mark.parametrize("unit", [slow("avxvnni"), slow("avx512vnni"), slow("sdot"), "amx"])
def test_extreme_bytes_are_exact(device):
    cases, rows = Cases(), np.int8([[-128], [127], [-1], [0], [1]]).repeat(1700, axis=1)
    columns = np.tile(rows.T, 7)
    for b in (cases.build.literal(columns), cases.given(columns)):
        cases.add("extremes", cases.build("quant_dot", cases.given(rows), b))
    assert_scheduled(cases, "cpu", device=device)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "dtype"), UNITS)
def test_ragged_edges(device, dtype):
    cases = Cases()
    add_dot(cases, dtype, 131, 270, 301)
    add_dot(cases, dtype, 45, 75, 1601)
    add_dot(cases, dtype, 3, 5, 2)
    add_dot(cases, dtype, 1, 40, 100)
    add_dot(cases, dtype, 17, 49, 515, constant=False)
    add_dot(cases, dtype, 9, 83, 64, constant=False, transposed=True)
    add_convolution(cases, dtype, (1, 9, 9, 96), (24, 96, 3, 3), padding=[1, 1], stride=[2, 2])
    add_convolution(cases, dtype, (2, 7, 6, 6), (40, 3, 3, 3), padding=[1, 1], group=2)
    add_convolution(cases, dtype, (1, 20, 20, 3), (9, 3, 7, 7), padding=[3, 3], stride=[2, 2])
    add_convolution(cases, dtype, (1, 40, 40, 3), (9, 3, 20, 20), stride=[20, 20])
    assert_scheduled(cases, "cpu", device=device)


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "dtype"), UNITS)
def test_open_lengths(device, dtype):
    cases = OpenCases()
    cases.dot(dtype, (M, 809), (809, 150), constant=True)
    cases.dot(dtype, (B, M, K), (B, K, N))
    empty = [(0, 3, 3, 3), (2, 0, 3, 3), (2, 3, 0, 3), (2, 3, 3, 0)]
    edges = [(1, 1, 1, 1), (2, 5, 15, 7), (1, 16, 16, 64), (3, 33, 17, 65), (1, 131, 150, 1030)]
    cases.check("bmnk", empty + edges, device=device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "dtype", "expected"),
    [
        ("avxvnni", "i8", r"\{vex\}\s+vpdpbusd.*ymm"),
        ("avx512vnni", "i8", r"vpdpbusd.*zmm"),
        ("sdot", "i8", r"sdot\sv"),
        ("amx", "i8", "tdpbssd"),
        ("amx", "bf16", "tdpbf16ps"),
    ],
)
def test_instructions(unit, dtype, expected):
    cases = Cases()
    add_dot(cases, dtype, 13, 70, 21)
    assert re.search(expected, df.read_stage(cases.program, "asm", "cpu", device=processor(unit)))


def test_amx_is_not_used_for_f32():
    cases = Cases()
    add_dot(cases, "f32", 64, 64, 64)
    assert "tile" not in df.lower(cases.program, "cpu", device=processor("amx")).mlir.replace(
        "amx-tile", ""
    )


def test_one_packing_of_bf16_weights_serves_a_step_and_a_prompt():
    cases = Cases()
    for rows in (1, 40):
        add_dot(cases, "bf16", rows, 300, 1000)
    mlir = df.lower(cases.program, "cpu", device=processor("amx")).mlir
    assert len(re.findall(r"util.global private .*tensor<1x10x\d+x64x", mlir)) == 1
    assert mlir.count("tilerelease") == 2


def test_a_kernel_asks_for_amx_itself_under_stock_iree(tmp_path):
    if not require("cpu").features >= AMX:
        pytest.skip("the processor has no AMX")
    cases = Cases()
    add_dot(cases, "i8", 20, 40, 70)
    (got,) = run_in_stock_iree(df.compile(cases.program, "cpu"), cases.inputs, tmp_path)
    np.testing.assert_array_equal(got, cases.program.eval(cases.inputs)[0])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it describes an x86 processor")
@pytest.mark.parametrize("is_granted", [True, False])
def test_amx_counts_only_if_linux_grants_it(monkeypatch, is_granted):
    monkeypatch.setattr(probe, "_cpuinfo", lambda: {"flags": "sse2 amx_tile amx_int8 amx_bf16"})
    monkeypatch.setattr(probe, "_may_use_tiles", lambda: is_granted)
    (found,) = probe.find()
    assert found.device.features - {"sse2"} == (AMX if is_granted else set())


def test_a_processor_without_amx_is_refused_by_name():
    with pytest.raises(df.InputError, match="lacks the features amx-bf16, amx-int8, amx-tile"):
        devices.choose([processor("amx")], processor("avx512vnni"))
