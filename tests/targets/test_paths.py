"""Compiling where folders have names that mean something to a shell."""

import shutil
from pathlib import Path

import pytest
from iree.compiler.tools.binaries import find_tool

import dotfuse as df
from tests.support import slow
from tests.targets.test_cache import compiles, scaled


@pytest.fixture
def awkward_folders(tmp_path, monkeypatch):
    """IREE's programs and TMPDIR, both under one awkward name."""
    folder = tmp_path / """my "env" (it's) [$HOME] `x`; & 模型"""
    folder.mkdir()
    for file in Path(find_tool("iree-compile")).parent.iterdir():
        if file.name in ("iree-compile", "iree-lld"):  # A program looks beside its real self.
            shutil.copy(file, folder)
        else:
            (folder / file.name).symlink_to(file)
    monkeypatch.setenv("IREE_TOOL_PATH", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    assert Path(find_tool("iree-compile")).parent == folder


def test_the_cpu_links(awkward_folders):
    assert compiles(cache=False)


@pytest.mark.parametrize("arch", [*map(slow, ["gfx942", "sm_80", "rdna3"])])
def test_other_targets_compile(awkward_folders, arch, tmp_path):
    executable = df.compile(scaled(), arch=arch, dump=tmp_path / "a (dump)")
    assert executable.get_output_shapes() == scaled().get_output_shapes()
