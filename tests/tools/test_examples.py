"""The examples run as they are written."""

import runpy
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


def test_an_operator_its_lowering_and_a_pass_from_outside(capsys):
    runpy.run_path(str(ROOT / "examples" / "extend.py"))
    out = capsys.readouterr().out
    assert out.count("= mlir_op[op=dot]") == out.count("= mlir_op") == 1
    assert "[[ 0.5   0.75 -0.75]]" in out
    assert "PASSED on cpu" in out


@pytest.mark.slow
def test_embedding_sentences():
    pytest.importorskip("tokenizers")
    script = ROOT / "examples" / "embed_sentences.py"
    out = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, check=True
    ).stdout
    rows = [list(map(float, line.split()[:4])) for line in out.splitlines()[-4:]]
    assert "PASSED" in out
    assert [sorted(range(4), key=row.__getitem__)[-2] for row in rows] == [1, 0, 3, 2]


@pytest.mark.slow
def test_speaking(tmp_path):
    pytest.importorskip("piper")
    path = tmp_path / "speech.wav"
    command = [sys.executable, ROOT / "examples" / "speak.py", "Good day. How are you?", "-o", path]
    subprocess.run(command, check=True)
    with wave.open(str(path)) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        assert 1 < len(sound) / file.getframerate() < 4 and sound.std() > 500
