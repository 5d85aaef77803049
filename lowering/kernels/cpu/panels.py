"""Constant matrices, cut at compile time into panels as wide as a register tile.

The layout follows from the matrix and the processor alone. So dots of any number of rows, and a
gather of the matrix's columns, all read one copy of it.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir

from dotfuse.dialects.dims import ceil_div
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.bindings import Bindings, Repack
from dotfuse.lowering.kernels.buffers import Buffer
from dotfuse.lowering.kernels.cpu.blocking import staged_depth
from dotfuse.lowering.kernels.cpu.registers import Multiplier
from dotfuse.lowering.kernels.index import Coordinates, Index, flatten, lanes_of
from dotfuse.lowering.kernels.nibbles import field_value, lowest_field
from dotfuse.lowering.number import Number

FIELD_BITS = {DType.I4: 4, DType.U4: 4, DType.F4E2M1: 4, DType.I8: 8, DType.U8: 8}
"""The types of quantized weights, of which a 32-bit word holds several along the depth."""
FLOATS = (DType.F32, DType.F16, DType.BF16)
_FEWEST_GATHERED_COLUMNS = 256


@dataclass(frozen=True)
class Panels:
    """Matrices as [batch, panel, step, place in the line], with zeros past their ends.

    A line has one group of neighbours along the depth for each of the panel's columns.
    """

    buffer: Buffer
    lens: tuple[int, int, int, int]

    @staticmethod
    def pack(
        bindings: Bindings,
        constant: Instruction,
        key: Hashable,
        matrices: Repack,
        shape: Shape,
        width: int,
        group: int = 1,
    ) -> Panels:
        """`matrices` makes [batch, depth, columns] of a parameter, to be padded to `shape`."""
        batch, depth, columns = shape.lens
        count, steps = ceil_div(columns, width), ceil_div(depth, group)
        lens = (batch, count, steps, width * group)

        def arrange(array: Array) -> Array:
            array = _padded(matrices(array), steps * group, count * width)
            cut = array.reshape(batch, steps, group, count, width)
            return cut.transpose(0, 3, 1, 4, 2).reshape(lens)

        packed = bindings.derive(constant, (key, lens), shape.with_lens(lens), arrange)
        return Panels(bindings.input(packed), lens)

    @staticmethod
    def of_weights(
        bindings: Bindings, constant: Instruction, key: Hashable, matrices: Repack, shape: Shape
    ) -> Panels:
        """For a dot that sums in f32. Integers become fields of words, the lowest first.

        A field is a distance from its type's lowest value, so none needs its sign extended.
        """
        batch, depth, columns = shape.lens
        multiplier = Multiplier.of(bindings.kernel.device, DType.F32, DType.F32)
        width = multiplier.panel_width(columns)
        if shape.dtype in FIELD_BITS:
            words = Shape(
                DType.I32, (batch, ceil_div(depth * FIELD_BITS[shape.dtype], 32), columns)
            )
            return Panels.pack(bindings, constant, key, lambda x: _words(matrices(x)), words, width)
        if shape.dtype is not DType.F32:
            shape = shape.with_lens((batch, staged_depth(multiplier, depth), columns))
        return Panels.pack(bindings, constant, key, matrices, shape, width)

    def offset(self, *at: Index) -> Index:
        return flatten(at, self.lens)

    def read(self, *at: Index) -> ir.Value:
        return self.buffer.read(self.offset(*at))

    def field(self, bits: int, batch: Index, panel: Index, k: Index, place: Index) -> Number:
        """The quantized weights at one depth."""
        step, position = divmod(k, 32 // bits)
        shift = self.buffer.kernel.numeric(position * bits).to_integer(32)
        words = Number(self.read(batch, panel, step, place))
        return words >> Number(vectors.spread(shift.value, place.lanes)) & (1 << bits) - 1


def is_gathered_by_column(bindings: Bindings, table: Instruction, axis: int) -> bool:
    """Whether a gather reads a constant as a dot's weights, which is how tied ones are stored."""
    shape = table.shape
    is_wide = 0 < axis == shape.rank - 1 and bindings.is_constant(table)
    has_panels = shape.dtype in (*FLOATS, *FIELD_BITS)
    return is_wide and has_panels and shape.lens[axis] >= _FEWEST_GATHERED_COLUMNS


def read_table(bindings: Bindings, table: Instruction, at: Coordinates) -> ir.Value:
    """An element of such a constant."""
    dtype, (*leading, columns) = table.shape.dtype, table.shape.lens
    shape = Shape(dtype, (1, math.prod(leading), columns))
    panels = Panels.of_weights(bindings, table, "table", lambda x: x.reshape(shape.lens), shape)
    panel, place = divmod(at[-1], panels.lens[-1])

    def one(lane: int) -> ir.Value:
        k = flatten([index.at_lane(lane) for index in at[:-1]], leading)
        if dtype not in FIELD_BITS:
            return panels.read(Index(), panel, k, place)
        distance = panels.field(FIELD_BITS[dtype], Index(), panel, k, place)
        return field_value(distance, dtype).value

    return vectors.by_lane(lanes_of(at), one)


def _padded(matrices: Array, depth: int, columns: int) -> Array:
    widths = [(0, 0), (0, depth - matrices.shape[1]), (0, columns - matrices.shape[2])]
    return np.pad(matrices, widths) if any(after for _, after in widths) else matrices


def _words(matrices: Array) -> Array:
    dtype, (batch, depth, columns) = Shape.of(matrices).dtype, matrices.shape
    bits = FIELD_BITS[dtype]
    words = np.zeros((batch, ceil_div(depth * bits, 32), columns), np.uint32)
    for position in range(32 // bits):
        fields = matrices.view(np.uint8)[:, position :: 32 // bits]
        distances = (fields & (1 << bits) - 1) ^ -lowest_field(dtype)
        words[:, : fields.shape[1]] |= distances.astype(np.uint32) << position * bits
    return words.view(np.int32)
