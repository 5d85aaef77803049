"""Spreading a reduction of a few very long rows over the whole device."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from dotfuse.dialects.builder import Builder
from dotfuse.dialects.device import Ability, Device
from dotfuse.dialects.dims import ceil_div, divides, highest, is_open, typical
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.instruction import Instruction
from dotfuse.dialects.ir.shape import MAX_RANK
from dotfuse.dialects.ops import numerics
from dotfuse.dialects.ops.movement import Iota, Pad
from dotfuse.dialects.ops.reductions import Reduce
from dotfuse.pipelines.passes.matching import unbroadcast
from dotfuse.pipelines.passes.rewrite import Replacement, Rewrite, rule

# A kernel works on a row with one workgroup, so a few very long rows leave a device idle.
_FEW_ROWS = 16
_LONG_ROW = 1 << 18
_MOST_PARTS = 512
_MOST_LINES = 4096
"""The most lines of an open image for which each line is one part, so that none needs padding."""
_SHORTEST_PART = 64
_LONGEST_PIECE = 128
_LANES = 4
"""Pieces that are not whole vectors of this length take about so many times as long."""
_ROWS_SIDE_BY_SIDE = 32
"""How many rows a workgroup takes if they are neighbours in memory, as an image's channels are."""
_LONG_STRIDED_WORK = 1 << 14
"""A workgroup that strides through more elements than this is slower than further launches."""
_LONG_WHOLE_ROW = 1 << 15
"""The same on a GPU, for a row that lies in one piece. It is half that where launches overlap."""
_LONG_INTERLEAVED_ROW = 2048
"""Up to this length, a GPU's workgroup keeps rows that lie side by side in its registers."""

_MEAN, _SUM = Reduce("reduce_mean"), Reduce("reduce_sum")


def has_enough_rows(reduction: Instruction) -> bool:
    """Whether the rows are many enough, or short enough, to reduce in one stage.

    If they are few at every size, their greatest length decides, since a second stage costs little
    at a small size.
    """
    rows, elements = reduction.shape.elements, reduction.inputs[0].shape.elements
    size = highest if highest(rows) < _FEW_ROWS else typical
    return size(rows) >= _FEW_ROWS or size(elements) <= size(rows) * _LONG_ROW


@dataclass(frozen=True)
class _Cut:
    """How the input of a reduction, seen with the lengths `lens`, is cut into equal parts."""

    lens: tuple[int, ...]
    axis: int
    parts: int
    early: tuple[int, ...]
    """The axes that the first stage reduces. Of `axis`, it reduces each part."""
    late: tuple[int, ...]
    """The innermost axes, if others that are kept come before them. The second stage has these,
    so that the first reads whole lines of memory."""

    @property
    def padding(self) -> int:
        return self.parts * self._each - self.lens[self.axis]

    def in_parts(self, build: Builder, x: Instruction, op: Reduce) -> Instruction:
        """Widened, and padded with the reduction's identity."""
        lens, axis = self.lens, self.axis
        wide = build.reshape(build.widen(x), lens)
        if self.padding != 0:
            pads = [0] * (2 * len(lens))
            pads[len(lens) + axis] = self.padding
            wide = build(Pad(tuple(pads), numerics.identity_of(op.kind, wide.shape.dtype)), wide)
        return build.reshape(wide, (*lens[:axis], self.parts, self._each, *lens[axis + 1 :]))

    def first_stage(self, build: Builder, parts: Instruction, op: Reduce) -> Instruction:
        return build(replace(op, axes=tuple(a + (a >= self.axis) for a in self.early)), parts)

    def gathered(self, build: Builder, partial: Instruction) -> Instruction:
        """A first stage's result, in the rank of the input."""
        lens = partial.shape.lens
        return build.reshape(partial, (*lens[: self.axis + 1], *lens[self.axis + 2 :]))

    def second_stage(self, build: Builder, gathered: Instruction, op: Reduce) -> Instruction:
        return build(replace(op, axes=(self.axis, *self.late)), gathered)

    def averaged(self, build: Builder, total: Instruction) -> Instruction:
        count = build(Iota(1, math.prod(self.lens[axis] for axis in (*self.early, *self.late))))
        return build.elementwise("div", total, build.convert(count, total.shape.dtype))

    def filled(self, build: Builder, dtype: DType) -> tuple[Instruction, Instruction]:
        """Which elements of the parts are not padding, and how many those are in each part."""
        before, after = (1,) * self.axis, (1,) * (len(self.lens) - self.axis - 1)
        length, each = self.lens[self.axis], self._each
        places = build.reshape(build(Iota(self.parts * each)), (*before, self.parts, each, *after))
        numbers = build.reshape(build(Iota(self.parts)), (*before, self.parts, 1, *after))
        end, step = build(Iota(1, length)), build(Iota(1, each))
        others = build(Iota(1, math.prod(self.lens[a] for a in self.early if a != self.axis)))
        apply = build.elementwise
        counts = apply("clip", apply("sub", end, apply("mul", numbers, step)), 0, step)
        return apply("less", places, end), build.convert(apply("mul", counts, others), dtype)

    @property
    def _each(self) -> int:
        return (
            1 if self.parts == self.lens[self.axis] else ceil_div(self.lens[self.axis], self.parts)
        )


def _cut_of(reduction: Instruction, device: Device | None) -> _Cut | None:
    """None if one stage is faster. An early axis is cut, which keeps each part contiguous."""
    op, shape = reduction.op, reduction.inputs[0].shape
    assert isinstance(op, Reduce)
    if not op.axes or shape.rank == MAX_RANK or (op.kind == "mean" and shape.dtype.is_integer):
        return None
    lens, axes = shape.lens, sorted(shape.axes(op.axes))
    outer, late = _strided_axes(lens, axes)
    if has_enough_rows(reduction):
        if device is None or not _leaves_device_idle(reduction, outer, late, device):
            return None
        depth = typical(math.prod(lens[axis] for axis in outer or axes))
        best = min(max(depth // _SHORTEST_PART, _FEW_ROWS), _MOST_PARTS)
    else:
        best = _MOST_PARTS
    early = [axis for axis in axes if axis not in late]
    if (
        len(outer) > 1
        and is_open(first := lens[outer[0]])
        and _FEW_ROWS <= typical(first) <= _MOST_LINES
    ):
        return _Cut(lens, outer[0], first, tuple(early), tuple(late))
    if is_open(*(lens[axis] for axis in early)):
        lens, early = _merged(lens, early)
    for axis in early:
        if counts := [n for n in range(_FEW_ROWS, _MOST_PARTS + 1) if divides(n, lens[axis])]:
            parts = min(counts, key=lambda n: abs(math.log(n / best)))
            return _Cut(lens, axis, parts, tuple(early), tuple(late))
    axis = max(early, key=lambda axis: typical(lens[axis]))
    parts = best if len(early) == 1 else min(typical(lens[axis]), best)
    return _Cut(lens, axis, parts, tuple(early), tuple(late)) if parts >= _FEW_ROWS else None


def _strided_axes(lens: tuple[int, ...], axes: list[int]) -> tuple[list[int], list[int]]:
    """The reduced axes before the last kept one and after it, if a row is many short pieces."""
    last_kept = max((a for a, n in enumerate(lens) if a not in axes and n != 1), default=-1)
    outer = [axis for axis in axes if axis < last_kept and lens[axis] != 1]
    late = [axis for axis in axes if axis > last_kept and lens[axis] != 1]
    pieces, each = (typical(math.prod(lens[axis] for axis in part)) for part in (outer, late))
    return (outer, late) if pieces >= _SHORTEST_PART and each <= _LONGEST_PIECE else ([], [])


def _leaves_device_idle(
    reduction: Instruction, outer: list[int], late: list[int], device: Device
) -> bool:
    lens, rows = reduction.inputs[0].shape.lens, typical(reduction.shape.elements)
    length = typical(math.prod(lens)) // max(rows, 1)
    if (
        rows == 1
        and reduction.name in ("reduce_min", "reduce_max")
        and device.can(Ability.HOST_CODE)
    ):
        return False  # Its kernel divides the tensor itself.
    if not outer:
        most = _LONG_ROW // 2 if device.can(Ability.HOST_CODE) else _LONG_WHOLE_ROW
        most //= 2 if device.can(Ability.EARLY_START) else 1
        return 2 * rows < device.compute_units and length > most
    if late:  # One stage would use a small part of each line of memory that it reads.
        is_ragged = typical(math.prod(lens[axis] for axis in late)) % _LANES != 0
        return length > _LONG_STRIDED_WORK // (_LANES if is_ragged else 1) or device.can(
            Ability.HOST_CODE
        )
    together = min(rows, _ROWS_SIDE_BY_SIDE)
    most = _LONG_STRIDED_WORK // max(together, 1)
    most = most if device.can(Ability.HOST_CODE) else max(most, _LONG_INTERLEAVED_ROW)
    return rows < together * device.compute_units and length > most


def _merged(lens: tuple[int, ...], axes: list[int]) -> tuple[tuple[int, ...], list[int]]:
    """With neighbouring reduced axes gathered in the first, which then has more factors."""
    merged, kept = list(lens), [axis for axis in axes if axis - 1 not in axes]
    for axis in reversed(axes):
        if axis not in kept:
            merged[axis - 1 : axis + 1] = merged[axis - 1] * merged[axis], 1
    return tuple(merged), kept


def split_reductions(device: Device | None = None) -> Rewrite:
    @rule(Reduce)
    def reduce_in_two_stages(root: Instruction, build: Builder) -> Replacement:
        """reduce(x) -> reduce(reduce(x cut into equal parts))"""
        op, (x,) = root.op, root.inputs
        assert isinstance(op, Reduce)
        if (cut := _cut_of(root, device)) is None:
            return None
        is_summed = op.kind == "mean" and cut.padding != 0
        op = _SUM if is_summed else op
        partial = cut.first_stage(build, cut.in_parts(build, x, op), op)
        total = cut.second_stage(build, cut.gathered(build, partial), op)
        total = cut.averaged(build, total) if is_summed else total
        return build.convert(total, x.shape.dtype)

    return Rewrite("split_reductions", (reduce_in_two_stages,), revisit=False)


def split_variances(device: Device | None = None) -> Rewrite:
    """It comes before `split_reductions`, whose stages of the mean then equal those made here."""

    @rule("reduce_mean")
    def combine_variances(root: Instruction, build: Builder) -> Replacement:
        """variance(x) -> mean(variance(part) + (mean(part) - mean(x))^2), which reads x once"""
        if (x := _varying(root)) is None or (cut := _cut_of(root, device)) is None:
            return None
        if x.shape.dtype.is_narrow_float:
            return None
        return (_padded_variance if cut.padding != 0 else _variance)(build, x, cut)

    return Rewrite("split_variances", (combine_variances,), revisit=False)


def _variance(build: Builder, x: Instruction, cut: _Cut) -> Instruction:
    parts = cut.in_parts(build, x, _MEAN)
    means = cut.first_stage(build, parts, _MEAN)
    within = cut.first_stage(build, _squared_distance(build, parts, means), _MEAN)
    means, within = cut.gathered(build, means), cut.gathered(build, within)
    between = _squared_distance(build, means, cut.second_stage(build, means, _MEAN))
    return cut.second_stage(build, build("add", within, between), _MEAN)


def _padded_variance(build: Builder, x: Instruction, cut: _Cut) -> Instruction:
    """As `_variance`, but each part counts for as many elements as it has."""
    apply, parts = build.elementwise, cut.in_parts(build, x, _SUM)
    is_filled, counts = cut.filled(build, x.shape.dtype)
    divisors, sums = apply("max", counts, 1), cut.first_stage(build, parts, _SUM)
    squares = _squared_distance(build, parts, apply("div", sums, divisors))
    within = cut.first_stage(build, apply("where", is_filled, squares, 0), _SUM)
    sums, within, counts, divisors = (
        cut.gathered(build, value) for value in (sums, within, counts, divisors)
    )
    mean = cut.averaged(build, cut.second_stage(build, sums, _SUM))
    between = _squared_distance(build, apply("div", sums, divisors), mean)
    between = apply("where", apply("greater", counts, 0), apply("mul", between, counts), 0)
    return cut.averaged(build, cut.second_stage(build, apply("add", within, between), _SUM))


def _squared_distance(build: Builder, value: Instruction, mean: Instruction) -> Instruction:
    centred = build.elementwise("sub", value, mean)
    return build("mul", centred, centred)


def _varying(reduction: Instruction) -> Instruction | None:
    """x, if this is mean((x - mean(x))^2)."""
    (square,) = reduction.inputs
    if square.name != "mul" or (centred := square.inputs[0]) is not square.inputs[1]:
        return None
    if centred.name != "sub":
        return None
    x, mean = centred.inputs[0], unbroadcast(centred.inputs[1])
    is_its_mean = mean.name == "reduce_mean" and mean.inputs[0] is x
    return x if is_its_mean and mean.shape.lens == reduction.shape.lens else None
