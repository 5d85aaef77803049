"""Open lengths as integer arithmetic in MLIR."""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir
from iree.compiler.dialects import arith

from dotfuse.dialects.dims import Dim, is_open, surely
from dotfuse.dialects.dims.algebra import operation_of
from dotfuse.dialects.dims.lengths import terms_of

_INSTRUCTIONS = {"+": arith.addi, "*": arith.muli, "min": arith.minsi, "max": arith.maxsi}


class Lengths:
    """Emits each length once, so use one only where its earlier values can be seen."""

    def __init__(
        self,
        kind: ir.Type,
        size_of: Callable[[Dim], ir.Value],
        whole: Callable[[int], ir.Value | None] = lambda _: None,
    ) -> None:
        """`kind` is an integer or the index type, which `size_of` gives too.

        `whole` may give a length's value, which is then not computed from its dimensions.
        """
        self._kind, self._size_of, self._whole = kind, size_of, whole
        self._known: dict[int, ir.Value] = {}

    def __getitem__(self, length: int) -> ir.Value:
        if length not in self._known:
            given = self._whole(length)
            self._known[length] = self._emit(length) if given is None else given
        return self._known[length]

    def _emit(self, length: int) -> ir.Value:
        """It subtracts, since IREE would read a factor or a term of -1 as a multiple of 3."""
        if is_open(length) and _is_negated(length):
            return arith.subi(self[0], self[-length])
        match operation_of(length):
            case None if isinstance(length, Dim):
                return self._size_of(length)
            case None:
                return arith.constant(self._kind, length)
            case "+", left, right if _is_negated(right):
                return arith.subi(self[left], self[-right])
            case "+", left, right if _is_negated(left):
                return arith.subi(self[right], self[-left])
            case "//", left, right:
                divide = arith.divui if surely(left >= 0) else arith.floordivsi
                return divide(self[left], self[right])
            case operation, left, right:
                return _INSTRUCTIONS[operation](self[left], self[right])


def _is_negated(length: int) -> bool:
    return max(terms_of(length).values(), default=0) < 0
