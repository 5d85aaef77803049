"""Tiles for an online softmax whose lengths `lowering.portable.attention` has padded.

IREE's own would compute the scores again for every 16 to 64 columns, and fail on padded operands.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import iree_codegen

from dotfuse.lowering.portable.attention import FRAGMENT, WIDEST_TILE
from dotfuse.pipelines.backends.rocm.dispatch import Root, lowering_config

_MATRIX_TILES = ((4, 64), (4, 32), (2, 32), (4, 16), (2, 16), (1, 16))
"""Subgroups and keys, from the best down."""
_MOST_HELD = 128
"""Bytes of values in one lane, beyond which registers spill."""
_SHARE_OF_WIDTH = 8
"""What one lane takes of a head, and of a tile of keys, where there is no matrix instruction."""
_ROW_PADDING = 8
"""Bytes that IREE adds to each row in workgroup memory."""


@dataclass(frozen=True)
class _Loops:
    row: int
    column: int
    key: int
    depth: int


def tile_attention(root: Root) -> None:
    found = iree_codegen.get_attention_op_detail(*root.maps[:3], root.maps[-3])
    loops = _Loops(found.m_dims[-1], found.n_dims[-1], found.k2_dims[-1], found.k1_dims[-1])
    suitable = [name for name in root.instructions if re.search("_F32_16x(16|8)x(16|8|4)_", name)]
    if suitable:
        _on_matrices(root, loops, suitable[0])
    else:
        _on_vectors(root, loops)


def _on_matrices(root: Root, loops: _Loops, instruction: str) -> None:
    """Each subgroup takes 16 queries, and as many columns of the values as it can."""
    lens, size = root.lens, root.element.width // 8
    depth = lens[loops.depth]
    # A narrow subgroup that holds the widest queries has registers for half the sums.
    narrow = root.subgroup_size == 32 and depth > WIDEST_TILE
    columns = min(lens[loops.column], WIDEST_TILE // 2 if narrow else WIDEST_TILE)
    # RDNA 3 holds each operand twice, once in either half of a subgroup.
    lanes = 16 if instruction.startswith("WMMAR3") else root.subgroup_size

    def fits(subgroups: int, keys: int) -> bool:
        rows = subgroups * FRAGMENT
        tiles = [(rows + keys, depth), (keys, columns), (rows, keys)]
        memory = sum(count * (width * size + _ROW_PADDING) for count, width in tiles)
        return (
            lens[loops.row] % rows == lens[loops.key] % keys == 0
            and memory <= root.chip.max_workgroup_memory_bytes
            and (keys == FRAGMENT or keys * columns * size <= _MOST_HELD * lanes)
        )

    subgroups, keys = next(tile for tile in _MATRIX_TILES if fits(*tile))
    # Where the sums are laid out like an operand, the weights need not pass through memory.
    turned = "true" if re.match("MFMA_F32_16x16x16|WMMAR4", instruction) else "false"
    unit = {"mma_kind": f"#iree_gpu.mma_layout<{instruction}, col_major = {turned}>"}
    _configure(root, loops, subgroups, (subgroups * FRAGMENT, columns, keys), unit, unit)


def _on_vectors(root: Root, loops: _Loops) -> None:
    """A few lanes share a query: its depth for the scores, and then its columns."""
    width = root.lens[loops.depth]
    sharing = max(2, width // _SHARE_OF_WIDTH)
    across = root.subgroup_size // sharing
    each = min(2, FRAGMENT // across)
    subgroups = math.gcd(4, root.lens[loops.row] // (across * each))

    def unit(shared: int, without: int) -> dict[str, object]:
        thread = root.by_loop({loops.row: each, shared: 4}, 0)
        del thread[without]
        lanes = _basis(root, {loops.row: across, shared: sharing}, without)
        return {"lane_basis": lanes, "thread": thread}

    keys = min(FRAGMENT, subgroups * root.subgroup_size * _SHARE_OF_WIDTH // width)
    tile = (subgroups * across * each, width, keys)
    units = unit(loops.depth, loops.column), unit(loops.column, loops.depth)
    _configure(root, loops, subgroups, tile, *units)


def _basis(root: Root, counts: dict[int, int], without: int) -> list[list[int]]:
    """How many lie along each loop, and the loops that one of the two products has."""
    return [root.by_loop(counts, 1), [loop for loop in range(len(root.lens)) if loop != without]]


def _configure(
    root: Root,
    loops: _Loops,
    subgroups: int,
    tile: tuple[int, int, int],
    scores: Mapping[str, object],
    values: Mapping[str, object],
) -> None:
    """`tile` is a workgroup's rows, columns and keys; the rest say what computes each product."""

    def product(unit: Mapping[str, object], staged: list[int], without: int) -> str:
        basis = _basis(root, {loops.row: subgroups}, without)
        tiles = lowering_config(**unit, promote_operands=staged, subgroup_basis=basis)
        return f"{{lowering_config = {tiles}}}"

    root.op.attributes["decomposition_config"] = ir.Attribute.parse(
        f"{{qk_attrs = {product(scores, [0, 1], loops.column)}, "
        f"pv_attrs = {product(values, [1], loops.depth)}}}"
    )
    rows, columns, keys = tile
    whole = {loops.key: 0, loops.depth: 0}
    root.configure(
        "VectorDistribute",
        subgroups * root.subgroup_size,
        promote_operands=[0, 1, 2],
        workgroup=root.by_loop({loops.row: rows, loops.column: columns} | whole, 1),
        reduction=root.by_loop({loops.key: keys}, 0),
    )
