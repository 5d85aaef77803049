"""The ROCm target on emulated chips. Each test starts a process, so that no other sees a card."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.amd import CHIPS
from tests.amd.decoding import find_llvm
from tests.fuzz.test_compiled import BATCH
from tests.support import lacks

GRAPHS = 1000
SUITES = {
    "primitives": ["tests/lowering/test_portable.py::test_matches_the_reference"],
    "elements": ["tests/lowering/test_scalar.py"],
    "graphs": [
        f"tests/fuzz/test_compiled.py::test_many_graphs_agree_with_the_reference[rocm-{first}]"
        for first in range(0, GRAPHS, BATCH)
    ],
    "minilm": ["tests/targets/test_models.py::test_a_short_sentence_matches_onnxruntime"],
}


def emulate(chips, *arguments):
    """What Python prints with these arguments, if it succeeds and no kernel has a fault."""
    if sys.platform != "linux" or not find_llvm():
        lacks("emulator", "the emulator needs Linux, and LLVM's library in $DOTFUSE_LLVM")
    command = [sys.executable, "-m", "tests.amd", chips, sys.executable, *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_sample_is_right_on_each_chip():
    assert emulate("all", "-m", "tests.amd.sample").split() == list(CHIPS)


@pytest.mark.slow
@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("suite", SUITES)
def test_suite(suite, chip):
    printed = emulate(chip, "-m", "pytest", "-m", "slow or not slow", "-k", "rocm", *SUITES[suite])
    assert " passed" in printed
