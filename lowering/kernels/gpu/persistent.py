"""Hopper's persistent kernel for products: one workgroup on each multiprocessor takes many tiles.

One warpgroup, the producer, only fills a ring of operand tiles. The others multiply, in one team or
two. Two take turns on the tensor cores, so that each one's epilogue overlaps the other's loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dotfuse.dialects.dims import ceil_div, minimum
from dotfuse.lowering.kernels import ptx
from dotfuse.lowering.kernels.buffers import WORD
from dotfuse.lowering.kernels.elements import Elements
from dotfuse.lowering.kernels.emitter import Values, assembly
from dotfuse.lowering.kernels.gpu.epilogue import store_registers
from dotfuse.lowering.kernels.gpu.plans import Plan
from dotfuse.lowering.kernels.gpu.tiles import Tiles
from dotfuse.lowering.kernels.gpu.units.nvidia import WARPGROUP, Wgmma
from dotfuse.lowering.kernels.index import Index, guards
from dotfuse.lowering.kernels.problem import Product
from dotfuse.lowering.kernels.shared import Shared, Tile

_WARP = 32
_FIRST_TEAM_BARRIER = 1
"""Each team waits at a barrier of its own for the other's loop to end. 0 is the workgroup's."""


def emit_persistent(elements: Elements, product: Product, plan: Plan) -> None:
    kernel, tiles = elements.kernel, Tiles(elements, product, plan)
    units = kernel.device.compute_units
    workgroup, thread = kernel.launch(minimum(tiles.count, units), plan.threads, wait=False)
    shared = Shared(kernel, plan.words)
    ring = _Ring(shared, plan)
    with kernel.when(guards(thread, 1)):
        ring.open()
    kernel.barrier()
    kernel.await_inputs()

    def each_tile(first: Index, stride: int, work: Callable[[Index, Index], None]) -> None:
        """`work(turn, tile)` for some of this workgroup's turns."""
        most = ceil_div(tiles.count, units)
        turns = (kernel.numeric(tiles.count + units - 1) - kernel.numeric(workgroup)) / units
        taken = (turns - kernel.numeric(first) + (stride - 1)) / stride

        def body(number: Index, _: Values) -> Values:
            turn = first + number * stride
            tile = kernel.index_of(kernel.numeric(turn * units + workgroup), tiles.count)
            work(turn, tile)
            return []

        kernel.until(taken, ceil_div(most, stride), body, [])

    consumers = plan.threads - WARPGROUP
    warpgroup = ptx.uniform(kernel.numeric(thread // WARPGROUP))
    group = kernel.index_of(warpgroup, plan.threads // WARPGROUP)
    member = thread % WARPGROUP
    producer_registers, consumer_registers = plan.register_shares or (0, 0)
    if plan.register_shares:
        kernel.start_with_registers(plan.registers_at_start)

    def produce() -> Values:
        if producer_registers:
            assembly(f"setmaxnreg.dec.sync.aligned.u32 {producer_registers};")
        each_tile(Index(), 1, lambda turn, tile: _fill(tiles, ring, member, turn, tile))
        assembly("cp.async.wait_all;")
        return []

    def consume() -> Values:
        if consumer_registers:
            assembly(f"setmaxnreg.inc.sync.aligned.u32 {consumer_registers};")
        own = kernel.index_of(kernel.numeric(group), consumers // WARPGROUP)
        team, place = divmod(own, plan.tiling.groups)
        unit = Wgmma(shared, place * WARPGROUP + member, plan.tiling, plan.fragment)
        each_tile(
            team, plan.tiling.teams, lambda turn, tile: _compute(tiles, ring, unit, turn, tile)
        )
        return []

    kernel.choose(guards(group, consumers // WARPGROUP), [], consume, produce)


@dataclass(frozen=True)
class _Ring:
    """The stages, each with a barrier that says that it is full and one that says it is free.

    A use is one step of one tile, counted from the workgroup's first.
    """

    shared: Shared
    plan: Plan

    def open(self) -> None:
        warps = self.plan.tiling.groups * WARPGROUP // _WARP
        for stage in map(Index, range(self.plan.tiling.stages)):
            ptx.init_barrier(self.shared, self.full(stage), WARPGROUP)
            ptx.init_barrier(self.shared, self.free(stage), warps)

    def tiles(self, use: Index) -> Sequence[Tile]:
        a, b = self.plan.a, self.plan.b
        start = use % self.plan.tiling.stages * (a.words + b.words)
        return Tile(a, start), Tile(b, start + a.words)

    def full(self, use: Index) -> Index:
        return (use % self.plan.tiling.stages + self.plan.operand_words) * WORD

    def free(self, use: Index) -> Index:
        return self.full(use) + WORD // 2

    def lap(self, use: Index) -> Index:
        return use // self.plan.tiling.stages


def _fill(tiles: Tiles, ring: _Ring, thread: Index, turn: Index, tile: Index) -> None:
    shared, kernel = ring.shared, ring.shared.kernel
    loaders = tiles.loaders(shared, thread, tiles.corner(tile), Index())

    def fill(step: Index, _: Values) -> Values:
        use = turn * tiles.steps + step
        ptx.await_barrier(shared, ring.free(use), (ring.lap(use) + 1) % 2)
        stores = [x.begin(step, to.start) for x, to in zip(loaders, ring.tiles(use), strict=True)]
        if any(stores):
            ptx.publish_copies(kernel.device)
        ptx.arrive_after_copies(shared, ring.full(use), and_stores=any(stores))
        return []

    kernel.loop(tiles.steps, fill)


def _compute(tiles: Tiles, ring: _Ring, unit: Wgmma, turn: Index, tile: Index) -> None:
    shared, kernel, tiling = ring.shared, unit.kernel, unit.tiling
    first, both_teams = turn * tiles.steps, 2 * tiling.groups * WARPGROUP

    def hand_over(instruction: str, to_turn: Index) -> None:
        barrier = kernel.number(to_turn % 2 + _FIRST_TEAM_BARRIER)
        assembly(f"bar.{instruction} $0, {both_teams};", ["r"], [barrier])

    def release(use: Index) -> None:
        with kernel.when(guards(unit.member % _WARP, 1)):
            ptx.arrive(shared, ring.free(use))

    def multiply(step: Index, sums: Values) -> Values:
        use = first + step
        ptx.await_barrier(shared, ring.full(use), ring.lap(use) % 2)
        ptx.publish_copies(kernel.device)
        sums = tiles.multiply(unit, ring.tiles(use), sums)
        assembly("wgmma.wait_group.sync.aligned 1;")
        with kernel.when(kernel.numeric(step) > 0):
            release(use + (tiling.stages - 1))  # The stage of the use before.
        return sums

    if tiling.teams > 1:
        with kernel.when(kernel.numeric(turn) > 0):
            hand_over("sync", turn)
    sums = kernel.loop(tiles.steps, multiply, unit.zeros())
    if tiling.teams > 1:
        with kernel.when(guards(tile + kernel.device.compute_units, tiles.count)):
            hand_over("arrive", turn + 1)
    sums = unit.settle(sums)
    release(first + (tiles.steps - 1))
    store_registers(unit, sums, ring.plan.lanes, tiles.destination(tiles.corner(tile)))
