"""The examples, and the code in the docs, run as they are written."""

import re
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

import dotfuse as df

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text("utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def test_an_operator_its_lowering_and_a_pass_from_outside(capsys):
    runpy.run_path(str(ROOT / "examples" / "extend.py"))
    out = capsys.readouterr().out
    assert out.count("= mlir_op[op=dot]") == out.count("= mlir_op") == 1
    assert "[[ 0.5   0.75 -0.75]]" in out
    assert "PASSED on cpu" in out


def test_the_docs_quote_that_example():
    example = (ROOT / "examples" / "extend.py").read_text()
    assert [block in example for block in blocks("extending.md", "python")[:3]] == [True] * 3


def test_the_programs_and_edits_in_the_ir_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("".join(blocks("ir.md", "python")), names)
    assert names["p"].eval({"x": [1.0, 5.0]})[0].tolist() == [1, 3]
    measured, whole = map(df.parse_text, blocks("ir.md", "text"))
    assert measured.eval({"x": range(8), "k": [2]})[0].tolist() == [0, 1]
    assert whole.get_output_names() == ["scores"]


def test_every_public_name_is_in_the_docs():
    page = (ROOT / "docs" / "python-api.md").read_text("utf-8")
    assert [name for name in df.__all__ if not re.search(rf"`(df\.)?{name}\b", page)] == []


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
