"""Constants of a 4-bit type, packed eight to a 32-bit word, and their decoding in registers."""

from __future__ import annotations

from functools import partial
from operator import itemgetter

import numpy as np
from iree.compiler import ir

from dotfuse.dialects.dims import is_open
from dotfuse.dialects.ir.copying import contiguous
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.conversions import from_storage
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.buffers import Buffer
from dotfuse.lowering.kernels.emitter import Kernel
from dotfuse.lowering.kernels.index import Index, flatten, lane_index, unflatten
from dotfuse.lowering.number import Number, splat

_PANEL_WORDS = 8
_ROWS_IN_A_LOAD = 4
_STORED_ORDER = (2, 0, 3, 1)
"""The axes of `_tiles_of` as they lie in memory: panel, band, word, row."""
_MANTISSA_BITS, _EXPONENT = 23, 0x7F800000


def lowest_field(dtype: DType) -> int:
    """What a field of zeros stands for. A float's field is its bits."""
    return 0 if dtype.is_float else int(dtype.limits[0])


def field_value(field: Number, dtype: DType) -> Number:
    """The element that a field holds, in its register type."""
    return (
        from_storage(field, dtype)
        if dtype.is_float
        else (field + lowest_field(dtype)).to_integer(8)
    )


class NibbleBuffer(Buffer):
    """Each nibble is a distance from the type's lowest value, so none needs its sign extended.

    On a GPU a matrix is cut into panels of 64 columns, and 16 bytes hold 8 columns of 4 rows. The
    order follows from the shape alone, so that all kernels share one copy.
    """

    def __init__(self, kernel: Kernel, shape: Shape) -> None:
        super().__init__(kernel, Shape(DType.I32, [-(-shape.elements // 8)]), writable=False)
        self._lowest, self._held = lowest_field(shape.dtype), shape.dtype
        self._tiles = None if kernel.on_cpu else _tiles_of(shape)

    def pack(self, values: Array) -> Array:
        nibbles = contiguous(values).view(np.uint8).reshape(-1)
        pairs = (np.pad(nibbles, (0, -values.size % 8)) if values.size % 8 else nibbles).view("<u2")
        stored = (pairs & 0x0F | pairs >> 4 & 0xF0).astype(np.uint8)
        words: Array = (stored ^ 0x88 if self._lowest else stored).view("<i4")
        if self._tiles is None:
            return words
        return words.reshape(self._tiles).transpose(_STORED_ORDER).reshape(-1)

    def read(self, offset: Index) -> ir.Value:
        if self.kernel.on_cpu and offset.lanes % 8 == 0 and offset.vector_number() is not None:
            shifted = self._whole_words(offset)
        else:
            shifted = vectors.by_lane(offset.lanes, lambda lane: self._nibble(offset.at_lane(lane)))
        return field_value(Number(shifted) & 15, self._held).value

    def read_less(self, offset: Index, zero_point: ir.Value) -> ir.Value:
        """The elements less an f32 zero point, exactly, for one mask and one subtraction each.

        A nibble is left where it lies, in a float whose exponent makes its lowest bit worth 1.
        """
        if self._held.is_float:
            value, zero = map(Number, vectors.spread_together([self.read(offset), zero_point]))
            return (value - zero).value

        def one(lane: int) -> ir.Value:
            number, place = divmod(offset.at_lane(lane), 8)
            shift = place.offset * 4 if _is_number(place) else 0
            if not _is_number(place):
                word = Number(self._nibble(offset.at_lane(lane)))
            elif shift + 4 > _MANTISSA_BITS:
                word, shift = self._word(number).unsigned >> 12, shift - 12
            else:
                word = self._word(number)
            base = 2.0 ** (_MANTISSA_BITS - shift)
            bits = (word | _EXPONENT) & (15 << shift | int(np.float32(base).view(np.int32)))
            zero = Number(vectors.lane_of(zero_point, lane)) + (base - self._lowest)
            return (bits.bitcast(zero.element) - zero).value

        return vectors.by_lane(offset.lanes, one)

    def _whole_words(self, offset: Index) -> ir.Value:
        lanes = offset.lanes
        words = [self.load(offset.at_lane(first) // 8) for first in range(0, lanes, 8)]
        shifts = vectors.by_lane(lanes, lambda lane: splat(lane % 8 * 4, words[0].type))
        copies = vectors.by_lane(lanes, lambda lane: words[lane // 8])
        return (Number(copies) >> Number(shifts)).value

    def _nibble(self, offset: Index) -> ir.Value:
        number, place = divmod(offset, 8)
        shift = Number(self.kernel.number(place * 4)).to_integer(32)
        return (self._word(number) >> shift).value

    def _word(self, number: Index) -> Number:
        """The word that holds the elements from `8 * number` on."""
        if self._tiles is not None:
            stored = itemgetter(*_STORED_ORDER)
            at, lens = stored(unflatten(number, self._tiles)), stored(self._tiles)
            number, row = flatten(at, lens), at[-1]
            if _is_number(row):
                together = number - row + lane_index(lens[-1])
                return Number(vectors.lane_of(self._load_once(together), row.offset))
        return Number(self._load_once(number))

    def _load_once(self, number: Index) -> ir.Value:
        return self.kernel.once((self, number), partial(self.load, number))


def _is_number(index: Index) -> bool:
    return not (index.terms or is_open(index.offset))


def _tiles_of(shape: Shape) -> tuple[int, int, int, int] | None:
    """The words of a matrix as [band, row in the band, panel, word in the panel], if they fit."""
    columns = shape.lens[-1] if shape.rank else 1
    panels, odd_columns = divmod(columns, 8 * _PANEL_WORDS)
    bands, odd_rows = divmod(shape.elements // columns, _ROWS_IN_A_LOAD)
    return None if odd_columns or odd_rows else (bands, _ROWS_IN_A_LOAD, panels, _PANEL_WORDS)
