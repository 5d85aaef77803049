"""Which products are thin, and how a workgroup shares one out."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, common_factor, possibly, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.structure import dependency_order
from dotfuse.dialects.ops.elementwise import DequantizeLinear
from dotfuse.dialects.ops.linear import Dot
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.gpu.units import UNITS
from dotfuse.lowering.kernels.limits import THIN_ROWS, THIN_TYPES
from dotfuse.lowering.kernels.maps import workgroup_threads
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.views import Chain, source_of

QUAD = 4
"""Lanes in the kernel's vectors."""
_WORDS_IN_FLIGHT = 8
"""How many words of weights each thread is loading at once."""
_NIBBLE_BLOCK = 8, 16
"""The columns and depths of a thread's 4-bit weights. More would leave room for too few threads."""
_FEWEST_STRIPS, _MOST_STRIPS = 2, 8
"""Neighbouring words that are read together: from one sector of memory to one line."""
_MOST_THREADS = 512
_EXCHANGED_SHARE, STAGED_SHARE = 0.25, 0.4
"""The shares of workgroup memory that hold the threads' sums, and the normalized rows."""
_FULL = 0.95
"""The share of the compute units that must have a workgroup."""
_WEIGHT_COST = 6
"""Loading and decoding a weight takes about as long as using it in this many rows."""


@dataclass(frozen=True)
class Thin:
    """A variant of the kernel."""

    rows: int
    """How many rows a workgroup takes."""


@dataclass(frozen=True)
class Shares:
    """In each round, a thread multiplies a block of weights: `columns` wide and `run` deep."""

    along_depth: bool
    """Whether a word of weights holds one column, and not one depth."""
    columns: int
    run: int
    strips: int
    """Threads across the columns."""
    slices: int
    """Threads along the depth."""

    @property
    def width(self) -> int:
        return self.strips * self.columns

    @property
    def threads(self) -> int:
        return self.strips * self.slices


def may_be_thin(product: Product, constants: Collection[Instruction]) -> bool:
    """Whether some size gets this kernel.

    Tiles serve a few rows by plain weights nearly as well, so those must be the typical size.
    """
    rows, b = product.a.rows, product.b
    if b.dtype not in THIN_TYPES:
        return False
    if Chain.ending_at(b.value) is None:
        return possibly(rows <= THIN_ROWS)
    is_plain = isinstance(product.root.op, Dot) and b.batch == 1
    return is_plain and b.is_constant(constants) and typical(rows) <= THIN_ROWS


def is_thin(product: Product, constants: Collection[Instruction]) -> bool:
    return typical(product.a.rows) <= THIN_ROWS and may_be_thin(product, constants)


def costs(rows: int) -> dict[Thin, float]:
    return {Thin(n): ceil_div(rows, n) * (_WEIGHT_COST + n) for n in range(1, THIN_ROWS + 1)}


def reductions_before(product: Product) -> list[Instruction]:
    """The reductions from which A is computed, as in a norm."""
    return [x for x in dependency_order([product.a.value]) if isinstance(x.op, Reduce)]


def shares_of(device: Device, product: Product, rows: int) -> Shares:
    """Enough workgroups to fill the device, each reading whole lines where that allows."""
    b, is_emulated = product.b, device.can(Ability.EMULATED)
    source = source_of(b.value)
    stored = (source.inputs[0] if isinstance(source.op, DequantizeLinear) else source).shape.dtype
    along_depth = not source.inputs and _is_packed_along_depth(device, product)
    per_word = WORD // stored.size
    if along_depth:
        columns, run = _WORDS_IN_FLIGHT, per_word
    elif stored in (DType.I4, DType.U4):
        columns, run = _NIBBLE_BLOCK
    else:
        columns, run = max(per_word, QUAD), _WORDS_IN_FLIGHT
    run = QUAD if is_emulated and not along_depth else max(common_factor(b.depth, run), QUAD)

    def workgroups_a_unit(strips: int) -> float:
        return typical(b.batch * b.rows) / (strips * columns * device.compute_units)

    strips = 1 if along_depth else _FEWEST_STRIPS
    while not along_depth and strips < _MOST_STRIPS and workgroups_a_unit(2 * strips) >= _FULL:
        strips *= 2
    parts = int(_EXCHANGED_SHARE * device.workgroup_memory) // (4 * rows * strips * columns)
    most = min(
        workgroup_threads(device) if is_emulated else _MOST_THREADS // ceil_div(rows, 2),
        device.max_workgroup_threads,
        parts * adding_together(device, strips),
    )
    slices = ceil_div(device.subgroup_size, strips)
    rounds = 2 if along_depth and rows > 2 else 1  # So many sums take long to add across threads.
    while 2 * strips * slices <= most and rounds * slices * run < typical(b.depth):
        slices *= 2
    return Shares(along_depth, columns, run, strips, slices)


def adding_together(device: Device, strips: int) -> int:
    """How many neighbouring threads leave one set of the workgroup's sums in its memory."""
    return max(device.subgroup_size if "subgroup_shuffle" in device.features else 1, strips)


def _is_packed_along_depth(device: Device, product: Product) -> bool:
    """Whether the device's tiled kernels pack weights along the depth.

    The thin kernel uses the same order, so that a file holds the weights once.
    """
    for unit in UNITS.values():
        if fragment := unit.fragment_for(device, product.a.dtype, product.b.dtype):
            return unit.orientations(fragment, is_b=True)[0]
    return False
