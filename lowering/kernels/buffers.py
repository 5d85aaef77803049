"""The flat buffers that a kernel reads and writes."""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, arith, hal, memref, vector

from dotfuse.dialects.device import Ability
from dotfuse.dialects.dims import divides, highest, is_open, surely
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.shape import Shape
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.emitter import Kernel, Unschedulable, assembly, pipeline_layout
from dotfuse.lowering.kernels.index import Guard, Index
from dotfuse.lowering.types import storage_type

WORD = 16
"""Bytes in the widest access of a GPU thread."""
MAX_SHORT_ELEMENTS = 1 << 30
"""What a GPU's usual indices reach. A call must keep each open tensor within it."""
_OUT_OF_REACH = 1 << 31
"""An offset in bytes that is past the end of every buffer that AMD's checked loads serve."""


def word_type() -> ir.Type:
    return ir.VectorType.get([4], ir.IntegerType.get_signless(32))


class Buffer:
    """Loads and stores take an offset in elements, and are vectors if the offset has lanes.

    The tensor begins `start` elements into the memory that is bound.
    """

    start = 0

    def __init__(self, kernel: Kernel, shape: Shape, *, writable: bool, start: int = 0) -> None:
        self.start = start
        self.kernel = kernel
        self.dtype: DType = shape.dtype
        self.elements = shape.elements
        self.writable = writable
        self.subspans: dict[ir.Type, ir.OpView] = {}

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.bits // 8

    def read(self, offset: Index) -> ir.Value:
        """A load, widened to the register type."""
        return scalar.widen(self.load(offset), self.dtype)

    def load(self, offset: Index) -> ir.Value:
        lanes = offset.lanes
        if not self.writable and (found := self._half_word(offset)):
            number, half = found
            word = self.kernel.once((self, number), lambda: self.load_word(number))
            return vectors.half_of(word, half, storage_type(self.dtype))
        if (place := self._place(offset)) is None:
            return vectors.by_lane(lanes, lambda lane: self.load(offset.at_lane(lane)))
        if lanes > 1 and self.kernel.on_cpu:
            return vector.load(vectors.with_lanes(storage_type(self.dtype), lanes), *place)
        return memref.load(*place)

    def store(self, offset: Index, value: ir.Value) -> None:
        lanes = offset.lanes
        if (place := self._place(offset)) is None:
            for lane in range(lanes):
                self.store(offset.at_lane(lane), vectors.lane_of(value, lane))
        elif lanes > 1 and self.kernel.on_cpu:
            vector.store(vectors.spread(value, lanes), *place)
        else:
            memref.store(vectors.spread(value, lanes), *place)

    def store_all(self, stores: Sequence[tuple[Index, ir.Value]]) -> None:
        places = [self._half_word(offset) for offset, _ in stores]
        halves = {place: value for place, (_, value) in zip(places, stores, strict=True)}
        for place, (offset, value) in zip(places, stores, strict=True):
            if place is None or (place[0], 1 - place[1]) not in halves:
                self.store(offset, value)
            elif place[1] == 1:
                pair = [vectors.spread(x, offset.lanes) for x in (halves[place[0], 0], value)]
                words = self._view(word_type(), WORD // self.dtype.size)
                memref.store(vectors.joined(pair), words, [self.kernel.subscript(place[0])])

    def raise_to(self, offset: Index, value: ir.Value) -> None:
        """Atomically keeps the greater of an i32 element and a value."""
        place = [self.kernel.subscript(offset)]
        memref.atomic_rmw(arith.AtomicRMWKind.maxs, value, self.scalars(), place)

    def load_word(self, number: Index) -> ir.Value:
        words = self._view(word_type(), WORD // self.dtype.size)
        return memref.load(words, [self.kernel.subscript(number)])

    def load_or_zeros(
        self, number: Index, lanes: int, conditions: Sequence[Guard], step: Index
    ) -> ir.Value:
        """The aligned vector of that number where the conditions hold. A whole word is four i32.

        All threads are at the same `step` of the loop that loads it.
        """
        kernel, is_word = self.kernel, lanes * self.dtype.size == WORD
        kind = word_type() if is_word else vectors.with_lanes(storage_type(self.dtype), lanes)
        if kernel.device.can(Ability.AMDGPU) and self._is_in_reach():
            return self._load_checked(kind, number * lanes, conditions, step)

        def load() -> list[ir.Value]:
            return [memref.load(self._view(kind, lanes), [kernel.subscript(number)])]

        return kernel.choose(conditions, [kind], load, lambda: [vectors.zeros(kind)])[0]

    def _is_in_reach(self) -> bool:
        most = min(highest(self.elements), MAX_SHORT_ELEMENTS) * self.dtype.size
        return self.start == 0 and self.kernel.integer.width == 32 and most <= _OUT_OF_REACH

    def _load_checked(
        self, kind: ir.Type, first: Index, conditions: Sequence[Guard], step: Index
    ) -> ir.Value:
        """AMD's buffer loads give zeros past a buffer's end, so they need no branch.

        They also add a scalar offset. With the step in that, the rest is computed only once. Chips
        differ in how they check the two, so both must lie inside the buffer.
        """
        kernel, size, shared = self.kernel, self.dtype.size, first.part_in(step)
        own = first - shared
        if not all(map(surely, (own.low >= 0, shared.low >= 0, shared.high <= self.elements))):
            own, shared = first, Index()
        offset = kernel.number(own)
        if conditions:
            beyond = kernel.constant(-_OUT_OF_REACH if size == 1 else _OUT_OF_REACH // size)
            offset = arith.select(kernel.holds(conditions), offset, beyond)
        lanes = kind.shape[0] * kind.element_type.width // (8 * size)
        stored = vectors.with_lanes(storage_type(self.dtype), lanes)
        loaded = amdgpu.raw_buffer_load(
            stored, self.scalars(), [offset], bounds_check=True, sgpr_offset=kernel.number(shared)
        )
        return vectors.reinterpret(loaded, kind.element_type)

    def scalars(self) -> ir.Value:
        """The buffer as a memref of its elements."""
        if self.start != 0:
            raise Unschedulable("it addresses a result that does not begin its buffer")
        return self._view(storage_type(self.dtype), 1)

    def keep_coherent(self) -> None:
        """Lets the address escape, so that its loads are ordinary ones, which stay in order.

        LLVM would mark them as loads of memory that never changes, free to run before the wait for
        the kernel that writes it.
        """
        scalars = self.scalars()
        with ir.InsertionPoint.after(scalars.owner):
            pointer = memref.extract_aligned_pointer_as_index(scalars)
            assembly("", ["l"], [arith.index_cast(ir.IntegerType.get_signless(64), pointer)])

    def _half_word(self, offset: Index) -> tuple[Index, int] | None:
        """If the kernel `pairs_halves`: the number of a word, and which half the lanes are."""
        if not self.kernel.pairs_halves or 2 * offset.lanes * self.dtype.size != WORD:
            return None
        number = (offset + self.start).vector_number()
        if number is None or not divides(2 * offset.lanes, self.start + self.elements):
            return None
        word, half = divmod(number, 2)
        return None if half.terms or is_open(half.offset) else (word, half.offset)

    def _place(self, offset: Index) -> tuple[ir.Value, list[ir.Value]] | None:
        """The memref and subscript of an access that one instruction can make."""
        offset += self.start
        if offset.lanes == 1 or self.kernel.on_cpu:
            first = offset.first_of_run()
            if first is None:
                return None
            return self._view(storage_type(self.dtype), 1), [self.kernel.subscript(first)]
        if (number := offset.vector_number()) is None:
            return None
        element = vectors.with_lanes(storage_type(self.dtype), offset.lanes)
        return self._view(element, offset.lanes), [self.kernel.subscript(number)]

    def _view(self, element: ir.Type, width: int) -> ir.Value:
        if element not in self.subspans:
            index, count, kernel = (
                ir.IndexType.get(),
                (self.start + self.elements) // width,
                self.kernel,
            )
            length = ir.ShapedType.get_dynamic_size() if is_open(count) else count
            start = ir.InsertionPoint.at_block_begin
            with kernel.prologue() if is_open(count) else start(kernel.entry):
                # The layout and the binding's number are filled in once all bindings are known.
                self.subspans[element] = hal.InterfaceBindingSubspanOp(
                    ir.MemRefType.get([length], element),
                    pipeline_layout([]),
                    ir.IntegerAttr.get(index, 0),
                    [arith.index_cast(index, kernel.constant(count))] if is_open(count) else [],
                    alignment=ir.IntegerAttr.get(index, 64),
                )
        return self.subspans[element].result
