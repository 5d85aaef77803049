"""Tiles for the dots and convolutions that IREE would schedule badly, or wrongly."""

from __future__ import annotations

import math
from collections.abc import Iterable

from iree.compiler import ir

from dotfuse.lowering.portable.attention import FRAGMENT
from dotfuse.lowering.tensors import nested_ops, reduces
from dotfuse.pipelines.backends.rocm.dispatch import Root, loops_of

_THREADS = 64
_FEWEST_SUMS = 4096
"""With fewer, IREE's way of sharing out the depth is better."""
_THIN = 4
"""With so few rows or columns, IREE multiplies by vectors."""
_BODIES = (["arith.mulf", "arith.addf"], ["arith.muli", "arith.addi"])


def is_product(op: ir.Operation) -> bool:
    if not reduces(op) or len(op.operands) != 3:
        return False
    *body, _yield, _generic = (inner.name for inner in nested_ops(op))
    return body[-2:] in _BODIES


class _Product:
    """The loops of a root, by their part in it."""

    def __init__(self, root: Root) -> None:
        self.root = root
        self.left, self.right, sums = map(loops_of, root.maps)
        self.kept = [loop for loop in sums if loop is not None]
        self.summed = [loop for loop in range(len(root.lens)) if loop not in self.kept]
        self.rows = [loop for loop in self.kept if loop not in self.right]
        self.columns = [x for x in self.kept if x in self.right and x not in self.left]
        self.has_windows = None in self.left

    def size(self, loops: Iterable[int]) -> int:
        return math.prod(self.root.lens[loop] for loop in loops)


def tile_product(root: Root) -> None:
    product = _Product(root)
    # Neither a product with a vector nor a depthwise convolution has both.
    is_matrix = bool(product.rows and product.columns)
    lacks_instructions = not root.instructions and product.size(product.kept) >= _FEWEST_SUMS
    if _confuses_im2col(product) or (
        is_matrix and (lacks_instructions or _takes_odd_steps(product))
    ):
        _in_registers(product)
    elif is_matrix and _tempts_sparse_instructions(product):
        (_in_registers if product.has_windows else _in_one_fragment)(product)


def _confuses_im2col(product: _Product) -> bool:
    """Whether this is a convolution whose taps and channels do not merge into one depth.

    IREE's implicit product then swaps them, and gives a wrong result.
    """
    summed = product.summed
    places = [place for place, loop in enumerate(product.right) if loop in summed]
    adjacent = len(places) == len(summed) and places[-1] - places[0] == len(places) - 1
    return product.has_windows and not (adjacent and sum(x in summed for x in product.left) <= 1)


def _takes_odd_steps(product: _Product) -> bool:
    """IREE sums a small product of an odd depth in vectors of 5 or 7, on which LLVM crashes."""
    depth = product.size(product.summed)
    is_thin = min(product.size(product.rows), product.size(product.columns)) <= _THIN
    return depth < FRAGMENT or (is_thin and depth % 4 != 0)


def _tempts_sparse_instructions(product: _Product) -> bool:
    """IREE multiplies up to 8 rows by sparse instructions, which it can do only for gfx942."""
    root, rows = product.root, product.size(product.rows)
    as_vectors = rows <= _THIN and product.size(product.columns) > root.subgroup_size
    offered = any(name.startswith("VDMFMA") for name in root.instructions)
    return offered and root.chip.arch != "gfx942" and rows <= 8 and not as_vectors


def _in_one_fragment(product: _Product) -> None:
    """The tiles that IREE itself gives to 9 to 16 rows."""
    root = product.root
    row, column, depth = product.rows[-1], product.columns[-1], product.summed[-1]
    steps = min(8, -(-root.lens[depth] // FRAGMENT))
    tile = {row: FRAGMENT, column: 4 * FRAGMENT}
    root.configure(
        "TileAndFuse",
        2 * root.subgroup_size,
        mma_kind=f"#iree_gpu.mma_layout<MFMA_F32_16x16x16_{str(root.element).upper()}>",
        promote_operands=[0, 1],
        padding=root.by_loop(tile | {depth: steps * FRAGMENT}, 1),
        workgroup=root.by_loop(dict.fromkeys(product.kept, 1) | tile, 0),
        subgroup=root.by_loop(dict.fromkeys(product.kept, 1) | {column: 2}, 0),
        reduction=root.by_loop(dict.fromkeys(product.summed, 1) | {depth: steps}, 0),
    )


def _in_registers(product: _Product) -> None:
    """Each thread takes a few rows by a few columns, as far as that leaves enough threads.

    With no matrix instruction, IREE gives a small dot too few workgroups. In a convolution it gives
    each thread one sum, which reuses nothing, and unrolls the taps until registers spill.
    """
    root, lens, sums = product.root, product.root.lens, product.size(product.kept)
    side = 4 if sums >= 1 << 17 else 2 if sums >= 1 << 14 else 1
    thread = dict.fromkeys(product.kept, 1)
    thread |= {
        loop: math.gcd(lens[loop], side) for loop in product.rows[-1:] + product.columns[-1:]
    }
    workgroup, spare = {}, _THREADS
    for loop in reversed(product.kept):
        count = lens[loop] // thread[loop]
        threads = max(n for n in range(1, min(spare, 16) + 1) if count % n == 0)
        workgroup[loop], spare = thread[loop] * threads, spare // threads
    depth = product.summed[-1]
    steps = dict.fromkeys(product.summed, 1) | {depth: math.gcd(lens[depth], 4)}
    root.configure(
        "TileAndFuse",
        _THREADS,
        workgroup=root.by_loop(workgroup, 0),
        thread=root.by_loop(thread, 0),
        reduction=root.by_loop(steps, 0),
    )
