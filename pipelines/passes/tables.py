"""Storing once a table that is both gathered from and multiplied by, such as tied embeddings."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.ir.dtypes import Array
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.elementwise import DequantizeLinear
from dotfuse.dialects.ops.movement import Gather
from dotfuse.dialects.ops.views import Reshape
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

_COMPARED_ROWS = 256


def table_of(value: Instruction) -> Array | None:
    """The constant matrix of which this gathers rows, if it does."""
    if not isinstance(value.op, Gather) or value.inputs[0].shape.rank != 2:
        return None
    return value.inputs[0].literal if value.op.axis in (0, -2) else None


def tied_weights(table: Array, candidates: Iterable[Instruction]) -> Instruction | None:
    """The literal that is the table's transpose bit for bit, whether or not they share memory.

    Its depth may be cut into blocks.
    """
    bits = table.view(f"u{table.itemsize}")
    for weights in candidates:
        if (array := weights.literal) is None or array.dtype != table.dtype:
            continue
        if array.shape[-1:] != bits.shape[:1] or array.size != bits.size:
            continue
        other = np.moveaxis(array.view(bits.dtype), -1, 0)
        pieces = (slice(row, row + _COMPARED_ROWS) for row in range(0, len(bits), _COMPARED_ROWS))
        if all(np.array_equal(bits[x].ravel(), other[x].ravel()) for x in pieces):
            return weights
    return None


def _stored(weights: Instruction) -> Instruction:
    """The codes of weights that are dequantized, or else the weights."""
    decoded = weights.inputs[0] if isinstance(weights.op, Reshape) else weights
    return decoded.inputs[0] if isinstance(decoded.op, DequantizeLinear) else weights


def as_rows(build: Builder, columns: Instruction) -> Instruction:
    """Gathered columns, with their first axis moved last."""
    return build.transpose(columns, [*range(1, columns.shape.rank), 0])


@dataclass(frozen=True)
class TieTables:
    """gather(table) -> transpose(gather(weights, axis=1)), if a dot has the transposed table."""

    name = "tie_tables"
    narrow: bool = True
    """Whether 16-bit tables are rewritten too. A GPU's dots pack those as the table itself."""

    def apply(self, module: Module) -> None:
        if all(table_of(value) is None for value in module):
            return
        multiplied = [_stored(value.inputs[1]) for value in module if value.name == "dot"]

        @rule(Gather)
        def gather_columns(root: Instruction, build: Builder) -> Replacement:
            if (table := table_of(root)) is None or not (self.narrow or table.itemsize != 2):
                return None
            if (weights := tied_weights(table, multiplied)) is None:
                return None
            axis, lens = weights.shape.rank - 1, root.shape.lens
            columns = build("gather", build(weights.op), root.inputs[1], axis=axis)
            return as_rows(build, build.reshape(columns, lens[-1:] + lens[:-1]))

        Rewrite(self.name, (gather_columns,), revisit=False).apply(module)
