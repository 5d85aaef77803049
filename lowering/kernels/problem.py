"""Dots and convolutions, seen as batched matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from dotfuse.dialects.dims import divides
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.lowering.kernels.bindings import Bindings, Repack
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.cuts import Cut
from dotfuse.lowering.kernels.emitter import Unschedulable
from dotfuse.lowering.kernels.index import (
    Coordinates,
    Guard,
    Index,
    Variable,
    guards,
    lane_index,
    lanes_of,
    unflatten,
)
from dotfuse.lowering.kernels.limits import joins_words
from dotfuse.lowering.kernels.serial import CHANNELS_FIRST, window_position
from dotfuse.lowering.kernels.views import Chain, constant_chain

Place: TypeAlias = Callable[[Index, Index, Index], Coordinates]


@dataclass(frozen=True)
class Operand:
    """A value read as [batch, row, depth], where depth is the axis that is summed over."""

    value: Instruction
    batch: int
    rows: int
    depth: int
    place: Place
    """The value's coordinates for (batch, row, depth)."""
    padded_axes: tuple[int, ...] = ()
    """Axes along which `place` may leave the value, to read zeros."""
    as_matrices: Repack | None = None
    """`place` in numpy, for an operand that may be repacked."""

    @property
    def dtype(self) -> DType:
        return self.value.shape.dtype

    def word_at(
        self, batch: Index, row: Index, k: Index
    ) -> tuple[Instruction, Index, tuple[Guard, ...]] | None:
        """The parameter, the word's number and its guards, if the lanes are one aligned word."""
        chain = Chain.ending_at(self.value)
        if chain is None:
            return None
        at, lens = self.place(batch, row, k), self.value.shape.lens
        offset, conditions = chain.locate(at)
        conditions += guards(row, self.rows) + guards(k, self.depth)
        for axis in self.padded_axes:
            conditions += guards(at[axis], lens[axis])
        number = offset.vector_number() if offset.lanes == lanes_of([row, k]) else None
        if number is None or lanes_of(guard.index for guard in conditions) > 1:
            return None
        return chain.parameter, number, conditions

    @cached_property
    def parts(self) -> list[Operand]:
        """If it `joins_words`: the same operand, with zeros for all but one part.

        The coordinate that a part's `place` gives on that axis is negative before the part.
        """
        value, last = self.value, self.value.shape.rank - 1
        if not joins_words(value):
            return []

        def part(x: Instruction, start: int) -> Operand:
            def place(batch: Index, row: Index, k: Index) -> Coordinates:
                *outer, channel = self.place(batch, row, k)
                return (*outer, channel - start)

            return replace(self, value=x, place=place, padded_axes=(*self.padded_axes, last))

        starts = accumulate((x.shape.lens[last] for x in value.inputs), initial=0)
        return list(map(part, value.inputs, starts))

    def is_copyable(self, along_depth: bool) -> bool:
        """Whether whole words of it run along the depth, or else along the rows."""
        lanes = WORD // self.dtype.size
        batch, row, k = (Index.of(Variable(n)) for n in (self.batch, self.rows, self.depth))
        length = self.depth if along_depth else self.rows
        if not divides(lanes, length):
            return False
        run = Index.of(Variable(length // lanes)) * lanes + lane_index(lanes)
        return self.word_at(batch, *((row, run) if along_depth else (run, k))) is not None

    def is_constant(self, constants: Collection[Instruction]) -> bool:
        return self.as_matrices is not None and constant_chain(self.value, constants) is not None

    def repacked(self, bindings: Bindings, along_depth: bool) -> Operand:
        """A constant as whole words along one axis; any other operand as it is."""
        if (as_matrices := self.as_matrices) is None or not bindings.can_repack(self.value):
            return self
        lanes = WORD // self.dtype.size
        rows = self.rows if along_depth else -(-self.rows // lanes) * lanes
        depth = -(-self.depth // lanes) * lanes if along_depth else self.depth
        widths = [(0, 0), (0, rows - self.rows), (0, depth - self.depth)]

        def arrange(array: Array) -> Array:
            matrices = as_matrices(array)
            if any(after for _, after in widths):
                matrices = np.pad(matrices, widths)
            return matrices if along_depth else matrices.swapaxes(1, 2)

        lens = (self.batch, rows, depth) if along_depth else (self.batch, depth, rows)
        packed = bindings.repack(self.value, lens, arrange, order=along_depth)
        assert packed is not None
        return matrix_operand(packed, depth_is_last=along_depth)


def matrix_operand(value: Instruction, *, depth_is_last: bool) -> Operand:
    """A value whose last two axes are its rows and its depth."""
    *leading, rows, depth = value.shape.lens
    rows, depth = (rows, depth) if depth_is_last else (depth, rows)

    def place(batch: Index, row: Index, k: Index) -> Coordinates:
        return (*unflatten(batch, leading), *((row, k) if depth_is_last else (k, row)))

    def as_matrices(array: Array) -> Array:
        return (array if depth_is_last else array.swapaxes(-1, -2)).reshape(-1, rows, depth)

    return Operand(value, math.prod(leading), rows, depth, place, as_matrices=as_matrices)


@dataclass(frozen=True)
class Product:
    """result[batch, m, n] = the sum over k of a[batch, m, k] * b[batch, n, k]"""

    root: Instruction
    a: Operand
    b: Operand
    place: Place
    """The root's coordinates for (batch, m, n)."""
    spare_axes: tuple[int, ...] = ()
    """Axes along which `place` may pass the root's end, for a result that is dropped."""

    @property
    def lengths(self) -> tuple[int, int, int, int]:
        """Its batch, m, n and k."""
        return self.a.batch, self.a.rows, self.b.rows, self.a.depth

    @cached_property
    def cut(self) -> Cut | None:
        """How its epilogue takes the columns apart, if it does."""
        return Cut.of(self.root, self.root.module or ())

    def in_tile_order(self, b: Operand, width: int) -> Operand:
        """B, or a packing of it, with its rows in the order that tiles of this width take them."""
        if (cut := self.cut) is None:
            return b
        return replace(b, place=lambda batch, n, k: b.place(batch, cut.column_at(n, width), k))

    @staticmethod
    def of(root: Instruction) -> Product:
        if isinstance(root.op, Convolution):
            return _implicit_product(root, root.op)
        a, b = root.inputs
        return Product(
            root,
            matrix_operand(a, depth_is_last=True),
            matrix_operand(b, depth_is_last=False),
            matrix_operand(root, depth_is_last=True).place,
        )


def _implicit_product(root: Instruction, op: Convolution) -> Product:
    """Groups are the batch, output pixels the rows, and a window's taps and channels the depth."""
    if not op.channels_last:
        raise Unschedulable(CHANNELS_FIRST.format("convolution"))
    x, weights = root.inputs
    axes, pixels = op.window(x.shape, weights.shape), root.shape.lens[:-1]
    window = weights.shape.lens[1:]
    filters, depth = weights.shape.lens[0] // op.group, math.prod(window)

    def image_place(group: Index, pixel: Index, k: Index) -> Coordinates:
        (image, *outputs), (*taps, channel) = unflatten(pixel, pixels), unflatten(k, window)
        return (image, *window_position(axes, outputs, taps), group * window[-1] + channel)

    def weight_place(group: Index, row: Index, k: Index) -> Coordinates:
        return (group * filters + row, *unflatten(k, window))

    def result_place(group: Index, pixel: Index, column: Index) -> Coordinates:
        return (*unflatten(pixel, pixels), group * filters + column)

    def as_matrices(array: Array) -> Array:
        return array.reshape(op.group, filters, depth)

    padded = tuple(i + 1 for i, axis in enumerate(axes) if (axis.before, axis.reach) != (0, 0))
    return Product(
        root,
        Operand(x, op.group, math.prod(pixels), depth, image_place, padded),
        Operand(weights, op.group, filters, depth, weight_place, as_matrices=as_matrices),
        result_place,
    )
