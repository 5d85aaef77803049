"""Workgroup memory, and the tiles that lie in it."""

from __future__ import annotations

from dataclasses import dataclass

from iree.compiler import ir
from iree.compiler.dialects import memref

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering.kernels.buffers import WORD, Buffer, word_type
from dotfuse.lowering.kernels.emitter import Kernel
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.types import storage_type

PANEL = 8
"""Words in a line of a swizzled panel, and lines in one period of its pattern."""


def allocate_shared(kernel: Kernel, element: ir.Type, count: int) -> ir.Value:
    space = ir.Attribute.parse("#gpu.address_space<workgroup>")
    kind = ir.MemRefType.get([count], element, memory_space=space)
    with ir.InsertionPoint.at_block_begin(kernel.entry):
        return memref.alloc(kind, [], [], alignment=WORD)


class LocalBuffer(Buffer):
    """Scalars that only one workgroup sees: in its shared memory, or on a CPU's stack."""

    def __init__(self, kernel: Kernel, dtype: DType, count: int) -> None:
        super().__init__(kernel, Shape(dtype, [count]), writable=True)
        if kernel.on_cpu:
            with ir.InsertionPoint.at_block_begin(kernel.entry):
                self._memory = memref.alloca(
                    ir.MemRefType.get([count], storage_type(dtype)), [], []
                )
        else:
            self._memory = allocate_shared(kernel, storage_type(dtype), count)

    def _view(self, element: ir.Type, width: int) -> ir.Value:
        assert width == 1, "it holds scalars"
        return self._memory


@dataclass(frozen=True)
class Layout:
    """How a matrix of `rows` by `depth` lies in words: as lines, each contiguous along one axis.

    Lines are padded, which spreads a column over the memory banks. With no padding they are cut
    into panels instead, in the 128-byte swizzle that wgmma requires.
    """

    rows: int
    depth: int
    dtype: DType
    along_depth: bool = True
    padding: int = 1

    @property
    def per_word(self) -> int:
        return WORD // self.dtype.size

    @property
    def lines(self) -> int:
        return self.rows if self.along_depth else self.depth

    @property
    def line_words(self) -> int:
        return (self.depth if self.along_depth else self.rows) // self.per_word

    @property
    def pitch(self) -> int:
        return self.line_words + self.padding

    @property
    def words(self) -> int:
        return self.lines * self.pitch

    def word(self, line: Index, column: Index) -> Index:
        if self.padding:
            return line * self.pitch + column
        panel, within = divmod(column, PANEL)
        return (panel * self.lines + line) * PANEL + (within ^ line % PANEL)

    def word_holding(self, row: Index, depth: Index) -> Index:
        line, along = (row, depth) if self.along_depth else (depth, row)
        return self.word(line, along // self.per_word)


def sums_layout(rows: int, columns: int, dtype: DType) -> Layout:
    """For accumulators. Two words of padding suit the 8-byte writes of matrix units."""
    return Layout(rows, columns, dtype, padding=2)


@dataclass(frozen=True)
class Tile:
    layout: Layout
    start: Index

    def word(self, row: Index, depth: Index) -> Index:
        """The number of the word that holds an element."""
        return self.start + self.layout.word_holding(row, depth)


class Shared:
    """One array of words. SPIR-V cannot alias arrays, so tiles of every type take turns in it."""

    def __init__(self, kernel: Kernel, words: int) -> None:
        self.kernel = kernel
        self.memory = allocate_shared(kernel, word_type(), words)

    def load(self, word: Index) -> ir.Value:
        return memref.load(self.memory, [self.kernel.subscript(word)])

    def store(self, word: Index, value: ir.Value) -> None:
        memref.store(value, self.memory, [self.kernel.subscript(word)])
