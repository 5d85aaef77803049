"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from operator import index
from typing import NamedTuple

import numpy as np

from dotfuse.dialects.dims import common_factor, indicator, is_open, maximum, surely
from dotfuse.dialects.errors import InputError
from dotfuse.dialects.ir.dtypes import DType
from dotfuse.dialects.ir.operator import require
from dotfuse.dialects.onnx import computed
from dotfuse.dialects.onnx.constants import check_folded_size
from dotfuse.dialects.onnx.node import Ints, Node, Tensor, index_type, one_of
from dotfuse.dialects.onnx.ops.sampling import cubic_weight, linear_weight
from dotfuse.dialects.onnx.registry import converter

_MOST_SEPARATE_TAPS = 4


class _Line(NamedTuple):
    """Output `i` lies at `(slope * i + offset) / divisor` in the input."""

    slope: int
    offset: int
    divisor: int


@dataclass(frozen=True)
class _Axis:
    """Its scale is `above / below`, unless it has a `scale` that is computed from data."""

    axis: int
    old: int
    new: int
    above: int
    below: int
    scale: Tensor | None = None

    def line(self, transformation: str) -> _Line:
        """For a crop, it runs from 0 to 1 across the region."""
        above, below, is_several = self.above, self.below, indicator(self.new > 1)
        lines = {
            "half_pixel": (2 * below, below - above, 2 * above),
            "pytorch_half_pixel": (2 * below, (below - above) * is_several, 2 * above),
            "half_pixel_symmetric": (
                2 * below,
                (self.old - 1) * above - (self.new - 1) * below,
                2 * above,
            ),
            "asymmetric": (below, 0, above),
            "align_corners": (self.old - 1, 0, maximum(self.new - 1, 1)),
            "tf_half_pixel_for_nn": (2 * below, below, 2 * above),
            "tf_crop_and_resize": (2, 1 - is_several, 2 * maximum(self.new - 1, 1)),
        }
        one_of("the transformation", transformation, *lines)
        slope, offset, divisor = lines[transformation]
        return _Line(slope, offset, maximum(divisor, 1))


def _by_scales(node: Node, x: Tensor, axes: Ints, given: Tensor) -> list[_Axis]:
    """A computed scale that is not positive gives a negative length, which fails the call."""
    complaint = f"it needs {len(axes)} positive scales"
    require(given.shape.lens == (len(axes),), complaint)
    if given not in node.constants:
        node.constants.ask_for_inputs(given, "scales")
    scales = [node.at(given, 0, i) for i in range(len(axes))]
    known = [node.known(s, "scales").item() if s in node.constants else None for s in scales]
    lens: list[int | Tensor] = []
    for axis, scale, number in zip(axes, scales, known, strict=True):
        if number is None:
            new = node.convert(node.mul(x.shape.lens[axis], scale), DType.I64)
            lens.append(node.where(node.less(0, scale), new, -1))
        else:
            require(number > 0, complaint)
            lens.append(_scaled(x.shape.lens[axis], number))
    rows = zip(axes, computed.measured(node, lens), scales, known, strict=True)
    return [
        _Axis(axis, x.shape.lens[axis], new, *number.as_integer_ratio())
        if number
        else _Axis(axis, x.shape.lens[axis], new, new, x.shape.lens[axis], scale)
        for axis, new, scale, number in rows
    ]


def _scaled(length: int, scale: float) -> int:
    """In f32, as exporters assume: 10 times f32's 0.7 is 7, where exactly it is just below.

    For an open length, the scale must be so near a simple fraction that a product which should be
    whole never rounds to less, and the length so small that no other rounds up to a whole number.
    """
    simple = Fraction(scale).limit_denominator(1000)
    if not (is_open(length) and simple and -(2**-25) <= scale / simple - 1 <= 2**-24):
        return int(np.float32(scale) * np.float32(index(length)))
    if simple != 1:
        require(length * simple.numerator < 2**23, "the axis is too long")
    return length * simple.numerator // simple.denominator


def _by_sizes(x: Tensor, axes: Ints, sizes: Ints, policy: str) -> list[_Axis]:
    one_of("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    require(len(sizes) == len(axes), f"it needs scales, or {len(axes)} sizes")
    lens = [x.shape.lens[axis] for axis in axes]
    scales = [_ratio(new, old) for new, old in zip(sizes, lens, strict=True)]
    if policy != "stretch":
        pick = min if policy == "not_larger" else max
        above, below = pick(scales, key=lambda scale: index(scale[0]) / index(scale[1]))
        scales, sizes = [(above, below)] * len(axes), [int(above / below * n + 0.5) for n in lens]
    rows = zip(axes, lens, sizes, scales, strict=True)
    return [_Axis(axis, old, new, *scale) for axis, old, new, scale in rows]


def _ratio(new: int, old: int) -> tuple[int, int]:
    unit = common_factor(new, old)
    return (1, 1) if old == 0 else (new // unit, old // unit)


@converter("Upsample", since=7)
@converter("Resize")
def upsample(
    node: Node,
    x: Tensor,
    given: Tensor | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
) -> Tensor:
    """Before opset 11, coordinates are asymmetric and `nearest` has its own rounding."""
    return resize(
        node,
        x,
        scales=given or node.constant(scales, DType.F32),
        mode=mode.replace("bilinear", "linear"),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="simple",
    )


@converter("Resize", since=11)
def resize(
    node: Node,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    one_of("mode", mode, "nearest", "linear", "cubic")
    chosen, dtype = x.shape.axes(axes or range(x.shape.rank)), x.shape.dtype
    if scales and scales.shape.elements != 0:
        if antialias or nearest_mode == "simple":  # Which way it scales decides the method.
            node.known(scales, "scales")
        plans = _by_scales(node, x, chosen, scales)
    else:
        ask = partial(computed.sizes, node) if keep_aspect_ratio_policy == "stretch" else node.ints
        plans = _by_sizes(x, chosen, ask(sizes, "sizes"), keep_aspect_ratio_policy)
    if mode != "nearest":
        x = node.convert(x, DType.F64 if dtype is DType.F64 else DType.F32)
    outside = []
    for position, plan in enumerate(plans):
        line = plan.line(coordinate_transformation_mode)
        sources: Tensor | None
        if coordinate_transformation_mode == "tf_crop_and_resize":
            if roi is None:
                raise InputError("tf_crop_and_resize needs a roi")
            exact, sources = roi in node.constants, _sources(node, plan, line)
            region, sources = (
                node.convert(v, DType.F64 if exact else DType.F32) for v in (roi, sources)
            )
            start, end = (node.at(region, 0, i) for i in (position, position + len(plans)))
            sources = node.add(node.mul(sources, end), node.mul(node.sub(1, sources), start))
            slack = 1e-6  # A region that ends at the edge is inside, however its sum rounds.
            beyond = node("logical_or", node.less(sources, -slack), node.less(1 + slack, sources))
            outside.append(node.along(beyond, plan.axis, x.shape.rank))
            sources = node.mul(sources, plan.old - 1)
        elif plan.scale and coordinate_transformation_mode != "align_corners":
            sources = _scaled_sources(node, plan, plan.scale, coordinate_transformation_mode)
        elif plan.old == plan.new and plan.above == plan.below:
            continue
        else:
            sources = None if is_open(plan.old, plan.new, *line) else _sources(node, plan, line)
        if mode == "nearest":
            rule = _nearest_rule(nearest_mode, plan)
            x = (
                _pick(node, x, plan, _rounded(node, sources, rule))
                if sources
                else _nearest(node, x, plan, line, rule)
            )
        else:
            shrinks = antialias and plan.above < plan.below
            stretch = plan.above / plan.below if shrinks else 1.0
            cubic = cubic_coeff_a if mode == "cubic" else None
            places = (
                _split(node, sources)
                if sources
                else _split_exactly(node, plan, line, x.shape.dtype)
            )
            x = _interpolate(node, x, plan, places, stretch, cubic, bool(exclude_outside))
    if outside:
        x = node.where(node.fold("logical_or", outside), extrapolation_value, x)
    return node.convert(
        node("nearbyint", x) if dtype is not x.shape.dtype and dtype.is_integer else x, dtype
    )


def _sources(node: Node, plan: _Axis, line: _Line) -> Tensor:
    """Where each output lies in the input, as a constant."""
    check_folded_size(plan.new * 8)
    slope, offset, divisor = map(float, line)
    return node.constant((slope * np.arange(plan.new) + offset) / divisor, DType.F64)


def _scaled_sources(node: Node, plan: _Axis, scale: Tensor, transformation: str) -> Tensor:
    """Each output's source coordinate, for a scale that is computed from data, in its type."""
    steps = node.iota(plan.new, 0, scale.shape.dtype)
    if transformation == "asymmetric":
        return node.div(steps, scale)
    centres = node.div(node.add(steps, 0.5), scale)
    if transformation == "tf_half_pixel_for_nn":
        return centres
    if transformation == "half_pixel_symmetric":
        centres = node.add(centres, node.mul(node.sub(plan.old, node.div(plan.new, scale)), 0.5))
    is_still = transformation == "pytorch_half_pixel" and plan.new <= 1
    return node.mul(node.sub(centres, 0.5), 1 - indicator(is_still))


def _split(node: Node, sources: Tensor) -> tuple[Tensor, Tensor]:
    """The whole part of each position, and its fraction."""
    whole = node("floor", sources)
    return whole, node.sub(sources, whole)


def _divided(node: Node, count: int, line: _Line) -> tuple[Tensor, Tensor]:
    """The whole part of each position, and the remainder. No position lies below -1."""
    steps = node.iota(
        count, 0, index_type(abs(line.slope) * count + abs(line.offset) + line.divisor)
    )
    raised = node.add(node.mul(steps, line.slope), line.offset + line.divisor)
    whole = node.div(raised, line.divisor)
    return node.sub(whole, 1), node.sub(raised, node.mul(whole, line.divisor))


def _split_exactly(node: Node, plan: _Axis, line: _Line, dtype: DType) -> tuple[Tensor, Tensor]:
    """As `_split`, at open sizes. It works in integers, since a device may have no f64."""
    whole, remainder = _divided(node, plan.new, line)
    return whole, node.div(node.convert(remainder, dtype), line.divisor)


def _nearest_rule(rule: str, plan: _Axis) -> str:
    rule = ("floor" if plan.above >= plan.below else "ceil") if rule == "simple" else rule
    one_of("nearest_mode", rule, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    return rule


def _nearest(node: Node, x: Tensor, plan: _Axis, line: _Line, rule: str) -> Tensor:
    """Nearest neighbours at open sizes. Each rounding rule is a floor of a shifted line."""
    slope, offset, divisor = (2 * n for n in line)
    offset += {
        "round_prefer_floor": line.divisor - 1,
        "round_prefer_ceil": line.divisor,
        "floor": 0,
        "ceil": divisor - 1,
    }[rule]
    is_even = (plan.new, divisor) == (plan.old * plan.above, slope * plan.above)
    if is_even and surely(offset >= 0) and surely(offset < slope):
        return _repeated(node, x, plan.axis, plan.above)
    return _pick(node, x, plan, _divided(node, plan.new, _Line(slope, offset, divisor))[0])


def _repeated(node: Node, x: Tensor, axis: int, times: int) -> Tensor:
    lens = [*x.shape.lens[: axis + 1], times, *x.shape.lens[axis + 1 :]]
    return node.regroup(node.broadcast(node.unsqueeze(x, axis + 1), lens), axis, 2)


def _rounded(node: Node, sources: Tensor, rule: str) -> Tensor:
    # A position that is a tie in exact arithmetic must not fall to one side by rounding error.
    slack = 1e-9
    op, shift = {
        "round_prefer_floor": ("ceil", -0.5 - slack),
        "round_prefer_ceil": ("floor", 0.5 + slack),
        "floor": ("floor", slack),
        "ceil": ("ceil", -slack),
    }[rule]
    return node(op, node.add(sources, shift))


def _pick(node: Node, x: Tensor, plan: _Axis, positions: Tensor) -> Tensor:
    """The elements at whole positions, clamped to the edges. Plain repetition is a view."""
    indices = node.convert(node.clip(positions, 0, plan.old - 1), DType.I32)
    if indices not in node.constants:
        return node.take(x, plan.axis, indices)
    known, times = node.known(indices, "indices"), plan.new // max(plan.old, 1)
    if times > 1 and np.array_equal(known, np.arange(plan.old).repeat(times)):
        return _repeated(node, x, plan.axis, times)
    return node.take(x, plan.axis, known)


def _interpolate(
    node: Node,
    x: Tensor,
    plan: _Axis,
    places: tuple[Tensor, Tensor],
    stretch: float,
    cubic: float | None,
    exclude_outside: bool,
) -> Tensor:
    """A weighted sum of neighbours. Antialiasing widens the filter by `1 / stretch`."""
    reach = math.ceil((1 if cubic is None else 2) / stretch)
    whole, fraction = (node.unsqueeze(part, 1) for part in places)
    offsets = range(1 - reach, reach + 1)
    taps = node.add(whole, node.constant(offsets, whole.shape.dtype))
    distances = node.mul(node.sub(node.constant(offsets, fraction.shape.dtype), fraction), stretch)
    if cubic is None:
        weights = linear_weight(node, distances)
    else:
        weights = cubic_weight(node, distances, cubic)
    if exclude_outside:
        weights = node.where(node.equal(node.clip(taps, 0, plan.old - 1), taps), weights, 0)
    weights = node.convert(node.div(weights, node.reduce("sum", weights, [1])), x.shape.dtype)
    weights = node.folded(weights)
    trailing = [1] * (x.shape.rank - 1 - plan.axis)
    if 2 * reach > _MOST_SEPARATE_TAPS:
        weights = node.reshape(weights, [plan.new, 2 * reach, *trailing])
        terms = node.mul(_pick(node, x, plan, taps), weights)
        return node.reduce("sum", terms, [plan.axis + 1], keep=False)
    columns = [
        node.reshape(node.at(weights, 1, i), [plan.new, *trailing]) for i in range(2 * reach)
    ]
    return node.add(
        *(node.mul(_pick(node, x, plan, node.at(taps, 1, i)), w) for i, w in enumerate(columns))
    )
