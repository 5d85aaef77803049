"""relu(A B + bias) with constant B, in f16, in int8, or with int4 weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import ml_dtypes
import numpy as np

import dotfuse as df
from benchmarks.contest import Artifact
from benchmarks.workers import Call
from dotfuse.dialects.files import open_atomically
from dotfuse.dialects.ir.dtypes import Array

INT4_BLOCK = 128
"""Rows of B that share a scale."""


@dataclass(frozen=True)
class DotCase:
    m: int
    n: int
    k: int
    kind: Literal["f16", "int8", "int4"]
    work: Path

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.kind}"

    @property
    def reference(self) -> Artifact:
        path = self.file("reference.npy")
        return Artifact(path, Call(f"{__name__}:write_reference", (self, path)))

    def file(self, suffix: str) -> Path:
        return self.work / f"dot-{self.m}x{self.n}x{self.k}-{self.kind}-{suffix}"

    def inputs(self, seed: int = 0) -> dict[str, Array]:
        random, lens = np.random.default_rng(seed), (self.m, self.k)
        if self.kind == "int8":
            return {"a": random.integers(-128, 128, lens, np.int8)}
        return {"a": random.standard_normal(lens, np.float32).astype(np.float16)}

    def program(self) -> df.Program:
        program = df.Program()
        main = program.get_main_module()
        build = df.Builder(main)
        a = main.add_parameter("a", df.Shape.of(self.inputs()["a"]))
        b, scale, bias = map(build.literal, self._constants())
        match self.kind:
            case "f16":
                product = build("dot", a, b)
            case "int8":
                product = build.elementwise("dequantizelinear", build("quant_dot", a, b), scale)
                product = build.convert(product, df.DType.F16)
            case "int4":
                weights = build.elementwise("dequantizelinear", b, scale)
                product = build("dot", a, build.reshape(weights, (self.k, self.n)))
        main.add_return([build("relu", build.elementwise("add", product, bias))])
        return program

    def real_operands(self) -> tuple[Array, Array, Array]:
        """The f32 values that A, B and the bias stand for."""
        a = self.inputs()["a"].astype(np.float32)
        b, scale, bias = (constant.astype(np.float32) for constant in self._constants())
        return a, (b * scale).reshape(self.k, self.n), bias

    def _constants(self) -> tuple[Array, Array, Array]:
        """B, its scale and the bias, sized so that the result is near 1."""
        random, n, k = np.random.default_rng(1), self.n, self.k
        bias = random.standard_normal(n).astype(np.float16)
        b: Array
        scale: Array
        match self.kind:
            case "f16":
                b = (random.standard_normal((k, n), np.float32) * k**-0.5).astype(np.float16)
                scale = np.ones((), np.float16)
            case "int8":
                b = random.integers(-128, 128, (k, n), np.int8)
                scale = (random.uniform(1, 2, n) * k**-0.5 / 128**2).astype(np.float32)
            case "int4":
                blocks = k // INT4_BLOCK
                b = random.integers(-8, 8, (blocks, INT4_BLOCK, n), np.int8).astype(ml_dtypes.int4)
                scale = (random.uniform(1, 2, (blocks, 1, n)) * k**-0.5 / 8).astype(np.float16)
        return b, scale, bias


def write_reference(case: DotCase, path: Path) -> None:
    a, b, bias = case.real_operands()
    with open_atomically(path) as file:
        np.save(file, np.maximum(a @ b + bias, 0))
