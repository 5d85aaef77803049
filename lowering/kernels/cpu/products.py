"""Dots and convolutions on a CPU.

The right operand is cut into panels as wide as a register tile: at compile time if it is constant,
else a block at a time on the stack. The left one is read where it lies, unless it needs converting
or padding, which is then done once for a strip of rows and not in the innermost loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from iree.compiler import ir
from iree.compiler.dialects import vector

from dotfuse.dialects.dims import ceil_div, divides, is_open, maximum, minimum, possibly, surely
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.elementwise import Convert
from dotfuse.dialects.ops.linear import Convolution
from dotfuse.dialects.ops.movement import Pad
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu.blocking import choose_blocking, staged_depth
from dotfuse.lowering.kernels.cpu.panels import Panels
from dotfuse.lowering.kernels.cpu.quantized import Decoder, Quantized
from dotfuse.lowering.kernels.cpu.registers import UNROLL, Multiplier, Strips, multiply, transposed
from dotfuse.lowering.kernels.cpu.scratch import (
    Scratch,
    assume_within,
    each_in_block,
    prefetch,
    repeat,
    sweep,
    unless_zero,
)
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.index import (
    Guard,
    Index,
    Variable,
    guards,
    lane_index,
    unflatten,
)
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.views import Chain, constant_chain

_FEWEST_STAGED_CHANNELS = 8


def emit_product(elements: Elements, product: Product) -> None:
    _Product(elements, as_stored(product)).emit()


def as_stored(product: Product) -> Product:
    """Without a widening of the right operand, which every kernel does as it loads."""
    b = product.b
    match b.value:
        case Instruction(Convert(DType.F32), [stored]) if stored.shape.dtype.is_narrow_float:
            return replace(product, b=replace(b, value=stored))
    return product


def read_factor(
    elements: Elements, operand: Operand, dtype: DType, batch: Index, row: Index, k: Index
) -> ir.Value:
    """An element in the type that is multiplied; zero in the padding and past the depth."""
    at = operand.place(batch, row, k.confined(operand.depth))
    value = elements.value_or(operand.value, at, 0, *guards(k, operand.depth))
    return elements.convert(value, operand.dtype, dtype)


def runs_along_depth(operand: Operand, lanes: int) -> bool:
    """Whether it is a parameter in which that many neighbours along the depth are one load."""
    chain = Chain.ending_at(operand.value)
    if chain is None or surely(operand.depth < lanes):
        return False
    extents = (operand.batch, operand.rows, operand.depth // lanes)
    batch, row, part = (Index.of(Variable(extent)) for extent in extents)
    offset, _ = chain.locate(operand.place(batch, row, part * lanes + lane_index(lanes)))
    return offset.lanes == lanes and offset.first_of_run() is not None


class _Product:
    def __init__(self, elements: Elements, product: Product) -> None:
        self.elements, self.kernel, self.product = elements, elements.kernel, product
        a, b, root, kernel = product.a, product.b, product.root, elements.kernel
        is_convolution = isinstance(root.op, Convolution)
        self.window = b.value.shape.lens[1:] if is_convolution else (a.depth,)
        self.multiplier = multiplier = Multiplier.of(kernel.device, a.dtype, root.shape.dtype)
        self.strips = Strips(a.rows)
        quantized = None if is_convolution else Quantized.of(b, elements.bindings.constants)
        self.decoder = Decoder(elements, quantized) if quantized else None
        stages_b = not self._is_packable(b)
        is_shared = not is_convolution and (quantized or not stages_b)
        stages_a = stages_b or not self._is_readable_in_place(a)
        self.blocking = blocking = choose_blocking(
            multiplier,
            kernel.device.compute_units,
            (a.batch, a.rows, b.rows),
            self.window,
            multiplier.panel_width(b.rows) if is_shared else multiplier.width(a.rows, b.rows),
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
        self.steps = minimum(steps, ceil_div(a.depth, multiplier.group))
        height, held = self.strips.height, blocking.strips if self.passes != 1 else 1
        self.sums = Scratch(kernel, multiplier.total, (held, height, blocking.columns))
        factors = partial(Scratch, kernel, multiplier.factor)
        self.staged_a = factors((height, blocking.depth)) if stages_a else None
        self.b: Scratch | Panels = factors(self.block_lens) if stages_b else self._packed()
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
        return a.dtype is self.multiplier.factor and (thin or not a.padded_axes)

    def _packed(self) -> Panels:
        b, blocking, bindings = self.product.b, self.blocking, self.elements.bindings
        chain, as_matrices = constant_chain(b.value, bindings.constants), b.as_matrices
        assert chain is not None and as_matrices is not None
        depth = self.passes * blocking.depth
        if b.dtype.is_narrow_float:  # As `Panels.of_weights` has it, staged or not.
            depth = max(depth, staged_depth(self.multiplier, b.depth))
        return Panels.pack(
            bindings,
            chain.parameter,
            b.value,
            lambda array: as_matrices(chain.apply(array)).swapaxes(1, 2),
            Shape(b.dtype, (b.batch, depth, b.rows)),
            blocking.width,
            self.multiplier.group,
        )

    def emit(self) -> None:
        grid = (self.product.a.batch, self.down, self.across)
        with each_task(self.kernel, math.prod(grid)) as task:
            self.batch, self.row_block, self.column_block = unflatten(task, grid)
            repeat(self.kernel, self.passes, self._pass)

    def _pass(self, number: Index) -> None:
        """One block of the depth."""
        if isinstance(self.b, Scratch) and self.decoder:
            self._decode_b(self.decoder, self.b, number)
        elif isinstance(self.b, Scratch):
            stage = self._stage_b_transposed if self._b_has_squares() else self._stage_b
            unless_zero(self.elements, self.product.a.depth, partial(stage, self.b, number))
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

        def tiles(height: int, a: Callable[[int, Index], ir.Value]) -> Values:
            tile = partial(self._tile, number, local, slot, height, a)
            each_in_block(kernel, self.column_block, blocking.panels, panels, tile)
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
            stage = partial(self._stage_a, self.staged_a, number)
            unless_zero(self.elements, self.product.a.depth, partial(each_row, stage))
            strips.by_height(kernel, strip, lambda height: tiles(height, staged))
        with kernel.when(guards(number - (self.passes - 1), 1)):
            each_row(partial(self._finish_row, slot))

    def _in_place(
        self, rows: list[Index], tiles: Callable[[int, Callable[[int, Index], ir.Value]], Values]
    ) -> None:
        """Only a strip with a window that reaches the padding tests its elements."""
        a, elements = self.product.a, self.elements
        corners = [a.place(self.batch, row, Index(k)) for row in rows for k in (0, a.depth - 1)]
        inside: list[Guard] = [
            guard
            for at in corners
            for axis in a.padded_axes
            for guard in guards(at[axis], a.value.shape.lens[axis])
        ]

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
    ) -> None:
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
        first = number * self.block_lens[1]

        def b(part: int, step: Index) -> ir.Value:
            place = lane_index(lanes * group) + part * lanes * group
            if isinstance(self.b, Scratch):
                return self.b.load(panel, step, place)
            value = self.b.read(self.batch, among_all, first + step, place)
            return self.elements.convert(value, self.product.b.dtype, multiplier.factor)

        sums = multiply(
            kernel,
            multiplier,
            [start[i : i + across] for i in range(0, len(start), across)],
            self.window if self.staged_a is None else [self.steps],
            a,
            b,
            partial(self._prefetch, number, strip, among_all),
        )
        for value, at in zip((value for row in sums for value in row), places, strict=True):
            self.sums.store(value, *at)

    def _prefetch(self, number: Index, strip: Index, panel: Index, step: Index) -> None:
        """Spreads the loading of the next block from main memory over the work on this one."""
        if isinstance(self.b, Scratch) or self.product.b.batch * self.across * self.passes == 1:
            return
        panels, steps, line = self.block_lens
        wraps, following = divmod(number + 1, self.passes)
        start = self.b.offset(self.batch, panel + wraps * panels, following * steps, Index())
        pace = ceil_div(line, maximum(self.blocking.strips, UNROLL))
        prefetch(self.b.buffer, start + (strip * steps + step) * pace)

    def _stage_a(self, staged: Scratch, number: Index, offset: Index, row: Index) -> None:
        depth, dtype = self.blocking.depth, self.multiplier.factor

        def copy(local: Index, k: Index) -> None:
            value = read_factor(self.elements, self.product.a, dtype, self.batch, row, k)
            staged.store(value, offset, local)

        if is_open(self.product.a.depth):
            self._along_depth(number, self.multiplier.lanes * self.multiplier.group, copy)
            return
        run = math.gcd(depth, self.window[-1]) if len(self.window) > 1 else depth
        lanes = math.gcd(run, self.window[-1], 2 * self.multiplier.lanes)

        def one_vector(segment: Index, part: Index) -> None:
            local = segment * run + part * lanes + lane_index(lanes)
            copy(local, number * depth + local)

        repeat(
            self.kernel,
            depth // run,
            lambda segment: repeat(self.kernel, run // lanes, partial(one_vector, segment)),
        )

    def _along_depth(self, number: Index, lanes: int, body: Callable[[Index, Index], None]) -> None:
        """`body(position in the block, position in all)`, by vectors as far as they are whole."""
        kernel, span, depth = self.kernel, self.blocking.depth, self.product.a.depth

        def whole(part: Index, among_all: Index) -> Values:
            lane = lane_index(lanes)
            body(part * lanes + lane, among_all * lanes + lane)
            return []

        def singly(part: Index, among_all: Index) -> Values:
            count = minimum(lanes, self.steps * self.multiplier.group)
            repeat(kernel, count, lambda i: body(part * lanes + i, among_all * lanes + i))
            return []

        def step(part: Index) -> None:
            among_all, count = number * (span // lanes) + part, depth // lanes
            if divides(lanes, depth):
                whole(part, among_all)
            else:
                kernel.choose(
                    guards(among_all, count),
                    [],
                    lambda: whole(part, assume_within(kernel, among_all, count)),
                    lambda: singly(part, among_all),
                )

        repeat(kernel, span // lanes, step)

    def _stage_b(self, staged: Scratch, number: Index) -> None:
        kernel, b, blocking = self.kernel, self.product.b, self.blocking
        group, dtype = self.multiplier.group, self.multiplier.factor
        lanes = math.gcd(blocking.width, 2 * self.multiplier.lanes)

        def copy(step: Index, local: Index, column: Index) -> None:
            first = number * blocking.depth + step * group
            parts = [
                vectors.spread(
                    read_factor(self.elements, b, dtype, self.batch, column, first + i), local.lanes
                )
                for i in range(group)
            ]
            panel, start = divmod(local.at_lane(0), blocking.width)
            at = start * group + lane_index(local.lanes * group)
            staged.store(_interleaved(parts), panel, step, at)

        def one_step(step: Index) -> None:
            if not divides(blocking.width, b.rows):
                # What the stack held may be subnormal, which some processors multiply slowly.
                last = Index(b.rows % blocking.columns // blocking.width)
                zero = vectors.zeros(staged.element)
                staged.store(zero, last, step, lane_index(blocking.width * group))
            sweep(kernel, self.column_block, blocking.columns, b.rows, lanes, partial(copy, step))

        repeat(kernel, self.steps, one_step)

    def _decode_b(self, decoder: Decoder, staged: Scratch, number: Index) -> None:
        """Past the depth the last weights are repeated, to meet the left operand's zeros."""
        kernel, blocking, lanes = self.kernel, self.blocking, self.multiplier.lanes
        (_, panels, words, _), count = decoder.words.lens, blocking.depth // decoder.per_word

        def decode(local: Index, panel: Index, word: Index, part: Index) -> None:
            step, place = (number * count + word).confined(words), part * lanes + lane_index(lanes)
            at = (self.batch, panel, step // decoder.words_per_block, place)
            scale, origins = decoder.scale(*at), decoder.origins(*at)
            for field, x in enumerate(decoder.centred(self.batch, panel, step, place, origins)):
                staged.store((x * scale).value, local, word * decoder.per_word + field, place)

        def one_panel(local: Index, panel: Index) -> None:
            def one_line(word: Index) -> None:
                repeat(kernel, blocking.width // lanes, partial(decode, local, panel, word))

            repeat(kernel, count, one_line)

        each_in_block(kernel, self.column_block, blocking.panels, panels, one_panel)

    def _b_has_squares(self) -> bool:
        """Whether whole vectors of it run along the depth, to be transposed in registers."""
        b, lanes = self.product.b, self.multiplier.lanes
        whole = is_open(b.depth) or self.blocking.depth % lanes == b.depth % lanes == 0
        return whole and self.multiplier.group == 1 and runs_along_depth(b, lanes)

    def _stage_b_transposed(self, staged: Scratch, number: Index) -> None:
        kernel, b, blocking = self.kernel, self.product.b, self.blocking
        lanes, dtype = self.multiplier.lanes, self.multiplier.factor
        read = partial(read_factor, self.elements, b, dtype, self.batch)

        def copy(part: Index, local: Index, k: Index) -> None:
            first = self.column_block * blocking.columns + part * lanes
            columns = [(first + i).confined(b.rows) for i in range(lanes)]
            square = [read(column, k) for column in columns]
            panel, start = divmod(part * lanes, blocking.width)
            for i, row in enumerate(transposed(square, k.lanes)):
                staged.store(row, panel, local.at_lane(i), start + lane_index(lanes))

        repeat(
            kernel,
            minimum(blocking.panels, ceil_div(b.rows, blocking.width)) * blocking.width // lanes,
            lambda part: self._along_depth(number, lanes, partial(copy, part)),
        )

    def _finish_row(self, slot: Index, offset: Index, row: Index) -> None:
        product, blocking = self.product, self.blocking

        def finish(local: Index, column: Index) -> None:
            at, value = product.place(self.batch, row, column), self.sums.load(slot, offset, local)
            self.elements.write(self.elements.finish(product.root, at, value))

        lanes = math.gcd(blocking.columns, 2 * self.multiplier.lanes)
        sweep(self.kernel, self.column_block, blocking.columns, product.b.rows, lanes, finish)


def _interleaved(parts: Values) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    return vectors.pack(parts) if vectors.lanes_in(parts[0]) == 1 else vector.interleave(*parts)
