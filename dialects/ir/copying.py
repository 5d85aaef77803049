"""Copying large weights into row-major order."""

from __future__ import annotations

import itertools

import numpy as np

from dotfuse.dialects.ir.dtypes import Array

_TILE, _PADDING = 256, 32


def contiguous(array: Array) -> Array:
    """As `np.ascontiguousarray`, but several times as fast where the last axis lies outermost.

    Each tile passes through a padded buffer, since rows a power of two apart evict each other.
    """
    if array.flags.c_contiguous or array.size < _TILE**2:
        return np.ascontiguousarray(array)
    turned = np.moveaxis(array, -1, 0)
    if not turned.flags.c_contiguous or min(len(turned), array.size // len(turned)) < _PADDING:
        return np.ascontiguousarray(array)
    source = turned.reshape(len(turned), -1).view(f"u{array.itemsize}")
    result = np.empty(source.shape[::-1], source.dtype)
    buffer = np.empty((_TILE, _TILE + _PADDING), source.dtype)
    for row, column in itertools.product(*(range(0, n, _TILE) for n in result.shape)):
        tile = source[column : column + _TILE, row : row + _TILE]
        staged = buffer[: tile.shape[0], : tile.shape[1]]
        staged[...] = tile
        result[row : row + _TILE, column : column + _TILE] = staged.T
    return result.view(array.dtype).reshape(array.shape)
