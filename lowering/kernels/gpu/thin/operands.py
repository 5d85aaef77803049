"""Reading a thin product's rows and weights, four elements at a time, from whole words."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import memref

from dotfuse.dialects.dims import ceil_div, divides, is_open
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import DequantizeLinear
from dotfuse.lowering import scalar
from dotfuse.lowering.conversions import small_difference
from dotfuse.lowering.kernels import vectors, views
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.gpu.thin.plans import QUAD
from dotfuse.lowering.kernels.index import Coordinates, Index, guards, lane_index
from dotfuse.lowering.kernels.problem import Operand
from dotfuse.lowering.kernels.shared import allocate_shared
from dotfuse.lowering.number import Number
from dotfuse.lowering.types import storage_type

_QUADS_IN_A_LINE = 8
"""A gap after each line of staged rows puts the runs of neighbouring threads in other banks."""


def read_quad(elements: Elements, value: Instruction, at: Coordinates) -> ir.Value:
    """As `Elements.value`. If the lanes are a known part of a word in memory, that loads once."""
    chain, dtype = views.Chain.ending_at(value), value.shape.dtype
    if chain is None or dtype.size > 2 or dtype in (DType.I4, DType.U4):
        return vectors.spread(elements.value(value, at), QUAD)
    (offset, pads), per_word = chain.locate(at), WORD // dtype.size
    number, place = divmod(offset, per_word)
    first = place - lane_index(QUAD)
    is_known = not (pads or first.terms or is_open(first.offset)) and first.offset % QUAD == 0
    if not is_known or number.lanes > 1 or not divides(per_word, chain.parameter.shape.elements):
        return vectors.spread(elements.value(value, at), QUAD)
    buffer = elements.bindings.input(chain.parameter)

    def extract() -> ir.Value:
        word = elements.kernel.once((buffer, "word", number), partial(buffer.load_word, number))
        parts = [
            vectors.lane_of(word, first.offset * dtype.size // 4 + i) for i in range(dtype.size)
        ]
        if dtype.size == 2:
            return scalar.widen(
                vectors.reinterpret(vectors.pack(parts), storage_type(dtype)), dtype
            )
        shifted = vectors.by_lane(QUAD, lambda lane: (Number(parts[0]) >> 8 * lane).value)
        return scalar.widen(Number(shifted).to_integer(8).value, dtype)

    return elements.kernel.once((buffer, "quad", offset), extract)


def read_row(elements: Elements, a: Operand, batch: Index, row: Index, k: Index) -> ir.Value:
    """Four depths from k on, which are zero past the end."""
    depths = k + lane_index(QUAD)
    at, lens = a.place(batch, row, depths.confined(a.depth)), a.value.shape.lens
    quad = read_quad(elements, a.value, views.confined(at, lens))
    return elements.masked(quad, guards(depths, a.depth) + views.within(at, lens), 0, a.dtype)


class StagedRows:
    """Rows that the workgroup computed once, in its shared memory."""

    def __init__(
        self, elements: Elements, a: Operand, batch: Index, rows: Sequence[Index], thread: Index
    ) -> None:
        self._kernel = kernel = elements.kernel
        quads, self._pitch = ceil_div(a.depth, QUAD), self.quads_for(a.depth)
        kind = vectors.with_lanes(ir.F32Type.get(), QUAD)
        self._memory = allocate_shared(kernel, kind, len(rows) * self._pitch)

        def stage(step: Coordinates, _: Values) -> Values:
            k = (step[0] * kernel.threads + thread).confined(quads) * QUAD
            for number, row in enumerate(rows):
                memref.store(read_row(elements, a, batch, row, k), *self._place(number, k))
            return []

        kernel.nest([ceil_div(quads, kernel.threads)], stage, unroll=kernel.unroll(8))
        kernel.barrier()

    @staticmethod
    def quads_for(depth: int) -> int:
        return ceil_div(depth, QUAD * _QUADS_IN_A_LINE) * (_QUADS_IN_A_LINE + 1)

    def read(self, number: int, k: Index) -> ir.Value:
        return memref.load(*self._place(number, k))

    def _place(self, number: int, k: Index) -> tuple[ir.Value, list[ir.Value]]:
        quad = k // QUAD
        place = quad + quad // _QUADS_IN_A_LINE + number * self._pitch
        return self._memory, [self._kernel.subscript(place)]


def read_weights(
    elements: Elements, weights: Instruction, at: Coordinates
) -> tuple[ir.Value, ir.Value | None]:
    """Four weights, and a scale that they have yet to be multiplied by, if they have one.

    A scale that several reads share is the same value in each.
    """
    source, inner = weights, at
    while source.op.has(Trait.VIEW):
        source, inner = source.inputs[0], views.read_by(source, inner)
    if not isinstance(source.op, DequantizeLinear) or source.shape.dtype is DType.F64:
        return read_quad(elements, weights, at), None
    stored, scale, *zero_point = source.inputs
    dtype, chain = stored.shape.dtype, views.Chain.ending_at(scale)
    if dtype.is_float or dtype.size > 1 or (chain and chain.locate(inner)[1]):
        return read_quad(elements, weights, at), None
    offset = chain.locate(inner)[0] if chain else inner if _varies(scale) else ()
    factor = elements.kernel.once(
        (scale, "scale", offset), partial(read_quad, elements, scale, inner)
    )
    if (nibbles := elements.nibbles_less_zero(source, inner)) is not None:
        return vectors.spread(nibbles, QUAD), factor
    signed = not dtype.is_unsigned
    codes, *zeros = (Number(read_quad(elements, x, inner), signed) for x in (stored, *zero_point))
    return small_difference(codes, zeros[0] if zeros else codes.like(0)).value, factor


def _varies(value: Instruction) -> bool:
    return views.source_of(value).shape.elements != 1
