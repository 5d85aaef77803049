"""The tuning record, its use by `compile`, and the command that writes it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from dotfuse import InputError, get_target, lower, parse_text
from dotfuse.lowering.kernels.gpu.tiling import Tiling
from dotfuse.pipelines.backends import ARCHITECTURES
from dotfuse.pipelines.tuning.record import add_tilings, read_tuning
from tests.support import assert_matches_reference, require

VERSION_1 = Path(__file__).with_name("tuning-v1.json")
KEY = "dot 1x24x32x64 f16:k f16:kr epilogue 2B"
DOT = """
    a = @param:a -> f16[24,64]
    b = @literal{seed=1} -> f16[64,32]
    c = dot(a, b)"""


def workgroup_size(**options):
    mlir = lower(parse_text(DOT), arch="sm_80", **options).mlir
    return int(mlir.partition("workgroup_size = [")[2].partition(",")[0])


def test_a_version_1_record_chooses_the_tiling():
    assert workgroup_size(tuning=VERSION_1) == 64 != workgroup_size()


def test_the_users_own_record_is_the_default(monkeypatch):
    monkeypatch.setenv("DOTFUSE_TUNING", str(VERSION_1))
    assert workgroup_size() == 64


def test_a_tiling_that_does_not_fit_the_device_is_passed_over(tmp_path):
    path = tmp_path / "tuning.json"
    add_tilings(path, ARCHITECTURES["sm_80"], {KEY: Tiling("wgmma", 64, 32, 64, 1, 1)})
    assert workgroup_size(tuning=path) == workgroup_size()


def test_adding_keeps_other_problems_and_devices(tmp_path):
    path = tmp_path / "tuning.json"
    path.write_bytes(b"\xef\xbb\xbf" + VERSION_1.read_bytes().replace(b"\n", b"\r\n"))
    tiling = Tiling("fma", 16, 16, 16, 16, 4)
    for arch in ("sm_80", "rdna3"):
        add_tilings(path, ARCHITECTURES[arch], {"other": tiling})
    assert read_tuning(ARCHITECTURES["sm_80"], path).keys() == {KEY, "other"}
    assert Tiling(**read_tuning(ARCHITECTURES["rdna3"], path)["other"]) == tiling


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:40], "is not JSON"),
        (lambda text: "[]", "another kind of file"),
        (lambda text: text.replace('"m": 32', '"m": 0'), "is malformed"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "upgrade dotfuse"),
    ],
)
def test_a_bad_record_is_refused_by_name(tmp_path, edit, cause):
    path = tmp_path / "tuning.json"
    path.write_text(edit(VERSION_1.read_text()))
    with pytest.raises(InputError, match=rf"tuning\.json.*{cause}"):
        get_target(arch="sm_80", tuning=path)


@pytest.mark.parametrize("api", ["vulkan", "cuda", "rocm"])
def test_tune_records_the_fastest_tiling(api, tmp_path):
    device = require(api)
    model, record = tmp_path / "dot.dfir", tmp_path / "tuning.json"
    model.write_text(DOT)
    flags = ["--target", api, "--candidates", "2", "--tuning", record, "--json"]
    command = [sys.executable, "-m", "dotfuse", "tune", model, *flags]
    (problem,) = json.loads(subprocess.check_output(command))["problems"]
    assert len(problem["trials"]) == 2
    fastest = min(problem["trials"], key=lambda trial: trial["seconds"])
    assert read_tuning(device, record)[KEY].items() <= fastest.items()
    assert_matches_reference(DOT, api, tuning=record)
