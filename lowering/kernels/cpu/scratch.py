"""A task's own memory, and loops that fill and empty it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import arith, memref, vector

from dotfuse.dialects.dims import ceil_div, highest, is_open, minimum, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.buffers import Buffer
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel, Values
from dotfuse.lowering.kernels.index import Index, Variable, flatten, guards, lane_index
from dotfuse.lowering.number import Number
from dotfuse.lowering.types import storage_type

STACK_BYTES = 96 << 10
"""What one kernel may allocate. IREE's worker threads have 128 KiB."""
CACHE_LINE = 64
_SHORT_VECTOR = 4


class Scratch:
    """An array on the stack. The lanes of a position must be consecutive elements.

    An axis of open length has room for the highest.
    """

    def __init__(self, kernel: Kernel, dtype: DType, lens: Sequence[int]) -> None:
        self.kernel, self.element = kernel, storage_type(dtype)
        self.lens = tuple(map(highest, lens))
        with ir.InsertionPoint.at_block_begin(kernel.entry):
            kind = ir.MemRefType.get([math.prod(self.lens)], self.element)
            self._memory = memref.alloca(kind, [], [], alignment=64)

    def load(self, *at: Index) -> ir.Value:
        offset = flatten(at, self.lens)
        if offset.lanes == 1:
            return memref.load(self._memory, self._subscript(offset))
        kind = vectors.with_lanes(self.element, offset.lanes)
        return vector.load(kind, self._memory, self._subscript(offset))

    def store(self, value: ir.Value, *at: Index) -> None:
        offset = flatten(at, self.lens)
        store = memref.store if offset.lanes == 1 else vector.store
        store(vectors.spread(value, offset.lanes), self._memory, self._subscript(offset))

    def address(self, *at: Index) -> Number:
        return address_in(self.kernel, self._memory, flatten(at, self.lens))

    def _subscript(self, offset: Index) -> list[ir.Value]:
        first = offset.first_of_run()
        assert first is not None, "the lanes are scattered"
        return [self.kernel.subscript(first)]


def address_in(kernel: Kernel, memory: ir.Value, offset: Index) -> Number:
    """Where an element of a memref lies, as an integer."""
    start = arith.index_cast(kernel.integer, memref.extract_aligned_pointer_as_index(memory))
    return Number(start) + kernel.numeric(offset * (memory.type.element_type.width // 8))


def prefetch(buffer: Buffer, offset: Index) -> None:
    """Starts to load an element into the second cache. The offset may be past the end."""
    memref.prefetch(buffer.scalars(), [buffer.kernel.subscript(offset)], False, 2, True)


def prefetch_run(buffer: Buffer, offset: Index, count: int) -> None:
    """The lines of that many elements."""
    line = CACHE_LINE // buffer.dtype.size
    for ahead in range(0, typical(count), line):
        prefetch(buffer, offset + ahead)


def prefetch_share(
    buffer: Buffer, start: Index, step: Index, count: int, line: int, strips: int
) -> None:
    """The part of a block that falls to `count` steps, if each of `strips` takes a step for each
    of its lines. `step` counts through all the strips.

    An open number of strips has as many instructions as two need, and leaves no gaps with fewer.
    """
    most = ceil_div(line, 2 if is_open(strips) else strips)
    prefetch_run(buffer, start + step * minimum(ceil_div(line, strips), most), count * most)


def repeat(kernel: Kernel, count: int, body: Callable[[Index], object]) -> None:
    """A loop that carries no values."""

    def step(number: Index, _: Values) -> Values:
        body(number)
        return []

    kernel.loop(count, step)


def unless_zero(elements: Elements, length: int, body: Callable[[], object]) -> None:
    """`Elements.unless_zero` for a body that gives no values."""

    def emit() -> Values:
        body()
        return []

    elements.unless_zero(length, emit, [])


def each_in_block(
    kernel: Kernel, block: Index, span: int, length: int, body: Callable[[Index, Index], object]
) -> None:
    """`body(position in the block, position in all)` for one block of `span` among `length`."""

    def step(local: Index) -> None:
        position = block * span + local
        with kernel.when(guards(position, length)):
            body(local, assume_within(kernel, position, length))

    repeat(kernel, minimum(span, length), step)


def sweep(
    kernel: Kernel,
    block: Index,
    span: int,
    length: int,
    lanes: int,
    body: Callable[[Index, Index], object],
) -> None:
    """`each_in_block` by vectors, whose `lanes` divide `span`. The very last may be shorter.

    Where the length leaves it open how much shorter, those elements go by fours, then singly.
    """
    whole, rest = divmod(length, lanes)
    lane = lane_index(lanes)
    each_in_block(
        kernel, block, span // lanes, whole, lambda i, j: body(i * lanes + lane, j * lanes + lane)
    )
    if is_open(rest):
        _sweep_rest(kernel, block * span, span, length, lanes, body)
    elif rest:
        last, local = divmod(whole * lanes, span)
        with kernel.when(guards(block - last, 1)):
            body(lane_index(rest) + local, lane_index(rest) + whole * lanes)


def _sweep_rest(
    kernel: Kernel,
    first: Index,
    span: int,
    length: int,
    lanes: int,
    body: Callable[[Index, Index], object],
) -> None:
    """What follows the last whole vector, if that is in the block that starts at `first`."""

    def step(before: int, size: int, number: Index) -> None:
        position = assume_within(kernel, number + before // size, length // size) * size
        local = assume_within(kernel, position - first, span - size + 1)
        body(local + lane_index(size), position + lane_index(size))

    done = length // lanes * lanes
    with kernel.when(guards(Index(done) - first, span)):
        for size in (_SHORT_VECTOR, 1):
            if size < lanes and lanes % size == 0:
                repeat(kernel, length // size - done // size, partial(step, done, size))
                done = length // size * size


def each_vector(kernel: Kernel, length: int, lanes: int, body: Callable[[Index], object]) -> None:
    """`sweep` over all of `range(length)`."""
    sweep(kernel, Index(), length + -length % lanes, length, lanes, lambda i, _: body(i))


def assume_within(kernel: Kernel, index: Index, extent: int) -> Index:
    """An index that a guard has shown to be in `range(extent)`, with that as its known range."""
    return index if index.is_within(extent) else Index.of(Variable(extent, kernel.number(index)))
