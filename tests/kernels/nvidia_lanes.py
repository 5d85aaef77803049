"""NVIDIA's cooperative matrices of 16x8x16 on any Vulkan device, to test the direct kernel there.

Thirty-two threads stand for a subgroup, and pass their elements through workgroup memory. A matrix
is a thread's elements: a list for an operand, and a vector for sums.
"""

from iree.compiler import ir
from iree.compiler.dialects import arith, memref

from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.gpu.units import cooperative, direct
from dotfuse.lowering.kernels.shared import LocalBuffer

_BOARD = (16 + 8) * 16
"""The rows of A and then the columns of B."""


class Matrices:
    """Stands in for the `gpu` dialect. `order` says which of A's elements each position holds."""

    def __init__(self, order):
        self._order = order

    def serve(self, unit, thread):
        self._kernel, self._start = unit.kernel, thread // 32 * _BOARD
        self._board = LocalBuffer(unit.kernel, DType.F32, unit.tiling.groups * _BOARD)
        self._row, self._pair = divmod(unit.member, 4)

    def subgroup_mma_constant_matrix(self, kind, value):
        if "COp" in str(kind):
            return vectors.spread(value, 4)
        return [value] * (8 if "AOp" in str(kind) else 4)

    def subgroup_mma_insert_thread_local(self, kind, element, matrix, place):
        at = place[0].owner.attributes["value"].value
        return [*matrix[:at], element, *matrix[at + 1 :]]

    def subgroup_mma_extract_thread_local(self, sums, place):
        return vectors.lane_of(sums, place[0].owner.attributes["value"].value)

    def subgroup_mma_compute(self, a, b, sums):
        elements = enumerate([*(a[i] for i in self._order), *b])
        self._post(
            (self._row + i // 4 * 8, self._pair * 2 + i % 2 + i // 2 % 2 * 8, _widened(x))
            for i, x in elements
        )

        def add(k, carried):
            rows = [self._read(self._row + below, k) for below in (0, 8)]
            columns = [self._read(self._pair * 2 + 16 + j, k) for j in range(2)]
            products = vectors.pack([arith.mulf(x, y) for x in rows for y in columns])
            return [arith.addf(carried[0], products)]

        return self._kernel.loop(16, add, [sums])[0]

    def subgroup_mma_store_matrix(self, sums, memory, place, pitch):
        self._post(
            (self._row + i // 2 * 8, self._pair * 2 + i % 2, vectors.lane_of(sums, i))
            for i in range(4)
        )
        row, word = self._row * 2 + self._pair // 2, self._pair % 2
        quad = vectors.pack([self._read(row, word * 4 + i) for i in range(4)])
        at = arith.addi(place[0], self._kernel.subscript(row * pitch.value + word))
        memref.store(vectors.reinterpret(quad, ir.IntegerType.get_signless(32)), memory, [at])

    def _post(self, elements):
        self._kernel.barrier()
        for line, k, value in elements:
            self._board.store(self._start + line * 16 + k, value)
        self._kernel.barrier()

    def _read(self, line, k):
        return self._board.load(self._start + line * 16 + k)


def _widened(half):
    return arith.extf(ir.F32Type.get(), half)


def emulate(monkeypatch, order=range(8)):
    matrices, construct = Matrices(order), direct.Direct.__init__

    def construct_and_serve(unit, shared, thread, *rest):
        construct(unit, shared, thread, *rest)
        matrices.serve(unit, thread)

    monkeypatch.setattr(direct.Direct, "__init__", construct_and_serve)
    monkeypatch.setattr(direct.Direct, "fragment_for", staticmethod(lambda *_: direct.FRAGMENT))
    monkeypatch.setattr(direct, "gpu", matrices)
    monkeypatch.setattr(cooperative, "gpu", matrices)
