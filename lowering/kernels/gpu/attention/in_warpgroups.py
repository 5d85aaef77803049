"""Attention on Hopper, whose tensor cores work while the threads go on."""

from __future__ import annotations

from dotfuse.dialects.dims import highest, is_open
from dotfuse.lowering.kernels import ptx
from dotfuse.lowering.kernels.emitter import Condition, Values
from dotfuse.lowering.kernels.gpu.attention.chains import WarpgroupChain
from dotfuse.lowering.kernels.gpu.attention.in_registers import InRegisters
from dotfuse.lowering.kernels.gpu.staging import Loader
from dotfuse.lowering.kernels.index import Index, guards
from dotfuse.lowering.kernels.shared import Tile
from dotfuse.lowering.number import Number


class InWarpgroups(InRegisters[WarpgroupChain]):
    """A step weighs one block of keys, and then starts two products: of those weights by their
    values, and of the queries by the next keys.

    The step's one barrier comes between the two halves for even warpgroups, and before both for
    odd ones. So some always have the tensor cores while the others find their exponentials.
    """

    def emit(self) -> None:
        if self.plan.rounds > 1:
            self._emit_rounds()
        else:
            super().emit()

    def _emit_rounds(self) -> None:
        """The keys and values are one block, which stays while several tiles of queries pass."""
        kernel, plan, scorer, rows = self.kernel, self.plan, self.scorer, self.rows
        keys = Tile(plan.keys, Index(plan.query_words))
        values = Tile(plan.values, keys.start + plan.keys.words)
        kernel.await_inputs()
        self.query_loader().begin(Index(), self.queries.start)
        for loader, tile in zip(self.loaders(), (keys, values), strict=True):
            loader.begin(Index(), tile.start)
            ptx.commit_copies()

        def one_round(number: Index, _: Values) -> Values:
            self.rows = [row + number * plan.scoring.m for row in rows]
            terms = self.early_terms(Index())
            self._await_tiles(1)
            products = scorer.settle(scorer.products(self.queries, keys))
            kernel.barrier()
            with kernel.when(guards(number + 1, plan.rounds)):
                self.query_loader().begin((number + 1).confined(plan.rounds), self.queries.start)
            ptx.commit_copies()
            weights, running, sums = self.weigh(Index(), products, terms, self.initial_state())
            self._await_tiles(1)
            ptx.commit_copies()  # An empty group, where the first round had that of the values.
            self.conclude(running, scorer.settle(self.mixer.multiply_held(weights, values, sums)))
            return []

        kernel.loop(plan.rounds, one_round)

    def _await_tiles(self, pending: int) -> None:
        ptx.await_copies(pending)
        ptx.publish_copies(self.kernel.device)
        self.kernel.barrier()

    def walk(self, state: Values) -> Values:
        return self.over_span(self._stream, state)

    def _stream(self, state: Values, taken: Number | None) -> Values:
        kernel, plan, scorer, blocks = self.kernel, self.plan, self.scorer, self.blocks
        (keys, values), stages = self.loaders(), plan.scoring.stages
        ahead = max(stages - 1, 1)
        group = self.mixer.slice * plan.mixing.groups_m + self.mixer.band

        def tile(loader: Loader, step: Index) -> Tile:
            start = plan.queries.words + (loader is values) * stages * keys.layout.words
            return Tile(loader.layout, step % stages * loader.layout.words + start)

        def remains(step: Index) -> Condition:
            return guards(step, blocks) if taken is None else kernel.numeric(step) < taken

        def load_for(step: Index) -> None:
            for loader, block in ((values, step), (keys, step + 1)):
                if block.low < highest(blocks):
                    with kernel.when(remains(block)):
                        loader.begin(block.confined(blocks), tile(loader, block).start)
            ptx.commit_copies()

        def await_turn(is_odd: bool) -> None:
            if plan.scoring.groups > 1 or not is_odd:
                with kernel.when(guards((group + is_odd) % 2, 1)):
                    self._await_tiles(ahead - 1)

        def mix(step: Index, carried: Values, is_last: bool) -> tuple[Values, Values]:
            await_turn(is_odd=True)
            products, terms, state = carried[:count], carried[count:given], carried[given:]
            weights, running, sums = self.weigh(step, products, terms, state, is_last=is_last)
            await_turn(is_odd=False)
            return running, self.mixer.multiply_held(weights, tile(values, step), sums)

        def advance(step: Index, carried: Values) -> Values:
            running, sums = mix(step, carried, is_last=False)
            products = scorer.products(self.queries, tile(keys, step + 1))
            load_for(step + ahead)
            terms = self.early_terms(step + 1)
            done = scorer.settle(products + sums)
            return done[:count] + terms + running + done[count:]

        kernel.await_inputs()
        self.query_loader().begin(Index(), self.queries.start)
        keys.begin(Index(), tile(keys, Index()).start)
        ptx.commit_copies()
        for step in range(ahead):
            load_for(Index(step))
        terms = self.early_terms(Index())
        self._await_tiles(ahead)
        products = scorer.settle(scorer.products(self.queries, tile(keys, Index())))
        count, given, last = len(products), len(products + terms), Index(blocks - 1)
        if taken is None or blocks == 1:
            carried = kernel.loop(blocks - 1, advance, products + terms + state)
            last = kernel.index_of(kernel.numeric(last), blocks) if is_open(blocks) else last
        else:
            carried = kernel.until(taken - 1, blocks - 1, advance, products + terms + state)
            last = kernel.index_of(taken - 1, blocks)
        running, sums = mix(last, carried, is_last=True)
        return running + scorer.settle(sums)
