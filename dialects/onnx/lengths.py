"""Comparing and combining lengths, any of which may be open, by ONNX's rules."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from dotfuse.dialects.builder import broadcast_lens
from dotfuse.dialects.dims import equal, indicator, is_open, maximum, minimum, surely
from dotfuse.dialects.ir.operator import require


def require_equal(have: Sequence[int], want: Sequence[int], complaint: str) -> None:
    require(len(have) == len(want), complaint)
    for a, b in zip(have, want, strict=True):
        require(equal(a, b), complaint)


def require_inside(index: int, start: int, stop: int) -> None:
    for condition in (index >= start, index < stop):
        require(condition, f"index {index} is outside {start} to {stop - 1}")


def common_lens(first: Sequence[int], *rest: Sequence[int]) -> list[int]:
    """Requires that the lists are equal, and gives the simplest spelling of each length."""
    for other in rest:
        require_equal(other, first, f"the lengths {list(first)} and {list(other)} differ")
    columns = zip(first, *rest, strict=True)
    return [1 if 1 in column else broadcast_lens(*zip(column))[0] for column in columns]


def stretches(length: int, other: int) -> bool:
    """Whether an open length is to broadcast as a 1, as the `min(n, 1)` of `x[:1]` is."""
    return is_open(length) and surely(length <= 1) and not surely(other <= 1)


def joint_lens(*operands: Sequence[int]) -> tuple[int, ...]:
    """What the operands broadcast to. Of the open lengths, only one that `stretches` does."""
    if not any(is_open(*lens) for lens in operands):
        return broadcast_lens(*operands)
    columns = zip_longest(*map(reversed, operands), fillvalue=1)
    kept = [
        [1 if any(stretches(a, b) for b in column) else a for a in column] for column in columns
    ]
    return broadcast_lens(*zip(*reversed(kept), strict=True))


def signed_bound(bound: int, length: int, step: int) -> int:
    """The same start or end of a slice, with a sign that does not depend on the sizes."""
    if surely(bound >= 0) or surely(bound < 0):
        return bound
    from_front = bound + length * indicator(bound < 0)
    return maximum(from_front, 0) if step > 0 else minimum(from_front - length, -1)
