"""Language models shaped like Llama's, and what is measured of them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dotfuse.dialects.ir.dtypes import Array

BLOCK = 32
"""Weights that share a scale and a zero point."""


@dataclass(frozen=True)
class Llama:
    layers: int
    width: int
    inner: int
    heads: int
    shared_heads: int
    """Those of the keys and values."""
    vocabulary: int

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The depth and columns of one layer's weights."""
        width, inner, shared = self.width, self.inner, self.shared_heads * self.head_width
        attention = {"q": width, "k": shared, "v": shared, "out": width}
        columns = {**attention, "gate": inner, "up": inner}
        return {name: (width, n) for name, n in columns.items()} | {"down": (inner, width)}


MODELS = {"1b": Llama(16, 2048, 8192, 32, 8, 128256), "tiny": Llama(2, 128, 256, 4, 2, 512)}


@dataclass(frozen=True)
class DecodeCase:
    sizes: Llama
    context: int
    capacities: tuple[int, ...]
    """Of the cache. The peer has the first."""
    work: Path

    def tokens(self) -> Array:
        """The prompt, and one more for the step that is checked."""
        return np.random.default_rng(0).integers(0, self.sizes.vocabulary, (1, self.context + 1))

    def onnx(self, precision: str) -> Path:
        return self.work / f"llama-{precision}.onnx"


@dataclass
class Figures:
    """Times are in seconds."""

    device: str = ""
    tokens: list[float] = field(default_factory=list)
    """A token's time at each capacity."""
    prefill: float | None = None
    prepare: float = 0
    error: float = float("nan")
    kernels: dict[str, list[tuple[str, float]]] = field(default_factory=dict)
    """Each launch of a step and of the prefill."""
    failure: str = ""
