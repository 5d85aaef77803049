"""Copying blocks of a product's operands to the stack, as the multiplier takes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from dotfuse.dialects.dims import (
    ceil_div,
    divides,
    is_open,
    minimum,
    surely,
)
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu.blocking import (
    Blocking,
)
from dotfuse.lowering.kernels.cpu.quantized import Decoder
from dotfuse.lowering.kernels.cpu.registers import (
    LIFT,
    Multiplier,
    transposed,
)
from dotfuse.lowering.kernels.cpu.scratch import (
    Scratch,
    assume_within,
    each_in_block,
    repeat,
    sweep,
)
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Kernel, Values
from dotfuse.lowering.kernels.index import (
    Guard,
    Index,
    Variable,
    guards,
    lane_index,
)
from dotfuse.lowering.kernels.problem import Operand, Product
from dotfuse.lowering.kernels.views import Chain
from dotfuse.lowering.number import Number

Copy: TypeAlias = Callable[[Index, Index], None]
"""Given a position in the block, and the same position in the whole depth."""

_SHORTEST_PIXEL = 8
_LONGEST_LINE = 128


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


def clear_of_padding(operand: Operand, batch: Index, rows: Sequence[Index]) -> list[Guard]:
    """The conditions that the windows of these rows lie inside the image."""
    corners = [operand.place(batch, row, Index(k)) for row in rows for k in (0, operand.depth - 1)]
    lens = operand.value.shape.lens
    return [x for at in corners for i in operand.padded_axes for x in guards(at[i], lens[i])]


@dataclass(frozen=True)
class Staging:
    """For one task. A `number` is that of a block of the depth."""

    elements: Elements
    product: Product
    multiplier: Multiplier
    blocking: Blocking
    steps: int
    """How many groups of factors the tiles read of a block."""
    batch: Index
    column_block: Index

    @property
    def kernel(self) -> Kernel:
        return self.elements.kernel

    def copy_row(self, staged: Scratch, number: Index, offset: Index, row: Index) -> None:
        """A row of the left operand, to the row `offset` of a strip."""
        a, multiplier, elements = self.product.a, self.multiplier, self.elements
        block, (*taps, channels) = self.blocking.depth, self.blocking.window
        widest = max(multiplier.group, 2) * multiplier.lanes

        def store(local: Index, value: ir.Value) -> None:
            staged.store(scalar.narrow(value, multiplier.factor), offset, local)

        def copy(local: Index, k: Index) -> None:
            store(local, read_factor(elements, a, multiplier.factor, self.batch, row, k))

        def copy_inside(local: Index, k: Index) -> None:
            value = elements.value(a.value, a.place(self.batch, row, k))
            store(local, elements.convert(value, a.dtype, multiplier.factor))

        def clear(first: int, count: int) -> None:
            staged.store(vectors.zeros(staged.element), offset, lane_index(count) + first)

        def clear_past_depth() -> Values:
            if rest := a.depth % block:
                with self.kernel.when(guards(number - a.depth // block, 1)):
                    clear(rest, block - rest)
            return []

        if multiplier.is_lifted:  # `find_excess` reads whole vectors.
            clear((ceil_div(self.steps, multiplier.lanes) - 1) * widest, widest)
        if is_open(a.depth):
            self._along_depth(number, multiplier.lanes * multiplier.group, copy)
        elif channels == a.depth:
            lanes = widest if block >= a.depth else math.gcd(block, widest)
            sweep(self.kernel, number, block + -block % lanes, a.depth, lanes, copy)
            clear_past_depth()
        elif self._has_thin_lines():

            def by_lines() -> Values:
                self._each_run(number, min(block, a.depth), taps[-1] * channels, copy_inside)
                return clear_past_depth()

            inside = clear_of_padding(a, self.batch, [row])
            self.kernel.choose(inside, [], by_lines, lambda: self._by_pixels(number, widest, copy))
        else:
            self._by_pixels(number, widest, copy)

    def _has_thin_lines(self) -> bool:
        """Whether a pixel is too short for a vector, and a line of the window is not too long."""
        (*_, taps, channels), block = self.blocking.window, self.blocking.depth
        line, depth = taps * channels, self.product.a.depth
        is_whole = block >= depth or block % line == depth % block == 0
        return channels % _SHORTEST_PIXEL != 0 and line <= _LONGEST_LINE and is_whole

    def _by_pixels(self, number: Index, widest: int, copy: Copy) -> Values:
        block = self.blocking.depth
        run = math.gcd(block, self.blocking.window[-1])
        lanes = math.gcd(run, widest)

        def one_vector(segment: Index, part: Index) -> None:
            local = segment * run + part * lanes + lane_index(lanes)
            copy(local, number * block + local)

        repeat(
            self.kernel,
            block // run,
            lambda segment: repeat(self.kernel, run // lanes, partial(one_vector, segment)),
        )
        return []

    def _each_run(self, number: Index, length: int, lanes: int, copy: Copy) -> None:
        """The start of a block, in vectors of any number of lanes."""

        def one(i: Index) -> None:
            local = i * lanes + lane_index(lanes)
            copy(local, number * self.blocking.depth + local)

        repeat(self.kernel, length // lanes, one)

    def find_excess(self, staged: Scratch, excess: Scratch, row: Index) -> None:
        """What lifting the right operand adds to each sum of a staged row."""
        multiplier, size = self.multiplier, self.multiplier.vector_bytes
        lifts = vectors.spread(scalar.constant(-LIFT, DType.I8), size)

        def add(number: Index, total: Values) -> Values:
            factors = staged.load(row, number * size + lane_index(size))
            return [multiplier.add_groups(factors, lifts, *total)]

        count, zeros = ceil_div(self.steps, multiplier.lanes), multiplier.zeros(multiplier.lanes)
        (total,) = self.kernel.loop(count, add, [zeros])
        excess.store(vectors.fold(total, arith.addi), row)

    def _along_depth(self, number: Index, lanes: int, body: Copy) -> None:
        """By vectors as far as they are whole."""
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

    def copy_columns(self, staged: Scratch, number: Index) -> None:
        """The task's columns of the right operand, as panels."""
        copy = self._transpose_columns if self._b_has_squares() else self._interleave_columns
        copy(staged, number)

    def _interleave_columns(self, staged: Scratch, number: Index) -> None:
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
            line = Number(scalar.narrow(_interleaved(parts), dtype))
            staged.store(
                (line ^ LIFT if self.multiplier.is_lifted else line).value, panel, step, at
            )

        def one_step(step: Index) -> None:
            if not divides(blocking.width, b.rows):
                # What the stack held may be subnormal, which some processors multiply slowly.
                last = Index(b.rows % blocking.columns // blocking.width)
                zero = vectors.zeros(staged.element)
                staged.store(zero, last, step, lane_index(blocking.width * group))
            sweep(kernel, self.column_block, blocking.columns, b.rows, lanes, partial(copy, step))

        repeat(kernel, self.steps, one_step)

    def decode_columns(self, decoder: Decoder, staged: Scratch, number: Index) -> None:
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

    def _transpose_columns(self, staged: Scratch, number: Index) -> None:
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


def _interleaved(parts: Values) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    if vectors.lanes_in(parts[0]) == 1:
        return vectors.pack(parts)
    return vector.interleave(_interleaved(parts[::2]), _interleaved(parts[1::2]))
