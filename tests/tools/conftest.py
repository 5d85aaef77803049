"""A folder with small models in it, and the command line run there."""

import json
import shlex
from dataclasses import dataclass

import onnx
import pytest

from dotfuse.tools.cli import main
from tests.tools.support import LAYERS, embedding_model


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def dotfuse(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, beside `model.onnx` and `layers.dfir`."""
    monkeypatch.chdir(tmp_path)
    onnx.save(embedding_model(), "model.onnx")
    (tmp_path / "layers.dfir").write_text(LAYERS)

    def run(line, *more, code=0):
        try:
            exit_code = main([*shlex.split(line), *map(str, more)])
        except SystemExit as stop:
            exit_code = stop.code
        outcome = Outcome(exit_code, *capsys.readouterr())
        assert outcome.code == code, outcome.out + outcome.err
        return outcome

    return run


@pytest.fixture(scope="session")
def vmfb(tmp_path_factory):
    """`model.onnx` compiled for the CPU, with a batch of 2 and lengths of 3 and 5."""
    folder = tmp_path_factory.mktemp("compiled")
    onnx.save(embedding_model(), folder / "model.onnx")
    flags = ["--cpu", "--dim", "batch=2", "--dim", "length=3,5", "-o", str(folder / "model.vmfb")]
    assert main(["compile", str(folder / "model.onnx"), *flags]) == 0
    return folder / "model.vmfb"
