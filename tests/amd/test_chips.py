"""The ROCm target on emulated chips. Each test starts a process, so that no other sees a card."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.amd import CHIPS
from tests.amd.decoding import find_llvm
from tests.support import lacks, slow

SUITES = {
    "calibration": ["tests/amd/calibration.py"],
    "released": ["tests/runtime/test_released.py", "-k", "gfx"],
    "primitives": ["tests/amd/sweeps.py::test_every_primitive"],
    "graphs": ["tests/amd/sweeps.py::test_random_graphs"],
    "minilm": ["tests/targets/test_models.py", "-m", "slow", "-k", "short_sentence and rocm"],
    "kernels": ["tests/kernels", "tests/lowering", "-m", "not slow", "-k", "rocm"],
    "plans": ["tests/runtime", "tests/planning", "tests/dims", "tests/state", "-k", "rocm"],
}


def emulate(chips, *arguments):
    """What Python prints with these arguments, if it succeeds and no kernel has a fault."""
    if sys.platform != "linux" or not find_llvm():
        lacks("emulator", "the emulator needs Linux, and LLVM's library in $DOTFUSE_LLVM")
    command = [sys.executable, "-m", "tests.amd", chips, sys.executable, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("chip", [CHIPS[0], *map(slow, CHIPS[1:])])
def test_a_sample_is_right(chip):
    assert emulate(chip, "-m", "tests.amd.sample").split() == [chip]


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("suite", SUITES)
def test_suite(suite, chip):
    assert " passed" in emulate(chip, "-m", "pytest", *SUITES[suite])
