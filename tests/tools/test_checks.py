"""`dotfuse devices --check`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import dotfuse as df
from dotfuse.runtime import devices
from dotfuse.tools import checks
from tests.support import require

COMMAND = "devices --check --target cpu"


@pytest.fixture
def one_check(monkeypatch):
    monkeypatch.setattr(checks, "CHECKS", {"odd": checks.CHECKS["dot f32, odd"]})
    monkeypatch.setattr(checks, "_TIMING_SECONDS", 0)


def test_the_report_has_the_result_and_the_time(dotfuse, one_check):
    assert "No check found a fault" in dotfuse(COMMAND).out
    report = json.loads(Path("dotfuse-check.json").read_text())
    ((outcome,),) = (device["checks"] for device in report["devices"])
    assert outcome["result"] == "right" and outcome["error"] < 1e-5 and outcome["seconds"] > 0
    assert "unfinished" not in report and report["versions"]["dotfuse"] == df.__version__


@pytest.mark.parametrize("factor", [1.001, np.nan])
def test_a_wrong_result_is_a_fault(dotfuse, one_check, monkeypatch, factor):
    run = df.Executable.run
    monkeypatch.setattr(df.Executable, "run", lambda *x: [y * factor for y in run(*x)])
    done = dotfuse(f"{COMMAND} --json", code=1)
    assert done.json["devices"][0]["checks"][0]["result"] == "wrong"


def test_a_run_that_is_cut_short_leaves_the_name_of_its_check(dotfuse, one_check, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(checks, "run_check", interrupt)
    dotfuse(f"{COMMAND} -o cut.json", code=130)
    assert json.loads(Path("cut.json").read_text())["unfinished"].endswith(": odd")


def test_a_type_that_the_device_lacks_is_no_fault():
    cpu = devices.best("cpu")
    outcome = checks.run_check("functions f64", replace(cpu, types=cpu.types - {df.DType.F64}))
    assert outcome.result == "refused" and not outcome.is_fault and "no f64" in outcome.message


def test_a_report_that_cannot_be_written_is_refused_before_any_check(dotfuse):
    (line,) = dotfuse(f"{COMMAND} -q -o absent/report.json", code=2).err.splitlines()
    assert "cannot write absent/report.json" in line
    assert "--check" in dotfuse("devices -o report.json", code=2).err


@pytest.mark.slow
@pytest.mark.parametrize("name", checks.CHECKS)
def test_every_check_is_right(target, name):
    outcome = checks.run_check(name, require(target))
    assert (outcome.result, outcome.message) == ("right", "")
