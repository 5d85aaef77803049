"""The models by name, and their seeded inputs. Needs no torch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import dotfuse as df
from benchmarks.contest import Artifact
from benchmarks.wide import WIDE, Published
from benchmarks.workers import Call
from dotfuse.dialects.ir.dtypes import Array

MOST_TOKENS = 512


@dataclass(frozen=True)
class Bert:
    tokens: int = 128
    width: int = 768
    heads: int = 12
    depth: int = 12
    vocabulary: int = 30522


@dataclass(frozen=True)
class VisionTransformer:
    side: int = 224
    patch: int = 16
    width: int = 768
    heads: int = 12
    depth: int = 12


@dataclass(frozen=True)
class ResNet:
    side: int = 224
    width: int = 64
    depths: tuple[int, ...] = (3, 4, 6, 3)


@dataclass(frozen=True)
class MobileNet:
    side: int = 224


Architecture = Bert | VisionTransformer | ResNet | MobileNet | Published

MODELS: dict[str, Architecture] = {
    "resnet50": ResNet(),
    "bert": Bert(),
    "vit": VisionTransformer(),
    "minilm": Bert(width=384, depth=6),
    "minilm-short": Bert(tokens=9, width=384, depth=6),
    "mobilenet": MobileNet(),
    # Sizes that suit no tile, to show that speed is not fitted to the models above.
    "odd-resnet": ResNet(side=200, width=40, depths=(2, 3, 4, 2)),
    "odd-bert": Bert(tokens=77, width=560, heads=7, depth=8),
    **WIDE,
    # For trying the benchmark itself.
    "tiny-resnet": ResNet(side=32, width=8, depths=(1, 2)),
    "tiny-bert": Bert(tokens=16, width=32, heads=2, depth=1, vocabulary=100),
    "tiny-vit": VisionTransformer(side=32, patch=8, width=32, heads=2, depth=1),
}


def make_inputs(architecture: Architecture, batch: int, seed: int = 0) -> dict[str, Array]:
    """Inputs in the model's order. Samples differ enough that swapping two fails the check."""
    if isinstance(architecture, Published):
        return architecture.make_inputs(batch, seed)
    random = np.random.default_rng(seed)
    if isinstance(architecture, Bert):
        tokens = architecture.tokens
        lengths = random.integers(tokens // 2, tokens, (batch, 1)).clip(1)
        return {
            "input_ids": random.integers(0, architecture.vocabulary, (batch, tokens)),
            "attention_mask": (np.arange(tokens) < lengths).astype(np.int64),
        }
    noise = random.standard_normal((batch, 3, architecture.side, architecture.side), np.float32)
    contrast = random.uniform(0.3, 1, (batch, 1, 1, 1))
    colour = random.uniform(-1, 1, (batch, 3, 1, 1))
    return {"images": (noise * contrast + colour).astype(np.float32)}


@dataclass(frozen=True)
class ModelCase:
    """A model at one batch size, whose files are kept in the folder `work`."""

    model: str
    batch: int
    work: Path
    quantized: bool = False
    """Whether the ONNX file is one that onnxruntime has quantized to int8."""

    @property
    def name(self) -> str:
        return f"{self.model}{' int8' * self.quantized}, batch {self.batch}"

    @property
    def architecture(self) -> Architecture:
        return MODELS[self.model]

    @property
    def onnx(self) -> Artifact:
        if isinstance(self.architecture, Published):
            path = self.work / f"{self.model}-of-{self.batch}.onnx"
            call = Call(
                "benchmarks.networks.published:export", (self.architecture, self.batch, path)
            )
        else:
            path = self.work / f"{self.model}.onnx"
            call = Call("benchmarks.networks.seeded:export", (self.architecture, path))
        export = Artifact(path, call)
        if self.quantized:
            return export.converted(
                "benchmarks.contestants.onnx_runtime:quantize_to_int8", "int8.onnx"
            )
        return export

    @property
    def reference(self) -> Artifact:
        path = self.work / f"{self.model}-{self.batch}-reference.npy"
        arguments = (self.architecture, self.batch, path)
        return Artifact(path, Call("benchmarks.networks.seeded:write_reference", arguments))

    def file(self, suffix: str) -> Path:
        return self.work / f"{self.onnx.path.stem}-{self.batch}-{suffix}"

    def inputs(self, seed: int = 0) -> dict[str, Array]:
        return make_inputs(self.architecture, self.batch, seed)

    @property
    def dims(self) -> dict[str, int]:
        if isinstance(self.architecture, Bert):
            return {"batch": self.batch, "tokens": self.architecture.tokens}
        return {} if isinstance(self.architecture, Published) else {"batch": self.batch}

    def program(self) -> df.Program:
        return df.parse_onnx(self.onnx.path, dims=self.dims)
