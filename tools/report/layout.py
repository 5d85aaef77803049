"""Drawing a graph in rows, with each arrow passing beside the boxes in its way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

BOX_WIDTH, BOX_HEIGHT, ROW_HEIGHT = 196, 42, 66
_GAP, _MARGIN = 14, 20
_BOX_WEIGHT = 1000  # Arrows give way to boxes, which keeps a chain of boxes straight.


@dataclass(frozen=True)
class Layout:
    width: float
    height: float
    corners: list[tuple[float, float]]
    arrows: list[tuple[int, int, str]]
    """The source, the target and an SVG path."""


def lay_out(inputs: Sequence[Sequence[int]]) -> Layout:
    """`inputs` gives, for each box, the earlier boxes that it reads."""
    rows = _rows(inputs)
    last_read = list(rows)
    members: list[list[int]] = [[] for _ in range(max(rows, default=-1) + 1)]
    for box, sources in enumerate(inputs):
        members[rows[box]].append(box)
        for source in sources:
            last_read[source] = max(last_read[source], rows[box])

    # In each row, the x of every box in it and of every value that passes through it.
    places: list[dict[int, float]] = []
    for row, boxes in enumerate(members):
        above = places[-1] if places else {}
        wanted = {box: _below(inputs[box], above, rows, row) for box in boxes}
        wanted |= {value: x for value, x in above.items() if last_read[value] > row}
        places.append(_spread(wanted, set(boxes)))

    every_x = [x for row_places in places for x in row_places.values()] or [0]
    shift = _MARGIN + BOX_WIDTH / 2 - min(every_x)
    places = [{value: round(x + shift) for value, x in found.items()} for found in places]
    return Layout(
        width=max(every_x) + shift + BOX_WIDTH / 2 + _MARGIN,
        height=_top(len(members)),
        corners=[(places[row][box] - BOX_WIDTH / 2, _top(row)) for box, row in enumerate(rows)],
        arrows=[
            (source, box, _path(source, box, rows, places))
            for box, sources in enumerate(inputs)
            for source in sources
        ],
    )


def _rows(inputs: Sequence[Sequence[int]]) -> list[int]:
    """Each box stands just above its first reader, or just below its inputs if it has none."""
    rows: list[int] = []
    for sources in inputs:
        rows.append(1 + max((rows[source] for source in sources), default=-1))
    latest: dict[int, int] = {}
    for box in reversed(range(len(inputs))):
        rows[box] = latest.get(box, rows[box])
        for source in inputs[box]:
            latest[source] = min(latest.get(source, rows[box]), rows[box] - 1)
    return rows


def _below(sources: Sequence[int], above: dict[int, float], rows: Sequence[int], row: int) -> float:
    adjacent = [source for source in sources if rows[source] == row - 1] or sources
    if adjacent:
        return fmean(above[source] for source in adjacent)
    return max(above.values()) + BOX_WIDTH + _GAP if above else 0


def _spread(wanted: dict[int, float], boxes: set[int]) -> dict[int, float]:
    """The nearest places that keep the order and do not overlap, by pooling those that collide."""
    order = sorted(wanted, key=wanted.__getitem__)
    offsets, edge = [], 0.0
    for value in order:
        width = BOX_WIDTH if value in boxes else 0
        offsets.append(edge + width / 2)
        edge += width + _GAP
    pools: list[tuple[float, float, int]] = []  # The mean shift, the weight and the count.
    for value, offset in zip(order, offsets, strict=True):
        shift, weight, count = wanted[value] - offset, _BOX_WEIGHT if value in boxes else 1.0, 1
        while pools and pools[-1][0] > shift:
            other_shift, other_weight, other_count = pools.pop()
            shift = (shift * weight + other_shift * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        pools.append((shift, weight, count))
    shifts = [shift for shift, _, count in pools for _ in range(count)]
    return {value: a + b for value, a, b in zip(order, offsets, shifts, strict=True)}


def _path(source: int, target: int, rows: Sequence[int], places: list[dict[int, float]]) -> str:
    x = places[rows[source]][source]
    steps = [f"M{x},{_top(rows[source]) + BOX_HEIGHT}"]
    for row in range(rows[source] + 1, rows[target] + 1):
        after = places[row][target if row == rows[target] else source]
        if after != x:
            start, end = _top(row - 1) + BOX_HEIGHT, _top(row)
            middle = (start + end) // 2
            steps.append(f"V{start}C{x},{middle} {after},{middle} {after},{end}")
            x = after
    return "".join(steps) + f"V{_top(rows[target])}"


def _top(row: int) -> int:
    return _MARGIN + row * ROW_HEIGHT
