"""Sorts, Unique, prefix sums and scatters of f32, each as an ONNX model of one node."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, helper, numpy_helper

import dotfuse as df
from benchmarks.contest import Artifact
from benchmarks.contestants.base import joined
from benchmarks.workers import Call
from dotfuse.dialects.files import open_atomically, write_atomically
from dotfuse.dialects.ir.dtypes import Array

KINDS = ("sort", "top50", "unique", "cumsum", "scatter", "scatter-add")
TOP = 50


@dataclass(frozen=True)
class SortCase:
    """A scatter updates `rows` rows of a table that has as many. The others work along each row."""

    kind: str
    rows: int
    columns: int
    work: Path
    batch = 1

    @property
    def name(self) -> str:
        return f"{self.kind} {self.rows}x{self.columns}"

    @property
    def onnx(self) -> Artifact:
        return self._artifact("model.onnx", "write_model")

    @property
    def reference(self) -> Artifact:
        return self._artifact("reference.npy", "write_reference")

    @property
    def k(self) -> int:
        return min(TOP, self.columns) if self.kind == "top50" else self.columns

    def file(self, suffix: str) -> Path:
        return self.work / f"{self.kind}-{self.rows}x{self.columns}-{suffix}"

    def inputs(self, seed: int = 0) -> dict[str, Array]:
        """Sums are exact, and nothing ties where a peer may break ties as it likes."""
        random, lens = np.random.default_rng(seed), (self.rows, self.columns)
        if self.kind in ("sort", "top50"):
            distinct = np.broadcast_to(np.linspace(-4, 4, self.columns, dtype=np.float32), lens)
            return {"x": random.permuted(distinct, axis=1)}
        if self.kind == "unique":
            return {"x": random.integers(0, self.rows * self.columns, lens).astype(np.float32) / 8}
        x, updates = (random.integers(-8, 9, lens).astype(np.float32) for _ in range(2))
        if self.kind == "cumsum":
            return {"x": x}
        rows = random.choice(self.rows, (self.rows, 1), replace=self.kind == "scatter-add")
        return {"x": x, "rows": rows, "updates": updates}

    def model(self) -> ModelProto:
        given, constants = self.inputs(), {}
        if self.kind == "unique":
            node = helper.make_node("Unique", ["x"], ["values", "", "inverse", "counts"])
        elif self.kind == "cumsum":
            constants["axis"] = np.array(1)
            node = helper.make_node("CumSum", ["x", "axis"], ["values"])
        elif self.kind in ("sort", "top50"):
            constants["k"] = np.array([self.k])
            node = helper.make_node("TopK", ["x", "k"], ["values", "indices"])
        else:
            reduction = "add" if self.kind == "scatter-add" else "none"
            node = helper.make_node("ScatterND", list(given), ["values"], reduction=reduction)
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        tensors = [numpy_helper.from_array(x, name) for name, x in constants.items()]
        graph = helper.make_graph([node], self.kind, inputs, outputs, tensors)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])

    def program(self) -> df.Program:
        return df.parse_onnx(self.model())

    def _artifact(self, suffix: str, writer: str) -> Artifact:
        return Artifact(self.file(suffix), Call(f"{__name__}:{writer}", (self, self.file(suffix))))


def write_model(case: SortCase, path: Path) -> None:
    write_atomically(path, case.model().SerializeToString())


def write_reference(case: SortCase, path: Path) -> None:
    with open_atomically(path) as file:
        np.save(file, joined(_expected(case, **case.inputs())))


def _expected(case: SortCase, x: Array, **scattered: Array) -> list[Array]:
    if case.kind == "unique":
        return list(np.unique(x, return_inverse=True, return_counts=True))
    if case.kind == "cumsum":
        return [np.cumsum(x, 1)]
    if case.kind in ("sort", "top50"):
        order = np.argsort(-x, 1, kind="stable")[:, : case.k]
        return [np.take_along_axis(x, order, 1), order]
    table = x if case.kind == "scatter-add" else np.zeros_like(x)  # Every row is replaced.
    np.add.at(table, scattered["rows"][:, 0], scattered["updates"])
    return [table]
