"""Attention in one dispatch: a workgroup walks the keys for a block of queries.

The softmax is online: each row keeps its running maximum and sum, and rescales what it has when
the maximum rises, so the scores never reach device memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_ops

from dotfuse.dialects.device import Device
from dotfuse.dialects.dtypes import DType
from dotfuse.dialects.instruction import Instruction
from dotfuse.dialects.ops.networks import Attention
from dotfuse.lowering import scalar
from dotfuse.lowering.kernels import ptx, quick, vectors
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Unschedulable, Values, is_emulated
from dotfuse.lowering.kernels.epilogue import Destination, drain
from dotfuse.lowering.kernels.index import Index, guards, lane_index, unflatten
from dotfuse.lowering.kernels.problem import Operand, matrix_operand
from dotfuse.lowering.kernels.rows import shuffle_fold
from dotfuse.lowering.kernels.shared import Layout, Shared, Tile, sums_layout
from dotfuse.lowering.kernels.staging import (
    Loader,
    Step,
    copies_asynchronously,
    stream_tiles,
    word_of,
)
from dotfuse.lowering.kernels.units.base import Fragment, Tiling, Unit
from dotfuse.lowering.kernels.units.cooperative import Cooperative
from dotfuse.lowering.kernels.units.fma import Fma
from dotfuse.lowering.kernels.units.nvidia import MmaSync
from dotfuse.lowering.number import Number

F32 = DType.F32
_MAX_WIDTH = 256


def emit_attention(elements: Elements, root: Instruction) -> None:
    device = elements.kernel.device
    q, k = (matrix_operand(value, depth_is_last=True) for value in root.inputs[:2])
    v = matrix_operand(root.inputs[2], depth_is_last=False)
    plan = next((found for found in _plans(device, q, k, v) if found.fits(device)), None)
    if plan is None or "subgroup_shuffle" not in device.features:
        raise Unschedulable("the heads are too wide, or the device has no shuffles")
    (_InRegisters if plan.unit is MmaSync else _ThroughMemory)(elements, root, plan, q, k, v).emit()


@dataclass(frozen=True)
class _Plan:
    """Two products a step: `scoring` of queries by keys, and `mixing` of weights by values."""

    unit: type[Unit]
    fragment: Fragment
    scoring: Tiling
    mixing: Tiling

    @property
    def threads(self) -> int:
        return self.scoring.groups * self.fragment.threads

    @cached_property
    def queries(self) -> Layout:
        return self.unit.layout(self.scoring.m, self.scoring.k, self.fragment.a)

    @cached_property
    def keys(self) -> Layout:
        return self.unit.layout(self.scoring.n, self.scoring.k, self.fragment.b, self.unit is not Fma)

    @cached_property
    def values(self) -> Layout:
        return self.unit.layout(self.mixing.n, self.mixing.k, self.fragment.b, along_depth=False)

    @cached_property
    def weights(self) -> Layout:
        return self.unit.layout(self.mixing.m, self.mixing.k, self.fragment.a)

    @cached_property
    def sums(self) -> Layout:
        widest = self.mixing.n if self.unit is MmaSync else max(self.scoring.n, self.mixing.n)
        return sums_layout(self.scoring.m, widest, F32)

    @property
    def streamed_end(self) -> int:
        return self.queries.words + (self.keys.words + self.values.words) * self.scoring.stages

    @property
    def weights_replace_keys(self) -> bool:
        return self.weights.words <= self.keys.words

    @property
    def words(self) -> int:
        if self.unit is MmaSync:
            return max(self.streamed_end, self.sums.words)
        return (
            self.streamed_end
            + self.sums.words
            + self.weights.words * (not self.weights_replace_keys)
        )

    def fits(self, device: Device) -> bool:
        return (
            self.words * WORD <= device.workgroup_memory
            and self.threads <= device.max_workgroup_threads
            and self.threads % device.subgroup_size == 0
            and (self.unit is MmaSync or self._rows_split_evenly(device))
        )

    def _rows_split_evenly(self, device: Device) -> bool:
        sharing, rest = divmod(self.threads, self.scoring.m)
        shares = (self.weights.line_words, self.mixing.n // 4, device.subgroup_size)
        return not rest and all(share % sharing == 0 for share in shares)


def _plans(device: Device, q: Operand, k: Operand, v: Operand) -> Iterator[_Plan]:
    """From the most to the least preferred."""
    if q.dtype is DType.F64 or max(q.depth, v.rows) > _MAX_WIDTH:
        return
    depth, width = (-(-length // 16) * 16 for length in (q.depth, v.rows))
    sizes = (16,) if is_emulated(device) else (64, 32, 16)
    blocks = [size for size in sizes if size // 2 < max(k.rows, 16)]
    for unit, block in itertools.product((MmaSync, Cooperative, Fma), blocks):
        fragment = unit.fragment_for(device, q.dtype, q.dtype)
        if fragment is None or 16 % fragment.k:
            continue
        stages = min(2, -(-k.rows // block)) if copies_asynchronously(device) else 1
        for rows in (size for size in sizes if size // 2 < max(q.rows, 16)):
            strips = 2 if is_emulated(device) else 1
            grid = (16, 4) if unit is Fma else (rows // fragment.m, strips)
            scoring = Tiling(unit.name, rows, block, depth, *grid, stages=stages)
            yield _Plan(unit, fragment, scoring, replace(scoring, n=width, k=block))


class _Attention:
    """What both variants share: the grid, the loaders and the softmax's arithmetic."""

    def __init__(
        self, elements: Elements, root: Instruction, plan: _Plan, q: Operand, k: Operand, v: Operand
    ) -> None:
        assert isinstance(root.op, Attention)
        self.elements, self.kernel, self.root, self.op, self.plan = (
            elements,
            elements.kernel,
            root,
            root.op,
            plan,
        )
        self.query_count, self.key_count = q.rows, k.rows
        rows, block = plan.scoring.m, plan.scoring.n
        blocks = -(-q.rows // rows)
        workgroup, self.thread = self.kernel.launch(q.batch * blocks, plan.threads)
        self.batch, number = unflatten(workgroup, (q.batch, blocks))
        self.first_row = number * rows
        self.shared = Shared(self.kernel, plan.words)
        common = (elements, self.shared, self.thread)
        self.query_loader = Loader(
            *common, q, plan.queries, self.batch, lambda _: (self.first_row, Index())
        )
        self.loaders = [
            Loader(*common, k, plan.keys, self.batch, lambda step: (step * block, Index())),
            Loader(*common, v, plan.values, self.batch, lambda step: (Index(), step * block)),
        ]
        self.queries = Tile(plan.queries, Index())
        place = matrix_operand(root, depth_is_last=True).place
        self.destination = Destination(
            elements,
            root,
            q.rows,
            v.rows,
            self.first_row,
            Index(),
            lambda row, column: place(self.batch, row, column),
        )

    def walk_keys(self, consume: Step, state: Values) -> Values:
        plan = self.plan
        self.query_loader.begin(Index(), self.queries.start)
        steps = -(-self.key_count // plan.scoring.n)
        return stream_tiles(
            self.loaders, steps, plan.scoring.stages, consume, state, first_word=plan.queries.words
        )

    def scores(self, products: ir.Value, row: Index, step: Index, column: Index) -> ir.Value:
        """A vector of scaled and biased scores. Those of keys past the last are -inf."""
        lanes = vectors.lanes_in(products)
        key = step * self.plan.scoring.n + column + lane_index(lanes)
        scale = scalar.constant(self.op.scale, F32, lanes)
        if len(self.root.inputs) == 3:
            scores = arith.mulf(products, scale)
        else:
            bias = self.root.inputs[3]
            query = (self.first_row + row).confined(self.query_count)
            at = matrix_operand(bias, depth_is_last=True).place(
                self.batch, query, key.confined(self.key_count)
            )
            added = self.elements.convert(self.elements.value(bias, at), bias.shape.dtype, F32)
            scores = math_ops.fma(products, scale, vectors.spread(added, lanes))
        return self.elements.masked(scores, guards(key, self.key_count), -math.inf, F32)

    def advance(
        self, scores: Sequence[ir.Value], highest: ir.Value, total: ir.Value, sharing: int
    ) -> tuple[Values, ir.Value, ir.Value, ir.Value]:
        """One step of a row: its weights, the factor for what came before, its maximum and sum.

        The sum covers only this thread's keys.
        """
        device, lanes = self.kernel.device, vectors.lanes_in(scores[0])
        local = vectors.fold(reduce(arith.maxnumf, scores), arith.maxnumf)
        raised = arith.maxnumf(highest, shuffle_fold(self.kernel, local, sharing, arith.maxnumf))
        # While every score is -inf, subtracting the maximum would make NaN of them.
        empty = arith.cmpf(arith.CmpFPredicate.OEQ, raised, scalar.constant(-math.inf, F32))
        shift = arith.select(empty, scalar.constant(0, F32), raised)
        weights = [
            quick.exp(device, Number(score) - Number(vectors.spread(shift, lanes))).value
            for score in scores
        ]
        factor = quick.exp(device, Number(highest) - Number(shift)).value
        added = vectors.fold(reduce(arith.addf, weights), arith.addf)
        return weights, factor, raised, math_ops.fma(total, factor, added)

    def normalizer(self, total: ir.Value, sharing: int) -> ir.Value:
        total = shuffle_fold(self.kernel, total, sharing, arith.addf)
        inverse, zero = arith.divf(scalar.constant(1, F32), total), scalar.constant(0, F32)
        if not self.op.zero_masked_rows:
            return inverse
        return arith.select(arith.cmpf(arith.CmpFPredicate.OEQ, total, zero), zero, inverse)

    @staticmethod
    def initial_row() -> Values:
        return [scalar.constant(-math.inf, F32), scalar.constant(0, F32)]


class _InRegisters(_Attention):
    """mma.sync leaves the scores where the next product wants its weights, so they never move.

    A thread holds parts of two rows, 8 apart, and shares each with three neighbours.
    """

    def emit(self) -> None:
        plan = self.plan
        scorer = MmaSync(self.shared, self.thread, plan.scoring, plan.fragment)
        mixer = MmaSync(self.shared, self.thread, plan.mixing, plan.fragment)
        top, left = scorer.first_row + scorer.member // 4, scorer.member % 4 * 2

        def consume(step: Index, tiles: Sequence[Tile], state: Values) -> Values:
            products = scorer.multiply(self.queries, tiles[0], scorer.zeros())
            rows, factors, pairs = [], [], []
            for half in range(2):
                scores = [
                    self.scores(
                        vectors.pack(products[i : i + 2]), top + half * 8, step, left + i // 4 * 8
                    )
                    for i in range(half * 2, len(products), 4)
                ]
                weights, factor, *row = self.advance(
                    scores, *state[half * 2 : half * 2 + 2], sharing=4
                )
                rows += row
                factors.append(factor)
                pairs.append(
                    [
                        ptx.pack_pair(vectors.lane_of(w, 0), vectors.lane_of(w, 1), plan.fragment.a)
                        for w in weights
                    ]
                )
            sums = self._scaled(state[4:], factors)
            for block in range(0, len(pairs[0]), 2):
                fragment = [pairs[half][block + deeper] for deeper in range(2) for half in range(2)]
                sums = mixer.multiply_registers([fragment], tiles[1], Index(block * 8), sums)
            return rows + sums

        state = self.walk_keys(consume, self.initial_row() * 2 + mixer.zeros())
        sums = self._scaled(state[4:], [self.normalizer(total, 4) for total in state[1:4:2]])
        drain(mixer, sums, plan.sums, self.thread, self.destination)

    @staticmethod
    def _scaled(sums: Values, factors: Values) -> Values:
        return [arith.mulf(value, factors[i // 2 % 2]) for i, value in enumerate(sums)]


class _ThroughMemory(_Attention):
    """For units whose registers are opaque: both products spill, and threads take over by rows."""

    def emit(self) -> None:
        plan, kernel = self.plan, self.kernel
        sharing = plan.threads // plan.scoring.m
        row, member = divmod(self.thread, sharing)
        spilled = Tile(plan.sums, Index(plan.streamed_end))
        per_word = plan.weights.per_word
        key_words = [(member + i) * per_word for i in range(0, plan.weights.line_words, sharing)]
        columns = [(member + i) * 4 for i in range(0, plan.mixing.n // 4, sharing)]

        def product(tiling: Tiling, a: Tile, b: Tile) -> None:
            unit = plan.unit(self.shared, self.thread, tiling, plan.fragment)
            unit.spill(unit.multiply(a, b, unit.zeros()), spilled, range(unit.down))
            kernel.barrier()

        def read(column: Index) -> ir.Value:
            return vectors.reinterpret(
                self.shared.load(spilled.word(row, column)), ir.F32Type.get()
            )

        def consume(step: Index, tiles: Sequence[Tile], state: Values) -> Values:
            product(plan.scoring, self.queries, tiles[0])
            quads = [first + skip for first in key_words for skip in range(0, per_word, 4)]
            scores = [self.scores(read(column), row, step, column) for column in quads]
            weights, factor, *running = self.advance(scores, *state[:2], sharing=sharing)
            spare = spilled.start + plan.sums.words
            weighted = Tile(plan.weights, tiles[0].start if plan.weights_replace_keys else spare)
            for i, first in enumerate(key_words):
                word = word_of(weights[i * per_word // 4 : (i + 1) * per_word // 4], plan.weights)
                self.shared.store(weighted.word(row, first), word)
            kernel.barrier()
            product(plan.mixing, weighted, tiles[1])
            factor = vectors.spread(factor, 4)
            return running + [
                math_ops.fma(before, factor, read(column))
                for before, column in zip(state[2:], columns, strict=True)
            ]

        state = self.walk_keys(
            consume, self.initial_row() + [scalar.constant(0, F32, 4)] * len(columns)
        )
        inverse = vectors.spread(self.normalizer(state[1], sharing), 4)
        pending = []
        for sums, column in zip(state[2:], columns, strict=True):
            result = arith.mulf(sums, inverse)
            if self.destination.columns % 4 == 0:
                parts = [(column + lane_index(4), result)]
            else:
                parts = [(column + lane, vectors.lane_of(result, lane)) for lane in range(4)]
            pending += [self.destination.stores(row, *part) for part in parts]
        self.destination.write(pending)
