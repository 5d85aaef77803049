"""Devices of other kinds than the one that is here, and one file for them all."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dotfuse as df
from dotfuse import DType
from dotfuse.pipelines.backends import ARCHITECTURES
from dotfuse.pipelines.settings import Settings
from dotfuse.pipelines.targets import DeviceTarget
from dotfuse.runtime import devices
from dotfuse.runtime.vulkan import api
from tests.kernels.test_products import add_convolutions, add_dots
from tests.support import Cases, assert_matches_reference, require, slow

ATTENDING = """
    x = @param:x -> f16[2,48,32]
    w = @literal{seed=1} -> f16[2,32,32]
    q = dot(x, w)
    y = attention[scale=0.1](q, x, x)"""
AMPERE, PLAIN = ARCHITECTURES["ampere"], ARCHITECTURES["plain"]
RDNA2 = replace(ARCHITECTURES["rdna3"], matrix_shapes=(), subgroup_sizes=(32, 64))
ADRENO = replace(RDNA2, subgroup_size=128, subgroup_sizes=(), types=RDNA2.types - {DType.F64})


def without_f16():
    device = require("vulkan")
    return replace(device, name="old", types=device.types - {DType.F16}, matrix_shapes=())


@pytest.mark.filterwarnings("ignore:invalid value")
def test_f16_as_bits_converts_as_the_reference_does():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = (finite[1:] + finite[:-1]) / 2
    far = np.float32([65519.99, 65520, 1e30, np.inf, -np.inf, np.nan, 2.0**-25, -0.0])
    singles = np.concatenate([finite, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), far])
    cases = Cases()
    cases.add("widened", cases.build.convert(cases.given(halves), DType.F32))
    cases.add("rounded", cases.build.convert(cases.given(singles), DType.F16))
    executable = cases.check("vulkan", device=without_f16(), tolerance=0)
    assert DType.F16 not in executable.signature.devices[0].types


@pytest.mark.slow
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("add", [add_dots, add_convolutions])
def test_f16_products_run_on_a_device_without_it(add, portable):
    cases = Cases()
    add(cases, "f16")
    cases.check("vulkan", device=without_f16(), portable=portable)


@pytest.mark.parametrize("types", ["i8 i8", slow("u8 i8"), slow("i8 u8"), slow("u8 u8")])
def test_bytes_are_multiplied_four_at_a_time_without_matrix_cores(types, monkeypatch):
    device, (a, b), cases = require("vulkan"), types.split(), Cases()
    device = replace(device, matrix_shapes=(), features=device.features | {"packed_dots"})
    cases.add("dot", cases.build("quant_dot", cases.random(a, 37, 150), cases.random(b, 150, 45)))
    if types != "i8 i8":
        add_convolutions(cases, a)
    assert "PackedVectorFormat4x8Bit" in df.lower(cases.program, device=device).mlir
    monkeypatch.setattr(devices, "shortcomings", lambda *_: [])  # They are right, if not quick.
    (need,) = cases.check("vulkan", device=device).signature.devices
    assert "packed_dots" in need.features


def test_attention_has_a_kernel_for_subgroups_of_128():
    assert df.lower(df.parse_text(ATTENDING), device=ADRENO).fallbacks == {}


def test_f16_is_rounded_to_even_on_request_where_a_driver_might_truncate():
    program = df.parse_text("x = @param:x -> f32[64]\nh = convert[target_type=f16](x)")
    assert '"RoundingModeRTE", 16' in df.read_stage(program, "asm", arch="rdna3")
    nvidia = replace(AMPERE, features=AMPERE.features | {"nvidia_matrices"})
    assert "RoundingModeRTE" not in df.read_stage(program, "asm", device=nvidia)


def test_a_file_needs_what_its_kernels_use():
    scan = df.parse_text("x = @param:x -> f32[64]\ny = prefix_scan_sum[axis=0](x)")
    (need,) = df.compile(scan, arch="ampere").signature.devices
    assert DType.F64 in need.types and not {DType.F16, DType.I8} & need.types
    assert "the type f64" in devices.shortcomings(ADRENO, need)


def test_one_file_runs_anywhere_and_on_matrix_cores_where_there_are_any():
    require("vulkan")
    program = df.parse_text(ATTENDING)
    executable = assert_matches_reference(program, "vulkan", arch="vulkan1.3", tolerance=4e-3)
    needs = executable.signature.devices
    rdna3 = replace(RDNA2, matrix_shapes=ARCHITECTURES["rdna3"].matrix_shapes)
    cards = rdna3, AMPERE, RDNA2, ADRENO, replace(PLAIN, subgroup_size=16)
    chosen = [needs[devices.architecture_for(needs, card)].name for card in cards]
    assert chosen == ["rdna3", "ampere", "subgroups", "subgroups", "plain"]
    assert [bool(need.matrix_shapes) for need in needs] == [True, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("first", ["here", "plain"])
def test_variants_that_hold_f16_differently_share_a_file(first):
    here = replace(require("vulkan"), name="here")
    target = DeviceTarget(Settings((here, PLAIN) if first == "here" else (PLAIN, here)))
    assert_matches_reference(ATTENDING, target, tolerance=4e-3)


def test_variants_whose_code_is_equal_each_have_their_own():
    here = require("vulkan")
    absent = replace(here, name="absent", workgroup_memory=1 << 20)
    target = DeviceTarget(Settings((absent, replace(here, name="here"))))
    assert_matches_reference("x = @param:x -> f32[64]\ny = abs(x)", target)


def test_code_for_a_cpu_is_not_given_to_a_card():
    need = replace(PLAIN, subgroup_size=8)
    assert devices.shortcomings(AMPERE, need) == ["subgroups of 8 (it has 32)"]


def test_a_device_of_an_older_vulkan_is_named_with_the_reason(monkeypatch):
    name = require("vulkan").name
    monkeypatch.setattr(api, "VERSION_1_3", 2 << 22)  # So every device is too old.
    found, reason = devices._search.__wrapped__("vulkan")
    assert not found and f"{name} has Vulkan 1." in reason and "update its driver" in reason


def test_a_portability_driver_is_listed(tmp_path):
    listed_in = Path(os.environ.get("VK_DRIVER_FILES", ""))
    if not listed_in.is_file():
        pytest.skip("it needs one driver, named by VK_DRIVER_FILES")
    driver = json.loads(listed_in.read_text())["ICD"] | {"is_portability_driver": True}
    if "/" in driver["library_path"]:  # A bare name is looked up as any library is.
        driver["library_path"] = str(listed_in.parent / driver["library_path"])
    manifest = {"file_format_version": "1.0.1", "ICD": driver}
    (path := tmp_path / "portable.json").write_text(json.dumps(manifest))
    command = [sys.executable, "-m", "dotfuse", "devices", "--json"]
    variables = os.environ | {"VK_DRIVER_FILES": str(path)}
    listed = json.loads(subprocess.check_output(command, env=variables))
    assert "vulkan" in {device["api"] for device in listed["devices"]}
