"""The innermost loop: a tile of sums that stays in vector registers.

Each step loads a few vectors of one operand, and multiplies them by one broadcast element of the
other for each of the tile's rows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, vector

from dotfuse.dialects.device import Device
from dotfuse.dialects.dims import ceil_div, clamped, highest, is_open, lowest, surely
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.lowering.kernels import vectors
from dotfuse.lowering.kernels.cpu.functions import multiply_add
from dotfuse.lowering.kernels.emitter import Kernel, Values
from dotfuse.lowering.kernels.index import Index, flatten, guards
from dotfuse.lowering.number import Number
from dotfuse.lowering.types import storage_type

UNROLL = 4
AMX_SIDE = 16
"""The rows of one of AMX's registers, which are also its columns of sums."""
LIFT = 128
"""What is added to a signed byte to make it unsigned."""
_TALLEST = 6
_MANY_COLUMNS = 256
_PAIRED_PRODUCTS = {
    16: "llvm.x86.sse2.pmadd.wd",
    32: "llvm.x86.avx2.pmadd.wd",
    64: "llvm.x86.avx512.pmaddw.d.512",
}
_IN_TILES = {DType.I8: ("amx-int8", "tdpbssd"), DType.BF16: ("amx-bf16", "tdpbf16ps")}
"""By operand, the feature and the instruction that multiply whole tiles of it."""


@dataclass(frozen=True)
class Multiplier:
    """How a processor multiplies and adds one type."""

    factor: DType
    total: DType
    vector_bytes: int
    registers: int
    instruction: str = ""
    """One that adds several products into each lane, if it takes factors narrower than a lane."""

    @staticmethod
    def of(device: Device, operand: DType, result: DType) -> Multiplier:
        """In vectors, and for any type of the other operand."""
        features, bytewise = device.features, operand.is_integer and result.size > operand.size
        wide, medium = ("avx512bw", "avx2") if result.is_integer else ("avx512f", "avx")
        size = 64 if wide in features else 32 if medium in features else 16
        registers = 32 if size == 64 or "neon" in features else 16
        if bytewise:
            # Bytes are widened, since `pmaddubsw` saturates.
            instruction = "" if "neon" in features else "pmaddwd"
            return Multiplier(DType.I16, result, size, registers, instruction)
        total = DType.F32 if result.is_narrow_float else result
        return Multiplier(total, total, size, registers)

    @staticmethod
    def fastest(device: Device, a: DType, b: DType, result: DType) -> Multiplier:
        """With the operands left narrow, where the processor has exact products of them."""
        plain, features = Multiplier.of(device, a, result), device.features
        if a is not b or a not in _IN_TILES or plain.total.size != 4:
            return plain
        feature, instruction = _IN_TILES[a]
        if feature in features and plain.lanes == AMX_SIDE:
            return replace(plain, factor=a, instruction=instruction)
        if a is DType.I8 and "dotprod" in features:
            return replace(plain, factor=a, instruction="sdot")
        if a is DType.I8 and ("avx512vnni" if plain.vector_bytes == 64 else "avxvnni") in features:
            return replace(plain, factor=a, instruction="vpdpbusd")
        return plain

    @property
    def group(self) -> int:
        """Neighbouring products along the depth that one instruction adds into each lane."""
        return self.total.size // self.factor.size if self.instruction else 1

    @property
    def has_tiles(self) -> bool:
        """Whether the sums are in AMX's tile registers, and not in vectors."""
        return self.instruction.startswith("tdp")

    @property
    def is_lifted(self) -> bool:
        """Whether `b` must be unsigned. The caller adds `LIFT` to it, and corrects the sums."""
        return self.instruction == "vpdpbusd"

    @property
    def least_depth(self) -> int:
        """The depth of one instruction."""
        return self.group * AMX_SIDE if self.has_tiles else self.group

    def tallest(self, width: int) -> int:
        """The most rows of a tile. Its sums leave a quarter of the registers to the operands."""
        if self.has_tiles:
            return 2 * AMX_SIDE
        return min(_TALLEST, self.registers * 3 // 4 * self.lanes // width)

    @property
    def lanes(self) -> int:
        return min(self.vector_bytes // self.total.size, 16)

    @property
    def lanewise(self) -> Multiplier:
        """This multiplier for the case in which both operands differ between lanes."""
        return replace(self, factor=self.total, instruction="")

    def width(self, rows: int, columns: int) -> int:
        """The columns of a tile: as many as the registers hold, unless most would be padding."""
        columns = min(highest(columns), _MANY_COLUMNS) if is_open(columns) else columns
        most = 2 if self.has_tiles else 4 if self.registers == 32 or surely(rows <= 2) else 2
        if self.vector_bytes == 32 and self.total.is_float and ceil_div(columns, self.lanes) == 3:
            most = max(most, 3)
        counts = [count for count in (4, 3, 2) if count <= most] if columns > self.lanes else [1]
        widths = [count * self.lanes for count in counts]
        return min(widths, key=lambda width: -(-columns // width) * (width + self.lanes / 4))

    def panel_width(self, columns: int) -> int:
        """The columns of a tile of constant weights, which are packed once for any rows."""
        return self.width(_TALLEST, columns)

    def zeros(self, lanes: int) -> ir.Value:
        return vectors.zeros(vectors.with_lanes(storage_type(self.total), lanes))

    def accumulate(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        """`total + a * b`, where `a` is one group of factors, and `b` one for each lane."""
        lanes = vectors.lanes_in(total)
        if self.instruction:
            group = vectors.lane_of(vectors.reinterpret(a, total.type.element_type), 0)
            return self.add_groups(
                vectors.reinterpret(vectors.spread(group, lanes), b.type.element_type), b, total
            )
        a = vectors.spread(a, lanes)
        if self.total.is_float:
            return multiply_add(Number(a), Number(b), Number(total)).value
        if self.factor is not self.total:
            a, b = arith.extsi(total.type, a), arith.extsi(total.type, b)
        return arith.addi(total, arith.muli(a, b))

    def add_groups(self, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
        """`total + a * b`, where both have a group of factors for each lane."""

        def call(intrinsic: str, *operands: ir.Value) -> ir.Value:
            return llvm.call_intrinsic(total.type, intrinsic, list(operands), [], [])

        if self.instruction == "sdot":
            return call("llvm.aarch64.neon.sdot", total, b, a)
        if self.instruction == "vpdpbusd":
            return call(f"llvm.x86.avx512.vpdpbusd.{8 * self.vector_bytes}", total, b, a)
        added = arith.addi(total, call(_PAIRED_PRODUCTS[self.vector_bytes], a, b))
        # LLVM would reorder integer sums across steps, and run out of registers.
        return llvm.InlineAsmOp(total.type, [added], "", "=v,0", has_side_effects=True).result


@dataclass(frozen=True)
class Strips:
    """Rows cut into tiles whose heights differ by one at most, so that none is padded or thin."""

    rows: int
    tallest: int

    @cached_property
    def count(self) -> int:
        return ceil_div(self.rows, self.tallest)

    @cached_property
    def height(self) -> int:
        """The rows in each of the first strips. The other strips have one row fewer."""
        return clamped(ceil_div(self.rows, self.count), 1, self.tallest)

    @cached_property
    def _tall(self) -> int:
        return self.rows - self.count * (self.height - 1)

    def first_row(self, strip: Index) -> Index:
        return strip * (self.height - 1) + strip.confined(self._tall + 1)

    def by_height(self, kernel: Kernel, strip: Index, emit: Callable[[int], object]) -> None:
        """Runs `emit(height)`, with code for each height that the strip may have."""

        def branch(height: int, *lower: int) -> Values:
            if not lower:
                emit(height)
                return []
            if is_open(self.rows):
                is_this = guards(self.first_row(strip + 1) - self.first_row(strip) - height, 1)
            else:
                is_this = guards(strip, self._tall)
            return kernel.choose(is_this, [], lambda: branch(height), lambda: branch(*lower))

        branch(*self._heights())

    def _heights(self) -> list[int]:
        """The heights that a strip may have, tallest first. With many rows, only two occur."""
        fewest = max(lowest(self.rows), 1)
        heights = set()
        for rows in range(fewest, min(highest(self.rows), fewest + self.tallest**2) + 1):
            count = ceil_div(rows, self.tallest)
            heights |= {rows // count, ceil_div(rows, count)}
        return sorted(heights or [1], reverse=True)


def multiply(
    kernel: Kernel,
    multiplier: Multiplier,
    sums: Sequence[Values],
    steps: Sequence[int],
    a: Callable[[int, Index], ir.Value],
    b: Callable[[int, Index], ir.Value],
    each_round: Callable[[Index], object] = lambda step: None,
) -> list[Values]:
    """Adds `a(row, step) * b(vector, step)` to `sums[row][vector]`, over a nest of steps.

    `each_round` is emitted once in the unrolled loop's body, and gets its first step.
    """
    across, (*outer, run) = len(sums[0]), steps
    unroll = run if not is_open(run) and run < 2 * UNROLL else UNROLL

    def advance(first: Index, count: int, totals: Values) -> Values:
        for step in (first + offset for offset in range(count)):
            loaded = [b(number, step) for number in range(across)]
            before, totals = iter(totals), []
            for row in range(len(sums)):
                factor = a(row, step)
                totals += [multiplier.accumulate(factor, part, next(before)) for part in loaded]
        return totals

    def one_run(at: Sequence[Index], totals: Values) -> Values:
        first = flatten(at, outer) * run

        def one_round(number: Index, totals: Values) -> Values:
            each_round(first + number * unroll)
            return advance(first + number * unroll, unroll, totals)

        totals = kernel.loop(run // unroll, one_round, totals)
        done, rest = first + run // unroll * unroll, run % unroll
        if is_open(rest):
            return kernel.loop(rest, lambda step, totals: advance(done + step, 1, totals), totals)
        return advance(done, rest, totals)

    flat = kernel.nest(outer, one_run, [total for row in sums for total in row])
    return [flat[start : start + across] for start in range(0, len(flat), across)]


def transposed(rows: Values, lanes: int) -> Values:
    """The columns of some rows of `lanes` elements."""
    if len(rows) != lanes:
        return [vectors.pack([vectors.lane_of(row, i) for row in rows]) for i in range(lanes)]
    rows, span = [vectors.spread(row, lanes) for row in rows], 1
    while span < lanes:
        # Swaps the corners of each square of 2 * span elements a side.
        low = [i + (lanes - span if i & span else 0) for i in range(lanes)]
        high = [i + (lanes if i & span else span) for i in range(lanes)]
        rows = [
            vector.shuffle(rows[i & ~span], rows[i | span], high if i & span else low)
            for i in range(lanes)
        ]
        span *= 2
    return rows
