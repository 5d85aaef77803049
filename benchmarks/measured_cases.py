"""Published models whose shapes depend on data, with seeded inputs. The tests use those too."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import dotfuse as df
from benchmarks.contest import Artifact
from benchmarks.workers import Call, Unavailable
from dotfuse.dialects.ir.dtypes import Array

MODELS = ("piper", "kokoro", "ssdlite", "faster_rcnn", "mask_rcnn")
LOUDNESS_TOLERANCE = 0.25
_EXPORTER = Path(__file__).parents[1] / "tests" / "onnx" / "export.py"
_PATCH = 20
_KOKORO_FRAME = 600


def phonemes(*counts: int) -> dict[str, Array]:
    """A batch for Piper, with a blank between phonemes as it expects, and with no noise."""
    lengths = 2 * np.array(counts) + 1
    ids = np.zeros((len(counts), lengths.max()), np.int64)
    ids[:, 1::2] = np.random.default_rng(0).integers(14, 39, ids[:, 1::2].shape)
    return {"input": ids, "input_lengths": lengths, "scales": np.array([0, 1, 0], np.float32)}


def utterance(count: int, speed: float = 1) -> dict[str, Array]:
    """Phonemes for Kokoro, in a seeded style."""
    random = np.random.default_rng(0)
    return {
        "style": 0.1 * random.standard_normal((1, 256), np.float32),
        "input_ids": np.array([[0, *random.integers(43, 69, count), 0]]),
        "speed": np.array([speed], np.float32),
    }


def picture(height: int, width: int) -> dict[str, Array]:
    """Coloured patches with some noise, like those that the detectors' weights were scaled on."""
    random = np.random.default_rng(0)
    colours = random.random((3, height // _PATCH + 1, width // _PATCH + 1), np.float32)
    patches = colours.repeat(_PATCH, 1).repeat(_PATCH, 2)[:, :height, :width]
    return {"image": 0.9 * patches + 0.1 * random.random(patches.shape, np.float32)}


def loudness(waveform: Array) -> Array:
    """Of each of Kokoro's frames, as a logarithm."""
    return np.asarray(np.log(waveform.reshape(-1, _KOKORO_FRAME).std(1) + 1e-3))


@dataclass(frozen=True)
class MeasuredCase:
    name: str
    work: Path

    @property
    def onnx(self) -> Artifact:
        path = self.work / f"{self.name}.onnx"
        return Artifact(path, Call(f"{__name__}:export", (path,)))

    @property
    def reference(self) -> Artifact:
        path = self.file("reference.npy")
        return Artifact(path, Call(f"{__name__}:write_reference", (self, path)), (self.onnx,))

    @property
    def tolerance(self) -> float:
        return LOUDNESS_TOLERANCE if self.name == "kokoro" else 1e-4

    def file(self, suffix: str) -> Path:
        return self.work / f"{self.name}-{suffix}"

    def inputs(self, seed: int = 0) -> dict[str, Array]:
        speech = {"piper": phonemes(60), "kokoro": utterance(60)}
        return speech.get(self.name) or picture(480, 640)

    def program(self) -> df.Program:
        return df.parse_onnx(self.onnx.path)

    def compared(self, outputs: Sequence[Array]) -> Array:
        """What two right engines agree on.

        Kokoro's waveform follows rounding noise, and boxes of nearly one score may swap.
        """
        if self.name == "kokoro":
            return loudness(outputs[0])
        return outputs[0] if self.name == "piper" else outputs[2]


def export(path: Path) -> None:
    """The tests' exporter runs in a process of its own, since it writes where the folder is set."""
    command = [sys.executable, str(_EXPORTER), path.stem]
    environment = os.environ | {"DOTFUSE_MODELS": str(path.parent)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"cannot make {path.name}: {done.stderr.splitlines()[-1]}")


def write_reference(case: MeasuredCase, path: Path) -> None:
    """Piper's is computed in f64: it magnifies roundings, so any engine in f32 is off by 5e-5."""
    import onnxruntime

    from dotfuse.pipelines.pipeline import named_passes

    if case.name == "piper":
        (program := case.program()).apply(named_passes("fp_to_double"))
        outputs = program.eval(case.inputs())
    else:
        outputs = onnxruntime.InferenceSession(case.onnx.path).run(None, case.inputs())
    np.save(path, case.compared(outputs))
