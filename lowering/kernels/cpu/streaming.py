"""Dots of a few rows by constant weights, as when a language model decodes a token.

Each weight is used once or a few times, so it goes from main memory to a register and no further.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial, reduce

from iree.compiler.dialects import arith

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import ceil_div, indicator, is_open, surely
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import Shape
from dotfuse.dialects.ops.linear import Dot
from dotfuse.lowering.kernels.cpu.panels import FLOATS, Panels
from dotfuse.lowering.kernels.cpu.products import as_stored
from dotfuse.lowering.kernels.cpu.quantized import Decoder, Quantized
from dotfuse.lowering.kernels.cpu.registers import Multiplier
from dotfuse.lowering.kernels.cpu.scratch import (
    CACHE_LINE,
    Scratch,
    each_in_block,
    prefetch,
    repeat,
    sweep,
)
from dotfuse.lowering.kernels.cpu.staging import read_factor
from dotfuse.lowering.kernels.cpu.tasks import each_task
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.index import Index, lane_index, unflatten
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.views import constant_chain

_MOST_ROWS = 2
_TASK = 1 << 15
"""The fewest weights that are worth a task."""
_STREAMS = 4
"""A core reads main memory faster from several places at once than from one."""
_CHAINS = 4
"""Sums that do not wait for each other, which it takes to hide the latency of an addition."""
_AHEAD = 4096


def suits(root: Instruction, constants: Collection[Instruction], device: Device) -> int:
    """1 at the sizes that this kernel suits, and 0 at others.

    If the rows are open, only quantized weights gain enough to be worth a second kernel. Weights
    that AMX would take at more rows are left to it, so that one packing serves both.
    """
    if root.name != Dot.name or root.shape.dtype not in FLOATS:
        return 0
    product = as_stored(Product.of(root))
    is_thin = product.a.rows <= _MOST_ROWS
    if Quantized.of(product.b, constants):
        return indicator(is_thin)
    tiled = Multiplier.fastest(device, product.a.dtype, product.b.dtype, root.shape.dtype)
    return int(surely(is_thin) and product.b.is_constant(constants) and not tiled.has_tiles)


def emit_streaming(elements: Elements, root: Instruction) -> None:
    _Streaming(elements, as_stored(Product.of(root))).emit()


class _Streaming:
    """Sums are listed by row, and within a row by vector."""

    def __init__(self, elements: Elements, product: Product) -> None:
        self.elements, self.kernel, self.product = elements, elements.kernel, product
        self.multiplier = Multiplier.of(self.kernel.device, DType.F32, DType.F32)
        lanes, self.width = self.multiplier.lanes, self.multiplier.panel_width(product.b.rows)
        self.places = [lane_index(lanes) + first for first in range(0, self.width, lanes)]
        self.height = 1 if is_open(product.a.rows) else product.a.rows
        self.zeros = [self.multiplier.zeros(lanes)] * (self.height * len(self.places))
        self.chains = min(ceil_div(_CHAINS, len(self.zeros)), _STREAMS)
        self.batch = Index()

    def emit(self) -> None:
        kernel, a, b, bindings = self.kernel, self.product.a, self.product.b, self.elements.bindings
        if quantized := Quantized.of(b, bindings.constants):
            summed = partial(self._sums_of_fields, Decoder(self.elements, quantized))
        else:
            summed = partial(self._sums_of_floats, self._packed())
        panels, share = ceil_div(b.rows, self.width), ceil_div(_TASK, b.depth * self.width)
        grid = (b.batch, ceil_div(panels, share))
        sums = Scratch(kernel, DType.F32, (self.height, self.width))

        def one_strip(panel: Index, strip: Index) -> None:
            first = strip * self.height
            totals = iter(summed(panel, [first + row for row in range(self.height)]))
            for row in range(self.height):
                for place in self.places:
                    sums.store(next(totals), Index(row), place)
            repeat(kernel, self.height, partial(self._finish_row, sums, panel, first))

        def one_panel(_: Index, panel: Index) -> None:
            repeat(kernel, a.rows // self.height, partial(one_strip, panel))

        with each_task(kernel, grid[0] * grid[1]) as task:
            self.batch, block = unflatten(task, grid)
            each_in_block(kernel, block, share, panels, one_panel)

    def _packed(self) -> Panels:
        b, bindings = self.product.b, self.elements.bindings
        chain, shape = constant_chain(b.value, bindings.constants), (b.batch, b.depth, b.rows)
        assert chain is not None
        return Panels.of_weights(
            bindings,
            chain.parameter,
            b.value,
            lambda array: chain.apply(array).reshape(shape),
            Shape(b.dtype, shape),
        )

    def _add(self, rows: Sequence[Index], k: Index, weights: Values, sums: Values) -> Values:
        """The sums, with the products at one depth."""
        read = partial(read_factor, self.elements, self.product.a, DType.F32, self.batch)
        pairs = ((factor, part) for factor in (read(row, k) for row in rows) for part in weights)
        return [self.multiplier.accumulate(*x, total) for x, total in zip(pairs, sums, strict=True)]

    def _split(self, carried: Values) -> list[Values]:
        count = len(self.zeros)
        return [carried[start : start + count] for start in range(0, len(carried), count)]

    def _joined(self, carried: Values) -> Values:
        return [reduce(arith.addf, parts) for parts in zip(*self._split(carried), strict=True)]

    def _sums_of_floats(self, panels: Panels, panel: Index, rows: Sequence[Index]) -> Values:
        depth = self.product.b.depth
        run = depth // _STREAMS

        def add(depths: Sequence[Index], carried: Values) -> Values:
            chains = self._split(carried)
            for number, k in enumerate(depths):
                line = [panels.read(self.batch, panel, k, place) for place in self.places]
                chains[number % self.chains] = self._add(
                    rows, k, line, chains[number % self.chains]
                )
            return [total for chain in chains for total in chain]

        carried = self.kernel.loop(
            run,
            lambda step, sums: add([step + stream * run for stream in range(_STREAMS)], sums),
            self.zeros * self.chains,
        )
        return self._joined(add([Index(k) for k in range(run * _STREAMS, depth)], carried))

    def _sums_of_fields(self, decoder: Decoder, panel: Index, rows: Sequence[Index]) -> Values:
        """Each block is summed by itself, and then scaled."""
        kernel, batch, places = self.kernel, self.batch, self.places

        def add_block(block: Index, totals: Values) -> Values:
            for panels, step in decoder.parameters(block):
                self._prefetch(panels, panel, step)
            origins = [decoder.origins(batch, panel, block, place) for place in places]

            def add_word(number: Index, carried: Values) -> Values:
                step, chains = block * decoder.words_per_block + number, self._split(carried)
                self._prefetch(decoder.words, panel, step)
                decode = partial(decoder.centred, batch, panel, step)
                for field, line in enumerate(zip(*map(decode, places, origins), strict=True)):
                    k, chain = step * decoder.per_word + field, field % self.chains
                    chains[chain] = self._add(rows, k, [x.value for x in line], chains[chain])
                return [total for chain in chains for total in chain]

            sums = kernel.loop(decoder.words_per_block, add_word, self.zeros * self.chains)
            scales = [decoder.scale(batch, panel, block, place).value for place in places]
            return list(
                map(self.multiplier.accumulate, scales * self.height, self._joined(sums), totals)
            )

        return kernel.loop(self.product.b.depth // decoder.weights.block, add_block, self.zeros)

    def _prefetch(self, panels: Panels, panel: Index, step: Index) -> None:
        """Asks for a line further on, so that it arrives while those before it are decoded."""
        size, start = panels.buffer.dtype.size, panels.offset(self.batch, panel, step, Index())
        for place in range(0, self.width, CACHE_LINE // size):
            prefetch(panels.buffer, start + place + _AHEAD // size)

    def _finish_row(self, sums: Scratch, panel: Index, first: Index, row: Index) -> None:
        product = self.product

        def finish(local: Index, column: Index) -> None:
            at = product.place(self.batch, first + row, column)
            self.elements.write(self.elements.finish(product.root, at, sums.load(row, local)))

        sweep(self.kernel, panel, self.width, product.b.rows, self.multiplier.lanes, finish)
