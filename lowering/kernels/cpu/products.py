"""Dots and convolutions on a CPU.

The right operand is cut into panels as wide as a register tile: at compile time if it is constant,
else a block at a time on the stack. The left one is read where it lies, unless it needs converting
or padding, which is then done once for a strip of rows and not in the innermost loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial, reduce

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from dotfuse.dialects.dims import (
    ceil_div,
    highest,
    is_open,
    maximum,
    minimum,
    possibly,
    surely,
)
from dotfuse.dialects.ir.dtypes import Array, DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ir.traits import Trait
from dotfuse.dialects.ops.elementwise import Convert, Elementwise
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.movement import Pad
from dotfuse.dialects.ops.views import Transpose
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu import amx
from dotfuse.lowering.kernels.cpu.blocking import (
    cached_block_bytes,
    choose_blocking,
    staged_depth,
    stored_height,
)
from dotfuse.lowering.kernels.cpu.panels import Panels
from dotfuse.lowering.kernels.cpu.quantized import Decoder, Quantized
from dotfuse.lowering.kernels.cpu.registers import (
    AMX_SIDE,
    LIFT,
    UNROLL,
    Multiplier,
    Strips,
    multiply,
)
from dotfuse.lowering.kernels.cpu.scratch import (
    Scratch,
    address_in,
    assume_within,
    each_in_block,
    prefetch_share,
    repeat,
    sweep,
    unless_zero,
)
from dotfuse.lowering.kernels.cpu.staging import Staging, clear_of_padding, read_factor
from dotfuse.lowering.kernels.cpu.tasks import each_task, has_next_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.index import (
    Index,
    guards,
    lane_index,
    unflatten,
)
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.views import Chain, constant_chain

_FEWEST_STAGED_CHANNELS = 8
_DEEPEST_DIRECT = 256
_LONGEST_DIRECT_EPILOGUE = 4


def emit_product(elements: Elements, product: Product) -> None:
    _Product(elements, as_stored(product)).emit()


def as_stored(product: Product) -> Product:
    """Without a widening of the right operand, which every kernel does as it loads."""
    b = product.b
    match b.value:
        case Instruction(Convert(DType.F32), [stored]) if stored.shape.dtype.is_narrow_float:
            return replace(product, b=replace(b, value=stored))
    return product


class _Product:
    def __init__(self, elements: Elements, product: Product) -> None:
        self.elements, self.kernel, self.product = elements, elements.kernel, product
        a, b, root, kernel = product.a, product.b, product.root, elements.kernel
        is_convolution = isinstance(root.op, Convolution)
        self.window = b.value.shape.lens[1:] if is_convolution else (a.depth,)
        quantized = None if is_convolution else Quantized.of(b, elements.bindings.constants)
        self.multiplier = multiplier = Multiplier.fastest(
            kernel.device, a.dtype, DType.F32 if quantized else b.dtype, root.shape.dtype
        )
        self.unit = amx.Unit(kernel, multiplier.instruction) if multiplier.has_tiles else None
        self.decoder = Decoder(elements, quantized) if quantized else None
        stages_b = not self._is_packable(b)
        is_shared = not is_convolution and (quantized or not stages_b)
        stages_a = stages_b or not self._is_readable_in_place(a)
        width = multiplier.panel_width(b.rows) if is_shared else multiplier.width(a.rows, b.rows)
        self.strips = Strips(a.rows, multiplier.tallest(width))
        self.blocking = blocking = choose_blocking(
            multiplier,
            kernel.device,
            (a.batch, a.rows, b.rows),
            self.window,
            width,
            stages_a=stages_a,
            stages_b=stages_b,
            b_size=b.dtype.size,
        )
        self.down = ceil_div(self.strips.count, blocking.strips)
        self.across = ceil_div(b.rows, blocking.columns)
        self.passes = (
            maximum(ceil_div(a.depth, blocking.depth), 1)
            if possibly(a.depth > blocking.depth)
            else 1
        )
        steps = blocking.depth // multiplier.group
        self.block_lens = (blocking.panels, steps, blocking.width * multiplier.group)
        # An open depth may be less than the least block.
        least = multiplier.least_depth
        self.steps = minimum(steps, ceil_div(a.depth, least) * (least // multiplier.group))
        height = stored_height(multiplier, self.strips)
        held = blocking.strips if self.passes != 1 else 1
        self.sums = Scratch(kernel, multiplier.total, (held, height, blocking.columns))
        factors = partial(Scratch, kernel, multiplier.factor)
        line = highest(blocking.depth)
        line += -line % multiplier.vector_bytes if multiplier.is_lifted else 0
        self.staged_a = factors((height, line)) if stages_a else None
        self.excess = Scratch(kernel, multiplier.total, [height]) if multiplier.is_lifted else None
        """What lifting the right operand adds to each sum of a row, in one block of the depth."""
        self.b: Scratch | Panels = factors(self.block_lens) if stages_b else self._packed()
        self.is_direct = self._finishes_in_registers()
        self.batch = self.row_block = self.column_block = Index()

    def _is_packable(self, b: Operand) -> bool:
        """Constant, and of a type that one instruction widens."""
        is_fp8 = b.dtype.is_float and b.dtype.size == 1
        return self.elements.bindings.can_repack(b.value) and not is_fp8

    def _is_readable_in_place(self, a: Operand) -> bool:
        """Pixels of a few channels are, even with padding: copying them would take as long."""
        chain = Chain.ending_at(a.value)
        if chain is None or any(isinstance(step.op, Pad) for step in chain.steps):
            return False
        thin = surely(self.window[-1] < _FEWEST_STAGED_CHANNELS)
        is_ready = a.dtype is self.multiplier.factor and self.multiplier.group == 1
        return is_ready and (thin or not a.padded_axes)

    def _finishes_in_registers(self) -> bool:
        """Whether the sums skip the stack. The epilogue's code is then repeated for each row, which
        pays if it is short, stores whole vectors, and follows few products."""
        a, b, module = self.product.a, self.product.b, self.elements.module
        steps = [x for x in module if isinstance(x.op, Elementwise)]
        moves = any(isinstance(x.op, Transpose) and self.product.root.precedes(x) for x in module)
        return (
            not is_open(*self.product.lengths)
            and self.staged_a is None
            and a.depth <= _DEEPEST_DIRECT
            and b.rows % self.blocking.width == 0
            and len(steps) <= _LONGEST_DIRECT_EPILOGUE
            and all(x.shape.dtype is a.dtype and not x.op.has(Trait.TRANSCENDENTAL) for x in steps)
            and len(module.results) == 1
            and not moves
        )

    def _packed(self) -> Panels:
        b, blocking, bindings = self.product.b, self.blocking, self.elements.bindings
        chain, as_matrices = constant_chain(b.value, bindings.constants), b.as_matrices
        assert chain is not None and as_matrices is not None
        depth = self.passes * blocking.depth
        if b.dtype.is_narrow_float:  # As `Panels.of_weights` has it, staged or not.
            depth = max(depth, staged_depth(self.multiplier, b.depth))
        is_lifted = self.multiplier.is_lifted

        def matrices(array: Array) -> Array:
            array = as_matrices(chain.apply(array)).swapaxes(1, 2)
            return array ^ -LIFT if is_lifted else array

        return Panels.pack(
            bindings,
            chain.parameter,
            b.value,
            matrices,
            Shape(b.dtype, (b.batch, depth, b.rows)),
            blocking.width,
            self.multiplier.group,
        )

    def emit(self) -> None:
        keeps_columns = self.blocking.keeps_columns
        order = (self.across, self.down) if keeps_columns else (self.down, self.across)
        grid = (self.product.a.batch, *order)
        with (
            self.unit.in_use() if self.unit else nullcontext(),
            each_task(self.kernel, math.prod(grid)) as task,
        ):
            self.has_next = has_next_task(self.kernel, math.prod(grid), task).to_integer(64)
            self.batch, *blocks = unflatten(task, grid)
            self.row_block, self.column_block = reversed(blocks) if keeps_columns else blocks
            self.staging = Staging(
                self.elements,
                self.product,
                self.multiplier,
                self.blocking,
                self.steps,
                self.batch,
                self.column_block,
            )
            repeat(self.kernel, self.passes, self._pass)

    def _pass(self, number: Index) -> None:
        """One block of the depth."""
        if isinstance(self.b, Scratch) and self.decoder:
            self.staging.decode_columns(self.decoder, self.b, number)
        elif isinstance(self.b, Scratch):
            stage = partial(self.staging.copy_columns, self.b, number)
            unless_zero(self.elements, self.product.a.depth, stage)
        strip = partial(self._strip, number)
        each_in_block(self.kernel, self.row_block, self.blocking.strips, self.strips.count, strip)

    def _strip(self, number: Index, local: Index, strip: Index) -> None:
        kernel, strips, blocking = self.kernel, self.strips, self.blocking
        first, slot = strips.first_row(strip), local if self.passes != 1 else Index()
        panels = -(-self.product.b.rows // blocking.width)

        def row_at(offset: Index | int) -> Index:
            return assume_within(kernel, first + offset, strips.rows)

        def each_row(body: Callable[[Index, Index], object]) -> None:
            count = strips.first_row(strip + 1) - first

            def step(offset: Index) -> None:
                with kernel.when(guards(count - offset - 1, strips.height)):
                    body(offset, row_at(offset))

            repeat(kernel, strips.height, step)

        def each_panel(body: Callable[[Index, Index], object]) -> None:
            each_in_block(kernel, self.column_block, blocking.panels, panels, body)

        def tiles(height: int, a: Callable[[int, Index], ir.Value]) -> Values:
            def tile(panel: Index, among_all: Index) -> None:
                sums = self._tile(number, local, slot, height, a, panel, among_all)
                lane = lane_index(blocking.width)
                for row, line in enumerate(map(_joined, sums)):
                    if self.is_direct:
                        self._finish(row_at(row), among_all * blocking.width + lane, line)
                    else:
                        self.sums.store(line, slot, Index(row), panel * blocking.width + lane)

            each_panel(tile)
            return []

        def staged(row: int, step: Index) -> ir.Value:
            assert self.staged_a is not None
            group = self.multiplier.group
            return self.staged_a.load(Index(row), step * group + lane_index(group))

        if self.staged_a is None:
            strips.by_height(
                kernel, strip, lambda n: self._in_place([row_at(i) for i in range(n)], tiles)
            )
        else:
            stage = partial(self.staging.copy_row, self.staged_a, number)
            unless_zero(self.elements, self.product.a.depth, partial(each_row, stage))
            if self.excess:
                find = partial(self.staging.find_excess, self.staged_a, self.excess)
                repeat(kernel, strips.height, find)
            if self.unit:
                each_panel(partial(self._matrix_tile, self.unit, number, local, slot))
            else:
                strips.by_height(kernel, strip, lambda height: tiles(height, staged))
        if not self.is_direct:
            with kernel.when(guards(number - (self.passes - 1), 1)):
                each_row(partial(self._finish_row, slot))

    def _in_place(
        self, rows: list[Index], tiles: Callable[[int, Callable[[int, Index], ir.Value]], Values]
    ) -> None:
        """Only a strip with a window that reaches the padding tests its elements."""
        a, elements = self.product.a, self.elements
        inside = clear_of_padding(a, self.batch, rows)

        def plain(row: int, k: Index) -> ir.Value:
            return elements.value(a.value, a.place(self.batch, rows[row], k))

        def tested(row: int, k: Index) -> ir.Value:
            return read_factor(elements, a, a.dtype, self.batch, rows[row], k)

        self.kernel.choose(
            inside, [], lambda: tiles(len(rows), plain), lambda: tiles(len(rows), tested)
        )

    def _tile(
        self,
        number: Index,
        strip: Index,
        slot: Index,
        height: int,
        a: Callable[[int, Index], ir.Value],
        panel: Index,
        among_all: Index,
    ) -> list[Values]:
        """The sums after this block of the depth, by row and vector."""
        kernel, multiplier, width = self.kernel, self.multiplier, self.blocking.width
        lanes, group = multiplier.lanes, multiplier.group
        across, zeros = width // lanes, multiplier.zeros(lanes)
        places = [
            (slot, Index(row), panel * width + column + lane_index(lanes))
            for row in range(height)
            for column in range(0, width, lanes)
        ]
        start = kernel.choose(
            guards(number, 1),
            [zeros.type] * len(places),
            lambda: [zeros] * len(places),
            lambda: [self.sums.load(*at) for at in places],
        )
        if self.excess:
            excesses = (vectors.spread(self.excess.load(row), lanes) for _, row, _ in places)
            start = list(map(arith.subi, start, excesses))
        first = number * self.block_lens[1]

        def b(part: int, step: Index) -> ir.Value:
            place = lane_index(lanes * group) + part * lanes * group
            if isinstance(self.b, Scratch):
                return self.b.load(panel, step, place)
            value = self.b.read(self.batch, among_all, first + step, place)
            return self.elements.convert(value, self.product.b.dtype, multiplier.factor)

        return multiply(
            kernel,
            multiplier,
            [start[i : i + across] for i in range(0, len(start), across)],
            self.window if self.staged_a is None else [self.steps],
            a,
            b,
            partial(self._prefetch, number, strip, among_all, UNROLL),
        )

    def _matrix_tile(
        self,
        unit: amx.Unit,
        number: Index,
        strip: Index,
        slot: Index,
        panel: Index,
        among_all: Index,
    ) -> None:
        staged, b, (_, steps, line) = self.staged_a, self.b, self.block_lens
        assert staged is not None

        def lines(step: Index) -> amx.Rows:
            if isinstance(b, Scratch):
                return amx.Rows.of(b, panel, step, Index())
            offset = b.offset(self.batch, among_all, number * steps + step, Index())
            start = address_in(self.kernel, b.buffer.scalars(), offset)
            return amx.Rows(start, line * self.multiplier.factor.size)

        amx.multiply(
            unit,
            (staged.lens[0], self.blocking.width, self.steps),
            guards(number, 1),
            amx.Rows.of(self.sums, slot, Index(), panel * self.blocking.width),
            lambda step: amx.Rows.of(staged, Index(), step * self.multiplier.group),
            lines,
            partial(self._prefetch, number, strip, among_all, AMX_SIDE),
        )

    def _prefetch(self, number: Index, strip: Index, panel: Index, count: int, step: Index) -> None:
        """Spreads the loading of the next block from main memory over the work on this one.

        It is called once for each `count` steps. A block that another core will need is left alone.
        """
        if isinstance(self.b, Scratch) or self.product.b.batch * self.across * self.passes == 1:
            return
        (panels, steps, line), strips = self.block_lens, self.blocking.strips
        wraps, following = divmod(number + 1, self.passes)
        wraps = self.kernel.index_of(self.kernel.numeric(wraps) * self.has_next, 2)
        start = self.b.offset(self.batch, panel + wraps * panels, following * steps, Index())
        if self.blocking.keeps_columns and self.passes == 1:
            strip, strips = self.row_block * strips + strip, self.strips.count
        room = cached_block_bytes(self.kernel.device) // self.product.b.dtype.size
        wanted = min(line, ceil_div(room, highest(steps)))
        prefetch_share(self.b.buffer, start, strip * steps + step, count, wanted, strips)

    def _finish_row(self, slot: Index, offset: Index, row: Index) -> None:
        product, blocking = self.product, self.blocking

        def finish(local: Index, column: Index) -> None:
            self._finish(row, column, self.sums.load(slot, offset, local))

        lanes = math.gcd(blocking.columns, 2 * self.multiplier.lanes)
        sweep(self.kernel, self.column_block, blocking.columns, product.b.rows, lanes, finish)

    def _finish(self, row: Index, column: Index, value: ir.Value) -> None:
        at = self.product.place(self.batch, row, column)
        self.elements.write(self.elements.finish(self.product.root, at, value))


def _joined(parts: Values) -> ir.Value:
    def join(a: ir.Value, b: ir.Value) -> ir.Value:
        return vector.shuffle(a, b, list(range(vectors.lanes_in(a) + vectors.lanes_in(b))))

    return reduce(join, parts)
