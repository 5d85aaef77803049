"""Moving operand tiles into workgroup memory, ahead of the loop that multiplies them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import TypeAlias

from iree.compiler import ir

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import common_factor, divides, highest, is_open, lowest
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx, vectors
from dotfuse.lowering.kernels.buffers import WORD, Buffer, word_type
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Condition, Kernel, Values
from dotfuse.lowering.kernels.gpu.units.base import Background
from dotfuse.lowering.kernels.index import Coordinates, Guard, Index, guards, lane_index
from dotfuse.lowering.kernels.problem import Operand
from dotfuse.lowering.kernels.shared import Layout, Shared, Tile
from dotfuse.lowering.number import Number

Step: TypeAlias = Callable[[Index, Sequence[Tile], Values], Values]

_FEW_STEPS = 20
"""LLVM would unroll so few for AMD, and then hoist their loads until registers spill."""


def copies_asynchronously(device: Device) -> bool:
    return device.can(Ability.ASYNC_COPIES)


def tile_start(
    kernel: Kernel, tile: Index, size: int, length: int, *, always: bool = False
) -> Index:
    """Where a tile starts along one axis.

    Along an open length, or `always`, the last one moves back inside if it can, so that no tile
    needs guards. What it then shares with its neighbour is written twice, with the same bits.
    """
    may_move = always or is_open(length)
    if not may_move or divides(size, length) or not kernel.is_sure(length >= size):
        return tile * size
    unit = common_factor(length, size)
    last = (length - size) // unit
    start = kernel.numeric(tile * (size // unit)).minimum(kernel.numeric(last))
    return kernel.index_of(start, last + 1) * unit


@dataclass(frozen=True, eq=False)
class Loader:
    """The threads that `thread` counts fill one tile of an operand at each step.

    Aligned words, or their halves or quarters, are copied raw. Anything else is evaluated element
    by element, so every view, pad, conversion or dequantization works. Depth past the edge is
    zero; rows past it are arbitrary, as their results are dropped.
    """

    elements: Elements
    shared: Shared
    thread: Index
    operand: Operand
    layout: Layout
    batch: Index
    corner: Callable[[Index], tuple[Index, Index]]
    """The first row and depth of the tile at a step."""
    factor: float = 1
    """What floats are multiplied by."""
    row_of: Callable[[Index], Index] | None = None
    """Which of the tile's rows each line holds, if they are out of order."""

    @property
    def is_constant(self) -> bool:
        return self.elements.bindings.is_constant(self.operand.value)

    def fetch(self, step: Index) -> Values:
        """This thread's words of the tile."""
        return [self._word(row, k, step) for _, row, k in self._slots(step)]

    def word_at(self, line: Index, k: Index, step: Index) -> ir.Value:
        """Any word of the tile. A row past the edge repeats the last one, which needs no guard."""
        first_row, first_k = self.corner(step)
        row = first_row + (self.row_of(line) if self.row_of else line)
        return self._word(row.confined(self.operand.rows), first_k + k, step)

    def commit(self, words: Values, start: Index) -> None:
        for (place, _, _), word in zip(self._slots(Index()), words, strict=True):
            self.shared.store(start + place, word)

    def begin(self, step: Index, start: Index) -> bool:
        """Starts filling the tile, and says whether any of it had to pass through registers."""
        if not copies_asynchronously(self.shared.kernel.device):
            self.commit(self.fetch(step), start)
            return True
        if self.operand.parts and self.layout.along_depth:
            return self._begin_parts(step, start)
        return self._begin_slots(self._slots(step), start)

    def _begin_parts(self, step: Index, start: Index) -> bool:
        """Each word comes from one part of a concat. The last part fills in any zeros past it."""
        kernel, parts, stores = self.shared.kernel, self.operand.parts, False
        for part in parts:
            by_channel: dict[Index, list[Coordinates]] = {}
            for slot in self._slots(step):
                by_channel.setdefault(part.place(self.batch, *slot[1:])[-1], []).append(slot)
            for channel, slots in by_channel.items():
                width = 1 << 30 if part is parts[-1] else part.value.shape.lens[-1]
                with kernel.when(guards(channel, width)):
                    stores |= replace(self, operand=part)._begin_slots(slots, start)
        return stores

    def _begin_slots(self, slots: Iterable[Coordinates], start: Index) -> bool:
        evaluated = []
        for place, row, k in slots:
            if not (pieces := self._pieces(row, k)):
                evaluated.append((start + place, self._evaluated(row, k)))
            for piece, (buffer, number, conditions) in enumerate(pieces):
                size = WORD // len(pieces)
                byte = (start + place) * WORD + piece * size
                ptx.copy_async(self.shared, byte, buffer, number, conditions, size)
        for place, word in evaluated:
            self.shared.store(place, word)
        return bool(evaluated)

    def prefetch(self, step: Index) -> None:
        """Draws the tile's words into the cache, which needs no wait for the kernel before."""
        for _, row, k in self._slots(step):
            if len(pieces := self._pieces(row, k)) == 1:
                ((buffer, number, conditions),) = pieces
                with self.shared.kernel.when(conditions):
                    ptx.prefetch(buffer, number)

    def _slots(self, step: Index) -> Iterator[tuple[Index, Index, Index]]:
        """For each of this thread's words: its place in the tile, and its first row and depth."""
        layout, threads = self.layout, self.thread.high + 1
        count = layout.lines * layout.line_words
        first_row, first_k = self.corner(step)
        for first in range(0, count, threads):
            line, column = divmod((self.thread + first).confined(count), layout.line_words)
            along = column * layout.per_word
            row, k = (line, along) if layout.along_depth else (along, line)
            row = self.row_of(row) if self.row_of else row
            yield layout.word(line, column), first_row + row, first_k + k

    def _run(self, row: Index, k: Index, lanes: int, skip: int = 0) -> tuple[Index, Index]:
        run = lane_index(lanes) + skip
        return (row, k + run) if self.layout.along_depth else (row + run, k)

    def _pieces(self, row: Index, k: Index) -> list[tuple[Buffer, Index, tuple[Guard, ...]]]:
        """The fewest aligned vectors in memory that make up a word, if any do."""
        operand, per_word = self.operand, self.layout.per_word
        if operand.dtype is not self.layout.dtype or self.factor != 1:
            return []
        for lanes in (per_word, 4, 2) if operand.dtype.size == 2 else (per_word,):
            runs = (self._run(row, k, lanes, skip) for skip in range(0, per_word, lanes))
            found = list(takewhile(bool, (operand.word_at(self.batch, *run) for run in runs)))
            if len(found) * lanes == per_word:
                bind = self.elements.bindings.input
                return [(bind(x), number, tests) for x, number, tests in filter(None, found)]
        return []

    def _word_of_parts(self, row: Index, k: Index) -> ir.Value | None:
        """Each branch has one arm, since SPIR-V could not choose between two buffers."""
        sources = [replace(self, operand=part)._pieces(row, k) for part in self.operand.parts]
        if set(map(len, sources)) != {1}:
            return None
        word = [vectors.zeros(word_type())]
        for ((buffer, number, conditions),) in sources:
            load = partial(lambda x, n: [x.load_word(n)], buffer, number)
            word = self.shared.kernel.choose(conditions, [word_type()], load, word.copy)
        return word[0]

    def _word(self, row: Index, k: Index, step: Index) -> ir.Value:
        if not (pieces := self._pieces(row, k)):
            return self._word_of_parts(row, k) or self._evaluated(row, k)
        lanes = self.layout.per_word // len(pieces)
        return vectors.joined(
            [x.load_or_zeros(number, lanes, tests, step) for x, number, tests in pieces]
        )

    def _evaluated(self, row: Index, k: Index) -> ir.Value:
        operand, elements = self.operand, self.elements
        quads = []
        for skip in range(0, self.layout.per_word, 4):
            rows, depths = self._run(row, k, 4, skip)
            at = operand.place(self.batch, rows.confined(operand.rows), depths)
            value = elements.value_or(operand.value, at, 0, *guards(depths, operand.depth))
            value = value if self.factor == 1 else (Number(value) * self.factor).value
            quads.append(
                elements.convert(vectors.spread(value, 4), operand.dtype, self.layout.dtype)
            )
        return word_of(quads, self.layout)


def word_of(quads: Sequence[ir.Value], layout: Layout) -> ir.Value:
    """One word of a tile, from the vectors of four register values that fill it."""
    return vectors.joined([scalar.narrow(quad, layout.dtype) for quad in quads])


def stream_tiles(
    loaders: Sequence[Loader],
    steps: int,
    stages: int,
    consume: Step,
    carried: Values,
    *,
    first_word: int = 0,
    background: Background | None = None,
    last_apart: bool = False,
    taken: Number | None = None,
) -> Values:
    """`carried = consume(step, tiles, carried)` for each step, while later tiles are loading.

    The tiles take `stages` turns in memory from `first_word`. There is at least one step.
    `last_apart` gives the last step its own code, so that the others need not guard against an end.
    If the kernel computes how many steps are `taken`, then `steps` is the most that there can be.
    After one more barrier, the tiles' memory is free.
    """
    kernel = loaders[0].shared.kernel
    stage_words = sum(loader.layout.words for loader in loaders)

    def tiles(step: Index) -> list[Tile]:
        start, found = step % stages * stage_words + first_word, []
        for loader in loaders:
            found.append(Tile(loader.layout, start))
            start += loader.layout.words
        return found

    def begin(step: Index, chosen: Sequence[Loader]) -> None:
        for loader, tile in zip(loaders, tiles(step), strict=True):
            if loader in chosen:
                loader.begin(step, tile.start)

    def loop(body: Callable[[Index, Values], Values], values: Values, short: int = 0) -> Values:
        if taken is None:
            return kernel.loop(steps - short, body, values)
        return kernel.until(taken - short, steps, body, values)

    def remains(step: Index) -> Condition:
        return guards(step, steps) if taken is None else kernel.numeric(step) < taken

    def consume_last(values: Values) -> Values:
        last = Index(steps - 1)
        if taken is not None:
            last = kernel.index_of(taken - 1, steps)
        elif is_open(steps):  # As a variable, it makes no open length of each offset from it.
            last = kernel.index_of(kernel.numeric(last), steps)
        return consume(last, tiles(last), values)

    def prefetching(step: Index, values: Values) -> Values:
        fetched = [loader.fetch(step + 1) for loader in loaders]
        values = consume(step, tiles(step), values)
        if stages == 1:
            kernel.barrier()
        for loader, words, tile in zip(loaders, fetched, tiles(step + 1), strict=True):
            loader.commit(words, tile.start)
        kernel.barrier()
        return values

    if not copies_asynchronously(kernel.device):
        fetched = [loader.fetch(Index()) for loader in loaders]
        for loader, words, tile in zip(loaders, fetched, tiles(Index()), strict=True):
            loader.commit(words, tile.start)
        kernel.barrier()
        carried = loop(prefetching, carried, short=1)
        if kernel.device.can(Ability.AMDGPU) and 2 < highest(steps) <= _FEW_STEPS:
            kernel.keep_rolled(carried)
        return consume_last(carried)

    most = highest(steps)
    ahead = most if most <= stages else stages - 1 - (background.lag if background else 0)

    def await_tiles() -> None:
        ptx.await_copies(ahead - 1)
        ptx.publish_copies(kernel.device)
        kernel.barrier()

    def copying(step: Index, values: Values) -> Values:
        await_tiles()
        if background:
            values = consume(step, tiles(step), values)
        if ahead < most:
            with kernel.when(remains(step + ahead)):
                begin((step + ahead).confined(steps), loaders)
        ptx.commit_copies()
        if background:
            background.wait()
            return values
        return consume(step, tiles(step), values)

    early = [loader for loader in loaders if kernel.starts_early and loader.is_constant]

    def starting_early(step: Index, values: Values) -> Values:
        begin(step, early)
        return values

    def starting(step: Index, values: Values) -> Values:
        begin(step, [loader for loader in loaders if loader not in early])
        ptx.commit_copies()
        return values

    kernel.loop(ahead, starting_early)
    kernel.await_inputs()
    kernel.loop(ahead, starting)
    carried = loop(copying, carried, short=int(last_apart))
    if last_apart:
        await_tiles()
        carried = consume_last(carried)
    await_spare_copies(ahead, lowest(steps) if taken is None else 1)
    return carried


def await_spare_copies(ahead: int, fewest_steps: int) -> None:
    """A ring starts `ahead` steps' copies at once, and no step awaits those past its last."""
    if ahead > max(fewest_steps, 1):
        ptx.await_copies(0)
