"""Plain vector code in place of the narrow products, so that their kernels run on any processor."""

from contextlib import contextmanager
from dataclasses import replace

from iree.compiler import ir
from iree.compiler.dialects import llvm, vector

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu import amx
from dotfuse.lowering.kernels.cpu.registers import AMX_SIDE, Multiplier
from dotfuse.lowering.kernels.cpu.scratch import Scratch, repeat
from dotfuse.lowering.kernels.index import Index, lane_index
from dotfuse.lowering.number import Number
from dotfuse.pipelines.backends.cpu import Cpu


def emulate(monkeypatch, features):
    """Products are then planned for a processor with these features."""
    fastest, add_groups, target = Multiplier.fastest, Multiplier.add_groups, Cpu.executable_target

    def foreign(device, *types):
        chosen = fastest(replace(device, features=frozenset(features)), *types)
        return chosen if chosen.factor in (DType.I8, DType.BF16) else fastest(device, *types)

    def add(self, a, b, total):
        if self.group != 4:
            return add_groups(self, a, b, total)
        return _add_bytes(Number(a), Number(b, signed=not self.is_lifted), total)

    def with_room_for_tiles(self, device):
        return target(self, device).replace("allocation_size = 102400", "allocation_size = 110592")

    monkeypatch.setattr(Multiplier, "fastest", foreign)
    monkeypatch.setattr(Multiplier, "add_groups", add)
    monkeypatch.setattr(amx, "Unit", _Unit)
    monkeypatch.setattr(Cpu, "executable_target", with_room_for_tiles)


def _add_neighbours(products, total):
    count, total = products.lanes, Number(total)
    for first in range(group := count // total.lanes):
        picked = list(range(first, count, group))
        total += Number(vector.shuffle(products.value, products.value, picked))
    return total.value


def _add_bytes(a, b, total):
    def widened(x):  # MLIR drops the sign in `arith.extsi` of a `vector.bitcast`.
        unsigned = x.unsigned.to_integer(32)
        return (unsigned ^ 128) - 128 if x.signed else unsigned

    return _add_neighbours(widened(a) * widened(b), total)


def _add_halves(a, b, total):
    f32 = ir.F32Type.get()
    a, b = ((x.to_integer(32) << 16).bitcast(f32) for x in (a, b))
    return Number(_add_neighbours(a * b, Number(total).bitcast(f32).value)).bits().value


class _Unit:
    def __init__(self, kernel, instruction):
        self.kernel, self.lane = kernel, lane_index(AMX_SIDE)
        self.tiles = Scratch(kernel, DType.I32, (8, AMX_SIDE, AMX_SIDE))
        self.row = vectors.with_lanes(self.tiles.element, AMX_SIDE)
        self.add, self.width = {"tdpbssd": (_add_bytes, 8), "tdpbf16ps": (_add_halves, 16)}[
            instruction
        ]

    @contextmanager
    def in_use(self):
        yield

    def clear(self, tile):
        self._fill(tile, lambda _: vectors.zeros(self.row))

    def load(self, tile, rows):
        self._fill(tile, lambda i: llvm.load(self.row, self._pointer(rows, i), alignment=1))

    def store(self, tile, rows):
        def one(i):
            llvm.store(self._read(tile, i), self._pointer(rows, i), alignment=1)

        repeat(self.kernel, AMX_SIDE, one)

    def accumulate(self, total, left, right):
        narrow = ir.IntegerType.get_signless(self.width)

        def summed(i):
            def step(k, sums):
                words = vectors.spread(self.tiles.load(Index(left), i, k), AMX_SIDE)
                factors = (vectors.reinterpret(x, narrow) for x in (words, self._read(right, k)))
                return [self.add(*map(Number, factors), *sums)]

            return self.kernel.loop(AMX_SIDE, step, [self._read(total, i)])[0]

        self._fill(total, summed)

    def _read(self, tile, i):
        return self.tiles.load(Index(tile), i, self.lane)

    def _fill(self, tile, row):
        repeat(self.kernel, AMX_SIDE, lambda i: self.tiles.store(row(i), Index(tile), i, self.lane))

    def _pointer(self, rows, i):
        address = rows.start + self.kernel.numeric(i * rows.stride)
        return llvm.inttoptr(llvm.PointerType.get(), address.value)
