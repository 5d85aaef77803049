"""Splitting weights that are larger than one kernel may be given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.dims import ceil_div
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.module import Module
from dotfuse.dialects.ops.linear import Dot
from dotfuse.dialects.ops.movement import Gather
from dotfuse.pipelines.passes.dots import stored_weights
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

_FILLED = 7 / 8
"""How much of the limit a piece may take, since a kernel's packing pads it."""
_TILE = 256


@dataclass(frozen=True)
class SplitWeights:
    """A dot's weights are cut into columns, and a table along the axis that is indexed.

    So a table that is tied to a dot has the same pieces.
    """

    name = "split_weights"
    largest: int = 1 << 27
    """The most bytes in a piece. Every Vulkan device can bind the default."""

    def apply(self, module: Module) -> None:
        @rule(Dot)
        def split_columns(root: Instruction, build: Builder) -> Replacement:
            """dot(a, concat(b, c)) -> concat(dot(a, b), dot(a, c))"""
            arrays = stored_weights(root.inputs[1]) if root.shape.rank == 2 else []
            if not arrays or not (cuts := self._cuts(arrays[0], -1)):
                return None
            pieces = (_columns(build, [x[..., cut] for x in arrays]) for cut in cuts)
            return build("concat", *(build(root.op, root.inputs[0], x) for x in pieces), axis=1)

        @rule(Gather)
        def split_table(root: Instruction, build: Builder) -> Replacement:
            """gather(concat(a, b), i) -> where(i < n, gather(a, i), gather(b, i - n))"""
            assert isinstance(root.op, Gather)
            table, axis = root.inputs[0].literal, root.inputs[0].shape.axis(root.op.axis)
            if table is None or not (cuts := self._cuts(table, axis)):
                return None
            return _gather_pieces(build, table, root.inputs[1], axis, cuts)

        if any(x.literal is not None and x.shape.bytes > self.largest for x in module):
            Rewrite(self.name, (split_columns, split_table), revisit=False).apply(module)

    def _cuts(self, array: Array, axis: int) -> list[slice]:
        """Empty if the array fits, or if no cut along this axis would make it."""
        length = array.shape[axis]
        most = int(self.largest * _FILLED * length / max(array.nbytes, 1))
        if array.nbytes <= self.largest or not most:
            return []
        unit = min(_TILE, 1 << most.bit_length() - 1)
        step = ceil_div(length, unit * ceil_div(length, most - most % unit)) * unit
        return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _columns(build: Builder, arrays: Sequence[Array]) -> Instruction:
    stored, *decoding = map(build.literal, arrays)
    weights = build.elementwise("dequantizelinear", stored, *decoding) if decoding else stored
    return build.reshape(weights, (-1, arrays[0].shape[-1]))


def _gather_pieces(
    build: Builder, table: Array, given: Instruction, axis: int, cuts: Sequence[slice]
) -> Instruction:
    each = build.elementwise
    indices = build.convert(given, DType.I32) if given.shape.dtype.size < 4 else given
    if not indices.shape.dtype.is_unsigned:
        from_end = each("add", indices, table.shape[axis])
        indices = build("where", each("less", indices, 0), from_end, indices)

    def gathered(cut: slice) -> Instruction:
        piece = build.literal(np.moveaxis(np.moveaxis(table, axis, 0)[cut], 0, axis))
        inside = each("min", each("max", indices, cut.start), cut.stop - 1)
        return build("gather", piece, each("sub", inside, cut.start), axis=axis)

    result = gathered(cuts[0])
    for cut in cuts[1:]:
        is_earlier = build.broadcast_at(each("less", indices, cut.start), axis, result.shape.lens)
        result = build("where", is_earlier, result, gathered(cut))
    return result
