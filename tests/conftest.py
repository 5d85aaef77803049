"""Fixtures for every test: the targets that this machine can run, and a cache of its own."""

import os

import pytest

from tests.support import TARGETS, require


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """No test reads or fills the user's cache, nor do the processes that it starts."""
    os.environ["DOTFUSE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["DOTFUSE_TUNING"] = str(tmp_path_factory.mktemp("tuning") / "tuning.json")
    os.environ.pop("DOTFUSE_CACHE_MB", None)


@pytest.fixture(scope="session", params=TARGETS)
def target(request):
    """The name of each target. One with no device skips, or fails if DOTFUSE_REQUIRE lists it."""
    require(request.param)
    return request.param
