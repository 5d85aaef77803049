"""Intel's matrix unit: eight tile registers of 16 rows of 64 bytes, and products of whole tiles.

Four of them hold the sums of up to 32 rows by 32 columns, and two hold each operand. A row of the
right operand has one group of neighbours along the depth for each column, as a panel's line does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from dotfuse.lowering.kernels.cpu.registers import AMX_SIDE
from dotfuse.lowering.kernels.cpu.scratch import Scratch, repeat
from dotfuse.lowering.kernels.emitter import Condition, Kernel, Values, assembly
from dotfuse.lowering.kernels.index import Index
from dotfuse.lowering.number import Number

_ROW_BYTES = 64
_LEFT, _RIGHT = 4, 6
"""The first register of each operand. The sums are in those before them."""
_CONFIGURE = r"""
    .pushsection .rodata
    .balign 64
1:  .quad 1, 0
    .fill 8, 2, 64
    .fill 16
    .fill 8, 1, 16
    .fill 8
    .popsection
    .pushsection .bss
2:  .byte 0
    .popsection
    cmpb $$0, 2b(%rip)
    jne 3f
    movl $$158, %eax
    movl $$0x1023, %edi
    movl $$18, %esi
    syscall
    movb $$1, 2b(%rip)
3:  ldtilecfg 1b(%rip)
"""
"""Gives each register its full size. The first time, it asks Linux for the use of them with
`arch_prctl(ARCH_REQ_XCOMP_PERM, XTILEDATA)`, so that the file also runs under IREE's own tools."""
_CLOBBERED = [f"~{{{name}}}" for name in ("rax", "rdi", "rsi", "rcx", "r11", "flags")]


class Rows(NamedTuple):
    """Rows in memory: the address of the first, and the bytes from each to the next."""

    start: Number
    stride: int

    def moved(self, rows: int, offset: int = 0) -> Rows:
        return Rows(self.start + (rows * self.stride + offset), self.stride)

    @staticmethod
    def of(scratch: Scratch, *at: Index) -> Rows:
        return Rows(scratch.address(*at), scratch.lens[-1] * scratch.element.width // 8)


class Unit:
    """The instructions, on registers that are known by their numbers."""

    def __init__(self, kernel: Kernel, instruction: str) -> None:
        self.kernel, self.instruction = kernel, instruction

    @contextmanager
    def in_use(self) -> Iterator[None]:
        assembly(_CONFIGURE, _CLOBBERED)
        yield
        assembly("tilerelease")

    def clear(self, tile: int) -> None:
        assembly(f"tilezero %tmm{tile}")

    def load(self, tile: int, rows: Rows) -> None:
        """The right operand passes by once, so it should not push the left out of the cache."""
        hint = "t1" if tile >= _RIGHT else ""
        self._access(f"tileloadd{hint} ($0,$1), %tmm{tile}", rows)

    def store(self, tile: int, rows: Rows) -> None:
        self._access(f"tilestored %tmm{tile}, ($0,$1)", rows)

    def accumulate(self, total: int, left: int, right: int) -> None:
        assembly(f"{self.instruction} %tmm{right}, %tmm{left}, %tmm{total}")

    def _access(self, text: str, rows: Rows) -> None:
        assembly(text, ["r", "r"], [rows.start.value, rows.start.like(rows.stride).value])


def multiply(
    unit: Unit,
    lens: tuple[int, int, int],
    is_first: Condition,
    sums: Rows,
    a: Callable[[Index], Rows],
    b: Callable[[Index], Rows],
    each_round: Callable[[Index], object],
) -> None:
    """Adds `a(step) * b(step)` to the sums in memory, or if `is_first` replaces them.

    `lens` has the rows, columns and steps. A round takes `AMX_SIDE` steps.
    """
    kernel, (height, width, steps) = unit.kernel, lens
    tiles = list(product(range(height // AMX_SIDE), range(width // AMX_SIDE)))
    places = {2 * i + j: sums.moved(i * AMX_SIDE, j * _ROW_BYTES) for i, j in tiles}

    def each_sum(emit: Callable[[int, Rows], None]) -> Values:
        for tile, rows in places.items():
            emit(tile, rows)
        return []

    def one_round(number: Index) -> None:
        left, right = a(number * AMX_SIDE), b(number * AMX_SIDE)
        for i, j in tiles:
            if j == 0:
                unit.load(_LEFT + i, left.moved(i * AMX_SIDE))
            if i == 0:
                unit.load(_RIGHT + j, right.moved(0, j * _ROW_BYTES))
            unit.accumulate(2 * i + j, _LEFT + i, _RIGHT + j)
        each_round(number * AMX_SIDE)

    kernel.choose(
        is_first,
        [],
        lambda: each_sum(lambda tile, _: unit.clear(tile)),
        lambda: each_sum(unit.load),
    )
    repeat(kernel, steps // AMX_SIDE, one_round)
    each_sum(unit.store)
