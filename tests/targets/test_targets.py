"""Choosing a target, and what a file holds for it."""

import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import dotfuse as df
from dotfuse.pipelines.backends import ARCHITECTURES
from dotfuse.pipelines.settings import Settings
from dotfuse.pipelines.targets import DeviceTarget
from tests.support import assert_close, assert_matches_reference, require, slow


def layer(rows=4, dtype="f32"):
    return df.parse_text(f"""
        x = @param:x -> {dtype}[{rows},256]
        w = @literal{{seed=1}} -> {dtype}[256,256]
        product = dot(x, w)
        y = relu(product)
        z = softmax[axis=1](y)
        @return(z)""")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "metal"}, "use one of ref, cpu"),
        ({"arch": "gfx9000"}, "use one of .*gfx942"),
        ({"name": "cuda", "arch": "gfx942"}, "belongs to the target rocm"),
        ({"name": "ref", "arch": "sm_80"}, "belongs to the target cuda"),
        ({"arch": "sm_80,sm_90"}, "only ROCm"),
        ({"time_limit": -1}, "time limit"),
    ],
)
def test_a_bad_choice_is_refused(options, message):
    with pytest.raises(df.InputError, match=message):
        df.get_target(**options)


def test_an_architecture_implies_its_target():
    assert str(df.get_target(arch=" GFX942, gfx1100")) == "rocm (gfx942, gfx1100)"
    assert df.get_target(arch="sm_90a").device.workgroup_memory == 227 * 1024


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", slow("sm_100"), slow("sm_120")])
def test_ptx_has_its_architecture_and_maxima_that_keep_nan(arch):
    maximum = df.parse_text("a = @param:a -> f32[4]\nb = @param:b -> f32[4]\nc = max(a, b)")
    ptx = df.read_stage(maximum, "asm", arch=arch)
    assert f".target {arch}\n" in ptx
    assert "max.f32" not in ptx or "setp.nan" in ptx  # That one alone would drop NaN.


def test_a_type_that_the_device_lacks_is_refused_by_name():
    with pytest.raises(df.UnsupportedError, match="plain has no f64"):
        df.lower(layer(dtype="f64"), arch="plain")


def test_the_reference_runs_but_makes_no_file(tmp_path):
    evaluated = assert_matches_reference(layer(), "ref", tolerance=0)
    with pytest.raises(df.InputError, match="choose cpu"):
        evaluated.save(tmp_path / "model.vmfb")


def test_compile_leaves_the_program_as_it_is():
    program = layer()
    df.lower(program, "cpu")
    assert program == layer()


@pytest.mark.parametrize("portable", [False, slow(True)])
@pytest.mark.parametrize(("arch", "dtype"), [("rdna3", "f16"), ("plain", "bf16")])
def test_spirv_is_valid(arch, dtype, portable, tmp_path):
    if not shutil.which("spirv-val"):
        pytest.skip("spirv-val is not installed")
    df.compile(layer(64, dtype), arch=arch, portable=portable, dump=tmp_path)
    shaders = list(tmp_path.glob("*-asm/*.spv"))
    assert shaders
    for shader in shaders:
        subprocess.run(["spirv-val", "--target-env", "vulkan1.3", shader], check=True)


def test_specializations_share_their_weights(target, tmp_path):
    programs = [layer(32), layer(64)]
    df.compile(programs, target).save(path := tmp_path / "two.vmfb")
    assert path.stat().st_size < 1.6 * 256 * 256 * 4
    executable = df.load(path)
    for program in programs:
        inputs = df.generate_inputs(program)
        assert_close(executable.run(inputs)[0], program.eval(inputs)[0], 1e-4)


def test_specializations_must_differ_in_shape():
    with pytest.raises(df.InputError, match="each shape once"):
        df.compile([layer(), layer()], "cpu")


def test_large_weights_go_beside_the_file(target, tmp_path, monkeypatch):
    monkeypatch.setattr("dotfuse.pipelines.planning.file.EMBEDDED_WEIGHTS_LIMIT", 1000)
    program = layer()
    executable = assert_matches_reference(program, target, tolerance=1e-4, cache=False)
    executable.save(path := tmp_path / "model.vmfb")
    assert path.stat().st_size < 256 * 256 * 4 < path.with_suffix(".irpa").stat().st_size
    inputs = df.generate_inputs(program)
    assert_close(df.load(path).run(inputs)[0], executable.run(inputs)[0])


def test_stock_iree_runs_the_file(tmp_path):
    program = layer()
    df.compile(program, "cpu").save(tmp_path / "model.vmfb")
    inputs = df.generate_inputs(program)
    np.save(tmp_path / "x.npy", inputs["x"])
    command = ["--module=model.vmfb", "--function=main", "--input=@x.npy", "--output=@y.npy"]
    tool = [sys.executable, "-m", "iree._runtime.scripts.iree_run_module"]
    subprocess.run([*tool, "--device=local-task", *command], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "y.npy"), program.eval(inputs)[0], 1e-4)


def test_a_file_of_several_architectures_runs_the_one_that_fits():
    """Only ROCm offers this, but the choice is made in the same way for any device."""
    features = require("cpu").features
    if "fma4" in features or "sse4.2" not in features:
        pytest.skip("needs an x86 CPU that lacks FMA4")
    wide = ARCHITECTURES["x86-64-v4"]
    devices = replace(wide, features=wide.features | {"fma4"}), ARCHITECTURES["x86-64-v2"]
    assert_matches_reference(layer(), DeviceTarget(Settings(devices, True)), tolerance=1e-4)
