"""Attention for a few rows, as in a decoder's step, whose time is that of reading the keys.

Keys and values go straight from memory into registers. A few neighbouring threads form a slot,
which takes its own keys and keeps its own online softmax, and the slots merge once, at the end.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, highest
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx, vectors
from dotfuse.lowering.kernels.buffers import WORD, Buffer
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values
from dotfuse.lowering.kernels.heads import Heads
from dotfuse.lowering.kernels.index import Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.partials import Partial, Partials, merged
from dotfuse.lowering.kernels.problem import Operand
from dotfuse.lowering.kernels.rows import shuffle_fold
from dotfuse.lowering.kernels.scores import Scoring, softmax_shift
from dotfuse.lowering.kernels.shared import Shared
from dotfuse.lowering.number import Number
from dotfuse.lowering.types import storage_type

F32 = DType.F32
_RUN = 8
"""The elements of a key, and of a value, that one thread holds."""


@dataclass(frozen=True)
class Thin:
    rows: int
    threads: int
    sharing: int
    """The threads of a slot."""
    in_flight: int
    """The keys that a slot loads before it uses any."""

    @staticmethod
    def of(device: Device, heads: Heads, rows: int, threads: int, in_flight: int) -> Thin | None:
        """With at most so many rows and threads, unless a subgroup is too small for a key."""
        runs = ceil_div(max(highest(heads.q.depth), highest(heads.width), 1), _RUN)
        sharing = 1 << (runs - 1).bit_length()
        if sharing > device.subgroup_size:
            return None
        if device.can(Ability.EMULATED):
            threads, in_flight = 32, 2
        plan = Thin(rows, min(threads, device.max_workgroup_threads), sharing, in_flight)
        while plan.words * WORD > device.workgroup_memory:
            plan = Thin(rows, plan.threads // 2, sharing, in_flight)
        return plan if plan.threads >= device.subgroup_size else None

    @property
    def slots(self) -> int:
        return self.threads // self.sharing

    @property
    def keys(self) -> int:
        """How many keys a workgroup takes at each step."""
        return self.slots * self.in_flight

    @property
    def pitch(self) -> int:
        """The words of a slot's partial for one row: its sums, and one for its peak and total."""
        return self.sharing * _RUN // 4 + 1

    @property
    def words(self) -> int:
        return self.rows * self.slots * self.pitch


class ThinAttention:
    """A row's state is its peak, its total, and the quads of this thread's sums."""

    def __init__(
        self, elements: Elements, heads: Heads, plan: Thin, partials: Partials | None
    ) -> None:
        self.elements, self.kernel, self.scoring = (
            elements,
            elements.kernel,
            Scoring(elements, heads),
        )
        self.heads, self.plan, self.partials = heads, plan, partials
        grid = partials.splits if partials else 1, heads.batch, ceil_div(heads.rows, plan.rows)
        workgroup, self.thread = self.kernel.launch(math.prod(grid), plan.threads, wait=False)
        self.split, self.batch, block = unflatten(workgroup, grid)
        self.first_row = block * plan.rows
        self.rows = [(self.first_row + i).confined(heads.rows) for i in range(plan.rows)]
        self.slot, self.member = divmod(self.thread, plan.sharing)

    def emit(self) -> None:
        zero = scalar.constant(0, F32)
        row = [scalar.constant(-math.inf, F32), zero, *[vectors.spread(zero, 4)] * (_RUN // 4)]
        state = row * self.plan.rows
        state = self.elements.unless_zero(self.heads.keys, lambda: self._walk(state), state)
        self.kernel.await_inputs()
        self._merge_slots(self._by_row(state))

    def _by_row(self, state: Values) -> list[Values]:
        size = len(state) // self.plan.rows
        return [state[first : first + size] for first in range(0, len(state), size)]

    def _walk(self, state: Values) -> Values:
        kernel, heads, plan = self.kernel, self.heads, self.plan
        if heads.op.spans:
            kernel.await_inputs()
        first, stop, *_ = self.scoring.span(self.batch, self.rows)
        if self.partials:
            first, stop = self.partials.share(kernel, first, stop, self.split, plan.keys)

        def keys_at(step: Index) -> Iterator[tuple[Index, Number]]:
            """Each of the slot's keys, and whether it is in the range. If not, it is the last."""
            for offset in range(0, plan.keys, plan.slots):
                key = first + kernel.numeric(step * plan.keys + self.slot + offset)
                yield kernel.index_of(key.minimum(stop - 1), heads.keys), key < stop

        if kernel.starts_early and not heads.op.spans:
            for key, _ in keys_at(Index()):
                for word in (*self._words(heads.k, key), *self._words(heads.v, key)):
                    ptx.prefetch(*word)
        kernel.await_inputs()
        queries = [self._quads(heads.q, row) for row in self.rows]
        if (factor := self.scoring.query_factor) != 1:
            queries = [[(Number(quad) * factor).value for quad in row] for row in queries]

        def step(number: Index, state: Values) -> Values:
            chosen = list(keys_at(number))
            keys = [self._quads(heads.k, key) for key, _ in chosen]
            values = [self._quads(heads.v, key, is_real) for key, is_real in chosen]
            changed = []
            for row, query, before in zip(self.rows, queries, self._by_row(state), strict=True):
                scores = [
                    self._score(query, quads, row, *key)
                    for key, quads in zip(chosen, keys, strict=True)
                ]
                changed += self._advance(before, scores, values)
            return changed

        steps = ((stop - first).maximum(0) + (plan.keys - 1)).unsigned / plan.keys
        return kernel.until(steps, heads.keys + 1, step, state)

    def _words(self, operand: Operand, row: Index) -> list[tuple[Buffer, Index]]:
        """Where this thread's run of a row lies, if it is whole words."""
        lanes, found = WORD // operand.dtype.size, []
        for skip in range(0, _RUN, lanes):
            columns = (self.member * _RUN + skip + lane_index(lanes)).confined(operand.depth)
            word = operand.word_at(self.batch, row, columns)
            if word is None or word[2] or columns.lanes != lanes:  # A row of one has no lanes.
                return []
            found.append((self.elements.bindings.input(word[0]), word[1]))
        return found

    def _quads(self, operand: Operand, row: Index, is_real: Number | None = None) -> Values:
        """This thread's run of a row. It is zero past the row's end, or if the row is not real."""
        elements, start = self.elements, self.member * _RUN

        def kept(value: ir.Value) -> ir.Value:
            if is_real is None:
                return value
            return arith.select(
                *vectors.spread_together([is_real.value, value]), vectors.zeros(value.type)
            )

        quads: Values = []
        for buffer, number in self._words(operand, row):
            word, each = kept(buffer.load_word(number)), operand.dtype.size
            for first in range(0, 4, each):
                bits = vectors.pack([vectors.lane_of(word, first + i) for i in range(each)])
                stored = vectors.reinterpret(bits, storage_type(operand.dtype))
                quads.append(scalar.widen(stored, operand.dtype))
        columns = [start + skip + lane_index(4) for skip in range(0, _RUN, 4)]
        if not quads:
            places = (operand.place(self.batch, row, x) for x in columns)
            return [kept(vectors.spread(elements.value_or(operand.value, x, 0), 4)) for x in places]
        pairs = zip(quads, columns, strict=True)
        return [elements.masked(quad, guards(x, operand.depth), 0, F32) for quad, x in pairs]

    def _score(
        self, query: Values, quads: Values, row: Index, key: Index, is_real: Number
    ) -> Number:
        q, k = ([vectors.lane_of(x, i) for x in run for i in range(4)] for run in (query, quads))
        product = arith.mulf(q[0], k[0])
        for pair in zip(q[1:], k[1:], strict=True):
            product = math_ops.fma(*pair, product)
        product = shuffle_fold(self.kernel, product, self.plan.sharing, arith.addf)
        score = Number(self.scoring.scores(product, self.batch, row, key))
        return score.like(-math.inf).where(is_real, score)

    def _advance(self, before: Values, scores: list[Number], values: list[Values]) -> Values:
        scoring, (peak, total, *sums) = self.scoring, before
        raised = reduce(arith.maxnumf, (score.value for score in scores), peak)
        shift = softmax_shift(Number(raised))
        factor = scoring.decay(Number(peak) - shift).value
        total = arith.mulf(total, factor)
        sums = [arith.mulf(x, vectors.spread(scoring.for_mixing(factor), 4)) for x in sums]
        for score, quads in zip(scores, values, strict=True):
            weight = scoring.decay(score - shift).value
            total, mixed = arith.addf(total, weight), vectors.spread(scoring.for_mixing(weight), 4)
            sums = [math_ops.fma(mixed, quad, x) for quad, x in zip(quads, sums, strict=True)]
        return [raised, total, *sums]

    def _merge_slots(self, state: list[Values]) -> None:
        kernel, plan = self.kernel, self.plan
        shared, i32 = Shared(kernel, plan.words), ir.IntegerType.get_signless(32)
        for row, (peak, total, *sums) in enumerate(state):
            line = (self.slot + row * plan.slots) * plan.pitch
            for i, quad in enumerate(sums):
                shared.store(line + self.member * len(sums) + i, vectors.reinterpret(quad, i32))
            with kernel.when(guards(self.member, 1)):
                pair = vectors.reinterpret(vectors.pack([peak, total] * 2), i32)
                shared.store(line + plan.pitch - 1, pair)
        kernel.barrier()
        quads = ceil_div(highest(self.heads.width), 4)
        count = plan.rows * quads
        most = min(max(plan.threads // count, 1), plan.slots, kernel.device.subgroup_size)
        sharing = 1 << most.bit_length() - 1

        def one_round(number: Index, _: Values) -> Values:
            item, member = divmod(number * plan.threads + self.thread, sharing)
            row, quad = divmod(item.confined(count), quads)

            def read(slot: Index) -> Partial:
                line = (row * plan.slots + slot) * plan.pitch
                pair, sums = (
                    vectors.reinterpret(shared.load(line + word), ir.F32Type.get())
                    for word in (plan.pitch - 1, quad)
                )
                return Partial(vectors.lane_of(pair, 0), vectors.lane_of(pair, 1), sums)

            result = merged(self.scoring, plan.slots, read, member, sharing)
            place = self.first_row + row
            conditions = guards(item, count) + guards(member, 1) + guards(place, self.heads.rows)
            with kernel.when(conditions + guards(quad * 4, self.heads.width)):
                self._write(place.confined(self.heads.rows), quad, result)
            return []

        kernel.loop(ceil_div(count * sharing, plan.threads), one_round)

    def _write(self, row: Index, quad: Index, result: Partial) -> None:
        columns, line = quad * 4 + lane_index(4), (self.batch, row, self.split)
        if self.partials is None:
            self.scoring.conclude(self.batch, row, columns, result.total, result.sums)
            return
        self.partials.store_sums(self.elements, (*line, columns), result.sums)
        with self.kernel.when(guards(quad, 1)):
            self.partials.store_row(self.elements, line, result.peak, result.total)
