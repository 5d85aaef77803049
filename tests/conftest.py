"""Fixtures for every test: the targets that this machine can run, and a cache of its own."""

import os
from pathlib import Path

import pytest

from tests.amd import FAULTS
from tests.support import TARGETS, require

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The peer would otherwise report its use to its maker.


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """No test reads or fills the user's cache, nor do the processes that it starts."""
    os.environ["DOTFUSE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["DOTFUSE_TUNING"] = str(tmp_path_factory.mktemp("tuning") / "tuning.json")
    os.environ.pop("DOTFUSE_CACHE_MB", None)


@pytest.fixture(autouse=FAULTS in os.environ)
def _no_emulated_faults():
    """Under `python -m tests.amd`, a kernel's fault fails the test, whatever its results."""
    listed = Path(os.environ[FAULTS], str(os.getpid()))
    yield
    if listed.exists():
        faults = listed.read_text()
        listed.unlink()
        pytest.fail(faults, pytrace=False)


@pytest.fixture(scope="session", params=TARGETS)
def target(request):
    """The name of each target. One with no device skips, or fails if DOTFUSE_REQUIRE lists it."""
    require(request.param)
    return request.param


@pytest.fixture(params=["vulkan", "cuda", "rocm"])
def gpu(request):
    require(request.param)
    return request.param
